import numpy as np
import pytest
from PIL import Image

from densenet_cli import load_model
from densenet_cli.inference.attribution import (
    compute_activation_map,
    compute_reuse_maps,
    compute_reuse_matrix,
)
from densenet_cli.model.block_weights import build_plain_block
from tests.support import NETWORKS, create_kernels, create_pixels, save_model


def test_a_kernel_that_reads_one_source_gives_one_nonzero_cell():
    kernels = [np.zeros_like(kernel) for kernel in create_kernels(5, 2, 4)]
    kernels[3][:, :, 7:9] = -0.5
    matrix = compute_reuse_matrix(build_plain_block(kernels))
    assert np.argwhere(matrix > 0).tolist() == [[2, 3]]
    assert matrix[2, 3] == 0.5
    assert np.array_equal(np.isnan(matrix), np.tri(4, k=-1))


def test_a_models_reuse_maps_include_transitions_classifier_and_bn_scales(densenet):
    head = save_model("m").head
    unscaled_maps = compute_reuse_maps(load_model("m"), scaled=False)
    scaled_maps = compute_reuse_maps(load_model("m"), scaled=True)
    exit_names = [reuse_map.exit_name for reuse_map in unscaled_maps]
    assert exit_names == ["transition", "transition", "classifier"]
    weights = np.abs(head.kernel[0, 0, -3:])
    scales = np.abs(head.norm.weight[-3:, None])
    assert unscaled_maps[2].matrix[-1, -1] == pytest.approx(weights.mean())
    assert scaled_maps[2].matrix[-1, -1] == pytest.approx((weights * scales).mean())


@pytest.mark.parametrize("network_name", NETWORKS)
def test_the_mean_of_an_activation_map_plus_the_bias_is_the_logit(densenet, network_name):
    labels = ("a", "b, bee", "c", "d")
    network = save_model("m", NETWORKS[network_name], size=(32, 48), resize=36, labels=labels)
    Image.fromarray(create_pixels(50, 90, 3)).save("photo.png")
    model = load_model("m")
    activation = compute_activation_map(model, "photo.png", "Bee", normalized=False)
    x = model.preprocess(["photo.png"])
    assert activation.values.mean() + network.bias[1] == pytest.approx(model(x)[0, 1], abs=1e-5)
    assert np.array_equal(model.preprocessor.normalize_pixels(activation.pixels), x[0])
    assert tuple(side * activation.stride for side in activation.values.shape) == (32, 48)
    assert "0 to 3, or a, b" in densenet.error("plot cam m photo.png --class zebra -o p.png")

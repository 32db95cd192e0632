import numpy as np
import pytest
from safetensors.numpy import save_file

from densenet_cli import load_model
from tests import oracle
from tests.checkpoints.support import (
    FEATURE_TENSORS,
    NETWORK,
    TENSORS,
    add_key_prefix,
    save_changed_tensors,
)
from tests.support import NORMALIZATION_FLAGS, create_normal_array, create_pixels, save_npz_dataset

LAYER = "features.denseblock2.denselayer1"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({f"{LAYER}.conv2.weight": None}, f"does not fit after {LAYER}.norm2"),
        ({"features.norm5.running_var": None}, "features.norm5.running_var is missing"),
        ({"classifier.bias": None}, "classifier.bias is missing"),
        ({f"{LAYER}.conv1.bias": create_normal_array(12)}, f"{LAYER}.conv1.bias would go unused"),
        ({"features.gate.scale": create_normal_array(1)}, "features.gate.scale would go unused"),
        ({"classifier.0.weight": create_normal_array(4, 12)}, "make a head"),
        (
            {"classifier.weight": create_normal_array(4, 48)},
            "classifier.weight takes 48 features, but the global pooling produces 12",
        ),
        ({"features.conv0.weight": create_normal_array(6, 3, 7, 7, 7)}, "3-D"),
        ({"features.conv0.weight": create_normal_array(6, 3, 5, 5)}, "is 5×5, with BN"),
        ({"features.conv1.weight": create_normal_array(6, 6, 3, 3)}, "densenetblur121d"),
        (
            {"features.transition1.conv.weight": create_normal_array(6, 11, 1, 1)},
            "(6, 11, 1, 1) does not fit",
        ),
        ({"classifier.weight": np.ones((4, 12), np.int8)}, "must be floats"),
        (dict.fromkeys(TENSORS) | {"conv.weight": create_normal_array(4, 4, 3, 3)}, "no DenseNet"),
    ],
)
def test_a_missing_extra_or_misshapen_tensor_is_named(densenet, changes, message):
    save_changed_tensors("model", changes)
    assert message in densenet.error("convert model -o model.onnx")


def save_two_networks(first_prefix, second_prefix):
    """The second network's tensors are twice the first's."""
    doubled = {key: 2 * array for key, array in TENSORS.items()}
    save_file(add_key_prefix(first_prefix) | add_key_prefix(second_prefix, doubled), "model")


def test_the_moving_average_is_selected_by_default(densenet):
    save_two_networks("state_dict.", "state_dict_ema.")
    np.testing.assert_array_equal(load_model("model").network.bias, 2 * NETWORK.bias)
    np.testing.assert_array_equal(load_model("model", key="state_dict").network.bias, NETWORK.bias)


def test_several_networks_require_a_key(densenet):
    save_two_networks("student.", "teacher.")
    assert "--key" in densenet.error("summary model")
    assert "only under student, teacher" in densenet.error("summary model --key tutor")
    np.testing.assert_array_equal(load_model("model", key="teacher").network.bias, 2 * NETWORK.bias)


@pytest.mark.parametrize("outer_prefix", ["", "state_dict."])
def test_a_network_inside_a_larger_head_requires_a_key(densenet, outer_prefix):
    tensors = add_key_prefix("backbone.") | {
        "head.weight": create_normal_array(2, 4),
        "criterion.weight": create_normal_array(4),
    }
    save_file(add_key_prefix(outer_prefix, tensors), "model")
    outer_key_flag = "--key state_dict" if outer_prefix else ""
    message = densenet.error(f"convert model -o model.onnx {outer_key_flag}")
    assert f"{outer_prefix}head.weight" in message
    assert f"--key {outer_prefix}backbone" in message
    densenet.ok(f"convert model -o model.onnx --key {outer_prefix}backbone")


@pytest.mark.parametrize(
    "head",
    [{}, {"mlp.0.weight": create_normal_array(5, 12), "mlp.2.weight": create_normal_array(2, 5)}],
)
def test_a_network_without_a_classifier_serves_the_commands_that_need_none(densenet, head):
    save_file(FEATURE_TENSORS | head, "model")
    save_npz_dataset()
    np.save("images.npy", create_pixels(2, 40, 40, 3))
    x = create_normal_array(2, 32, 32, 3)
    logits = load_model("model").embed(x) @ NETWORK.head.kernel[0, 0] + NETWORK.bias
    np.testing.assert_allclose(logits, oracle.run_network(x, NETWORK), atol=1e-5)
    assert densenet.json("summary model")["classes"] == 0
    for command in [
        "predict model images.npy --embeddings embeddings.npy",
        "extract model --block all -o golden",
        "train data.npz --from model --freeze --epochs 1 -o run",
    ]:
        densenet.ok(f"{command} --size 32 {NORMALIZATION_FLAGS}")
    densenet.ok("compare golden/stages.npz golden")
    assert np.load("embeddings.npy").shape == (2, 12)
    for command in [
        "predict model images.npy",
        "eval model data.npz",
        "plot cam model images.npy -o cam.png",
    ]:
        assert "still serves" in densenet.error(f"{command} {NORMALIZATION_FLAGS}")

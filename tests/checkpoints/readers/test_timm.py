import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from densenet_cli import load_model
from tests.checkpoints.support import save_changed_tensors
from tests.support import create_normal_array, create_pixels

PRETRAINED_CONFIG = {
    "input_size": [3, 40, 40],
    "crop_pct": 0.8,
    "interpolation": "bicubic",
    "mean": [0.4, 0.5, 0.6],
    "std": [0.2, 0.2, 0.2],
}


def save_timm_model(pretrained_changes=(), tensor_changes=(), **config):
    config["pretrained_cfg"] = PRETRAINED_CONFIG | dict(pretrained_changes)
    Path("config.json").write_text(json.dumps(config))
    save_changed_tensors("model.safetensors", dict(tensor_changes))


def test_the_configuration_beside_the_weights_is_applied(densenet):
    save_timm_model(label_names=list("abcd"), global_pool="avg", model_args={"drop_rate": 0.1})
    preprocessing = load_model(".").preprocessing
    assert (preprocessing.size, preprocessing.resize) == ((40, 40), 50)
    assert preprocessing.interpolation == "bicubic"
    assert preprocessing.labels == tuple("abcd")


def test_names_a_non_square_size_and_grayscale_survive_conversion(densenet):
    save_timm_model(
        {"input_size": [3, 16, 30]},
        {"features.conv0.weight": create_normal_array(6, 1, 7, 7)},
        label_names={"1": "n1", "0": "n0", "3": "n3"},
        label_descriptions={"n1": "one"},
    )
    densenet.ok("convert . -o converted.safetensors")
    model = load_model("converted.safetensors")
    assert model.class_names == [("n0",), ("n1", "one"), ("2",), ("n3",)]
    image = Image.fromarray(create_pixels(31, 101))
    # timm resizes to cover 20×37, and rounds the other side, 65.2, to the nearest integer.
    crop = np.asarray(image.resize((65, 20), Image.BICUBIC))[2:18, 18:48]
    expected = (crop / 255 - 0.5) / 0.2
    np.testing.assert_allclose(model.preprocess(image)[0, ..., 0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"global_pool": "max"}, "global_pool is 'max'"),
        ({"model_args": {"global_pool": "avgmax"}}, "global_pool is 'avgmax'"),
        ({"model_args": {"act_layer": "silu"}}, "act_layer is 'silu'"),
        ({"model_args": {"unknown_option": 1}}, "unknown_option is 1"),
    ],
)
def test_unsupported_model_arguments_are_refused(densenet, config, message):
    save_timm_model(**config)
    assert message in densenet.error("summary .")

"""Keras's weights-only layouts, written with h5py. tests/peers reads files that Keras wrote."""

import hashlib
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from densenet_cli import load_model
from densenet_cli.checkpoints.readers import keras
from tests import oracle
from tests.checkpoints import support
from tests.support import create_normal_array

NETWORK = replace(support.NETWORK, eps=keras.KERAS_EPS)
INPUT = create_normal_array(2, 16, 16, 3)
VARIABLE_NAMES = {
    "conv2d": ["kernel"],
    "dense": ["kernel", "bias"],
    "batch_normalization": ["gamma", "beta", "moving_mean", "moving_variance"],
}


def list_layers():
    """Return the class and the arrays of NETWORK's layers, by keras.applications' names."""
    layers = {}
    for position, (kernel, norm) in NETWORK.convs.items():
        number = position.block + 2
        if position.part == "layer":
            layer_name = f"conv{number}_block{position.layer + 1}"
            norm_prefix = f"{layer_name}_{position.conv - 1}_"
            layers[f"{layer_name}_{position.conv}_conv"] = ("conv2d", [kernel])
            layers[f"{layer_name}_concat"] = ("concatenate", [])
        elif position.part == "stem":
            norm_prefix = "conv1/"
            layers["conv1/conv"] = ("conv2d", [kernel])
            layers["pool1"] = ("max_pooling2d", [])
        elif position.part == "transition":
            norm_prefix = f"pool{number}_"
            layers[f"pool{number}_conv"] = ("conv2d", [kernel])
            layers[f"pool{number}_pool"] = ("average_pooling2d", [])
        else:
            norm_prefix = ""
            layers["avg_pool"] = ("global_average_pooling2d", [])
            layers["fc1000"] = ("dense", [kernel[0, 0], NETWORK.bias])
        layers[f"{norm_prefix}bn"] = ("batch_normalization", norm)
        layers[f"{norm_prefix}relu"] = ("activation", [])
    return layers


def save_weights(keras_version, removed_names=(), added_layers=()):
    """Write model.h5. Keras 2 names a group after its layer, and Keras 3 after its class."""
    layers = {name: layer for name, layer in list_layers().items() if name not in removed_names}
    class_counts = Counter()
    with support.import_h5py().File("model.h5", "w") as file:
        for name, (class_name, arrays) in (layers | dict(added_layers)).items():
            suffix = f"_{class_counts[class_name]}" if class_counts[class_name] else ""
            class_counts[class_name] += 1
            if keras_version == 2:
                group = file.create_group(name)
                keys = [f"{name}/{variable}:0" for variable in VARIABLE_NAMES.get(class_name, ())]
            else:
                group = file.create_group(f"layers/{class_name}{suffix}/vars")
                keys = map(str, range(len(arrays)))
            group.update(dict(zip(keys, arrays, strict=True)))


def check_embeddings(model):
    logits = model.embed(INPUT) @ NETWORK.head.kernel[0, 0] + NETWORK.bias
    np.testing.assert_allclose(logits, oracle.run_network(INPUT, NETWORK), atol=1e-5)


each_keras_version = pytest.mark.parametrize("keras_version", [2, 3])


@each_keras_version
def test_weights_give_the_networks_logits(densenet, keras_version):
    save_weights(keras_version)
    expected = oracle.run_network(INPUT, NETWORK)
    np.testing.assert_allclose(load_model("model.h5")(INPUT), expected, atol=1e-5)


@each_keras_version
def test_an_unsupported_layer_is_refused_by_name(densenet, keras_version):
    save_weights(
        keras_version, ["avg_pool"], {"global_max_pooling2d": ("global_max_pooling2d", [])}
    )
    assert "has a layer global_max_pooling2d" in densenet.error("summary model.h5")


@each_keras_version
@pytest.mark.parametrize(
    ("removed_names", "message"),
    [
        (["relu"], "has 10 activation layers, but a DenseNet with its weights has 11"),
        (["relu", "fc1000"], "has 10 activation layers"),
        (["pool2_relu"], "has 10 activation layers"),
        (["pool2_pool"], "pool"),
    ],
)
def test_a_missing_layer_is_refused(densenet, keras_version, removed_names, message):
    save_weights(keras_version, removed_names)
    assert message in densenet.error("summary model.h5")


def test_an_official_download_gets_the_last_relu_that_its_groups_lack(densenet, monkeypatch):
    save_weights(2, ["relu"])
    digest = hashlib.md5(Path("model.h5").read_bytes()).hexdigest()
    monkeypatch.setattr(keras, "OFFICIAL_DOWNLOAD_MD5_DIGESTS", {digest})
    expected = oracle.run_network(INPUT, NETWORK)
    np.testing.assert_allclose(load_model("model.h5")(INPUT), expected, atol=1e-5)


@each_keras_version
@pytest.mark.parametrize("removed_names", [[], ["avg_pool"], ["avg_pool", "relu"]])
def test_weights_without_a_classifier_give_embeddings(densenet, keras_version, removed_names):
    save_weights(keras_version, ["fc1000", *removed_names])
    check_embeddings(load_model("model.h5"))
    assert densenet.json("summary model.h5")["classes"] == 0
    assert "has no classifier" in densenet.error("convert model.h5 -o model.onnx")


@each_keras_version
def test_weights_with_a_custom_head_give_embeddings(densenet, keras_version):
    head = {
        "dense": ("dense", [create_normal_array(12, 5), create_normal_array(5)]),
        "batch_normalization": ("batch_normalization", np.ones((4, 5), np.float32)),
        "activation": ("activation", []),
        "dense_1": ("dense", [create_normal_array(5, 2), create_normal_array(2)]),
    }
    save_weights(keras_version, ["fc1000"], head)
    check_embeddings(load_model("model.h5"))
    assert "make a head" in densenet.error("convert model.h5 -o model.onnx")


def test_a_bn_of_the_image_is_not_mistaken_for_part_of_the_head(densenet):
    save_weights(2, added_layers={"input_bn": ("batch_normalization", np.ones((4, 3), np.float32))})
    assert "a BN of the 3 image channels" in densenet.error("summary model.h5")


def test_a_small_file_that_expands_to_gigabytes_is_refused(densenet):
    with support.import_h5py().File("model.h5", "w") as file:
        file.create_dataset("layer/kernel", (30_000, 25_000), "f4", chunks=(1000, 1000))
    assert "the limit of 20 times" in densenet.error("summary model.h5")


@pytest.mark.parametrize(
    ("python_version", "message"),
    [((3, 14), "which is not installed"), ((3, 15), "h5py, which has no build for Python 3.15")],
)
def test_the_error_says_why_h5py_is_missing(densenet, monkeypatch, python_version, message):
    Path("model.h5").write_bytes(b"\x89HDF\r\n\x1a\n")
    monkeypatch.setitem(sys.modules, "h5py", None)
    monkeypatch.setattr(keras, "PYTHON_VERSION", python_version)
    assert message in densenet.error("summary model.h5")

"""The layers that a pickled module or a TorchScript archive describes are applied or refused."""

import re

import numpy as np
import pytest
import torch
from torch import nn

from densenet_cli import load_model
from tests.checkpoints.support import extract_torchscript_file
from tests.peers.module_variants import (
    INPUT,
    UNSUPPORTED_VARIANTS,
    Doubling,
    Network,
    create_customized_network,
    create_network,
    create_sequential,
    run_network,
)

each_form = pytest.mark.parametrize("form", ["zip", "legacy", "script", "trace"])


def save_variant(network, name, form):
    """Write model.pt. Current PyTorch cannot write TorchScript, so those files are stored."""
    if form in ("script", "trace"):
        extract_torchscript_file(f"{name}.{form}.pt", "model.pt")
    else:
        torch.save(network, "model.pt", _use_new_zipfile_serialization=form == "zip")


@each_form
def test_eps_the_activation_and_the_image_size_are_applied(densenet, form):
    network = create_customized_network()
    save_variant(network, "customized", form)
    model = load_model("model.pt")
    probabilities = 1 / (1 + np.exp(-model(INPUT)))
    np.testing.assert_allclose(probabilities, run_network(network), atol=1e-5)
    assert model.preprocessing.activation == "sigmoid"
    assert (model.preprocessing.size, model.preprocessing.resize) == ((32, 32), 32)


@each_form
@pytest.mark.parametrize("name", UNSUPPORTED_VARIANTS)
def test_an_unsupported_layer_or_setting_is_refused_by_name(densenet, form, name):
    changes, message = UNSUPPORTED_VARIANTS[name]
    save_variant(create_network(changes), name, form)
    assert re.search(message, densenet.error("summary model.pt"))


def test_a_transition_may_pool_before_its_convolution(densenet):
    transition = create_network().features.transition1
    reordered = create_sequential(
        norm=transition.norm, relu=transition.relu, pool=transition.pool, conv=transition.conv
    )
    network = create_network({"features.transition1": reordered})
    torch.save(network, "model.pt")
    np.testing.assert_allclose(load_model("model.pt")(INPUT), run_network(network), atol=1e-5)


def test_a_module_around_the_network_is_refused_unless_a_key_excludes_it(densenet):
    torch.save(create_sequential(scale=Doubling(), net=Network()), "model.pt")
    assert "scale (Doubling)" in densenet.error("summary model.pt")
    densenet.ok("summary model.pt --key net")


def test_a_loss_module_is_ignored_but_a_containers_own_tensor_is_refused(densenet):
    network = create_network({"criterion": nn.CrossEntropyLoss()})
    torch.save(network, "model.pt")
    densenet.ok("summary model.pt")
    network.register_buffer("mean", torch.ones(3))
    torch.save(network, "model.pt")
    assert "with its own mean" in densenet.error("summary model.pt")


def test_a_forward_hook_is_refused(densenet):
    network = create_network()
    network.features.conv0.register_forward_hook(print)
    torch.save(network, "model.pt")
    assert "features.conv0 (Conv2d, with a forward hook)" in densenet.error("summary model.pt")


@pytest.mark.parametrize("names", [["a", "", "c", "d"], np.array(["a", "", "c", "d"])])
def test_torchxrayvision_attributes_are_applied(densenet, names):
    attributes = {"pathologies": names, "apply_sigmoid": True, "input_resolution": 48}
    torch.save(create_network(attributes), "model.pt")
    np.save("input.npy", INPUT)
    report = densenet.json("predict model.pt input.npy --normalized")
    assert sorted(entry["label"] for entry in report["predictions"][0]["top"]) == ["a", "c", "d"]
    preprocessing = report["preprocessing"]
    assert preprocessing["activation"] == "sigmoid"
    assert (preprocessing["size"], preprocessing["resize"]) == ([48, 48], 48)

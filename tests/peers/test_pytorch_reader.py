"""Checkpoints as training scripts, the compiler, profilers and pruning leave them."""

import datetime
import zoneinfo

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

from densenet_cli import load_model
from tests.peers.module_variants import INPUT, create_network, run_network


def check_logits(network):
    np.testing.assert_allclose(load_model("model.pt")(INPUT), run_network(network), atol=1e-5)


@pytest.fixture(params=["module", "state dict"])
def save_network(request, densenet):
    """A function that writes model.pt in the test's directory, in each of two forms."""
    if request.param == "module":
        return lambda network: torch.save(network, "model.pt")
    return lambda network: torch.save(network.state_dict(), "model.pt")


def test_a_compiled_network_opens(save_network):
    network = create_network()
    save_network(torch.compile(network, backend="eager"))
    check_logits(network)


def test_a_network_with_a_compiled_submodule_opens(save_network):
    network = create_network()
    network.features.denseblock1 = torch.compile(network.features.denseblock1, backend="eager")
    save_network(network)
    check_logits(create_network())


def test_a_network_saved_after_a_compiled_call_opens(save_network):
    network = create_network()
    # The call sets attributes on the tensors, which are then pickled in another form.
    run_network(torch.compile(network, backend="eager"))
    save_network(network)
    check_logits(network)


def test_a_profiled_network_opens(save_network):
    network = create_network()
    for module in network.modules():
        # This is what thop.profile does.
        module.register_buffer("total_ops", torch.zeros(1, dtype=torch.float64))
        module.register_buffer("total_params", torch.zeros(1, dtype=torch.float64))
    save_network(network)
    check_logits(network)


def test_a_pruned_network_opens(save_network):
    network = create_network()
    for module in network.modules():
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d | nn.Linear):
            prune.l1_unstructured(module, "weight", 0.3)
    prune.l1_unstructured(network.classifier, "bias", 0.5)
    # Like an optimizer step, this leaves the module's cached `weight` stale.
    network.classifier.weight_orig.data *= 2
    save_network(network)
    check_logits(network)


@pytest.mark.parametrize(
    "reparametrize",
    [parametrizations.weight_norm, parametrizations.spectral_norm, nn.utils.spectral_norm],
)
def test_a_reparametrized_kernel_is_refused_by_name(densenet, reparametrize):
    network = create_network()
    reparametrize(network.features.conv0)
    torch.save(network.state_dict(), "model.pt")
    assert "kernel of features.conv0 is reparametrized" in densenet.error("summary model.pt")


class Settings:
    class Nested:
        pass


class TimeZone:
    def __reduce__(self):
        """Pickle as a ZoneInfo does. A real one would need a time zone database."""
        return zoneinfo.ZoneInfo._unpickle, ("UTC", 1)


@pytest.mark.parametrize("write_checksums", [True, False])
def test_arbitrary_objects_beside_the_weights_are_ignored(densenet, write_checksums):
    network = create_network()
    contents = {
        "settings": Settings.Nested(),
        "zone": TimeZone(),
        "time": datetime.datetime.now(),
        "model": network.state_dict(),
    }
    torch.serialization.set_crc32_options(write_checksums)
    try:
        torch.save(contents, "model.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    check_logits(network)


def test_a_view_that_expands_one_value_to_gigabytes_is_refused(densenet):
    view = torch.ones(1).expand(10**8, 7)
    torch.save(create_network().state_dict() | {"classifier.weight": view}, "model.pt")
    assert "the limit of 20 times" in densenet.error("summary model.pt")

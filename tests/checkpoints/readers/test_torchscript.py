"""TorchScript files that PyTorch 2.13 wrote. tests/peers checks each unsupported layer too."""

import numpy as np
import pytest

from densenet_cli import load_model
from tests.checkpoints.support import extract_torchscript_file
from tests.support import create_normal_array

pytestmark = pytest.mark.parametrize("form", ["script", "trace"])


def test_the_output_equals_pytorchs(tmp_path, form):
    extract_torchscript_file(f"customized.{form}.pt", tmp_path / "model.pt")
    extract_torchscript_file("customized.output.npy", tmp_path / "expected.npy")
    model = load_model(tmp_path / "model.pt")
    probabilities = 1 / (1 + np.exp(-model(create_normal_array(2, 32, 32, 3))))
    np.testing.assert_allclose(probabilities, np.load(tmp_path / "expected.npy"), atol=1e-6)
    assert (model.network.eps, model.preprocessing.activation) == (0.1, "sigmoid")


def test_a_layer_that_concatenates_its_activated_input_is_refused(densenet, form):
    extract_torchscript_file(f"activated_input.{form}.pt", "model.pt")
    message = densenet.error("summary model.pt")
    assert "concatenates the output of features.denseblock1.denselayer2.norm1" in message

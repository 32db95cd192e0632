"""Exported graphs under ONNX's reference evaluator. tests/peers runs them in real runtimes."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from densenet_cli import load_model
from densenet_cli.model.block_weights import build_plain_block
from densenet_cli.reference.block import compute_dense_block
from tests.support import NETWORKS, create_kernels, create_normal_array, save_model


@pytest.mark.parametrize("name", NETWORKS)
def test_an_exported_network_gives_the_models_logits(densenet, name):
    save_model("model", NETWORKS[name])
    densenet.ok("convert model -o out.onnx")
    x = create_normal_array(2, 8, 8, 3)
    (logits,) = ReferenceEvaluator("out.onnx").run(None, {"input": x})
    np.testing.assert_allclose(logits, load_model("model")(x), atol=2e-5)


def test_an_exported_block_gives_the_references_output(densenet):
    x = create_normal_array(1, 5, 6, 3)
    kernels = create_kernels(3, 2, 2, (2, 3))
    np.savez("kernels.npz", *kernels)
    densenet.ok("convert kernels.npz -o out.onnx")
    (actual,) = ReferenceEvaluator("out.onnx").run(None, {"input": x})
    expected = compute_dense_block(x, build_plain_block(kernels))
    np.testing.assert_allclose(actual, expected, atol=1e-5)

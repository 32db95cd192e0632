"""Exported graphs in ONNX Runtime and OpenVINO."""

import numpy as np
import onnx
import pytest

from benchmarks.peers import create_onnx_runtime_runner, create_openvino_runner
from densenet_cli import DenseBlock, load_model
from densenet_cli.data.block_files.kernels import serialize_block
from densenet_cli.model.block_weights import build_plain_block
from tests.support import (
    NETWORKS,
    create_kernels,
    create_normal_array,
    create_parameters,
    save_model,
)

BLOCKS = {
    "plain": build_plain_block(create_kernels(6, 3, 4)),
    "even kernel": build_plain_block(create_kernels(6, 3, 2, (2, 5))),
    "bn": create_parameters(NETWORKS["plain"]).network.get_block(0),
    "bottleneck": create_parameters(NETWORKS["bc"]).network.get_block(0),
}


def check_exported_graph(compute_expected, channel_count, layout="nhwc"):
    """Check that out.onnx is valid, and that it agrees with `compute_expected` at two sizes."""
    onnx.checker.check_model("out.onnx", full_check=True)
    run_graph = create_onnx_runtime_runner("out.onnx", 1)
    for batch_shape in [(1, 32, 32), (3, 21, 38)]:
        x = create_normal_array(*batch_shape, channel_count)
        actual = run_graph(x.transpose(0, 3, 1, 2).copy() if layout == "nchw" else x)
        np.testing.assert_allclose(actual, compute_expected(x), atol=2e-5)


@pytest.mark.parametrize("name", BLOCKS)
def test_an_exported_block_gives_our_output(densenet, name):
    np.savez("kernels.npz", **serialize_block(BLOCKS[name]))
    densenet.ok("convert kernels.npz -o out.onnx")
    check_exported_graph(DenseBlock(BLOCKS[name]), 6)
    assert ".onnx only" in densenet.error("convert kernels.npz -o out.safetensors")


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("layout", ["nhwc", "nchw"])
def test_an_exported_network_gives_our_logits(densenet, name, layout):
    save_model("model", NETWORKS[name])
    densenet.ok(f"convert model -o out.onnx --layout {layout}")
    check_exported_graph(load_model("model"), 3, layout)


@pytest.mark.parametrize("create_runner", [create_onnx_runtime_runner, create_openvino_runner])
def test_a_runtimes_output_passes_compare(densenet, create_runner):
    densenet.ok("generate --c0 24 --k 12 --layers 16 --size 16 --batch 4 -o golden")
    densenet.ok("convert golden/kernels.npz -o out.onnx")
    np.save("actual.npy", create_runner("out.onnx", 1)(np.load("golden/input.npz")["input"]))
    report = densenet.json("compare actual.npy golden/expected.npy --kernels golden/kernels.npz")
    assert report["match"]

"""Golden files checked against Icarus Verilog, ONNX Runtime and PyTorch."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from benchmarks.correct_implementations import run_pytorch
from densenet_cli.data.block_files.pairs import load_block, open_input_and_block
from densenet_cli.verification.integer_sums import compute_integer_sums
from tests.support import run_shell

# One 1×1 int8 layer on 20 pixels, from 3 channels to 2.
INT8_TESTBENCH = """module bench;
  reg signed [7:0] in [0:59], weights [0:5], out [0:99];
  reg signed [31:0] requant [0:3];
  reg signed [63:0] y;
  integer p, o, c;
  initial begin
    $readmemh("g/input.hex", in);
    $readmemh("g/kernels.hex", weights);
    $readmemh("g/requant.hex", requant);
    for (p = 0; p < 20; p = p + 1) for (o = 0; o < 2; o = o + 1) begin
      y = 0;
      for (c = 0; c < 3; c = c + 1) begin
        out[5 * p + c] = in[3 * p + c];
        if (in[3 * p + c] > 0) y = y + in[3 * p + c] * weights[2 * c + o];
      end
      y = (y * requant[o] + (64'sd1 <<< (requant[2 + o] - 1))) >>> requant[2 + o];
      out[5 * p + 3 + o] = y > 127 ? 127 : y < -128 ? -128 : y;
    end
    $writememh("out.hex", out);
  end
endmodule
"""
COPY_TESTBENCH = """module bench;
  reg [{top_bit}:0] out [0:99];
  initial begin $readmemh("g/expected.hex", out); $writememh("out.hex", out); end
endmodule
"""


@pytest.mark.parametrize(
    ("dtype", "testbench"),
    [
        ("int8", INT8_TESTBENCH),
        ("float32", COPY_TESTBENCH.format(top_bit=31)),
        ("bfloat16", COPY_TESTBENCH.format(top_bit=15)),
    ],
    ids=["int8", "float32", "bfloat16"],
)
def test_icarus_verilog_reads_and_writes_hex_files(densenet, dtype, testbench):
    densenet.ok(
        f"generate --c0 3 --k 2 --layers 1 --kernel 1 --size 4x5 --dtype {dtype} --format hex -o g"
    )
    Path("bench.v").write_text(testbench)
    result = run_shell("iverilog -o bench bench.v && vvp bench")
    assert result.returncode == 0 and b"ERROR" not in result.stdout, result
    densenet.ok("compare out.hex g")


def run_onnx_convolution(operator, output_type, x, *constants):
    """Run one padded ONNX `operator` on the int8 NHWC `x`."""
    names = [f"constant{index}" for index in range(len(constants))]
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", *names], ["y"], pads=[1] * 4)],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.INT8, None)],
        [helper.make_tensor_value_info("y", output_type, None)],
        list(map(numpy_helper.from_array, map(np.array, constants), names)),
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(None, {"x": x.transpose(0, 3, 1, 2).copy()})[0].transpose(0, 2, 3, 1)


def test_int8_against_onnx_runtime(densenet):
    densenet.ok("generate --c0 24 --k 12 --layers 16 --size 16 --batch 2 --dtype int8 -o g")
    expected = np.load("g/expected.npy")
    block = load_block("g/kernels.npz", "nhwc")
    zero_point = np.int8(0)
    identity_quantization = (np.float32(1), zero_point)
    for layer_index, (conv,) in enumerate(block.layers):
        output_slice = block.shape.get_output_slice(layer_index)
        oihw = conv.kernel.transpose(3, 2, 0, 1)
        x = np.maximum(expected[..., : output_slice.start], 0)
        sums = run_onnx_convolution("ConvInteger", TensorProto.INT32, x, oihw)
        np.testing.assert_array_equal(sums, compute_integer_sums(x, conv.kernel))
        scales = block.requantization[layer_index].scale.astype(np.float32)
        constants = (*identity_quantization, oihw, scales, zero_point, *identity_quantization)
        actual = run_onnx_convolution("QLinearConv", TensorProto.INT8, x, *constants)
        assert np.abs(actual.astype(int) - expected[..., output_slice]).max() <= 1


@pytest.mark.parametrize("flags", ["", "--bn", "--bottleneck"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_pytorch_passes_on_half_precision_vectors(densenet, dtype, flags):
    densenet.ok(f"generate --c0 24 --k 12 --layers 16 --size 16 --dtype {dtype} {flags} -o g")
    with open_input_and_block("g/input.npz", "g/kernels.npz", None, "nhwc") as (batch, block):
        x = batch.array.load().astype(np.float32)
    np.save("out.npy", run_pytorch(getattr(torch, dtype), x, block.astype(x.dtype)))
    assert densenet.json("compare out.npy g")["precision"] == dtype

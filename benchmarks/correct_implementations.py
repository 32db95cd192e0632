"""Correct implementations of a dense block, whose outputs `densenet compare` must accept.

Each is a function from an NHWC input and a `Block` to the output. Some write files into the
current directory.
"""

import ctypes
import subprocess
import tempfile
from functools import cache, partial

import numpy as np
import torch
from torch.nn import functional

from benchmarks import peers
from benchmarks.implementations import LayerImplementation, convolve_winograd, run_block
from densenet_cli.checkpoints.onnx_export import export_block

ONNX_FILE = "block.onnx"
NAIVE_C_SOURCE = """
void convolve(float *x, float *w, float *out, int N, int H, int W, int C, int KH, int KW, int K) {
    for (int n = 0; n < N; n++) for (int y = 0; y + KH <= H; y++) for (int z = 0; z + KW <= W; z++)
        for (int o = 0; o < K; o++) {
            float sum = 0;
            for (int i = 0; i < KH; i++) for (int j = 0; j < KW; j++) for (int c = 0; c < C; c++)
                sum += x[((n * H + y + i) * W + z + j) * C + c] * w[((i * KW + j) * C + c) * K + o];
            *out++ = sum;
        }
}
"""


def run_pytorch(dtype, x, block):
    """Compute `block` with all its tensors in the torch `dtype`, and return float32."""

    def create_tensor(array):
        return torch.tensor(array).to(dtype)

    features = create_tensor(x).permute(0, 3, 1, 2)
    for layer in block.layers:
        y = features
        for kernel, norm in layer:
            if norm:
                weight, bias, mean, variance = map(create_tensor, norm)
                y = functional.batch_norm(y, mean, variance, weight, bias, eps=block.eps)
            oihw_kernel = create_tensor(kernel).permute(3, 2, 0, 1)
            y = functional.conv2d(y.relu(), oihw_kernel, padding="same")
        features = torch.cat([features, y], 1)
    return features.permute(0, 2, 3, 1).float().numpy()


def run_onnx_runtime(x, block):
    export_block(ONNX_FILE, block, "nhwc")
    return peers.create_onnx_runtime_runner(ONNX_FILE, thread_count=2)(x)


def run_openvino(x, block):
    """Use OpenVINO's default precision, which is bfloat16 on processors that support it."""
    export_block(ONNX_FILE, block, "nhwc")
    return peers.openvino.Core().compile_model(ONNX_FILE, "CPU")(x)[0]


def get_openvino_precision():
    hint = peers.openvino.Core().get_property("CPU", "INFERENCE_PRECISION_HINT")
    return {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}[hint.get_type_name()]


@cache
def compile_naive_c():
    with tempfile.TemporaryDirectory() as directory:
        library_path = f"{directory}/naive.so"
        command = ["cc", "-O2", "-shared", "-fPIC", "-xc", "-", "-o", library_path]
        subprocess.run(command, input=NAIVE_C_SOURCE.encode(), check=True)
        return ctypes.CDLL(library_path)


def convolve_naive_c(padded, kernel):
    batch_size, height, width, _ = padded.shape
    kh, kw, _, k = kernel.shape
    padded = np.ascontiguousarray(padded, np.float32)
    kernel = np.ascontiguousarray(kernel, np.float32)
    output = np.empty((batch_size, height - kh + 1, width - kw + 1, k), np.float32)
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in (padded, kernel, output)]
    compile_naive_c().convolve(*pointers, *padded.shape, kh, kw, k)
    return output


def create_emulation(precision="float32", **settings):
    """Return the NumPy block with these `LayerImplementation` fields, and its precision."""
    implementation = LayerImplementation(precision, **settings)
    return partial(run_block, implementation=implementation), precision


#: Each implementation with the value of `--precision` that describes it, by name.
CORRECT_IMPLEMENTATIONS = {
    "PyTorch float32": (partial(run_pytorch, torch.float32), "float32"),
    "PyTorch float16": (partial(run_pytorch, torch.float16), "float16"),
    "PyTorch bfloat16": (partial(run_pytorch, torch.bfloat16), "bfloat16"),
    "ONNX Runtime": (run_onnx_runtime, "float32"),
    "OpenVINO": (run_openvino, get_openvino_precision()),
    "naive C": create_emulation(convolve=convolve_naive_c),
    "Winograd": create_emulation(convolve=convolve_winograd),
    "TF32": create_emulation("tf32"),
    "TF32 by truncation": create_emulation("tf32", truncate=True),
    "bfloat16 by truncation": create_emulation("bfloat16", truncate=True),
}

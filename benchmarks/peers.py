"""OpenVINO, ONNX Runtime and PyTorch as runners: functions from an NHWC array to an array."""

import os
import tempfile
import warnings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime
import openvino
import torch

from benchmarks.torch_models import MEMORY_FORMATS


def export_onnx(module, x, path):
    """Export `module` with PyTorch at the fixed shape of `x`, which the runtimes optimize best."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            module.eval(), (torch.from_numpy(x),), path, input_names=["x"], dynamo=False
        )
    return str(path)


def create_pytorch_runner(module, thread_count):
    torch.set_num_threads(thread_count)
    module.eval()

    def run_module(x):
        with torch.inference_mode():
            return module(torch.from_numpy(x)).numpy()

    return run_module


def create_onnx_runtime_runner(path, thread_count):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    input_name = session.get_inputs()[0].name
    return lambda x: session.run(None, {input_name: x})[0]


def create_openvino_runner(path, thread_count):
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": thread_count}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    # Sharing the arrays saves two copies, but each call then overwrites the previous output.
    return lambda x: request.infer([x], share_inputs=True, share_outputs=True)[0]


def create_pytorch_runners(build_module, thread_count):
    """Return a runner of `build_module(memory_format)` for each memory format, by name."""
    return {
        name: create_pytorch_runner(build_module(memory_format), thread_count)
        for name, memory_format in MEMORY_FORMATS.items()
    }


def create_peer_runners(build_module, x, thread_count):
    """Return every peer's runner of `build_module(memory_format)` for inputs shaped like `x`."""
    with tempfile.TemporaryDirectory() as directory:
        path = export_onnx(build_module(torch.contiguous_format), x, f"{directory}/peer.onnx")
        runtime_runners = {
            "ONNX Runtime": create_onnx_runtime_runner(path, thread_count),
            "OpenVINO": create_openvino_runner(path, thread_count),
        }
    return create_pytorch_runners(build_module, thread_count) | runtime_runners

"""Compile the kernels of several jobs for one GPU architecture, without a GPU.

Usage: python -m tests.backends.cuda.compile_kernels CAPABILITY. It prints a line of JSON for each
compiled kernel. It is a program of its own because the other tests set TRITON_INTERPRET.
"""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from densenet_cli.backends.cuda.backend import CudaBackend
from densenet_cli.backends.cuda.device import Device
from densenet_cli.backends.cuda.launches import LaunchSequence
from tests.backends.conformance.cases import NORMALIZATION, BlockCase, NetworkCase
from tests.backends.conformance.training import CONFIG, create_batch, create_data, create_state
from tests.support import create_pixels

#: The smallest limit of the supported GPUs, which is that of capabilities 8.6 and 8.9.
MAX_SHARED_BYTES = 99 << 10
NETWORK = NetworkCase(
    image_count=2, height=32, width=32, stem="imagenet", c0=64, k=32, layer_counts=(1, 1)
)


def run_jobs(backend, with_options):
    """Run a block, a network and a training step. `with_options` selects the rarer paths."""
    case = replace(NETWORK, bottleneck=not with_options)
    data = create_data(case)
    if with_options:
        data = data._replace(labels=create_pixels(case.image_count, case.class_count) % 2)
    else:
        data = data._replace(images=create_pixels(*data.images.shape), normalization=NORMALIZATION)
    config = CONFIG._replace(dropout=0.2 if with_options else 0.0)
    session = backend.create_session(create_state(case), config, data)
    session.run_step(create_batch([0, 1]))
    session.create_executor().compute_outputs(data.images, [])
    block_case = BlockCase(kernel_size=(2, 7) if with_options else (5, 5), layer_count=1)
    executor = backend.compile_block(block_case.create_block())
    executor.compute_on_device(torch.from_numpy(block_case.create_input()))


def compile_sequence(sequence):
    sequence.compile_kernels()
    for launch in sequence.launches:
        metadata = launch.compile().metadata
        print(json.dumps({"name": metadata.name, "shared_bytes": metadata.shared}))


def use_offline_driver(capability):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)


def main():
    capability = int(sys.argv[1])
    use_offline_driver(capability)
    for precision, with_options in [("bfloat16", False), ("float32", True)]:
        host = torch.device("cpu")
        device = Device(0, precision, host, 2, divmod(capability, 10), MAX_SHARED_BYTES)
        with mock.patch.object(LaunchSequence, "run", compile_sequence):
            run_jobs(CudaBackend(device), with_options)


if __name__ == "__main__":
    main()

"""Check results, then time the CUDA backend beside PyTorch. docs/gpu.md describes the method."""

import argparse
import os
import secrets
import sys
import tempfile
from concurrent.futures import wait
from functools import partial

import torch
import triton

from benchmarks.cases import CASES, REPOSITORY_DIRECTORY, generate_random_cases
from benchmarks.gpu import commands, kernels
from benchmarks.gpu.workers import start_measurement, start_worker
from benchmarks.gpu.workloads import WORKLOADS

SECTIONS = ("training", "inference", "blocks", "random", "commands")
INFERENCE_CASES = [("DenseNet-BC-100-12", 256), ("DenseNet-121", 64), ("DenseNet-121", 1)]
RANDOM_CASE_COUNT = 20
RANDOM_WORKER_COUNT = 4


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--sections", nargs="+", choices=SECTIONS, default=SECTIONS, help="by default all"
    )
    parser.add_argument(
        "--seed", type=int, default=secrets.randbelow(10**6), help="the seed of the random shapes"
    )
    parser.add_argument(
        "--pause",
        action="store_true",
        help="wait for a line on standard input before timing, so that the GPU can do other work "
        "while PyTorch compiles",
    )
    return parser.parse_args()


def list_tasks(seed, directory):
    """Return each section's preparation functions. Each function runs in a process of its own."""
    fixed_cases = {f"Block {name}: {case}": case for name, case in CASES.items()}
    random_cases = generate_random_cases(seed, RANDOM_CASE_COUNT)
    random_groups = [
        {f"Random block: {case}": case for case in random_cases[start::RANDOM_WORKER_COUNT]}
        for start in range(RANDOM_WORKER_COUNT)
    ]
    return {
        "training": [partial(kernels.prepare_training, name) for name in WORKLOADS],
        "inference": [partial(kernels.prepare_inference, *case) for case in INFERENCE_CASES],
        "blocks": [partial(kernels.prepare_blocks, fixed_cases)],
        "random": [partial(kernels.prepare_blocks, group) for group in random_groups],
        "commands": [partial(commands.prepare_commands, directory)],
    }


def print_section(section, workers):
    """Time one section's prepared workers in turn, and return the number that failed."""
    rows = []
    failure_count = 0
    for worker, preparation in workers:
        measurement = preparation if preparation.exception() else start_measurement(worker)
        if measurement.exception():
            failure_count += 1
        else:
            rows += measurement.result()
    if section == "random" and rows:
        rows += kernels.summarize_ratios("random blocks", rows)
    print(*rows, sep="\n", flush=True)
    return failure_count


def main():
    arguments = parse_arguments()
    os.environ["PYTHONPATH"] = str(REPOSITORY_DIRECTORY)
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, seed {arguments.seed}")
    print(f"torch {torch.__version__}, triton {triton.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        tasks = list_tasks(arguments.seed, directory)
        # Compilation takes minutes, so all tasks do it at once. Timing starts when all are idle.
        workers = {name: list(map(start_worker, tasks[name])) for name in arguments.sections}
        wait([future for section in workers.values() for _, future in section])
        if arguments.pause:
            print("Compiled. Press Enter to start timing.", file=sys.stderr, flush=True)
            sys.stdin.readline()
        print("\n| Work | densenet | Peer, or baseline | Ratio |\n|---|--:|---|--:|")
        failure_count = sum(print_section(*section) for section in workers.items())
    sys.exit(1 if failure_count else 0)


if __name__ == "__main__":
    main()

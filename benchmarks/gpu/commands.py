"""Whole processes on the GPU, with their start-up and their transfers."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.cases import CASES, Case
from benchmarks.gpu.kernels import measure_functions, start_session
from benchmarks.gpu.workloads import BATCH_SIZE, WORKLOADS, create_batch
from benchmarks.timing import DENSENET, ResultRow, format_duration

RECIPES = {
    "DenseNet-40-12": "densenet-40-12-c10+",
    "DenseNet-BC-100-12": "densenet-bc-100-12-c10+",
}
TRAIN_IMAGE_COUNT = 50_000
TEST_IMAGE_COUNT = 10_000
EPOCH_COUNT = 4
RUN_CASES = (CASES["A"], Case(256, 32, 32, 256, 48, 24))

#: It runs the command line in its arguments, and exits when the first step has finished.
FIRST_STEP_SCRIPT = """
import os
from densenet_cli.cli.app import main
from densenet_cli.training.loop import Trainer
run_step = Trainer.run_step
Trainer.run_step = lambda trainer: (run_step(trainer), os._exit(0))
main()
"""


def run_process(arguments, script=None, **variables):
    """Run `densenet ARGUMENTS`, and return its seconds and its standard output."""
    program = ["-c", script] if script else ["-m", "densenet_cli"]
    start_time = time.perf_counter()
    result = subprocess.run(
        [sys.executable, *program, *map(str, arguments)],
        check=True,
        stdout=subprocess.PIPE,
        env=os.environ | variables,
    )
    return time.perf_counter() - start_time, result.stdout


def write_dataset(path):
    """Write random images and labels, as many as CIFAR-10 has."""
    data = WORKLOADS["DenseNet-40-12"].create_data(TRAIN_IMAGE_COUNT + TEST_IMAGE_COUNT)
    x_train, x_test = np.split(data.images, [TRAIN_IMAGE_COUNT])
    y_train, y_test = np.split(data.labels, [TRAIN_IMAGE_COUNT])
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)


def list_train_arguments(directory, name, output_name, epoch_count=EPOCH_COUNT):
    arguments = ["train", directory / "data.npz", "--recipe", RECIPES[name], "--device", "cuda"]
    return [*arguments, "--epochs", epoch_count, "--json", "-q", "-o", directory / output_name]


def measure_epoch(directory, name, session):
    batch = create_batch(augment=True)
    step_seconds = measure_functions({DENSENET: lambda: session.run_step(batch)})[DENSENET]
    steps_seconds = step_seconds * TRAIN_IMAGE_COUNT / BATCH_SIZE
    _, report = run_process(list_train_arguments(directory, name, f"timed {name}"))
    # The first epoch also loads the kernels, and has no earlier epoch's files to write.
    epoch_seconds = statistics.median(row["seconds"] for row in json.loads(report)["history"][1:])
    return ResultRow(
        f"Epoch of `train` over its steps alone, {name}",
        epoch_seconds / steps_seconds,
        format_duration(epoch_seconds),
        f"{format_duration(steps_seconds)}, the steps",
    )


def measure_first_step(directory):
    name = "DenseNet-BC-100-12"
    cold_seconds, warm_seconds = (
        run_process(
            list_train_arguments(directory, name, output_name),
            FIRST_STEP_SCRIPT,
            TRITON_CACHE_DIR=str(directory / "kernel cache"),
        )[0]
        for output_name in ("cold", "warm")
    )
    return ResultRow(
        f"From `train` to the end of its first step, {name}",
        cold_seconds / warm_seconds,
        f"{format_duration(warm_seconds)}, warm cache",
        f"{format_duration(cold_seconds)}, cold cache",
    )


def compare_devices(label, arguments):
    gpu_seconds, _ = run_process([*arguments, "--device", "cuda"])
    cpu_seconds, _ = run_process(arguments)
    cpu_cost = f"{format_duration(cpu_seconds)}, `--device cpu`"
    return ResultRow(label, cpu_seconds / gpu_seconds, format_duration(gpu_seconds), cpu_cost)


def prepare_commands(directory):
    directory = Path(directory)
    write_dataset(directory / "data.npz")
    sessions = {name: start_session(WORKLOADS[name]) for name in RECIPES}
    for name in RECIPES:
        run_process(list_train_arguments(directory, name, name, epoch_count=1))
    model = directory / "DenseNet-BC-100-12"
    eval_label = f"`eval`, DenseNet-BC-100-12, {TEST_IMAGE_COUNT:,} images"
    commands = {eval_label: ["eval", model, directory / "data.npz", "-q"]}
    for index, case in enumerate(RUN_CASES):
        x, kernels = case.generate_arrays()
        paths = [directory / f"input{index}.npy", directory / f"kernels{index}.npz"]
        np.save(paths[0], x)
        np.savez(paths[1], *kernels)
        label = f"`run`, {case} ({case.flop_count / 1e9:,.0f} GFLOP)"
        commands[label] = ["run", *paths, "-o", directory / "output.npy", "-q"]
    for arguments in commands.values():
        run_process([*arguments, "--device", "cuda"])  # This fills the kernel cache.

    def measure():
        rows = [measure_epoch(directory, name, session) for name, session in sessions.items()]
        rows.append(measure_first_step(directory))
        return rows + [compare_devices(*command) for command in commands.items()]

    return measure

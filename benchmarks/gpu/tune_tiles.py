"""Time candidate tile sizes on this GPU, and print the tables of `backends/cuda/tuning.py`.

Each candidate is applied to every convolution of the benchmark's networks and blocks. A table's
entry is the candidate with the least total time over the layers that the entry serves.
"""

from collections import defaultdict
from unittest import mock

import torch

from benchmarks.cases import CASES
from benchmarks.gpu.kernels import time_calls
from benchmarks.gpu.workloads import BATCH_SIZE, STEP_CONFIG, WORKLOADS, create_batch
from densenet_cli.backends.cuda import tuning
from densenet_cli.backends.cuda.backend import CudaBackend
from densenet_cli.backends.cuda.device import open_device
from densenet_cli.backends.cuda.launches import LaunchSequence
from densenet_cli.model.block_weights import build_plain_block

#: For each table, the kernel that it tunes and the candidates for its entries.
CANDIDATES = {
    "BFLOAT16_FORWARD_TILES": (
        "convolve",
        [
            (64, 64, 128, 4, 3),
            (128, 64, 128, 8, 3),
            (128, 32, 128, 4, 3),
            (64, 128, 64, 4, 3),
            (128, 64, 64, 4, 2),
            (64, 64, 32, 4, 2),
            (64, 32, 64, 2, 3),
        ],
    ),
    "BFLOAT16_BACKWARD_TILES": (
        "convolve_backward",
        [
            (64, 64, 160, 2, 4, 2, True),
            (64, 64, 160, 1, 4, 3, True),
            (32, 64, 160, 2, 4, 3, True),
            (64, 128, 160, 1, 8, 2, True),
            (64, 64, 160, 2, 4, 2, False),
            (32, 64, 288, 2, 4, 2, True),
        ],
    ),
    "FLOAT32_FORWARD_TILES": (
        "convolve",
        [(64, 32, 32, 4, 2), (128, 32, 32, 8, 3), (128, 16, 32, 4, 3), (128, 32, 16, 4, 2)],
    ),
}
NETWORK_NAMES = ("DenseNet-40-12", "DenseNet-BC-100-12", "DenseNet-121")
# Their time depends on the number of tiles of the convolution before them.
REDUCTION_KERNELS = ("compute_scale_shift", "reduce_gradients")
REPLAY_COUNT = 5


def record_training_steps(device):
    for name in NETWORK_NAMES:
        workload = WORKLOADS[name]
        data = workload.create_data()
        session = CudaBackend(device).create_session(workload.create_state(), STEP_CONFIG, data)
        session.run_step(create_batch(learning_rate=0.0))
        yield session.prepare_step(BATCH_SIZE)[1].launches


def record_blocks(device):
    for case in CASES.values():
        x, kernels = case.generate_arrays()
        executor = CudaBackend(device).compile_block(build_plain_block(kernels))
        executor.compute_on_device(torch.from_numpy(x))
        yield executor.get_sequence(x.shape[:3], torch.float32)[0].launches


def group_launches(launches, kernel_name):
    """Return the launches of `kernel_name`, with their reductions, by table entry."""
    groups = defaultdict(list)
    for launch, following in zip(launches, [*launches[1:], None], strict=True):
        if launch.kernel.__name__ != kernel_name:
            continue
        group = groups[tuning.get_size_index(launch.arguments["pixel_count"])]
        group.append(launch)
        if following and following.kernel.__name__ in REDUCTION_KERNELS:
            group.append(following)
    return groups


def time_launches(device, launches):
    sequence = LaunchSequence(device, launches)
    sequence.run()
    return time_calls(sequence.run, REPLAY_COUNT)


def tune_table(table_name):
    """Return the table with the fastest candidate in each entry that some layer uses."""
    kernel_name, candidates = CANDIDATES[table_name]
    is_half = table_name.startswith("BFLOAT16")
    device = open_device(0, "bfloat16" if is_half else "float32")
    record_jobs = record_training_steps if is_half else record_blocks
    table = getattr(tuning, table_name)
    seconds = defaultdict(lambda: defaultdict(float))
    for candidate in candidates:
        uniform_table = [candidate] * len(table)
        with mock.patch.object(tuning, table_name, uniform_table):
            for launches in record_jobs(device):
                for size_index, group in group_launches(launches, kernel_name).items():
                    seconds[size_index][candidate] += time_launches(device, group)
    tuned_table = list(table)
    for size_index, candidate_seconds in seconds.items():
        tuned_table[size_index] = min(candidate_seconds, key=candidate_seconds.get)
    return tuned_table


def main():
    for table_name in CANDIDATES:
        print(f"{table_name} = {tune_table(table_name)}", flush=True)


if __name__ == "__main__":
    main()

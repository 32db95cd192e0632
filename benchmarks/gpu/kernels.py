"""Training steps, inference and blocks on data that is already on the GPU, beside PyTorch.

Each `prepare_` function compiles both sides and checks that they agree. It returns a function
that times them and returns the table's rows.
"""

import statistics

import numpy as np
import torch

from benchmarks.gpu import peers
from benchmarks.gpu.workloads import STEP_CONFIG, WORKLOADS, create_batch
from benchmarks.timing import (
    DENSENET,
    ResultRow,
    build_memory_row,
    build_time_row,
    check_output,
)
from benchmarks.torch_models import MEMORY_FORMATS
from densenet_cli.backends.selection import create_backend
from densenet_cli.model.block_weights import build_plain_block
from densenet_cli.model.lowering import LOGITS

PEER = "PyTorch"
ROUND_COUNT = 5
ROUND_SECONDS = 0.05
# Each side rounds to bfloat16 in every layer, in its own order.
BFLOAT16_TOLERANCE = 0.05
FLOAT32_TOLERANCE = 1e-5


def time_calls(function, call_count):
    """Return the GPU's seconds for each of `call_count` calls in a row."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    function()
    start.record()
    for _ in range(call_count):
        function()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000 / call_count


def measure_functions(functions):
    """Return the median seconds of each of `functions`, timed in alternation."""
    call_counts = {
        name: max(3, round(ROUND_SECONDS / time_calls(function, 2)))
        for name, function in functions.items()
    }
    durations = {name: [] for name in functions}
    for _ in range(ROUND_COUNT):
        for name, function in functions.items():
            durations[name].append(time_calls(function, call_counts[name]))
    return {name: statistics.median(values) for name, values in durations.items()}


def measure_peak_mib(create):
    """Return the result of `create()`, and the peak of the GPU memory that it allocates."""
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    result = create()
    return result, (torch.cuda.max_memory_allocated() - initial_bytes) / 2**20


def start_session(workload):
    """Return a bfloat16 session after its first step, which is not augmented."""
    backend = create_backend("cuda", for_training=True)
    session = backend.create_session(workload.create_state(), STEP_CONFIG, workload.create_data())
    session.run_step(create_batch())
    return session


def prepare_training(name):
    workload = WORKLOADS[name]
    batch = create_batch(augment=True)
    session, peak_mib = measure_peak_mib(lambda: start_session(workload))
    peer, peer_peak_mib = measure_peak_mib(
        lambda: peers.capture_training_step(
            workload.create_state().network,
            workload.create_data(),
            batch.learning_rate,
            STEP_CONFIG.weight_decay,
        )
    )
    loss = np.array(session.read_totals().loss_sum / len(batch.indices))
    check_output(PEER, peer.first_result, loss, BFLOAT16_TOLERANCE / 10)

    def measure():
        seconds = measure_functions({DENSENET: lambda: session.run_step(batch), PEER: peer})
        return [
            build_time_row(f"Training step, {name}", seconds),
            build_memory_row({DENSENET: peak_mib, PEER: peer_peak_mib}, PEER),
        ]

    return measure


def prepare_inference(name, batch_size):
    network = WORKLOADS[name].create_state().network
    data = WORKLOADS[name].create_data(batch_size)
    backend = create_backend("cuda", compute_precision="bfloat16")
    executor = backend.compile_network(network, data.normalization)
    peer = peers.capture_network(network, data)
    logits = executor.compute_outputs(data.images, [LOGITS])[LOGITS]
    check_output(PEER, peer.first_result, logits, BFLOAT16_TOLERANCE)
    images = torch.from_numpy(data.images).cuda()
    functions = {DENSENET: lambda: executor.compute_on_device(images), PEER: peer}
    label = f"Inference in bfloat16, {name}, batch {batch_size}"
    return lambda: [build_time_row(label, measure_functions(functions))]


def _prepare_block(case):
    x, kernels = case.generate_arrays()
    x = torch.from_numpy(x).cuda()
    executor = create_backend("cuda").compile_block(build_plain_block(kernels))
    output = executor.compute_on_device(x).cpu().numpy()
    functions = {DENSENET: lambda: executor.compute_on_device(x)}
    for peer_name, memory_format in MEMORY_FORMATS.items():
        functions[peer_name] = peers.capture_block(kernels, x, memory_format)
        check_output(peer_name, functions[peer_name].first_result, output, FLOAT32_TOLERANCE)
    return functions


def prepare_blocks(cases):
    """`cases` maps each row's label to its `Case`."""
    functions = {label: _prepare_block(case) for label, case in cases.items()}
    return lambda: [build_time_row(label, measure_functions(functions[label])) for label in cases]


def summarize_ratios(label, rows):
    ratios = [row.ratio for row in rows]
    return [
        ResultRow(f"{len(rows)} {label}, geometric mean", statistics.geometric_mean(ratios)),
        ResultRow(f"{len(rows)} {label}, worst", min(ratios)),
    ]

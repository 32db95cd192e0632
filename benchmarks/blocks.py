"""The sections that time dense blocks and `conv2d` through the library."""

import multiprocessing
import os
import time
from functools import partial
from statistics import fmean, geometric_mean

import numpy as np
import torch

from benchmarks import peers
from benchmarks.cases import (
    CASES,
    PRETRAINED_MODELS,
    SHARED_DATA_DIRECTORY,
    TINY_CASE,
    Case,
    generate_random_cases,
    list_photos,
)
from benchmarks.timing import (
    DENSENET,
    DENSENET_WITH_OUT,
    ResultRow,
    build_time_row,
    check_and_measure_runners,
    find_fastest_peer,
)
from benchmarks.torch_models import PlainBlock
from densenet_cli import DenseBlock, conv2d, dense_net_block, load_model

CONTENTION_CALL_COUNT = 10
CONTENTION_TIMEOUT_SECONDS = 600


def create_block_runners(x, kernels, thread_count):
    """OpenVINO reuses its output array, so densenet runs both with `out=` and without."""
    block = DenseBlock(kernels, threads=thread_count)
    runners = {DENSENET: block, DENSENET_WITH_OUT: partial(block, out=block(x))}
    return runners | peers.create_peer_runners(partial(PlainBlock, kernels), x, thread_count)


def measure_block(x, kernels, thread_count, **options):
    return check_and_measure_runners(create_block_runners(x, kernels, thread_count), x, **options)


def measure_fixed_cases(settings):
    ratios = []
    for name, case in CASES.items():
        if settings.selects_row(label := f"Block {name}: {case}"):
            seconds = measure_block(*case.generate_arrays(), settings.thread_count)
            row = build_time_row(label, seconds)
            ratios.append(row.ratio)
            yield row
    if len(ratios) == len(CASES):
        yield ResultRow("**Blocks A to E, geometric mean**", geometric_mean(ratios))


def measure_random_cases(settings):
    cases = generate_random_cases(settings.seed)
    ratios = []
    ratios_above_1_ms = []
    for case in cases:
        if settings.selects_row(label := f"Random: {case}"):
            seconds = measure_block(*case.generate_arrays(), settings.thread_count, round_count=3)
            row = build_time_row(label, seconds)
            ratios.append(row.ratio)
            if seconds[find_fastest_peer(seconds)] >= 1e-3:
                ratios_above_1_ms.append(row.ratio)
            yield row
    if len(ratios) == len(cases):
        yield ResultRow("**Random shapes, geometric mean**", geometric_mean(ratios))
        yield ResultRow("**Random shapes, worst of 1 ms or more**", min(ratios_above_1_ms))


def measure_trained_features(thread_count):
    _, kernels = CASES["A"].generate_arrays()
    (features,) = np.load(SHARED_DATA_DIRECTORY / "block/input.npz").values()
    return measure_block(np.tile(features, (32, 1, 1, 1)), kernels, thread_count)


def measure_photos(thread_count):
    _, kernels = Case(1, 1, 1, c0=3, k=12, layer_count=8).generate_arrays()
    images = load_model(PRETRAINED_MODELS[0]).preprocess(list_photos()[:4])
    return measure_block(images, kernels, thread_count)


def measure_kernel_size(kernel_size, thread_count):
    case = CASES["A"]._replace(kernel_size=kernel_size)
    return measure_block(*case.generate_arrays(), thread_count)


def measure_float64(thread_count):
    x, kernels = CASES["A"].generate_arrays(np.float64)
    runners = {DENSENET: DenseBlock(kernels, threads=thread_count)}
    runners |= peers.create_pytorch_runners(partial(PlainBlock, kernels), thread_count)
    return check_and_measure_runners(runners, x, tolerance=1e-12, round_count=2)


def measure_exact_mode(thread_count):
    """The peer of an exactly rounded float32 result is PyTorch in float64."""
    x, kernels = CASES["A"].generate_arrays()
    build_module = partial(PlainBlock, [kernel.astype(np.float64) for kernel in kernels])
    runners = {DENSENET: DenseBlock(kernels, threads=thread_count, exact=True)}
    for name, runner in peers.create_pytorch_runners(build_module, thread_count).items():
        runners[f"{name} float64"] = lambda x, runner=runner: runner(x.astype(np.float64))
    return check_and_measure_runners(runners, x, round_count=2)


VARIANTS = {
    "A on trained features": measure_trained_features,
    "4 photos, C0 3, k 12, L 8": measure_photos,
    "A with 1×1 kernels": partial(measure_kernel_size, 1),
    "A with 5×5 kernels": partial(measure_kernel_size, 5),
    "A in float64": measure_float64,
    "A with `--exact`": measure_exact_mode,
}


def measure_variants(settings):
    for label, measure_variant in VARIANTS.items():
        if settings.selects_row(label):
            yield build_time_row(label, measure_variant(settings.thread_count))


def measure_unprepared_calls(settings):
    """`dense_net_block` prepares the weights in each call, so its peer is PyTorch's eager mode."""
    for case in (TINY_CASE, CASES["B"], CASES["A"]):
        if settings.selects_row(label := f"`dense_net_block`: {case}"):
            x, kernels = case.generate_arrays()
            arguments = (case.layer_count, case.k, kernels)
            runners = {
                DENSENET: lambda x, arguments=arguments: dense_net_block(x, *arguments),
                "PyTorch": peers.create_pytorch_runner(PlainBlock(kernels), settings.thread_count),
            }
            yield build_time_row(label, check_and_measure_runners(runners, x))


def run_torch_conv2d(oihw_kernel, x):
    nchw = torch.from_numpy(x).permute(0, 3, 1, 2)
    return torch.conv2d(nchw, oihw_kernel, padding=1).permute(0, 2, 3, 1).numpy()


def measure_conv2d(settings):
    """Time the first layer of each random case. PyTorch's kernel is converted beforehand."""
    torch.set_num_threads(settings.thread_count)
    cases = [case._replace(layer_count=1) for case in generate_random_cases(settings.seed)]
    row_count = 0
    ratios = []
    for case in cases:
        if not settings.selects_row(label := f"`conv2d`: {case}"):
            continue
        x, (kernel,) = case.generate_arrays()
        oihw_kernel = torch.from_numpy(kernel).permute(3, 2, 0, 1)
        oihw_kernel = oihw_kernel.contiguous(memory_format=torch.channels_last)
        runners = {
            DENSENET: partial(conv2d, kernel=kernel, padding=1),
            "PyTorch": partial(run_torch_conv2d, oihw_kernel),
        }
        seconds = check_and_measure_runners(runners, x, round_count=3)
        row = build_time_row(label, seconds)
        row_count += 1
        if seconds["PyTorch"] >= 1e-4:
            ratios.append(row.ratio)
        yield row
    if row_count == len(cases):
        yield ResultRow("**`conv2d`, geometric mean of 0.1 ms or more**", geometric_mean(ratios))


def run_contention_worker(cores, barrier, result_queue):
    """Time each runner of case A on `cores`, at the same time as the other workers."""
    os.sched_setaffinity(0, cores)
    x, kernels = CASES["A"].generate_arrays()
    seconds = {}
    for name, runner in create_block_runners(x, kernels, len(cores)).items():
        runner(x)
        barrier.wait()
        start_time = time.perf_counter()
        for _ in range(CONTENTION_CALL_COUNT):
            runner(x)
        seconds[name] = (time.perf_counter() - start_time) / CONTENTION_CALL_COUNT
    result_queue.put(seconds)


def measure_concurrent_processes(process_count, cores):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(process_count)
    result_queue = context.Queue()
    workers = [
        context.Process(target=run_contention_worker, args=(cores, barrier, result_queue))
        for _ in range(process_count)
    ]
    for worker in workers:
        worker.start()
    results = [result_queue.get(timeout=CONTENTION_TIMEOUT_SECONDS) for _ in workers]
    for worker in workers:
        worker.join()
    return {name: fmean(seconds[name] for seconds in results) for name in results[0]}


def measure_core_contention(settings):
    cores = sorted(os.sched_getaffinity(0))[: settings.thread_count]
    if settings.selects_row(label := "A on one core"):
        yield build_time_row(label, measure_concurrent_processes(1, cores[:1]))
    if settings.selects_row(label := "A, two copies at once"):
        yield build_time_row(label, measure_concurrent_processes(2, cores))

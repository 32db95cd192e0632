"""Worker processes that compile a task, keep it, and time it on request."""

import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor

import torch

from benchmarks.gpu import peers

#: In a worker process, the function that `prepare_task` leaves for `measure_task`.
prepared_measurements = []


def prepare_task(prepare):
    peers.configure_torch()
    prepared_measurements.append(prepare())
    torch.cuda.empty_cache()


def measure_task():
    return prepared_measurements.pop()()


def print_failure(future):
    if error := future.exception():
        traceback.print_exception(error)


def submit_call(worker, function, *arguments):
    """Return the call's future. A failure is printed at once, and the other tasks go on."""
    future = worker.submit(function, *arguments)
    future.add_done_callback(print_failure)
    return future


def start_worker(prepare):
    """Return a process that runs `prepare`, and the future of that call."""
    worker = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    return worker, submit_call(worker, prepare_task, prepare)


def start_measurement(worker):
    return submit_call(worker, measure_task)

"""Fit the constants of the CPU backend's cost model to this machine.

This times random blocks under several schedules each, and prints the values for
densenet_cli/backends/cpu/runtime/tuning.py.
"""

import argparse
import time
from random import Random
from typing import NamedTuple
from unittest import mock

import numpy as np
from scipy.optimize import least_squares

from benchmarks.cases import generate_random_cases
from densenet_cli import DenseBlock
from densenet_cli.backends.cpu.block import costs
from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.common.threads import resolve_thread_count

# The choice of schedule matters most for small jobs, which are also quick to time.
MAX_FLOP_COUNT = 8e9
CALL_COUNT = 5


class Measurement(NamedTuple):
    #: The leading arguments of `costs.estimate_nanoseconds`.
    model_arguments: tuple
    nanoseconds: int


def time_schedule(x, kernels, schedule):
    """Return the nanoseconds of the fastest of `CALL_COUNT` calls that are forced to `schedule`."""
    block = DenseBlock(kernels)
    durations = []
    out = None
    with mock.patch.object(costs, "choose_schedule", return_value=schedule):
        for _ in range(CALL_COUNT):
            start_time = time.perf_counter_ns()
            out = block(x, out=out)
            durations.append(time.perf_counter_ns() - start_time)
    return min(durations)


def measure_case(case, schedule_count):
    """Return a `Measurement` for each of up to `schedule_count` random schedules of `case`."""
    x, kernels = case.generate_arrays()
    x = np.abs(x) + 1  # Without small activations, the accuracy guard allows Winograd tiles.
    grid = Grid(case.batch_size, case.height, case.width)
    thread_count = resolve_thread_count(None)
    candidates = [
        (workload, schedule)
        for workload in costs.list_workloads(case.shape, allow_tiles=True)
        for schedule in sorted(set(costs.generate_schedules(workload, grid, thread_count)))
    ]
    return [
        Measurement((case.shape, workload, grid, schedule), time_schedule(x, kernels, schedule))
        for workload, schedule in Random(0).sample(candidates, min(schedule_count, len(candidates)))
    ]


def build_costs(log_constants):
    """Return the `tuning.Costs` whose flattened fields have the logarithms `log_constants`."""
    path_size = len(tuning.PathCosts._fields)
    direct, tiled, shared = np.split(np.exp(log_constants), [path_size, 2 * path_size])
    return tuning.Costs(
        tuning.PathCosts(*direct.tolist()), tuning.PathCosts(*tiled.tolist()), *shared.tolist()
    )


def compute_log_errors(log_constants, measurements):
    """Return log(estimated time / measured time) for each of `measurements`."""
    constants = build_costs(log_constants)
    return np.log(
        [
            costs.estimate_nanoseconds(*model_arguments, constants) / nanoseconds
            for model_arguments, nanoseconds in measurements
        ]
    )


def compute_mean_slowdown(log_constants, measurements_by_case):
    """Return how much slower the chosen schedule is than the fastest, as a geometric mean."""
    log_slowdowns = []
    for measurements in measurements_by_case:
        log_times = np.log([measurement.nanoseconds for measurement in measurements])
        log_estimates = log_times + compute_log_errors(log_constants, measurements)
        log_slowdowns.append(log_times[log_estimates.argmin()] - log_times.min())
    return np.expm1(np.mean(log_slowdowns))


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.fit_costs", description=__doc__)
    parser.add_argument("--shapes", type=int, default=150, help="the number of random blocks")
    parser.add_argument("--schedules", type=int, default=8, help="the number for each block")
    parser.add_argument("--seed", type=int, default=0, help="the seed of the random blocks")
    arguments = parser.parse_args()
    cases = generate_random_cases(arguments.seed, arguments.shapes, MAX_FLOP_COUNT)
    measurements_by_case = [measure_case(case, arguments.schedules) for case in cases]
    all_measurements = [entry for measurements in measurements_by_case for entry in measurements]
    current = np.log(np.hstack(costs.get_machine_costs()))
    fitted = least_squares(compute_log_errors, current, args=(all_measurements,)).x
    for name, values in build_costs(fitted)._asdict().items():
        print(name, "=", ", ".join(f"{value:.3g}" for value in np.ravel(values)))
    print(
        "The chosen schedule is slower than the fastest by "
        f"{compute_mean_slowdown(current, measurements_by_case):.1%} with the current constants, "
        f"and by {compute_mean_slowdown(fitted, measurements_by_case):.1%} with these."
    )


if __name__ == "__main__":
    main()

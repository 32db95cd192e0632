"""Time several implementations in alternation, so that background load affects all equally.

A runner is a function from an input array to an output array. Runners and their timings are kept
in dictionaries by name. `DENSENET` and `DENSENET_WITH_OUT` name this package's, and any other name
is a peer's.
"""

import itertools
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import numpy as np

DENSENET = "densenet"
DENSENET_WITH_OUT = "densenet with out="

ROUND_COUNT = 7
#: How long each runner is called repeatedly in one round.
ROUND_SECONDS = 0.08
#: The peers' threads busy-wait after their work, and would slow the next runner without a pause.
PAUSE_SECONDS = 0.06
#: After two rounds, a peer is dropped if it is this many times slower than the fastest peer.
MAX_PEER_SLOWDOWN = 1.6

# A child inherits its parent's peak memory, so this small intermediate process starts it.
# `densenet compare` may exit with 1, which means a mismatch.
LAUNCHER_SCRIPT = """
import os, sys, time
discard_stdout = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
start_time = time.perf_counter()
pid = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=discard_stdout)
_, status, usage = os.wait4(pid, 0)
print(time.perf_counter() - start_time, usage.ru_maxrss / 1024)
valid_exit_codes = (0, 1) if "compare" in sys.argv else (0,)
sys.exit(os.waitstatus_to_exitcode(status) not in valid_exit_codes)
"""


class ResultRow(NamedTuple):
    """A row of the Markdown result table. `ratio` is the peer's cost over densenet's."""

    label: str
    ratio: float
    densenet_cost: str = ""
    peer_cost: str = ""

    def __str__(self):
        return f"| {self.label} | {self.densenet_cost} | {self.peer_cost} | {self.ratio:.2f}× |"


class ProcessCosts(NamedTuple):
    """The median wall time and peak memory of each command, by name."""

    seconds: dict
    peak_mib: dict


def format_duration(seconds):
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def list_peers(names):
    return [name for name in names if name not in (DENSENET, DENSENET_WITH_OUT)]


def find_fastest_peer(seconds):
    return min(list_peers(seconds), key=seconds.get)


def build_time_row(label, seconds):
    """Return the row for the peer in `seconds` that gives the lowest ratio.

    OpenVINO reuses its output array, so it alone is compared with `DENSENET_WITH_OUT`.
    """
    rows = []
    for peer in list_peers(seconds):
        uses_out = peer == "OpenVINO" and DENSENET_WITH_OUT in seconds
        densenet_seconds = seconds[DENSENET_WITH_OUT if uses_out else DENSENET]
        densenet_cost = format_duration(densenet_seconds) + (", `out=`" if uses_out else "")
        peer_cost = f"{format_duration(seconds[peer])}, {peer}"
        rows.append(ResultRow(label, seconds[peer] / densenet_seconds, densenet_cost, peer_cost))
    return min(rows, key=lambda row: row.ratio)


def build_memory_row(peak_mib, peer):
    return ResultRow(
        "Its peak memory",
        peak_mib[peer] / peak_mib[DENSENET],
        f"{peak_mib[DENSENET]:,.0f} MiB",
        f"{peak_mib[peer]:,.0f} MiB, {peer}",
    )


def check_output(name, actual, expected, tolerance):
    """Exit unless the largest error is within `tolerance` times the largest `expected` value."""
    error = np.abs(actual - expected).max() / np.abs(expected).max()
    if not error <= tolerance:
        raise SystemExit(
            f"The output of {name} differs by {error:.1e} of the largest expected value, "
            f"but the tolerance is {tolerance:.1e}."
        )


def time_calls(runner, inputs):
    """Call `runner` on `inputs` in rotation for `ROUND_SECONDS`, and return each call's seconds."""
    durations = []
    deadline = time.perf_counter() + ROUND_SECONDS
    for x in itertools.cycle(inputs):
        start_time = time.perf_counter()
        runner(x)
        end_time = time.perf_counter()
        durations.append(end_time - start_time)
        if end_time > deadline:
            break
    return durations


def measure_runners(runners, inputs, round_count=ROUND_COUNT):
    """Return the median seconds of each of `runners`, which must include a peer."""
    durations = {name: [] for name in runners}
    active_names = list(runners)
    for round_index in range(round_count):
        for name in active_names:
            time.sleep(PAUSE_SECONDS)
            needs_warm_up = not durations[name] or durations[name][-1] < ROUND_SECONDS
            if needs_warm_up:
                runners[name](inputs[-1])
            durations[name] += time_calls(runners[name], inputs)
        medians = {name: statistics.median(values) for name, values in durations.items()}
        if round_index > 0:
            max_seconds = MAX_PEER_SLOWDOWN * medians[find_fastest_peer(medians)]
            slow_peers = {name for name in list_peers(medians) if medians[name] >= max_seconds}
            active_names = [name for name in active_names if name not in slow_peers]
    return medians


def check_and_measure_runners(runners, x, tolerance=1e-5, round_count=ROUND_COUNT):
    """Check each runner's output for `x` against densenet's, and return the median seconds."""
    expected = runners[DENSENET](x)
    for name, runner in runners.items():
        check_output(name, runner(x), expected, tolerance)
    return measure_runners(runners, [x, x[:, ::-1].copy()], round_count)


def run_python(arguments):
    """Run `python ARGUMENTS`, and return its wall time in seconds and its peak memory in MiB."""
    command = [sys.executable, "-S", "-c", LAUNCHER_SCRIPT, sys.executable, *map(str, arguments)]
    seconds, peak_mib = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.split()
    return float(seconds), float(peak_mib)


def measure_processes(commands, round_count=9, setup=None):
    """Return the `ProcessCosts` of `commands`, which maps names to arguments of `run_python`.

    An extra first round warms the file cache. `setup()` is called before each process.
    """
    measurements = {name: [] for name in commands}
    for _ in range(round_count + 1):
        for name, arguments in commands.items():
            if setup:
                setup()
            measurements[name].append(run_python(arguments))
    costs = ProcessCosts({}, {})
    for name, values in measurements.items():
        costs.seconds[name], costs.peak_mib[name] = np.median(values[1:], axis=0).tolist()
    return costs

import math
import os
import time

import numpy as np
import pytest

from densenet_cli.common import threads
from densenet_cli.common.threads import map_in_order, read_cpu_quota, resolve_thread_count
from densenet_cli.errors import DenseNetError


def test_results_are_consumed_in_order():
    def return_after_delay(index):
        time.sleep(index % 3 / 1000)
        return index

    results = []
    map_in_order(return_after_delay, range(40), 4, results.append)
    assert results == list(range(40))


def test_exception_cancels_remaining_items_and_is_raised():
    def fail_at_five(index):
        if index == 5:
            raise KeyError(index)
        return index

    results = []
    with pytest.raises(KeyError):
        map_in_order(fail_at_five, range(10_000), 3, results.append)
    assert results == list(range(len(results)))
    assert len(results) <= 5


@pytest.mark.parametrize(
    ("cgroup_line", "files", "expected_quota"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("0::/a/b", {"a/cpu.max": "50000 100000", "a/b/cpu.max": "400000 100000"}, 0.5),
        (
            "3:cpu,cpuacct:/docker/x",
            {"cpu/cpu.cfs_quota_us": "200", "cpu/cpu.cfs_period_us": "100"},
            2,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, math.inf),
    ],
)
def test_quota_is_minimum_over_control_groups(tmp_path, cgroup_line, files, expected_quota):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": cgroup_line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert read_cpu_quota(tmp_path) == expected_quota


@pytest.mark.parametrize(
    ("core_count", "quota", "variables", "expected_count"),
    [
        (6, math.inf, {}, 6),
        (64, math.inf, {}, 8),
        (6, 0.5, {}, 1),
        (6, 2.5, {}, 3),
        (6, math.inf, {"PYTHON_CPU_COUNT": "2"}, 2),
        (2, 2, {"PYTHON_CPU_COUNT": "5"}, 5),
        (6, math.inf, {"PYTHON_CPU_COUNT": "default"}, 6),
        (6, math.inf, {"OMP_NUM_THREADS": "3"}, 3),
        (6, math.inf, {"OMP_NUM_THREADS": " 4,2"}, 4),
        (6, math.inf, {"OMP_NUM_THREADS": "32"}, 6),
        (6, math.inf, {"OMP_NUM_THREADS": "0"}, 6),
        (6, math.inf, {"OMP_NUM_THREADS": ""}, 6),
        (6, math.inf, {"PYTHON_CPU_COUNT": "2", "OMP_NUM_THREADS": "4"}, 2),
    ],
)
def test_only_default_thread_count_follows_environment(
    monkeypatch, core_count, quota, variables, expected_count
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(core_count), raising=False)
    monkeypatch.setattr(threads, "read_cpu_quota", lambda: quota)
    for name in ("PYTHON_CPU_COUNT", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert resolve_thread_count(None) == expected_count
    assert resolve_thread_count(np.uint8(40)) == 40


@pytest.mark.parametrize("thread_count", [0, -1, 1.5, "2", 10**9])
def test_invalid_thread_count_is_refused(thread_count):
    with pytest.raises(DenseNetError, match=f"threads is {thread_count!r}, but must be an integer"):
        resolve_thread_count(thread_count)

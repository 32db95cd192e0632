"""The default thread count, and helpers that run functions on a shared thread pool."""

import math
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from densenet_cli.errors import DenseNetError

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

Task = Callable[[], object]

# Beyond this count, contention for the GIL between short NumPy calls cancels the gain.
MAX_DEFAULT_THREAD_COUNT = 8
MAX_THREAD_COUNT = 4096
# Concurrent tasks may wait for each other, so the pool must never queue one.
MAX_POOL_SIZE = 1 << 16
# After a failure, a worker may be blocked on a pipe, so it is not awaited for longer than this.
CANCELLATION_TIMEOUT_SECONDS = 1


def _iterate_quota_files(root: Path) -> Iterator[list[Path]]:
    """Yield the files with the quota and period of each control group that contains the process."""
    lines = []
    with suppress(OSError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, group_name = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file_names = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):  # cgroup v1
            mount, file_names = (
                root / "sys/fs/cgroup/cpu",
                ["cpu.cfs_quota_us", "cpu.cfs_period_us"],
            )
        else:
            continue
        group = Path(group_name[1:])
        for directory in (group, *group.parents):
            yield [mount / directory / name for name in file_names]


@cache
def read_cpu_quota(root: Path = Path("/")) -> float:
    """Return the smallest CPU quota of the process's control groups, in cores, or infinity."""
    min_quota = math.inf
    for paths in _iterate_quota_files(root):
        # A group without a quota has the value "max" in version 2, and −1 in version 1.
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(path.read_text() for path in paths).split())
            if quota > 0:
                min_quota = min(min_quota, quota / period)
    return min_quota


def _read_count_variable(name: str) -> int | None:
    """Return the environment variable `name` if it is a positive integer, and otherwise None."""
    # OMP_NUM_THREADS may list a count for each nesting level, outermost first.
    text = os.environ.get(name, "").partition(",")[0].strip()
    return int(text) if text.isdecimal() and int(text) > 0 else None


def count_available_cores() -> int:
    """Return PYTHON_CPU_COUNT, or else the cores that the affinity mask and CPU quota allow."""
    if core_count := _read_count_variable("PYTHON_CPU_COUNT"):
        return core_count
    core_count = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    )
    return math.ceil(min(core_count or 1, read_cpu_quota()))


def resolve_thread_count(
    thread_count: int | None, max_default_count: int = MAX_DEFAULT_THREAD_COUNT
) -> int:
    """Validate an explicit `thread_count`, or return the default if it is None.

    The default is the minimum of the available cores, OMP_NUM_THREADS and `max_default_count`.
    """
    if thread_count is None:
        openmp_count = _read_count_variable("OMP_NUM_THREADS") or max_default_count
        return min(count_available_cores(), openmp_count, max_default_count)
    if not isinstance(thread_count, Integral) or not 1 <= thread_count <= MAX_THREAD_COUNT:
        raise DenseNetError(
            f"threads is {thread_count!r}, but must be an integer from 1 to {MAX_THREAD_COUNT}."
        )
    return int(thread_count)


def cache_with_lock[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Cache `function`, so that concurrent callers wait for one call instead of repeating it."""
    cached_function = cache(function)
    lock = threading.Lock()

    def call_with_lock(*args: Hashable) -> Result:
        with lock:
            return cached_function(*args)

    return call_with_lock


@cache
def _get_pool(process_id: int, initializer: Task | None) -> "ThreadPoolExecutor":
    """Return a pool that starts threads on demand. A forked process gets a new one."""
    from concurrent.futures import ThreadPoolExecutor  # Slow to import, and small jobs need none.

    return ThreadPoolExecutor(MAX_POOL_SIZE, "densenet", initializer)


def run_concurrently(tasks: Sequence[Task], cancel: Task, initializer: Task | None = None) -> None:
    """Run the first of `tasks` on the calling thread, and each other one on a pool thread.

    A failure calls `cancel`, and the first one is raised. `initializer` runs once in each new
    pool thread.
    """
    errors: list[BaseException] = []

    def run_task(task: Task) -> None:
        try:
            task()
        except BaseException as error:
            errors.append(error)
            cancel()

    futures = [_get_pool(os.getpid(), initializer).submit(run_task, task) for task in tasks[1:]]
    run_task(tasks[0])
    for future in futures:
        run_task(partial(future.result, timeout=CANCELLATION_TIMEOUT_SECONDS if errors else None))
    if errors:
        raise errors[0]


def map_in_order[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    consume: Callable[[Result], object] | None = None,
    initializer: Task | None = None,
) -> None:
    """Apply `function` to `items` in parallel, and pass the results to `consume` in order.

    Each of the `thread_count` threads holds one item and its result at a time.
    """
    indexed_items = enumerate(items)
    iterator_lock = threading.Lock()
    condition = threading.Condition()
    consumed_count = 0
    is_cancelled = False

    def cancel() -> None:
        nonlocal is_cancelled
        with condition:
            is_cancelled = True
            condition.notify_all()

    def consume_in_order(index: int, result: Result) -> None:
        nonlocal consumed_count
        if consume is None:
            return
        with condition:
            condition.wait_for(lambda: is_cancelled or consumed_count == index)
        if not is_cancelled:
            consume(result)
        with condition:
            consumed_count += 1
            condition.notify_all()

    def run_worker() -> None:
        while not is_cancelled:
            with iterator_lock:
                indexed_item = next(indexed_items, None)
            if indexed_item is None:
                return
            index, item = indexed_item
            consume_in_order(index, function(item))

    run_concurrently([run_worker] * thread_count, cancel, initializer)

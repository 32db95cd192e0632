"""Limit BLAS to one thread while the engine's own threads share the work.

BLAS's threads gain little on thin matrix products, and would oversubscribe the cores.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from threadpoolctl import ThreadpoolController

from densenet_cli.common.threads import Task, map_in_order, run_concurrently

_lock = threading.Lock()
_user_count = 0
_saved_thread_counts: list[int] = []


@cache
def get_blas_libraries() -> list[Any]:
    """Return threadpoolctl's controller for each loaded BLAS library."""
    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


def get_blas_thread_counts() -> list[int]:
    return [library.get_num_threads() for library in get_blas_libraries()]


def _set_blas_thread_counts(thread_counts: Sequence[int]) -> None:
    for library, thread_count in zip(get_blas_libraries(), thread_counts, strict=True):
        library.set_num_threads(thread_count)
        # Recent versions of threadpoolctl ignore all other threads until this call.
        if hasattr(library, "clear_controlling_thread"):
            library.clear_controlling_thread()


def _set_serial_blas() -> None:
    """Each pool thread also calls this, because some BLAS builds keep a limit for each thread."""
    _set_blas_thread_counts([1] * len(get_blas_libraries()))


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. The limit is process-wide, so the last user to exit restores it."""
    global _user_count
    with _lock:
        _user_count += 1
        if _user_count == 1:
            _saved_thread_counts[:] = get_blas_thread_counts()
            _set_serial_blas()
    try:
        yield
    finally:
        with _lock:
            _user_count -= 1
            if not _user_count:
                _set_blas_thread_counts(_saved_thread_counts)


def run_with_serial_blas(tasks: Sequence[Task], cancel: Task) -> None:
    """Call `run_concurrently` with BLAS limited to one thread."""
    with limit_blas_threads():
        run_concurrently(tasks, cancel, _set_serial_blas)


def map_with_serial_blas[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    consume: Callable[[Result], object] | None = None,
) -> None:
    """Call `map_in_order` with BLAS limited to one thread, to use `thread_count` cores in all."""
    with limit_blas_threads():
        map_in_order(function, items, thread_count, consume, _set_serial_blas)

"""Plans: lists of NumPy calls on fixed buffers, built once for a shape and run many times.

Slicing and bookkeeping hold the GIL, whereas the calls themselves release it. A function named
`plan_*` therefore computes nothing: it appends calls, with all views prepared, to a `ThreadPlan`.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import cast

import numpy as np

from densenet_cli.backends.cpu.runtime.blas import run_with_serial_blas
from densenet_cli.backends.cpu.runtime.memory import Allocator, Workspace
from densenet_cli.backends.cpu.runtime.tuning import MAX_CACHED_PLAN_BYTES, MAX_CACHED_PLANS
from densenet_cli.common.arrays import Array, DType
from densenet_cli.common.ufuncs import configure_ufuncs

Step = Callable[[], object]


def run_steps(steps: Sequence[Step]) -> None:
    with configure_ufuncs():
        for step in steps:
            step()


class ThreadPlan:
    """One thread's steps, and the scratch memory that they share."""

    def __init__(self, allocator: Allocator) -> None:
        self.allocator = allocator
        self.dtype = allocator.dtype
        self.steps: list[Step] = []
        self._workspaces: dict[type, Workspace] = {}

    def add_step(self, function: Callable[..., object], *args: object, **kwargs: object) -> None:
        self.steps.append(partial(function, *args, **kwargs))

    def add_relu(self, x: Array, out: Array) -> None:
        # NumPy's SIMD maximum needs a contiguous operand: a scalar 0 is four times slower.
        self.add_step(np.maximum, x, self.allocator.get_constant_vector(0, x.shape[-1]), out=out)

    def take_steps(self) -> list[Step]:
        """Remove and return all steps."""
        steps = self.steps
        self.steps = []
        return steps

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Discard the steps added inside. A dry run of the widest layer sizes the scratch."""
        saved_steps = self.take_steps()
        yield
        self.steps = saved_steps

    def get_workspace[T: Workspace](self, workspace_class: type[T]) -> T:
        """Return this thread's instance of `workspace_class`."""
        if workspace_class not in self._workspaces:
            self._workspaces[workspace_class] = workspace_class(self.allocator)
        return cast(T, self._workspaces[workspace_class])


class _BarrierAction:
    """Runs the serial steps of each barrier in turn.

    It does not refer to the plan, so that no reference cycle delays freeing the plan's buffers.
    """

    def run_program(
        self, tasks: list[Step], serial_steps: list[Sequence[Step]], abort_barrier: Step
    ) -> None:
        self._serial_steps = iter(serial_steps)
        run_with_serial_blas(tasks, abort_barrier)

    def __call__(self) -> None:
        for step in next(self._serial_steps):
            step()


class ParallelPlan:
    """A `ThreadPlan` for each of several threads, which synchronize at barriers."""

    def __init__(self, dtype: DType, thread_count: int = 1) -> None:
        self.allocator = Allocator(dtype)
        self.threads = [ThreadPlan(self.allocator) for _ in range(thread_count)]
        self._serial_steps: list[Sequence[Step]] = []
        self._barrier_action = _BarrierAction()
        self._barrier = threading.Barrier(thread_count, self._barrier_action)

    def distribute_items[Item](self, items: Sequence[Item]) -> Iterator[tuple[ThreadPlan, Item]]:
        """Pair each of `items` with a thread, so that a thread's items are consecutive."""
        for index, item in enumerate(items):
            yield self.threads[index * len(self.threads) // len(items)], item

    def add_barrier(self, *serial_steps: Step) -> None:
        """Wait for all threads, and then run `serial_steps` on one of them."""
        if len(self.threads) == 1:
            self.threads[0].steps += serial_steps
            return
        self._serial_steps.append(serial_steps)
        for thread in self.threads:
            thread.add_step(self._barrier.wait)

    def take_program(self) -> Step:
        """Remove all threads' steps, and return one function that runs them."""
        serial_steps = self._serial_steps
        self._serial_steps = []
        tasks: list[Step] = [partial(run_steps, thread.take_steps()) for thread in self.threads]
        return partial(self._barrier_action.run_program, tasks, serial_steps, self._barrier.abort)


class CallerArrays:
    """The caller's NHWC input and output, for the few steps of a block's plan that access them."""

    x: Array
    out: Array

    @contextmanager
    def bind_arrays(self, x: Array, out: Array) -> Iterator[None]:
        self.x = x
        self.out = out
        yield
        del self.x, self.out

    def copy_input_rows(self, rows: slice) -> Array:
        """Copy `rows` of the input to the output, and return the rows' remaining channels."""
        out = self.out[:, rows]
        c0 = self.x.shape[3]
        np.copyto(out[..., :c0], self.x[:, rows])
        return out[..., c0:]


class PlanCache[Plan: ParallelPlan]:
    """An LRU cache of idle plans. A borrowed plan leaves it, so no two threads share buffers."""

    def __init__(self, thread_count: int) -> None:
        self._entries: list[tuple[Hashable, Plan]] = []
        self._max_entry_count = MAX_CACHED_PLANS * thread_count
        self._lock = threading.Lock()

    @contextmanager
    def borrow_plan(self, key: Hashable, build_plan: Callable[[], Plan]) -> Iterator[Plan]:
        """Lend an idle plan for `key`, or a new one. After an exception, it is discarded."""
        plan = self._remove_plan(key) or build_plan()
        yield plan
        with self._lock:
            self._entries.append((key, plan))
            while self._exceeds_limits():
                del self._entries[0]

    def _remove_plan(self, key: Hashable) -> Plan | None:
        with self._lock:
            for index in reversed(range(len(self._entries))):
                if self._entries[index][0] == key:
                    return self._entries.pop(index)[1]
        return None

    def _exceeds_limits(self) -> bool:
        """The newest plan's memory does not count, so it is cached whatever its size."""
        byte_count = sum(plan.allocator.nbytes for _, plan in self._entries[:-1])
        return len(self._entries) > self._max_entry_count or byte_count > MAX_CACHED_PLAN_BYTES

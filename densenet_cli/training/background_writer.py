"""Write a run's files while the next epoch trains."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self


class BackgroundWriter:
    """Runs one write at a time on another thread, in the order of submission.

    A write's exception is raised, and its completion callback runs, on the submitting thread: in
    the next call of any method, or at the end of the `with` block.
    """

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(1, "densenet-writer")
        self._pending: tuple[Future[None], Callable[[], None]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        with self._executor:
            self.wait_for_write()

    def submit_write(self, write: Callable[[], None], on_complete: Callable[[], None]) -> None:
        """Start `write` once the previous write has finished, which bounds the queued memory."""
        self.wait_for_write()
        self._pending = (self._executor.submit(write), on_complete)

    def poll_write(self) -> None:
        """Handle the pending write if it has finished. This never blocks."""
        if self._pending and self._pending[0].done():
            self.wait_for_write()

    def wait_for_write(self) -> None:
        if self._pending:
            future, on_complete = self._pending
            self._pending = None
            future.result()
            on_complete()

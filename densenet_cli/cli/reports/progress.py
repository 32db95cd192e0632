"""A progress bar, which is shown only if stderr is a terminal."""

import sys
import time
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

# Work that finishes within this time shows no bar.
DELAY_SECONDS = 0.5


class ProgressBar:
    """A `ProgressCallback`. A count that goes down starts a new bar."""

    def __init__(self, quiet: bool) -> None:
        self._is_enabled = not quiet and sys.stderr.isatty()
        self._start_time = time.monotonic()
        self._display: Progress | None = None
        self._completed_count = 0

    def close(self) -> None:
        """Remove the bar, so that other output can follow. The next update draws the bar again."""
        if self._display:
            self._display.stop()
            self._display = None

    def __call__(self, description: str, completed_count: int, total_count: int) -> None:
        if not self._is_enabled or time.monotonic() - self._start_time < DELAY_SECONDS:
            return
        if completed_count < self._completed_count:
            self.close()
        if self._display is None:
            from rich import console, progress

            self._display = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TaskProgressColumn(),
                progress.TimeRemainingColumn(),
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                refresh_per_second=4,
            )
            self._display.add_task(description, total=total_count, completed=completed_count)
            self._display.start()
        self._completed_count = completed_count
        self._display.update(
            self._display.task_ids[0],
            description=description,
            completed=completed_count,
            total=total_count,
        )

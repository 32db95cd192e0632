"""A run's output directory, which contains its state, its model and its metrics."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from densenet_cli.checkpoints.readers.hub import WEIGHT_FILE_NAMES
from densenet_cli.checkpoints.serialization import write_model
from densenet_cli.data.image_directories import (
    RUN_LOCK_FILE,
    RUN_STATE_FILE,
    is_run_directory,
    list_images,
)
from densenet_cli.errors import DenseNetError, add_error_context
from densenet_cli.io.streams import PathLike, create_directory, list_missing_directories
from densenet_cli.training.metrics_file import (
    METRICS_FILE,
    EpochMetrics,
    select_epoch,
    write_metrics,
)
from densenet_cli.training.state import RunState, read_config, write_state

MODEL_FILE = WEIGHT_FILE_NAMES[0]


class RunSummary(NamedTuple):
    """What a run's state adds to its metrics."""

    #: The row of the epoch whose model was saved.
    selected_epoch: EpochMetrics
    is_multi_label: bool


def contains_run(directory: Path) -> bool:
    return any((directory / name).exists() for name in (RUN_STATE_FILE, MODEL_FILE, METRICS_FILE))


def check_output_has_no_images(output: PathLike, data: PathLike) -> None:
    """Readers skip a run's directory, so a run must not start in one with images of `data`."""
    directory = Path(output)
    is_inside_data = Path(data).resolve() in directory.resolve().parents
    if not is_inside_data or not directory.is_dir() or is_run_directory(directory):
        return
    if list_images(directory).images:
        raise DenseNetError(
            f"contains images of {data}.", "Choose another output directory.", output
        )


@contextmanager
def lock_run_directory(output: PathLike) -> Iterator[Path]:
    """Create `output` and lock it. The operating system releases the lock if the process dies."""
    from filelock import FileLock, Timeout  # Slow to import.

    created_directories = list_missing_directories(Path(output))
    directory = create_directory(output)
    lock_path = directory / RUN_LOCK_FILE
    lock = FileLock(lock_path, timeout=0)
    with add_error_context(lock_path):
        try:
            lock.acquire()
        except Timeout:
            raise DenseNetError(
                "is in use by another `densenet train`.",
                "Wait for it to finish, or choose another output directory.",
                directory,
            ) from None
    try:
        yield directory
    finally:
        with suppress(OSError):
            lock_path.unlink()
            for path in created_directories:
                path.rmdir()  # This succeeds only if the run wrote nothing.
        lock.release()


def save_run(directory: Path, state: RunState) -> None:
    """Write the state and, at the end of an epoch, the model and the metrics.

    The state is written first, because resuming recreates the other two files from it.
    """
    write_state(directory / RUN_STATE_FILE, state)
    if state.position.history and state.position.step == 0:
        config = state.config
        write_model(
            directory / MODEL_FILE,
            state.selected_network,
            config.preprocessing,
            config.training_record,
        )
        write_metrics(directory, state.position.history)


def find_state_file(run_path: PathLike) -> Path | None:
    """Return the state file of `run_path`, which is a run's directory or a file in it."""
    path = Path(run_path)
    state_path = (path if path.is_dir() else path.parent) / RUN_STATE_FILE
    return state_path if state_path.is_file() else None


def read_run_summary(run_path: PathLike, history: Sequence[EpochMetrics]) -> RunSummary | None:
    """Return None if the metrics at `run_path` have no state file beside them."""
    state_path = find_state_file(run_path)
    if state_path is None:
        return None
    config = read_config(state_path)
    return RunSummary(select_epoch(history, config.selection_metric), config.recipe.multi_label)

"""A run's history: one row of metrics for each epoch, stored as metrics.csv."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from densenet_cli.errors import DenseNetError, add_error_context, translate_parse_errors
from densenet_cli.io.streams import PathLike, open_input_file, open_output_file

METRICS_FILE = "metrics.csv"
#: The columns that the files of every release have.
REQUIRED_COLUMNS = (
    "epoch",
    "lr",
    "train_loss",
    "train_top1",
    "val_loss",
    "val_top1",
    "test_loss",
    "test_top1",
    "seconds",
)
METRIC_COLUMNS = (
    *REQUIRED_COLUMNS,
    "val_balanced_accuracy",
    "val_auc",
    "test_balanced_accuracy",
    "test_auc",
)

#: A value for each of `METRIC_COLUMNS`. It is None if the split is absent or the metric undefined.
EpochMetrics = dict[str, float | None]
#: The column by which the saved epoch is selected.
SelectionMetric = Literal["epoch", "val_top1", "val_balanced_accuracy", "val_loss"]


def choose_selection_metric(
    *, has_validation: bool, is_balanced: bool, is_multi_label: bool
) -> SelectionMetric:
    if not has_validation:
        return "epoch"
    if is_balanced:
        return "val_balanced_accuracy"
    # Multi-label accuracy is dominated by the 0s, so it hardly differs between epochs.
    return "val_loss" if is_multi_label else "val_top1"


def select_epoch(history: Sequence[EpochMetrics], metric: SelectionMetric) -> EpochMetrics:
    """Return the row that is best by `metric`. Ties go to the lower loss, then the later epoch."""

    def compute_rank(row: EpochMetrics) -> tuple[float, float]:
        score = None if metric == "val_loss" else row[metric]
        return score or 0, -(row["val_loss"] or 0)

    return max(reversed(history), key=compute_rank)


def write_metrics(directory: Path, history: Sequence[EpochMetrics]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, METRIC_COLUMNS, lineterminator="\n")
    writer.writeheader()
    writer.writerows(history)
    with open_output_file(directory / METRICS_FILE, durable=True) as file:
        file.write(text.getvalue().encode())


def read_metrics(run_path: PathLike) -> list[EpochMetrics]:
    """Read the history from `run_path`, which is a run's directory or its metrics file."""
    path = Path(run_path, METRICS_FILE) if Path(run_path).is_dir() else Path(run_path)
    with (
        open_input_file(path) as file,
        add_error_context(path),
        translate_parse_errors("metrics file"),
    ):
        rows = list(csv.DictReader(io.StringIO(file.read().decode("utf-8-sig"), newline="")))
        if not rows or not rows[0].keys() >= set(REQUIRED_COLUMNS):
            raise DenseNetError(
                "contains no epoch of a training run.",
                f"A metrics file has the columns {','.join(REQUIRED_COLUMNS)}.",
            )
        return [
            {name: float(row[name]) if row.get(name) else None for name in METRIC_COLUMNS}
            for row in rows
        ]

"""The figure of the loss and error curves of training runs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from densenet_cli.cli.plots.figures import (
    LEGEND_ROW_HEIGHT,
    PALETTE,
    Margins,
    choose_ticks,
    create_figure,
)
from densenet_cli.cli.reports.render import escape_unprintable
from densenet_cli.io.streams import PathLike
from densenet_cli.training.metrics_file import EpochMetrics
from densenet_cli.training.run_directory import RunSummary


class SplitStyle(NamedTuple):
    """`key` is the prefix of the split's columns in metrics.csv."""

    key: str
    name: str
    line_style: str
    marker: str


SPLIT_STYLES = (
    SplitStyle("train", "train", "dotted", "o"),
    SplitStyle("val", "validation", "dashed", "s"),
    SplitStyle("test", "test", "solid", "^"),
)


class RunCurves(NamedTuple):
    """`summary` is None if the run's state file is absent."""

    name: str
    history: list[EpochMetrics]
    summary: RunSummary | None


def _choose_error_label(runs: Sequence[RunCurves]) -> str:
    multi_label_flags = {run.summary.is_multi_label if run.summary else None for run in runs}
    if multi_label_flags == {False}:
        return "top-1 error (%)"
    if multi_label_flags == {True}:
        return "incorrect labels at a threshold of 0.5 (%)"
    return "error (%): top-1, or per label if multi-label"


def _draw_split(
    panels: Sequence[Any], run: RunCurves, split: SplitStyle, color: str, label: str
) -> None:
    """Draw the loss and the error of one split, if `run` has that split."""
    keys = ("epoch", f"{split.key}_loss", f"{split.key}_top1")
    table = np.array([[row[key] for key in keys] for row in run.history], float)
    epochs, losses, accuracies = table.T
    if np.isnan(losses).all():
        return
    for axes, values in zip(panels, [losses, 100 * (1 - accuracies)], strict=True):
        axes.plot(
            epochs,
            values,
            label=label,
            color=color,
            linestyle=split.line_style,
            marker=split.marker,
            markersize=5,
            fillstyle="none",  # Coinciding curves stay visible.
            markevery=choose_ticks(len(epochs), 20).step,
        )


def draw_training(path: PathLike, runs: Sequence[RunCurves]) -> None:
    """Line style and marker identify the split. Color identifies the run, if there are several."""
    is_single_run = len(runs) == 1
    title = f"Training of {runs[0].name}" if is_single_run else "Training"
    legend_row_count = 1 if is_single_run else len(runs) * len(SPLIT_STYLES) // 2 + 1
    margins = Margins(bottom=0.75 + LEGEND_ROW_HEIGHT * legend_row_count)
    with create_figure(path, title, [3.9, 3.9], 3.0, margins) as panels:
        for run_index, run in enumerate(runs):
            run_color = PALETTE[run_index % len(PALETTE)]
            run_name = escape_unprintable(run.name)
            if run.summary and run.summary.is_multi_label:
                run_name += " (multi-label)"
            for split_index, split in enumerate(SPLIT_STYLES):
                if is_single_run:
                    _draw_split(panels, run, split, PALETTE[split_index], split.name)
                else:
                    _draw_split(panels, run, split, run_color, f"{run_name}, {split.name}")
            if run.summary:
                for axes in panels:
                    epoch = run.summary.selected_epoch["epoch"]
                    color = "0.4" if is_single_run else run_color
                    axes.axvline(epoch, color=color, linewidth=5, alpha=0.25)
        x_label = "epoch"
        if any(run.summary for run in runs):
            x_label += " (shaded: the selected epoch)"
        for axes, y_label in zip(panels, ["loss", _choose_error_label(runs)], strict=True):
            axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, 1.08 * axes.dataLim.ymax or 1))
            axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
            axes.grid(alpha=0.3)
        # matplotlib's own collection of handles would drop a name that starts with an underscore.
        lines = [line for line in panels[0].lines if line.get_marker() != "None"]
        panels[0].figure.legend(
            lines,
            [line.get_label() for line in lines],
            loc="lower center",
            ncols=len(SPLIT_STYLES) if is_single_run else 2,
            handlelength=4,
            frameon=False,
        )

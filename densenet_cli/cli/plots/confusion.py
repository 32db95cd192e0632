"""The figure of a confusion matrix."""

from typing import NamedTuple

import numpy as np

from densenet_cli.cli.plots.figures import (
    Margins,
    add_color_bar,
    create_figure,
    format_class_label,
    set_name_ticks,
)
from densenet_cli.common.arrays import Array
from densenet_cli.errors import import_optional_module
from densenet_cli.inference.evaluate import Evaluation
from densenet_cli.inference.results import EvaluationResults
from densenet_cli.io.streams import PathLike

MAX_CLASS_COUNT = 100
#: With more classes than this, the cells of a single-label matrix show no counts.
MAX_ANNOTATED_CLASS_COUNT = 20
MULTI_LABEL_COLUMNS = ["true negative", "false positive", "false negative", "true positive"]


class ConfusionTable(NamedTuple):
    """`counts` has a row for each of `class_indices`. `totals` are its cells' denominators."""

    class_indices: Array
    counts: Array
    totals: Array
    is_truncated: bool


def _select_most_confused(class_indices: Array, error_counts: Array) -> Array:
    order = np.argsort(-error_counts[class_indices], kind="stable")
    return np.sort(class_indices[order[:MAX_CLASS_COUNT]])


def _build_table(results: EvaluationResults) -> ConfusionTable:
    class_counts = results.counts
    occurrences = class_counts.positives + class_counts.predicted_positives
    error_counts = occurrences - 2 * class_counts.true_positives
    if results.is_multi_label:
        candidates = np.array(results.labeled_classes)
    else:
        candidates = np.flatnonzero(occurrences)
    classes = _select_most_confused(candidates, error_counts)
    if results.is_multi_label:
        matrices = np.array([results.compute_confusion_row(index) for index in classes])
        counts = matrices.reshape(-1, 4)
        totals = np.repeat(matrices.sum(axis=2), 2, axis=1)
    else:
        counts = np.array([results.compute_confusion_row(index)[classes] for index in classes])
        totals = class_counts.positives[classes, None]
    return ConfusionTable(classes, counts, totals, len(classes) < len(candidates))


def draw_confusion(path: PathLike, title: str, evaluation: Evaluation) -> None:
    is_multi_label = evaluation.results.is_multi_label
    table = _build_table(evaluation.results)
    class_count = len(table.class_indices)
    if table.is_truncated:
        title += f", the {class_count} most confused classes"
    percentages = 100 * table.counts / np.maximum(table.totals, 1)
    row_labels = [format_class_label(evaluation.class_names[i]) for i in table.class_indices]
    column_labels = MULTI_LABEL_COLUMNS if is_multi_label else row_labels

    font_size = 9 if class_count <= 40 else 7
    has_large_cells = class_count <= MAX_ANNOTATED_CLASS_COUNT
    height = max(4, class_count * (0.42 if has_large_cells else font_size / 62))
    character_width = font_size / 110
    margins = Margins(
        left=0.6 + character_width * max(map(len, row_labels)),
        right=1.1,
        bottom=0.6 + character_width * max(map(len, column_labels)),
    )
    with create_figure(path, title, [4 if is_multi_label else height], height, margins) as (axes,):
        # A square-root scale keeps a few errors visible beside a full diagonal.
        norm = import_optional_module("matplotlib.colors", "plot").PowerNorm(0.5, 0, 100)
        image = axes.imshow(percentages, "Blues", norm=norm, aspect="auto", interpolation="nearest")
        set_name_ticks(axes.xaxis, column_labels, path, rotation=90, fontsize=font_size)
        set_name_ticks(axes.yaxis, row_labels, path, fontsize=font_size)
        if is_multi_label:
            axes.set(xlabel="result at a threshold of 0.5", ylabel="class")
        else:
            axes.set(xlabel="predicted class", ylabel="true class")
        if has_large_cells or is_multi_label:
            for row, column in np.argwhere(table.counts):
                color = "white" if percentages[row, column] > 40 else "black"
                count = table.counts[row, column]
                axes.text(column, row, count, ha="center", va="center", color=color, size=font_size)
        add_color_bar(axes, image, "% of the images with that true label")

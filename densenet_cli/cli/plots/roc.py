"""The figure of ROC curves and precision-recall curves."""

from collections.abc import Mapping

from densenet_cli.cli.plots.figures import (
    LEGEND_ROW_HEIGHT,
    PALETTE,
    Margins,
    create_figure,
    format_class_label,
)
from densenet_cli.errors import DenseNetError
from densenet_cli.inference.curves import Curves
from densenet_cli.inference.evaluate import Evaluation
from densenet_cli.io.streams import PathLike

LINE_STYLES = ("solid", "dashed", "dashdot")
#: The number of curves that color and line style can distinguish.
MAX_CURVE_COUNT = len(PALETTE) * len(LINE_STYLES)
LEGEND_COLUMN_COUNT = 2


def select_curves(evaluation: Evaluation) -> dict[int, Curves]:
    """Return each class's curves or, past `MAX_CURVE_COUNT`, those with the lowest AUC."""
    results = evaluation.results
    aucs = results.aucs.by_class
    if not aucs:
        raise DenseNetError(
            f"no class has a ROC curve on the {results.image_count:,} images of the "
            f"{evaluation.split.name} split.",
            "A curve needs images with and without the class, and scores that are not NaN.",
        )
    class_indices = sorted(aucs, key=lambda index: aucs[index].value)[:MAX_CURVE_COUNT]
    return {index: results.compute_curves(index) for index in sorted(class_indices)}


def draw_roc(
    path: PathLike, title: str, evaluation: Evaluation, curves_by_class: Mapping[int, Curves]
) -> None:
    aucs = evaluation.results.aucs.by_class
    if len(curves_by_class) < len(aucs):
        title += f", the {len(curves_by_class)} classes with the lowest AUC"
    legend_row_count = 1 + -(-len(curves_by_class) // LEGEND_COLUMN_COUNT)
    margins = Margins(bottom=0.7 + LEGEND_ROW_HEIGHT * legend_row_count, top=0.85)
    with create_figure(path, title, [4.2, 4.2], 4.2, margins) as (roc_axes, precision_axes):
        roc_axes.plot([0, 1], [0, 1], color="0.5", linestyle="dotted", linewidth=1)
        lines = []
        labels = []
        for position, (class_index, curves) in enumerate(curves_by_class.items()):
            style_index, color_index = divmod(position, len(PALETTE))
            color = PALETTE[color_index]
            style = {"color": color, "linestyle": LINE_STYLES[style_index], "linewidth": 1.4}
            lines += roc_axes.plot(curves.false_positive_rates, curves.recalls, **style)
            # These steps enclose the average precision.
            precision_axes.plot(curves.recalls, curves.precisions, drawstyle="steps-pre", **style)
            precision_axes.axhline(curves.prevalence, color=color, linestyle="dotted", linewidth=1)
            auc = aucs[class_index]
            labels.append(
                f"{format_class_label(evaluation.class_names[class_index])}: AUC {auc.value:.3f} "
                f"({auc.low:.2f}–{auc.high:.2f}), AP {curves.average_precision:.3f}"
            )
        roc_axes.set(title="ROC", xlabel="false positive rate", ylabel="true positive rate")
        precision_axes.set(title="Precision-recall", xlabel="recall", ylabel="precision")
        for axes in (roc_axes, precision_axes):
            axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
            axes.grid(alpha=0.3)
        roc_axes.figure.legend(
            lines,
            labels,
            title="AUC with its 95% interval, and average precision (AP). Dotted lines: chance.",
            loc="lower center",
            ncols=LEGEND_COLUMN_COUNT,
            frameon=False,
        )

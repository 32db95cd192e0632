"""The figure of a comparison: its error ratios by layer, by pixel, by channel and by sample."""

import textwrap
from typing import Any

import numpy as np

from densenet_cli.cli.plots.figures import (
    BLUE,
    VERMILION,
    Margins,
    add_color_bar,
    choose_ticks,
    create_figure,
    format_log_axis,
)
from densenet_cli.cli.reports.mismatches import describe_location_and_cause, serialize_mismatches
from densenet_cli.cli.reports.record import format_layer_name
from densenet_cli.common.arrays import Array
from densenet_cli.io.streams import PathLike
from densenet_cli.verification.result import ComparisonResult

# With more samples or channels than this, a point is the maximum of several consecutive ones.
MAX_POINT_COUNT = 2000
# The ratios are clipped to these powers of ten.
MIN_EXPONENT = -8
MAX_EXPONENT = 12
_RATIO_LABEL = "largest error ÷ bound"


def _plot_ratios(axes: Any, ratios: Array, noun: str, first_index: int = 0) -> None:
    """Plot `ratios` on a logarithmic axis. `first_index` is −1 if they start with the input."""
    offsets = np.arange(0, len(ratios), -(-len(ratios) // MAX_POINT_COUNT))
    ratios = np.maximum.reduceat(ratios, offsets)
    indices = offsets + first_index
    finite_ratios = ratios[(ratios > 0) & np.isfinite(ratios)]
    low = max(np.floor(np.log10(finite_ratios.min(initial=0.1))) - 1, MIN_EXPONENT)
    high = min(np.ceil(np.log10(finite_ratios.max(initial=1))) + 1, MAX_EXPONENT)
    exponents = np.log10(np.clip(ratios, 10**low, 10**high))
    axes.axhline(0, color="black", linestyle="--", linewidth=1, label="bound")
    style = {"markersize": 7 if len(indices) < 40 else 3.5, "clip_on": False}
    for mask, color, marker, label in [
        (ratios == 0, "0.4", "v", "no error"),
        ((ratios > 0) & (ratios <= 1), BLUE, "o", "within the bound"),
        ((ratios > 1) & np.isfinite(ratios), VERMILION, "X", "beyond the bound"),
        (np.isinf(ratios), VERMILION, "^", "NaN, infinite or zeroed"),
    ]:
        if mask.any():
            axes.plot(indices[mask], exponents[mask], marker, color=color, label=label, **style)
    ticks = list(choose_ticks(int(indices[-1]) + 1, 11))
    if first_index < 0 and len(indices) < 12:
        ticks.insert(0, first_index)
    axes.set_xticks(ticks, list(map(format_layer_name, ticks)))
    axes.set(xlabel=noun, ylabel=_RATIO_LABEL, ylim=(low, high), title=f"By {noun}")
    format_log_axis(axes.yaxis)


def _plot_pixel_ratios(axes: Any, ratios: Array, title: str) -> None:
    max_ratio = float(ratios[ratios < 10.0**MAX_EXPONENT].max(initial=1))
    if (ratios > max_ratio).any():  # The clipped ratios get a color of their own.
        max_ratio *= 2
    image = axes.imshow(
        np.minimum(ratios, max_ratio), "cividis", vmin=0, vmax=max_ratio, aspect="auto"
    )
    axes.set(xlabel="column", ylabel="row", title=title)
    axes.set(yticks=choose_ticks(ratios.shape[0], 8), xticks=choose_ticks(ratios.shape[1], 8))
    add_color_bar(axes, image, _RATIO_LABEL)


def draw_errors(path: PathLike, file_names: str, result: ComparisonResult) -> None:
    """Save the figure to `path`. `result` must have statistics."""
    groups, statistics = result.groups, result.statistics
    assert groups is not None and statistics is not None
    worst = statistics.worst
    group_name = groups.describe_group(worst.group_index)
    title = (
        f"{file_names}: match" if result.match else f"{file_names}: first differ in {group_name}"
    )
    caption_lines = [
        line
        for mismatch in serialize_mismatches(result)[:1]
        for sentence in describe_location_and_cause(mismatch)
        for line in textwrap.wrap(sentence, 130, max_lines=2)
    ]
    margins = Margins(right=1.1, bottom=0.6 + 0.2 * len(caption_lines))
    with create_figure(path, title, [4.6, 3.4], 2.3, margins, rows=2) as panels:
        layer_axes, pixel_axes, channel_axes, sample_axes = panels
        group_ratios = groups.reduce_max(statistics.channel_ratios)
        _plot_ratios(layer_axes, group_ratios, groups.noun, groups.get_layer_index(0))
        layer_axes.legend(loc="best", fontsize=8)
        _plot_ratios(channel_axes, statistics.channel_ratios, "channel")
        if groups.block_shape:
            channels = groups.get_channels(worst.group_index)
            channel_axes.axvspan(channels.start - 0.5, channels.stop - 0.5, color="0.9", zorder=0)
            channel_axes.set_title(f"By channel (gray: {group_name})")
        _plot_ratios(sample_axes, np.array(statistics.sample_ratios), "sample")
        pixel_title = f"Sample {worst.nhwc_index[0]}, {group_name}"
        _plot_pixel_ratios(pixel_axes, worst.pixel_ratios, pixel_title)
        layer_axes.figure.text(0.5, 0.015, "\n".join(caption_lines), ha="center", va="bottom")

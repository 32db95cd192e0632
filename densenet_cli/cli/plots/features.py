"""The figure of one sample's feature maps."""

import numpy as np

from densenet_cli.cli.plots.figures import Margins, choose_ticks, create_figure
from densenet_cli.cli.reports.record import format_layer_name
from densenet_cli.common.arrays import Array
from densenet_cli.errors import import_optional_module
from densenet_cli.io.streams import PathLike
from densenet_cli.model.block_shape import BlockShape

MAX_MAPS_PER_ROW = 16
#: A larger feature map is subsampled to this many pixels on each side.
MAX_MAP_SIDE = 64


def build_feature_mosaic(sample: Array, shape: BlockShape) -> Array:
    """Arrange the first maps of the input and of each layer as (rows, H, columns, W).

    `sample` is a block's (H, W, C) output. A cell without a map is NaN.
    """
    step = -(-max(sample.shape[:2]) // MAX_MAP_SIDE)
    sample = sample[::step, ::step]
    height, width = sample.shape[:2]
    column_count = min(shape.k, MAX_MAPS_PER_ROW)
    mosaic = np.full((shape.layer_count + 1, height, column_count, width), np.nan, np.float32)
    for layer_index, row in enumerate(mosaic, -1):  # Index −1 is the block's input.
        maps = sample[..., shape.get_output_slice(layer_index)][..., :column_count]
        with np.errstate(over="ignore"):
            row[:, : maps.shape[2]] = maps.swapaxes(1, 2)
    return mosaic


def _choose_color_limit(mosaic: Array) -> float:
    """Return a positive limit for the color scale that ignores the largest 0.5% of magnitudes."""
    magnitudes = np.abs(mosaic[np.isfinite(mosaic)])
    if not magnitudes.any():
        return 1.0
    return float(np.percentile(magnitudes, 99.5) or magnitudes.max())


def draw_features(path: PathLike, title: str, sample: Array, shape: BlockShape) -> None:
    mosaic = build_feature_mosaic(sample, shape)
    row_count, height, column_count, width = mosaic.shape
    limit = _choose_color_limit(mosaic)
    cell_width = float(np.clip(min(4.5 / column_count, 20 / row_count), 0.45, 0.9))
    cell_height = cell_width * np.clip(height / width, 0.5, 2)
    panel_height = float(np.clip(row_count * cell_height, 2, 60))
    margins = Margins(left=0.9, right=1.3, top=0.6)
    with create_figure(path, title, [column_count * cell_width], panel_height, margins) as (axes,):
        colormap = import_optional_module("matplotlib", "plot").colormaps["RdBu_r"]
        left, right, bottom, top = extent = (-0.5, column_count - 0.5, row_count - 1.5, -1.5)
        image = axes.imshow(
            mosaic.reshape(row_count * height, column_count * width),
            colormap.with_extremes(bad="0.6"),
            vmin=-limit,
            vmax=limit,
            extent=extent,
            aspect="auto",
            interpolation="nearest",
        )
        axes.vlines(np.arange(column_count - 1) + 0.5, bottom, top, "black", linewidth=0.6)
        axes.hlines(np.arange(row_count - 1) - 0.5, left, right, "black", linewidth=0.6)
        layer_indices = [row - 1 for row in choose_ticks(row_count, 130)]
        axes.set_yticks(layer_indices, list(map(format_layer_name, layer_indices)))
        x_label = "channel within the layer"
        if column_count < max(shape.k, shape.c0):
            x_label += f" (the first {column_count})"
        axes.set(xticks=range(column_count), xlabel=x_label, ylabel="layer")
        bar_height = min(1, 4 / panel_height)
        bar_axes = axes.inset_axes((1.03, 1 - bar_height, 0.03, bar_height))
        axes.figure.colorbar(
            image, cax=bar_axes, label="value before ReLU (gray: no map)", extend="both"
        )

"""The figures of feature reuse and of class activation."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from densenet_cli.cli.plots.figures import Margins, add_color_bar, choose_ticks, create_figure
from densenet_cli.inference.attribution import ActivationMap, ReuseMap
from densenet_cli.io.streams import PathLike

#: The contour levels, as fractions of the distance from the map's median to its maximum.
CONTOUR_FRACTIONS = (0.5, 0.8)


def _label_reuse_axes(axes: Any, reuse_map: ReuseMap) -> None:
    target_count = len(reuse_map.matrix)
    step = choose_ticks(target_count, 7).step
    x_label = "target layer"
    if reuse_map.exit_name:
        # The last layer's tick stays a full step away from the exit's.
        target_ticks = {index: str(index) for index in range(0, target_count - step, step)}
        symbol = reuse_map.exit_name[0].upper()
        target_ticks[target_count - 1] = symbol
        x_label += f" ({symbol}: {reuse_map.exit_name})"
    else:
        target_ticks = {index: str(index) for index in range(0, target_count, step)}
    # Row 0 is the input, so layer 0 gets a tick only if every layer does.
    source_layers = range(step if step > 1 else 0, target_count - 1, step)
    source_ticks = {0: "input"} | {index + 1: str(index) for index in source_layers}
    axes.set_xticks(list(target_ticks), list(target_ticks.values()))
    axes.set_yticks(list(source_ticks), list(source_ticks.values()))
    axes.set(xlabel=x_label, ylabel="source layer")


def draw_reuse(path: PathLike, name: str, reuse_maps: Sequence[ReuseMap], scaled: bool) -> None:
    """Draw each block with its own color scale, because weights shrink with the fan-in."""
    max_target_count = max(len(reuse_map.matrix) for reuse_map in reuse_maps)
    side = float(np.clip(max_target_count / 12, 4.5 if len(reuse_maps) == 1 else 2.6, 6))
    bar_label = "mean |weight × BN scale|" if scaled else "mean |weight|"
    widths = [side] * len(reuse_maps)
    margins = Margins(right=1.0, gap=1.6)
    with create_figure(path, f"Feature reuse in {name}", widths, side, margins) as panels:
        for index, (axes, reuse_map) in enumerate(zip(panels, reuse_maps, strict=True)):
            image = axes.imshow(reuse_map.matrix, cmap="viridis", vmin=0, interpolation="nearest")
            _label_reuse_axes(axes, reuse_map)
            if len(reuse_maps) > 1:
                axes.set_title(f"Block {index + 1}")
            add_color_bar(axes, image, bar_label)


def _draw_contours(axes: Any, values: Any, extent: tuple[int, ...]) -> None:
    """Outline the peaks of `values`, in white on black so that they show on any image."""
    median = np.median(values)
    if min(values.shape) < 2 or not values.max() > median:
        return
    levels = [median + (values.max() - median) * fraction for fraction in CONTOUR_FRACTIONS]
    for color, line_width in [("black", 2), ("white", 0.9)]:
        axes.contour(
            values,
            levels,
            colors=color,
            linewidths=line_width,
            linestyles="solid",
            extent=extent,
            origin="upper",
        )


def draw_activation_map(path: PathLike, image_name: str, activation: ActivationMap) -> None:
    """Draw the input beside the map, which is opaque so that its colors match the color bar."""
    pixels = activation.pixels
    height, width, channel_count = pixels.shape
    map_height, map_width = activation.values.shape
    map_extent = (0, map_width * activation.stride, map_height * activation.stride, 0)
    panel_width = 3.4 * float(np.clip(width / height, 0.6, 2))
    title = f"{image_name}: {activation.label}, {activation.probability:.1%}"
    with create_figure(path, title, [panel_width] * 2, 3.4, Margins(right=1.1)) as panels:
        input_axes, map_axes = panels
        displayed_pixels = pixels if channel_count == 3 else pixels.mean(axis=2)
        input_axes.imshow(displayed_pixels, "gray", extent=(0, width, height, 0))
        _draw_contours(input_axes, activation.values, map_extent)
        image = map_axes.imshow(
            activation.values, "viridis", interpolation="bilinear", extent=map_extent
        )
        input_axes.set_title("The network's input")
        map_axes.set_title("Class activation map")
        for axes in panels:
            axes.set(xlabel="column", ylabel="row", xlim=(0, width), ylim=(height, 0))
        add_color_bar(map_axes, image, "contribution to the logit")

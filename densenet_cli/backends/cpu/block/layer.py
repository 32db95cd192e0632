"""One dense layer, with or without a bottleneck, on a band of rows."""

from collections.abc import Sequence
from typing import Protocol

from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.cpu.runtime.memory import Scratch, Workspace
from densenet_cli.backends.cpu.runtime.plan import ThreadPlan
from densenet_cli.common.arrays import Array
from densenet_cli.model.block_shape import BlockShape


class _Scratch(Workspace):
    bottleneck: Scratch


class ConvolutionPlanner(Protocol):
    def plan_forward(self, thread: ThreadPlan, grid: Grid, x: Array, out: Array) -> None: ...


def plan_layer(
    thread: ThreadPlan,
    convs: Sequence[ConvolutionPlanner],
    grid: Grid,
    rows: range,
    x: Array,
    out: Array,
    shape: BlockShape,
) -> None:
    """Plan the image rows `rows` of `out` (k, pixels) from `x` (C, pixels), which cover `grid`.

    A band recomputes the bottleneck for its halo rows, so that a layer needs no second barrier.
    """
    band, input_rows = grid.get_band(rows, shape.kernel_size[0])
    x = x[:, grid.get_column_slice(input_rows)]
    if shape.bottleneck_channels:
        scratch = thread.get_workspace(_Scratch).bottleneck
        bottleneck = scratch.get_matrix(shape.bottleneck_channels, x.shape[1])
        convs[0].plan_forward(thread, grid._replace(height=len(input_rows)), x, bottleneck)
        x = bottleneck
    convs[-1].plan_forward(thread, band, x, out[:, grid.get_column_slice(rows)])

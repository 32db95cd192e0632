"""Average and max pooling, each beside its backward pass."""

from itertools import product
from typing import NamedTuple

import numpy as np

from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.cpu.runtime.memory import Scratch, Workspace
from densenet_cli.backends.cpu.runtime.plan import ThreadPlan
from densenet_cli.common.arrays import Array, DType


class _Scratch(Workspace):
    vertically_pooled: Scratch
    maximum_mask: Scratch
    routed_gradient: Scratch


class AveragePool:
    """The mean of a (channels, pixels) matrix over 2×2 pixels or, if `is_global`, each image.

    Rows are added elementwise. Columns are averaged by a product with a constant matrix, because
    strided sums would enter NumPy's inner loop once for each short row.
    """

    def __init__(self, grid: Grid, dtype: DType, *, is_global: bool = False) -> None:
        pool_height, pool_width = (grid.height, grid.width) if is_global else (2, 2)
        self._grid = grid
        self._pool_height = pool_height
        self.output_grid = Grid(
            grid.image_count, grid.height // pool_height, grid.width // pool_width
        )
        output_columns = np.arange(grid.width)[:, None] // pool_width
        is_in_window = output_columns == np.arange(self.output_grid.width)
        self._column_weights = (is_in_window / (pool_height * pool_width)).astype(dtype)

    def _get_views(self, thread: ThreadPlan, x: Array, out: Array) -> tuple[Array, Array, Array]:
        """Return the groups of rows in `x`, scratch for each group's sum, and the rows of `out`."""
        grid = self._grid
        channel_count = len(x)
        pooled_rows = range(self.output_grid.height * self._pool_height)
        row_groups = x[:, grid.get_column_slice(pooled_rows)].reshape(
            channel_count, -1, self._pool_height, grid.row_length
        )
        row_sums = thread.get_workspace(_Scratch).vertically_pooled.get_array(
            channel_count, self.output_grid.height * grid.image_count, grid.width
        )
        return row_groups, row_sums, out.reshape(channel_count, -1, self.output_grid.width)

    def plan_forward(self, thread: ThreadPlan, x: Array, out: Array) -> None:
        row_groups, row_sums, out_rows = self._get_views(thread, x, out)
        group_sums = row_sums.reshape(row_groups[:, :, 0].shape)
        if self._pool_height == 2:
            thread.add_step(np.add, row_groups[:, :, 0], row_groups[:, :, 1], group_sums)
        else:
            thread.add_step(np.add.reduce, row_groups, 2, None, group_sums)
        if out.flags.c_contiguous:  # One product then serves all channels.
            row_sums = row_sums.reshape(-1, self._grid.width)
            out_rows = out_rows.reshape(-1, self.output_grid.width)
        thread.add_step(np.matmul, row_sums, self._column_weights, out_rows)

    def plan_backward(self, thread: ThreadPlan, d_out: Array, d_x: Array) -> None:
        row_groups, row_sums, out_rows = self._get_views(thread, d_x, d_out)
        multiply = np.multiply if self.output_grid.width == 1 else np.matmul
        thread.add_step(multiply, out_rows, self._column_weights.T.copy(), row_sums)
        thread.add_step(np.copyto, row_groups, row_sums.reshape(row_groups[:, :, :1].shape))
        if self._grid.height % self._pool_height:  # The pool drops an odd last row.
            thread.add_step(d_x[:, -self._grid.row_length :].fill, 0)


class _Tap(NamedTuple):
    """Along one axis, the outputs for which a max pool's tap is in the image, and its inputs."""

    outputs: slice
    inputs: slice


def _list_taps(input_length: int) -> list[_Tap]:
    """Return the three taps of a window with stride 2 and padding 1."""
    output_length = (input_length + 1) // 2
    return [
        _Tap(slice(1, output_length), slice(1, 2 * output_length - 2, 2)),
        _Tap(slice(output_length), slice(0, input_length, 2)),
        _Tap(slice(input_length // 2), slice(1, input_length, 2)),
    ]


def _plan_last_axis_max(thread: ThreadPlan, x: Array, out: Array) -> None:
    previous, center, following = _list_taps(x.shape[-1])
    centers = x[..., center.inputs]
    thread.add_step(
        np.maximum,
        centers[..., following.outputs],
        x[..., following.inputs],
        out=out[..., following.outputs],
    )
    if x.shape[-1] % 2:  # The last center has no following input.
        thread.add_step(np.copyto, out[..., -1], centers[..., -1])
    maxima = out[..., previous.outputs]
    thread.add_step(np.maximum, maxima, x[..., previous.inputs], out=maxima)


def plan_max_pool(thread: ThreadPlan, x: Array, out: Array) -> None:
    """Pool 3×3 with stride 2 and padding 1, from (C, H, N, W) to (C, ⌈H/2⌉, N, ⌈W/2⌉)."""
    scratch = thread.get_workspace(_Scratch).vertically_pooled
    vertically_pooled = scratch.get_array(*out.shape[:3], x.shape[3])
    _plan_last_axis_max(thread, x.swapaxes(1, 3), vertically_pooled.swapaxes(1, 3))
    _plan_last_axis_max(thread, vertically_pooled, out)


def plan_max_pool_backward(
    thread: ThreadPlan, x: Array, out: Array, d_out: Array, d_x: Array
) -> None:
    """Route `d_out` to each window's first maximum, as PyTorch does. This overwrites `d_out`."""
    workspace = thread.get_workspace(_Scratch)
    thread.add_step(d_x.fill, 0)
    for row_tap, column_tap in product(_list_taps(x.shape[1]), _list_taps(x.shape[3])):
        inputs = np.s_[:, row_tap.inputs, :, column_tap.inputs]
        outputs = np.s_[:, row_tap.outputs, :, column_tap.outputs]
        remaining = d_out[outputs]
        is_maximum = workspace.maximum_mask.get_array(*remaining.shape, dtype=bool)
        routed = workspace.routed_gradient.get_array(*remaining.shape)
        thread.add_step(np.equal, x[inputs], out[outputs], is_maximum)
        thread.add_step(np.copyto, routed, is_maximum)
        thread.add_step(np.multiply, routed, remaining, routed)
        thread.add_step(np.subtract, remaining, routed, remaining)
        thread.add_step(np.add, d_x[inputs], routed, d_x[inputs])

"""The gradients of a convolution, and the reductions over long rows that training needs."""

import numpy as np

from densenet_cli.backends.cpu.kernels import gemm
from densenet_cli.backends.cpu.kernels.direct import Grid, get_tap_views, plan_border_zeroing
from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.backends.cpu.runtime.memory import Scratch, Workspace
from densenet_cli.backends.cpu.runtime.plan import ThreadPlan
from densenet_cli.common.arrays import Array, find_largest_divisor
from densenet_cli.common.shapes import Size

# Blocks with fewer rows or columns than these are slower than one packed product.
MIN_BLOCK_ROWS = 8
MIN_PANEL_WIDTH = 256
# A dot product is not split into segments much shorter than this.
MIN_SEGMENT_LENGTH = 64


class _Scratch(Workspace):
    partial_sums: Scratch


def plan_convolution_backward(
    thread: ThreadPlan,
    weights: Array,
    kernel_size: Size,
    grid: Grid,
    *,
    x: Array,
    d_out: Array,
    d_weights: Array,
    d_x: Array,
) -> None:
    """Plan the gradients of `plan_convolution`. A shorter `d_x` receives the last rows of x's."""
    d_products = d_out
    if kernel_size != (1, 1):
        d_products, shifted_products = get_tap_views(thread, kernel_size, len(d_out), grid)
        thread.add_step(np.copyto, shifted_products, d_out)
        plan_border_zeroing(thread, d_products.reshape(shifted_products.shape), grid, direction=-1)
    plan_matmul_transposed(thread, d_products, x, d_weights)
    gemm.plan_matmul(thread, weights[:, -len(d_x) :].T, d_products, d_x)


def plan_matmul_transposed(thread: ThreadPlan, a: Array, b: Array, out: Array) -> None:
    """Plan `out` = `a` @ `b`.T, for operands with few rows and many columns.

    Where BLAS has a small-matrix kernel, the columns are split into panels and the rows into
    blocks within its limits, and the panels' results are added.
    """
    max_panel_width = tuning.SMALL_GEMM_MAX_MACS // tuning.SMALL_GEMM_NT_MAX_OUTPUTS
    panel_width = find_largest_divisor(a.shape[1], max_panel_width)
    a_block_rows = find_largest_divisor(len(a), tuning.SMALL_GEMM_NT_MAX_ROWS)
    has_large_blocks = a_block_rows >= MIN_BLOCK_ROWS and panel_width >= MIN_PANEL_WIDTH
    if not (gemm.has_small_gemm_kernel() and has_large_blocks):
        thread.add_step(np.matmul, a, b.T, out)
        return
    panel_count = a.shape[1] // panel_width
    partial_sums = thread.get_workspace(_Scratch).partial_sums.get_array(panel_count, *out.shape)
    a_blocks = gemm.view_panels(a, panel_count, panel_width).reshape(
        panel_count, 1, -1, a_block_rows, panel_width
    )

    def plan_blocks(b_rows: slice, b_block_rows: int) -> None:
        b_blocks = gemm.view_panels(b[b_rows], panel_count, panel_width).reshape(
            panel_count, -1, 1, b_block_rows, panel_width
        )
        out_blocks = partial_sums[..., b_rows].reshape(
            panel_count, -1, a_block_rows, b_blocks.shape[1], b_block_rows
        )
        thread.add_step(
            np.matmul, a_blocks, b_blocks.swapaxes(3, 4), out_blocks.transpose(0, 3, 1, 2, 4)
        )

    full_block_rows = min(len(b), tuning.SMALL_GEMM_NT_MAX_OUTPUTS // a_block_rows // 4 * 4)
    remainder = len(b) % full_block_rows
    plan_blocks(slice(len(b) - remainder), full_block_rows)
    if remainder:
        plan_blocks(slice(-remainder, None), remainder)
    thread.add_step(np.add.reduce, partial_sums, 0, None, out)


def plan_row_dots(thread: ThreadPlan, a: Array, b: Array, out: Array) -> None:
    """Plan the dot product of each row of `a` (C, N) with that of `b`, or with the vector `b`."""
    row_count, column_count = a.shape
    # NumPy holds the GIL during a call with few outputs, so each row is split into segments.
    max_segment_count = min(
        2 * tuning.GIL_RELEASE_MIN_OUTPUTS // row_count + 1, column_count // MIN_SEGMENT_LENGTH + 1
    )
    segment_count = find_largest_divisor(column_count, max_segment_count)
    partial_sums = thread.get_workspace(_Scratch).partial_sums.get_array(row_count, segment_count)
    segments = a.reshape(row_count, segment_count, -1)
    thread.add_step(np.vecdot, segments, b.reshape(-1, *segments.shape[1:]), partial_sums)
    ones = thread.allocator.get_constant_vector(1, segment_count)
    thread.add_step(np.matmul, partial_sums, ones, out)

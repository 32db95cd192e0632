"""Winograd's F(4, 3) along the vertical axis, with horizontal taps shifted as in `direct`.

With BN, every layer activates its inputs differently, and must transform all of them again. The
overlap-add form has the cheapest input transform. The four rows of a tile are the coefficients of
a polynomial, which is evaluated at six points; its values at 0 and at infinity are the first and
last rows themselves. The products with the kernel's values are interpolated to six output rows, of
which the outer two are added to the neighboring tiles.

Rows are stored by phase, which is a row's index within its tile: (4, C, tiles · row length). Each
transform is then one long product, whereas short ones would contend for a lock inside BLAS.
"""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.cpu.kernels.gemm import plan_matmul
from densenet_cli.backends.cpu.kernels.winograd import PATCH_SIZE, TILE_SIZES, build_transforms
from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.backends.cpu.runtime.memory import Scratch, Workspace, compute_pitch
from densenet_cli.backends.cpu.runtime.plan import ThreadPlan
from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import ConvShape

TILE_SIZE = TILE_SIZES[3, 3]
# Among the six points, 0 and infinity need no transform, and the four others do.
OUTER_POINTS = slice(None, None, PATCH_SIZE - 1)
INNER_POINTS = slice(1, PATCH_SIZE - 1)


class _Scratch(Workspace):
    phases: Scratch
    evaluations: Scratch
    products: Scratch
    sums: Scratch


def transform_weights(weights: Array, out: Array) -> None:
    """Evaluate `flatten_kernel` weights, (3·3·k, C), at the six points into `out` (6, 3·k, C)."""
    flipped = build_transforms(TILE_SIZE, weights.dtype).kernel[:, ::-1].astype(weights.dtype)
    np.matmul(flipped, weights.reshape(3, -1), out.reshape(PATCH_SIZE, -1))


def _count_tiles(grid: Grid) -> int:
    return -(-grid.input_height // TILE_SIZE)


def is_faster_than_direct(conv: ConvShape, grid: Grid) -> bool:
    """Compare the estimated costs of the two algorithms for one column of pixels."""
    if conv.kernel_size != (3, 3):
        return False
    tile_count = _count_tiles(grid)
    row_product_count = 3 * conv.out_channels
    direct_cost = grid.input_height * 3 * row_product_count * (conv.in_channels + tuning.PASS_MACS)
    product_cost = PATCH_SIZE * row_product_count * conv.in_channels
    transform_cost = (conv.in_channels + row_product_count) * tuning.ROW_TRANSFORM_MACS
    return (
        tile_count * (product_cost + transform_cost) < direct_cost
        and tile_count * grid.row_length >= tuning.ROW_WINOGRAD_MIN_COLUMNS
    )


def _pair_views(
    grid: Grid, phases: Array, matrix: Array, first_row: int
) -> Iterator[tuple[Array, Array]]:
    """Yield views of `phases` and of `matrix` (C, pixels), whose rows start at `first_row`.

    There is a pair for a partial first tile, for the full tiles and for a partial last tile.
    """
    rows = matrix.reshape(len(matrix), -1, grid.row_length)
    used_phases = phases[..., : _count_tiles(grid) * grid.row_length]
    tiles = used_phases.reshape(TILE_SIZE, len(matrix), -1, grid.row_length)
    stop_row = first_row + rows.shape[1]
    aligned_start = min(stop_row, -(-first_row // TILE_SIZE) * TILE_SIZE)
    aligned_stop = max(first_row, stop_row // TILE_SIZE * TILE_SIZE)
    for start, stop in pairwise(sorted({first_row, aligned_start, aligned_stop, stop_row})):
        phase_slice = slice(start % TILE_SIZE, (stop - 1) % TILE_SIZE + 1)
        tile_slice = slice(start // TILE_SIZE, -(-stop // TILE_SIZE))
        phase_view = tiles[phase_slice, :, tile_slice].transpose(1, 2, 0, 3)
        yield phase_view, rows[:, start - first_row : stop - first_row].reshape(phase_view.shape)


def plan_phase_copy(thread: ThreadPlan, grid: Grid, x: Array) -> Array:
    """Copy `x` (C, input pixels) into scratch phases (4, 1 + C, pitch), after a channel of ones."""
    pitch = compute_pitch(_count_tiles(grid) * grid.row_length, thread.dtype)
    scratch = thread.get_workspace(_Scratch).phases
    phases = scratch.get_matrix(TILE_SIZE, (1 + len(x)) * pitch).reshape(TILE_SIZE, -1, pitch)
    thread.add_step(phases[:, 0].fill, 1)
    for phase_view, row_view in _pair_views(grid, phases[:, 1:], x, 0):
        thread.add_step(np.copyto, phase_view, row_view)
    return phases


def plan_row_convolution(
    thread: ThreadPlan, weights: Array, grid: Grid, phases: Array, out: Array
) -> None:
    """Convolve `phases` with `transform_weights` weights into `out` (k, output pixels)."""
    workspace = thread.get_workspace(_Scratch)
    # The overlap-add form uses the transposes of the usual transforms, with their roles swapped.
    transforms = build_transforms(TILE_SIZE, thread.dtype)
    evaluation_matrix = transforms.inverse.T[INNER_POINTS].copy()
    interpolation_matrix = transforms.data.T.repeat(3, axis=1)
    _, channel_count, pitch = phases.shape
    k = len(out)
    row_length = grid.row_length
    column_count = _count_tiles(grid) * row_length

    if partial_height := grid.input_height % TILE_SIZE:
        thread.add_step(
            phases[partial_height:, :, column_count - row_length : column_count].fill, 0
        )
    evaluations = workspace.evaluations.get_matrix(len(evaluation_matrix), channel_count * pitch)
    plan_matmul(thread, evaluation_matrix, phases.reshape(TILE_SIZE, -1), evaluations)
    inner_values = evaluations.reshape(len(evaluations), -1, pitch)[..., :column_count]
    outer_values = phases[:: TILE_SIZE - 1, :, :column_count]

    # The products are written contiguously, and read as rows that are one element longer. Each of
    # the three taps is thereby shifted by one more pixel, and the interpolation also adds the taps.
    buffer = workspace.products.get_array(PATCH_SIZE, 3, k * pitch + 1)
    products = buffer.reshape(PATCH_SIZE, -1)[:, 1:-2].reshape(PATCH_SIZE, 3 * k, pitch)
    products = products[..., :column_count]
    plan_matmul(thread, weights[OUTER_POINTS], outer_values, products[OUTER_POINTS])
    plan_matmul(thread, weights[INNER_POINTS], inner_values, products[INNER_POINTS])
    taps = buffer[..., :-1].reshape(PATCH_SIZE, 3, k, pitch)
    thread.add_step(taps[:, 0, :, : column_count : grid.width].fill, 0)
    thread.add_step(taps[:, 2, :, grid.width - 1 : column_count : grid.width].fill, 0)
    flat_sums = workspace.sums.get_matrix(PATCH_SIZE, k * pitch)
    plan_matmul(thread, interpolation_matrix, taps.reshape(3 * PATCH_SIZE, -1), flat_sums)

    sums = flat_sums.reshape(PATCH_SIZE, k, pitch)
    upper_tiles = sums[..., : column_count - row_length]
    lower_tiles = sums[..., row_length:column_count]
    thread.add_step(np.add, upper_tiles[4], lower_tiles[0], upper_tiles[4])
    thread.add_step(np.add, lower_tiles[1], upper_tiles[5], lower_tiles[1])
    for phase_view, row_view in _pair_views(grid, sums[1:-1], out, grid.halo_above):
        thread.add_step(np.copyto, row_view, phase_view)

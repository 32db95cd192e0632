"""Direct convolution on (channels, pixels) matrices: multiply first, and shift afterwards.

A tap is one position (i, j) of the kernel. With p a pixel's column in the matrix,

    products[i, j] = kernel[i, j]ᵀ @ x                      one matrix product for all taps
    out[:, p] = Σ products[i, j][:, p + offset(i, j)]       one reduction over shifted views

Zero padding amounts to zeroing the few products whose shift would cross an image's edge.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from densenet_cli.backends.cpu.kernels.gemm import plan_matmul
from densenet_cli.backends.cpu.runtime.memory import Scratch, Workspace, compute_pitch
from densenet_cli.backends.cpu.runtime.plan import ThreadPlan
from densenet_cli.backends.cpu.runtime.tuning import MAX_TAP_COUNT
from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import Size, get_same_padding


class Grid(NamedTuple):
    """The images in a (channels, pixels) matrix, side by side: the pixel order is (H, N, W).

    A band writes `height` rows, and also reads `halo_above` and `halo_below` neighboring rows.
    """

    image_count: int
    height: int
    width: int
    halo_above: int = 0
    halo_below: int = 0

    @property
    def pixel_count(self) -> int:
        return self.image_count * self.height * self.width

    @property
    def row_length(self) -> int:
        """The pixels in one row of all images."""
        return self.image_count * self.width

    @property
    def input_height(self) -> int:
        return self.halo_above + self.height + self.halo_below

    def get_column_slice(self, rows: range) -> slice:
        """Return the matrix columns that hold the image rows `rows`."""
        return slice(rows.start * self.row_length, rows.stop * self.row_length)

    def get_band(self, rows: range, kernel_height: int) -> tuple["Grid", range]:
        """Return the grid of `rows`, and the input rows that a kernel reads for them."""
        top_padding, bottom_padding = get_same_padding(kernel_height)
        start = max(rows.start - top_padding, 0)
        stop = min(rows.stop + bottom_padding, self.height)
        band = Grid(self.image_count, len(rows), self.width, rows.start - start, stop - rows.stop)
        return band, range(start, stop)

    def unflatten(self, x: Array) -> Array:
        """View (..., pixels) as (..., H, N, W)."""
        return x.reshape(*x.shape[:-1], self.height, self.image_count, self.width)


class _Scratch(Workspace):
    products: Scratch
    padded_input: Scratch
    sums: Scratch
    partial_sums: Scratch


def flatten_kernel(kernel: Array) -> Array:
    """Reshape (kh, kw, C, k) to the matrix (kh·kw·k, C) that `plan_convolution` takes."""
    return kernel.transpose(0, 1, 3, 2).reshape(-1, kernel.shape[2])


def get_tap_views(thread: ThreadPlan, kernel_size: Size, k: int, grid: Grid) -> tuple[Array, Array]:
    """Return two views of one scratch buffer for the products of all taps.

    The first, (kh·kw·k, input pixels), is indexed by input pixel. The second, (kh, kw, k, output
    pixels), is indexed by the output pixel to which each product belongs.
    """
    kh, kw = kernel_size
    input_pixel_count = grid.pixel_count + (grid.halo_above + grid.halo_below) * grid.row_length
    pitch = compute_pitch(input_pixel_count + kw, thread.dtype)
    # The shifted view of the first and last taps extends into these margins.
    margin = compute_pitch(kh * grid.row_length + kw, thread.dtype)
    buffer = thread.get_workspace(_Scratch).products.get_array(kh * kw * k * pitch + 2 * margin)
    first_row = grid.halo_above - get_same_padding(kh)[0]
    offset = margin + first_row * grid.row_length - get_same_padding(kw)[0]
    strides = (kw * k * pitch + grid.row_length, k * pitch + 1, pitch, 1)
    shifted_products = np.ndarray(
        (kh, kw, k, grid.pixel_count),
        thread.dtype,
        buffer,
        offset * buffer.itemsize,
        [stride * buffer.itemsize for stride in strides],
    )
    return buffer[margin:-margin].reshape(-1, pitch)[:, :input_pixel_count], shifted_products


def plan_border_zeroing(thread: ThreadPlan, products: Array, grid: Grid, direction: int) -> None:
    """Zero the `products` (kh, kw, k, pixels) whose tap pairs them with a pixel outside the image.

    `direction` is 1 if the last axis is the output pixel, and −1 if it is the input pixel.
    """
    planes = grid.unflatten(products)
    # Each view has one kernel axis first, and the matching image axis second to last.
    for view, halo_before, halo_after in (
        (planes.swapaxes(3, 4), grid.halo_above, grid.halo_below),
        (planes.transpose(1, 0, 2, 3, 5, 4), 0, 0),
    ):
        for tap_index, tap_products in enumerate(view):
            shift = (tap_index - get_same_padding(len(view))[0]) * direction
            if shift + halo_before < 0:
                thread.add_step(tap_products[..., : -shift - halo_before, :].fill, 0)
            elif shift - halo_after > 0:
                thread.add_step(tap_products[..., halo_after - shift :, :].fill, 0)


def plan_tap_sum(thread: ThreadPlan, shifted_products: Array, grid: Grid, out: Array) -> None:
    """Sum `shifted_products` (kh, kw, k, pixels) into `out` (k, pixels), with zero padding."""
    plan_border_zeroing(thread, shifted_products, grid, direction=1)
    thread.add_step(np.add.reduce, shifted_products, (0, 1), None, out)


def plan_convolution(
    thread: ThreadPlan, weights: Array, kernel_size: Size, grid: Grid, x: Array, out: Array
) -> None:
    """Convolve `x` (C, input pixels) with `flatten_kernel` weights into `out` (k, pixels)."""
    k = len(out)
    if kernel_size == (1, 1):
        plan_matmul(thread, weights, x, out)
    elif kernel_size[0] * kernel_size[1] > MAX_TAP_COUNT:
        _plan_large_convolution(thread, weights.reshape(*kernel_size, k, -1), grid, x, out)
    else:
        products, shifted_products = get_tap_views(thread, kernel_size, k, grid)
        plan_matmul(thread, weights, x, products)
        plan_tap_sum(thread, shifted_products, grid, out)


def _plan_large_convolution(
    thread: ThreadPlan, weights: Array, grid: Grid, x: Array, out: Array
) -> None:
    """Convolve with `weights` (kh, kw, k, C) a few taps at a time, to bound the scratch memory.

    Each image row is followed by a gap of zeros, which pads it on the right and the next row on
    the left.
    """
    kh, kw, k, channel_count = weights.shape
    top_padding, _ = get_same_padding(kh)
    left_padding, right_padding = get_same_padding(kw)
    gap = min(right_padding, grid.width - 1)
    row_length = grid.image_count * (grid.width + gap)
    input_length = grid.input_height * row_length
    workspace = thread.get_workspace(_Scratch)
    padded = workspace.padded_input.get_matrix(channel_count, input_length + 2 * gap)
    sums = workspace.sums.get_matrix(k, grid.height * row_length)

    def view_without_gaps(matrix: Array) -> Array:
        planes = matrix.reshape(len(matrix), -1, grid.image_count, grid.width + gap)
        return planes[..., : grid.width]

    thread.add_step(padded.fill, 0)
    thread.add_step(sums.fill, 0)
    interior = view_without_gaps(padded[:, gap : gap + input_length])
    thread.add_step(np.copyto, interior, x.reshape(interior.shape))
    # Taps further than `gap` from the center meet only padding.
    tap_columns = range(max(0, left_padding - gap), left_padding + gap + 1)
    for kernel_row in range(kh):
        row_shift = kernel_row - top_padding + grid.halo_above
        start = max(0, -row_shift) * row_length
        stop = min(grid.height, grid.input_height - row_shift) * row_length
        if start >= stop:
            continue
        for first_tap in tap_columns[::MAX_TAP_COUNT]:
            taps = weights[kernel_row, first_tap : min(first_tap + MAX_TAP_COUNT, tap_columns.stop)]
            offset = gap + row_shift * row_length + first_tap - left_padding
            _plan_tap_run(thread, taps, padded[:, offset + start :], sums[:, start:stop])
    thread.add_step(np.copyto, grid.unflatten(out), view_without_gaps(sums))


def _plan_tap_run(thread: ThreadPlan, taps: Array, x: Array, sums: Array) -> None:
    """Add Σ `taps`[j] @ `x`[:, p + j] to `sums`[:, p], for adjacent `taps` of shape (n, k, C)."""
    tap_count, k, channel_count = taps.shape
    length = sums.shape[1]
    workspace = thread.get_workspace(_Scratch)
    products = workspace.products.get_matrix(tap_count * k, length + tap_count - 1)
    partial_sums = workspace.partial_sums.get_matrix(k, length)
    row_stride, item_size = products.strides
    shifted_products = as_strided(
        products, (tap_count, k, length), (k * row_stride + item_size, row_stride, item_size)
    )
    thread.add_step(np.matmul, taps.reshape(-1, channel_count), x[:, : products.shape[1]], products)
    thread.add_step(np.add.reduce, shifted_products, 0, None, partial_sums)
    thread.add_step(np.add, sums, partial_sums, sums)

"""One convolution of NHWC arrays, in chunks that fit the cache.

im2col moves kh·kw·C values for each pixel, and the direct convolution kh·kw·k, so the channel
counts select the algorithm. BLAS reads NHWC as a transposed operand, without a copy.
"""

import math
from functools import partial
from itertools import product

import numpy as np

from densenet_cli.backends.cpu.kernels.direct import (
    Grid,
    flatten_kernel,
    get_tap_views,
    plan_tap_sum,
)
from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.backends.cpu.runtime.blas import get_blas_thread_counts, map_with_serial_blas
from densenet_cli.backends.cpu.runtime.plan import ParallelPlan, PlanCache, run_steps
from densenet_cli.common.arrays import (
    Array,
    DType,
    compute_chunk_size,
    get_result_dtype,
    split_range,
)
from densenet_cli.common.shapes import get_same_padding
from densenet_cli.common.threads import MAX_THREAD_COUNT, resolve_thread_count
from densenet_cli.common.windows import split_windows, view_windows

Shape = tuple[int, ...]


class _StackedGrid(Grid):
    """Images one below the other, so that the pixel order is (N, H, W)."""

    @property
    def row_length(self) -> int:
        return self.width

    def unflatten(self, x: Array) -> Array:
        stacked = x.reshape(*x.shape[:-1], self.image_count, self.height, self.width)
        return stacked.swapaxes(-2, -3)


class _DirectPlan(ParallelPlan):
    """Direct convolution, for a padding that does not enlarge the image.

    The chunk is several whole images, or a band of one with `top_padding` zero rows above it.
    """

    def __init__(
        self, dtype: DType, x_shape: Shape, kernel_shape: Shape, out_shape: Shape, top_padding: int
    ) -> None:
        super().__init__(dtype)
        (thread,) = self.threads
        image_count, height, width, _ = x_shape
        kh, kw, _, k = kernel_shape
        _, out_height, out_width, _ = out_shape
        first_row = get_same_padding(kh)[0] - top_padding
        first_column = (width - out_width) // 2
        if image_count > 1:  # Whole images keep all rows, so that their stride stays uniform.
            grid: Grid = _StackedGrid(image_count, height, width)
        else:
            grid = Grid(1, out_height, width, first_row, height - out_height - first_row)
        self._products, shifted_products = get_tap_views(thread, (kh, kw), k, grid)
        sums = self.allocator.allocate_matrix(k, grid.pixel_count)
        plan_tap_sum(thread, shifted_products, grid, sums)
        self._steps = thread.take_steps()
        images = grid.unflatten(sums).transpose(2, 1, 3, 0)
        cropped = images[:, first_row - grid.halo_above :, first_column:]
        self._result = cropped[:, :out_height, :out_width]

    def run(self, x: Array, weights: Array, out: Array) -> None:
        pixels = np.ascontiguousarray(x, out.dtype).reshape(-1, x.shape[3])
        np.matmul(weights, pixels.T, self._products)
        run_steps(self._steps)
        np.copyto(out, self._result)


class _Im2colPlan(ParallelPlan):
    """Copy each window into a matrix row, and multiply. The parameters are `_DirectPlan`'s."""

    def __init__(
        self, dtype: DType, x_shape: Shape, kernel_shape: Shape, out_shape: Shape, top_padding: int
    ) -> None:
        super().__init__(dtype)
        (thread,) = self.threads
        image_count, height, width, channel_count = x_shape
        kh, kw, _, _ = kernel_shape
        padded = self.allocator.allocate_zeros(
            image_count, out_shape[1] + kh - 1, out_shape[2] + kw - 1, channel_count
        )
        left_padding = (padded.shape[2] - width) // 2
        self._interior = padded[:, top_padding:, left_padding:][:, :height, :width]
        windows = view_windows(padded, (kh, kw))
        chunks = split_windows(windows)
        scratch = self.allocator.allocate_zeros(windows[chunks[0]].size)
        # NumPy copies a window's row fastest as one item, in a loop over the pixels.
        row_dtype = np.dtype((np.void, kw * channel_count * dtype.itemsize))
        self._chunks = []
        for chunk in chunks:
            source = windows[chunk].reshape(*windows[chunk].shape[:4], -1)
            target = scratch[: source.size].reshape(source.shape)
            for row in range(kh):
                thread.add_step(
                    np.copyto,
                    target.view(row_dtype)[..., row, 0],
                    source.view(row_dtype)[..., row, 0],
                )
            matrix = target.reshape(-1, kh * kw * channel_count)
            self._chunks.append((chunk, thread.take_steps(), matrix))

    def run(self, x: Array, weights: Array, out: Array) -> None:
        np.copyto(self._interior, x)
        for chunk, copy_steps, matrix in self._chunks:
            for copy_step in copy_steps:
                copy_step()
            np.matmul(matrix, weights, out[chunk].reshape(len(matrix), -1))


_plans = PlanCache[_DirectPlan | _Im2colPlan](resolve_thread_count(None))


def _should_use_direct(x_shape: Shape, kernel: Array, padding: int, out_shape: Shape) -> bool:
    """Direct convolution computes one sum for each input pixel, and skips the padding."""
    kh, kw, channel_count, k = kernel.shape
    return (
        channel_count > k
        and kh * kw <= tuning.MAX_TAP_COUNT
        and 2 * padding < min(kh, kw)
        and x_shape[1] * x_shape[2] < 2 * out_shape[1] * out_shape[2]
        # The product of a non-finite weight with padding is NaN, and must not be skipped.
        and (padding == 0 or bool(np.isfinite(kernel).all()))
    )


def _split_output(
    out_shape: Shape, kh: int, scratch_bytes_per_pixel: int, thread_count: int
) -> list[tuple[range, range]]:
    """Return each chunk's image range and row range: several whole images, or a band of one."""
    image_count, height, width, _ = out_shape
    max_pixel_count = min(tuning.CONV_PIXELS, tuning.CONV_BYTES // scratch_bytes_per_pixel)
    chunk_size = compute_chunk_size(image_count, max_pixel_count // (height * width), thread_count)
    band_height = height
    if chunk_size == 1:
        max_band_height = max(2 * max_pixel_count // width, tuning.BAND_ROWS * kh)
        band_count_multiple = thread_count // math.gcd(image_count, thread_count)
        band_height = compute_chunk_size(height, max_band_height, band_count_multiple)
    return list(product(split_range(image_count, chunk_size), split_range(height, band_height)))


def _would_blas_exceed(thread_count: int | None, mac_count: int) -> bool:
    """Return whether BLAS could use more than `thread_count` threads for a job of this size.

    The cap on the default count does not apply, because BLAS's threads do not need the GIL.
    """
    if mac_count < tuning.MIN_BLAS_PARALLEL_MACS:
        return False
    max_thread_count = resolve_thread_count(thread_count, MAX_THREAD_COUNT)
    return max(get_blas_thread_counts(), default=1) > max_thread_count


@np.errstate(all="ignore")
def _compute_chunk(
    plan_class: type[_DirectPlan | _Im2colPlan],
    x: Array,
    weights: Array,
    kernel_shape: Shape,
    padding: int,
    out: Array,
    chunk: tuple[range, range],
) -> None:
    """Compute the images and rows of `out` that `chunk` selects."""
    images, rows = chunk
    start_row = rows.start - padding
    stop_row = rows.stop - padding + kernel_shape[0] - 1
    x_chunk = x[images.start : images.stop, max(start_row, 0) : max(stop_row, 0)]
    out_chunk = out[images.start : images.stop, rows.start : rows.stop]
    arguments = (out.dtype, x_chunk.shape, kernel_shape, out_chunk.shape, max(-start_row, 0))
    with _plans.borrow_plan(
        (plan_class.__name__, arguments), partial(plan_class, *arguments)
    ) as plan:
        plan.run(x_chunk, weights, out_chunk)


def convolve_nhwc(x: Array, kernel: Array, padding: int, thread_count: int | None) -> Array:
    """Cross-correlate `x` with `kernel` (kh, kw, C, k), after `padding` zeros on every side."""
    dtype = get_result_dtype(x.dtype, kernel.dtype)
    kh, kw, channel_count, k = kernel.shape
    out_shape = (len(x), x.shape[1] + 2 * padding - kh + 1, x.shape[2] + 2 * padding - kw + 1, k)
    out = np.empty(out_shape, dtype)
    mac_count = out.size * kh * kw * channel_count
    if thread_count is not None:
        thread_count = resolve_thread_count(thread_count)
    if not x.size or not k:  # The windows contain only padding.
        out[...] = np.where(np.isfinite(kernel).all(axis=(0, 1, 2)), 0, np.nan)
        return out
    plan_class: type[_DirectPlan | _Im2colPlan]
    if _should_use_direct(x.shape, kernel, padding, out_shape):
        plan_class = _DirectPlan
        weights = np.ascontiguousarray(flatten_kernel(kernel), dtype)
        scratch_values_per_pixel = kh * kw * k
    else:
        plan_class = _Im2colPlan
        weights = np.ascontiguousarray(kernel.reshape(-1, k), dtype)
        scratch_values_per_pixel = channel_count
    compute_chunk = partial(_compute_chunk, plan_class, x, weights, kernel.shape, padding, out)
    worker_count = resolve_thread_count(thread_count) if mac_count > tuning.MIN_PARALLEL_MACS else 1
    chunks = _split_output(out_shape, kh, scratch_values_per_pixel * dtype.itemsize, worker_count)
    if len(chunks) == 1 and not _would_blas_exceed(thread_count, mac_count):
        compute_chunk(chunks[0])  # For so short a job, BLAS's threads wake sooner than the pool's.
    else:
        map_with_serial_blas(compute_chunk, chunks, min(worker_count, len(chunks)))
    return out

"""Immediate convolution of planes, the (C, H, N, W) layout that direct convolution takes."""

import threading

import numpy as np
from numpy.typing import DTypeLike

from densenet_cli.backends.cpu.kernels.direct import Grid, flatten_kernel, plan_convolution
from densenet_cli.backends.cpu.runtime.memory import Allocator
from densenet_cli.backends.cpu.runtime.plan import ThreadPlan, run_steps
from densenet_cli.backends.cpu.runtime.tuning import BAND_ROWS, CONVOLVER_PIXELS
from densenet_cli.common.arrays import Array, compute_chunk_size, split_range
from densenet_cli.reference.block import convolve


def convert_to_planes(nhwc: Array, dtype: DTypeLike = np.float64) -> Array:
    """Return `nhwc` as a contiguous (C, H, N, W) array of type `dtype`."""
    return np.ascontiguousarray(nhwc.transpose(3, 1, 0, 2), dtype)


def view_as_nhwc(planes: Array) -> Array:
    return planes.transpose(2, 1, 3, 0)


class Convolver(threading.local):
    """Convolves float32 or float64 planes on the calling thread, whose scratch memory it reuses."""

    def __init__(self) -> None:
        dtypes = (np.dtype(np.float32), np.dtype(np.float64))
        self._plans = {dtype: ThreadPlan(Allocator(dtype)) for dtype in dtypes}

    def __call__(self, planes: Array, kernel: Array) -> Array:
        """Map (C, H, N, W) to new (k, H, N, W) planes, with the block's zero padding."""
        weights = np.ascontiguousarray(flatten_kernel(kernel), planes.dtype)
        if not np.isfinite(weights).all():  # Direct convolution would skip their NaNs on padding.
            return convert_to_planes(convolve(view_as_nhwc(planes), kernel), planes.dtype)
        channel_count, height, image_count, width = planes.shape
        kh, kw, _, k = kernel.shape
        thread = self._plans[planes.dtype]
        grid = Grid(image_count, height, width)
        x = planes.reshape(channel_count, -1)
        out = np.empty((k, grid.pixel_count), planes.dtype)
        max_band_height = max(CONVOLVER_PIXELS // grid.row_length, BAND_ROWS)
        for rows in split_range(height, compute_chunk_size(height, max_band_height)):
            band, input_rows = grid.get_band(rows, kh)
            x_band = x[:, grid.get_column_slice(input_rows)]
            out_band = out[:, grid.get_column_slice(rows)]
            plan_convolution(thread, weights, (kh, kw), band, x_band, out_band)
        run_steps(thread.take_steps())
        return grid.unflatten(out)

"""Views of an image's sliding windows. A copy of them makes a convolution one product (im2col)."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from densenet_cli.common.arrays import Array, compute_chunk_size, split_range
from densenet_cli.common.shapes import Size, get_same_padding

#: The number of window values that are copied at a time, so that the copy stays in cache.
WINDOW_CHUNK_VALUES = 1 << 18


def pad_same(x: Array, kernel_shape: Sequence[int]) -> Array:
    """Add the zeros to NHWC `x` that keep its size under a `kernel_shape` of (kh, kw, ...)."""
    return np.pad(x, [(0, 0), *map(get_same_padding, kernel_shape[:2]), (0, 0)])


def view_windows(padded: Array, kernel_size: Size, stride: int = 1) -> Array:
    """View `padded` (N, H, W, C) as (N, rows, columns, kh, kw, C)."""
    windows = sliding_window_view(padded, kernel_size, (1, 2))
    return np.moveaxis(windows[:, ::stride, ::stride], 3, 5)


def split_windows(windows: Array) -> list[tuple[slice, ...]]:
    """Return the indices of cache-sized chunks of `windows`: images, rows or parts of a row."""
    max_window_count = WINDOW_CHUNK_VALUES // max(1, math.prod(windows.shape[3:]))
    slices_by_axis = []
    for axis, length in enumerate(windows.shape[:3]):
        inner_window_count = math.prod(windows.shape[axis + 1 : 3])
        chunk_size = compute_chunk_size(length, max_window_count // inner_window_count)
        ranges = split_range(length, chunk_size)
        slices_by_axis.append([slice(indices.start, indices.stop) for indices in ranges])
    return list(product(*slices_by_axis))

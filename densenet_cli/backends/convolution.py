"""Convolutions on the host, whatever the selected device, for verification and the library.

`conv2d` takes NHWC arrays. `Convolver` takes planes, (C, H, N, W), which `convert_to_planes` and
`view_as_nhwc` convert. Code that calls BLAS from several threads, or that must honor a thread
count, runs under `map_with_serial_blas` or `limit_blas_threads`.
"""

from collections.abc import Callable
from functools import cache

import numpy as np

from densenet_cli.backends.cpu.kernels.planes import (
    Convolver,
    convert_to_planes,
    view_as_nhwc,
)
from densenet_cli.backends.cpu.runtime.blas import limit_blas_threads, map_with_serial_blas
from densenet_cli.common.arrays import Array

__all__ = [
    "Convolver",
    "compute_neighborhood_max",
    "conv2d",
    "convert_to_planes",
    "limit_blas_threads",
    "map_with_serial_blas",
    "view_as_nhwc",
]

#: The largest distance from an output to an input of its 4×4 Winograd tile, including the halo.
TILE_RADIUS = 4


@cache
def _import_conv2d() -> Callable[[Array, Array, int, int | None], Array]:
    """Running a block needs this module, but not the implementation of `conv2d`."""
    from densenet_cli.backends.cpu.kernels.conv2d import convolve_nhwc

    return convolve_nhwc


def conv2d(x: Array, kernel: Array, padding: int = 0, *, thread_count: int | None) -> Array:
    """Cross-correlate `x` (N, H, W, C) with `kernel` (kh, kw, C, k), which must fit the image.

    `padding` zeros are added on every side. A `thread_count` of None selects the default.
    """
    return _import_conv2d()(x, kernel, padding, thread_count)


def compute_neighborhood_max(planes: Array) -> Array:
    """Return the maximum of the non-negative `planes` within `TILE_RADIUS` rows and columns."""
    channel_count, height, image_count, width = planes.shape
    border = 2 * TILE_RADIUS
    padded = np.zeros((channel_count, height + border, image_count, width + border), planes.dtype)
    padded[:, TILE_RADIUS:-TILE_RADIUS, :, TILE_RADIUS:-TILE_RADIUS] = planes
    # Shifts of the flat array keep NumPy's loops long. They widen the window to 2, 4, 8 and 9.
    source = padded.reshape(-1)
    target = np.zeros_like(source)
    for stride in (1, padded[0, 0].size):
        for shift in (stride, 2 * stride, 4 * stride, stride):
            np.maximum(source[:-shift], source[shift:], out=target[:-shift])
            source, target = target, source
    return source.reshape(padded.shape)[:, :height, :, :width]

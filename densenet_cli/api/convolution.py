"""The library's single convolution."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from densenet_cli.api.arguments import parse_count_pair
from densenet_cli.backends import convolution
from densenet_cli.common.arrays import Array, as_real_array, get_result_dtype
from densenet_cli.common.shapes import Size, check_sample_size, get_same_padding
from densenet_cli.errors import DenseNetError


def _parse_padding(padding: object, kernel_size: Size) -> tuple[Size, Size]:
    """Return the zeros to add as ((top, bottom), (left, right))."""
    if not isinstance(padding, str):
        vertical, horizontal = parse_count_pair(padding, "padding")
        return (vertical, vertical), (horizontal, horizontal)
    if padding == "same":
        return get_same_padding(kernel_size[0]), get_same_padding(kernel_size[1])
    if padding == "valid":
        return (0, 0), (0, 0)
    raise DenseNetError(
        f"padding is {padding!r}, but must be an integer, (height, width), 'same' or 'valid'."
    )


def conv2d(
    x: ArrayLike,
    kernel: ArrayLike,
    padding: int | Size | Literal["same", "valid"] = 0,
    *,
    threads: int | None = None,
) -> Array:
    """Cross-correlate `x` (N, H, W, C) with `kernel` (kh, kw, C, k), after zero padding.

    `padding` is the number of zeros on every side, a pair for (height, width), "valid" for none,
    or "same" for the dense block's padding, which keeps H and W.
    """
    x = as_real_array(x, "x", "N, H, W, C")
    kernel = as_real_array(kernel, "kernel", "kh, kw, C, k")
    kh, kw, channel_count, k = kernel.shape
    if x.shape[3] != channel_count:
        raise DenseNetError(f"x has {x.shape[3]} channels, but the kernel takes {channel_count}.")
    (top, bottom), (left, right) = _parse_padding(padding, (kh, kw))
    height = top + x.shape[1] + bottom
    width = left + x.shape[2] + right
    if not (0 < kh <= height and 0 < kw <= width):
        raise DenseNetError(f"a {kh}×{kw} kernel does not fit the padded {height}×{width} image.")
    item_size = get_result_dtype(x.dtype, kernel.dtype).itemsize
    check_sample_size((height, width), max(channel_count, k, 1), item_size)
    if top == bottom == left == right:
        return convolution.conv2d(x, kernel, top, thread_count=threads)
    # The backend pads all sides equally, so unequal padding needs a copy.
    padded = np.pad(x, [(0, 0), (top, bottom), (left, right), (0, 0)])
    return convolution.conv2d(padded, kernel, thread_count=threads)

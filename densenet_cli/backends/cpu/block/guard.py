"""The accuracy guard, which decides for each sample whether Winograd's rounding is acceptable.

Winograd's error is proportional to the largest activation in a tile's patch, but the documented
bound refers to the largest one in each output's own window. The guard therefore limits the ratio

    the patch's maximum / the smallest maximum of a window in the tile

Its input is the pixel maxima: each pixel's largest activation over the channels.
"""

from typing import NamedTuple

import numpy as np

from densenet_cli.backends.cpu.kernels.winograd import PATCH_SIZE, TILE_SIZES, get_halo_size
from densenet_cli.common.arrays import Array, DType, is_integer_valued
from densenet_cli.model.block_weights import Block

LOCAL_ERROR_BOUNDS = {np.dtype(np.float32): 1e-5, np.dtype(np.float64): 1e-13}
# The measured worst error, in machine epsilons × the patch's maximum, has two terms. The first is
# this factor × the kernel's 2-norm, and is largest when the kernel's weight is in one corner.
INDEPENDENT_ERROR_FACTORS = {(3, 3): 22, (5, 5): 44}
# The second is this factor × C × the 1-norm, where the channels are similar and round alike.
CORRELATED_ERROR_FACTOR = 0.9
# The transforms scale values up or down by less than this factor.
MAX_TRANSFORM_GAIN = 1e4
# A block's features are rarely more than this many times larger than its input.
TYPICAL_FEATURE_GAIN = 3


class Limits(NamedTuple):
    max_ratios: Array  # One for each layer.
    # Outside these magnitudes, the transforms could underflow or overflow.
    min_magnitude: float
    max_magnitude: float
    tile_size: int


def _estimate_error_factor(kernel: Array, l1_norms: Array) -> float:
    """Return the worst error over the output channels, in epsilons × patch maximum × 1-norm."""
    kh, kw, channel_count, k = kernel.shape
    taps = kernel.reshape(kh * kw, channel_count, k)
    l2_norms = np.sqrt(np.einsum("tck,tck->k", taps, taps))
    signed_norms = np.abs(np.einsum("tck->tk", taps)).sum(axis=0)
    nonzero = l1_norms != 0
    correlation = channel_count * (signed_norms[nonzero] / l1_norms[nonzero]) ** 2
    independent_error = INDEPENDENT_ERROR_FACTORS[kh, kw] * l2_norms[nonzero] / l1_norms[nonzero]
    return float(np.max(independent_error + CORRELATED_ERROR_FACTOR * correlation))


@np.errstate(all="ignore")
def compute_limits(block: Block, dtype: DType) -> Limits | None:
    """Return the limits for these kernels, or None if every input needs direct convolution."""
    error_factors = []
    min_norm = max_norm = 1.0
    for (conv,) in block.layers:
        kernel = conv.kernel.astype(np.float64, order="C")
        if is_integer_valued(kernel):  # Integer inputs must then give exact sums.
            return None
        l1_norms = np.einsum("tck->k", np.abs(kernel).reshape(-1, *kernel.shape[2:]))
        error_factors.append(_estimate_error_factor(kernel, l1_norms))
        min_norm = min(min_norm, l1_norms[l1_norms != 0].min())
        max_norm = max(max_norm, l1_norms.max())
    float_info = np.finfo(dtype)
    max_ratios = LOCAL_ERROR_BOUNDS[dtype] / (np.array(error_factors) * float_info.eps)
    min_product = float(float_info.tiny) * MAX_TRANSFORM_GAIN**2
    if not (max_ratios > 1).all() or min_norm < min_product:
        return None
    return Limits(
        max_ratios=max_ratios,
        min_magnitude=min_product / min_norm,
        max_magnitude=float(float_info.max) / MAX_TRANSFORM_GAIN / max_norm,
        tile_size=TILE_SIZES[block.shape.kernel_size],
    )


def compute_window_floor(pixel_maxima: Array, limits: Limits) -> float:
    """Return a lower bound on the maximum of every window of `pixel_maxima` (..., H, W).

    The smallest pixel suffices unless it is near the limit. Otherwise, because each window contains
    a 2×2 square of the image, the bound is the smallest maximum of such a square.
    """
    min_pixel = float(pixel_maxima.min())
    is_sufficient = TYPICAL_FEATURE_GAIN * pixel_maxima.max() <= min_pixel * limits.max_ratios.min()
    if is_sufficient or min(pixel_maxima.shape[-2:]) < 2:
        return min_pixel
    pair_maxima = np.maximum(pixel_maxima[..., 1:, :], pixel_maxima[..., :-1, :])
    return float(np.maximum(pair_maxima[..., 1:], pair_maxima[..., :-1]).min())


def is_chunk_safe(window_floor: float, max_activation: float, limits: Limits) -> bool:
    """Apply a quick test to a whole chunk. If it fails, `find_safe_samples` decides."""
    is_in_range = limits.min_magnitude <= window_floor and max_activation <= limits.max_magnitude
    return bool(is_in_range and max_activation <= window_floor * limits.max_ratios.min())


def find_safe_samples(pixel_maxima: Array, limits: Limits) -> Array:
    """Return a mask of N samples from `pixel_maxima` (layers, N, H, W) of each layer's input."""
    layer_count, image_count, height, width = pixel_maxima.shape
    tile_size = limits.tile_size
    halo_size = get_halo_size(tile_size)
    tiled_height = height + -height % tile_size
    tiled_width = width + -width % tile_size
    padded_size = (tiled_height + 2 * halo_size, tiled_width + 2 * halo_size)
    padded = np.zeros((layer_count, image_count, *padded_size), pixel_maxima.dtype)
    padded[..., halo_size : halo_size + height, halo_size : halo_size + width] = pixel_maxima
    window_maxima = _reduce_squares(np.maximum, padded, 2 * halo_size + 1)
    # Outputs outside the image must not lower their tile's minimum.
    window_maxima[..., height:, :] = np.inf
    window_maxima[..., width:] = np.inf
    tiles = np.s_[..., :tiled_height:tile_size, :tiled_width:tile_size]
    window_floors = _reduce_squares(np.minimum, window_maxima, tile_size)[tiles]
    patch_maxima = _reduce_squares(np.maximum, padded, PATCH_SIZE)[tiles]
    is_safe = patch_maxima <= window_floors * limits.max_ratios[:layer_count, None, None, None]
    is_safe &= (window_floors >= limits.min_magnitude) & (patch_maxima <= limits.max_magnitude)
    return np.asarray((is_safe | (patch_maxima == 0)).all(axis=(0, 2, 3)))


def _reduce_squares(extremum: np.ufunc, images: Array, size: int) -> Array:
    """Apply `extremum` to the `size` × `size` square that starts at each pixel, where it fits."""
    values = images.reshape(-1)  # Shifts of the flat array keep NumPy's loops long.
    for stride in (1, images.shape[-1]):
        covered_length = 1
        while covered_length < size:
            extension = min(covered_length, size - covered_length)
            shift = extension * stride
            extended = np.zeros_like(values)
            extremum(values[:-shift], values[shift:], out=extended[:-shift])
            values = extended
            covered_length += extension
    return values.reshape(images.shape)

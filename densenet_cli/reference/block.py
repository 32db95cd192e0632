"""The definition of the dense block. Exact results are this code's bytes.

    x₀ = the input
    xₗ₊₁ = concatenate(xₗ, convolve(relu(xₗ), kernelₗ))

A BN block normalizes before each ReLU, and a bottleneck layer takes two such steps. Features are
(N, H, W, C), and kernels (kh, kw, C, k). The order of summation and the roundings in this module
determine the bytes of every golden file, so they must not change.
"""

from collections.abc import Iterable
from itertools import chain, product

import numpy as np
from numpy.typing import DTypeLike

from densenet_cli.common.arrays import Array, DType, cast_array
from densenet_cli.common.shapes import get_same_padding
from densenet_cli.common.ufuncs import configure_ufuncs
from densenet_cli.model.block_weights import BatchNorm, Block, Conv, Layer


def compute_dense_block(x: Array, block: Block, dtype: DTypeLike = np.float64) -> Array:
    """Map (N, H, W, C0) to (N, H, W, C0 + L·k) of type `dtype`."""
    x = cast_array(x, np.dtype(dtype))
    for layer in block.layers:
        x = np.concatenate([x, compute_dense_layer(x, layer, block.eps)], axis=3)
    return x


@np.errstate(all="ignore")
def compute_dense_layer(x: Array, layer: Layer, eps: float) -> Array:
    """Return the k new channels. Each convolution's result is rounded to the type of `x`."""
    for kernel, norm in layer:
        x = round_to_dtype(convolve(apply_bn_relu(x, norm, eps), kernel), x.dtype)
    return x


def round_to_dtype(sums: Array, dtype: DType) -> Array:
    """Cast `sums` to `dtype`, and give every NaN the same bit pattern on every processor."""
    result = cast_array(sums, dtype)
    result[np.isnan(result)] = np.nan
    return result


def apply_bn_relu(x: Array, norm: BatchNorm | None, eps: float) -> Array:
    """Apply `norm` with its running statistics, unless it is None, and then ReLU."""
    if norm is not None:
        weight, bias, mean, variance = (array.astype(np.float64) for array in norm)
        x = (x - mean) * (weight / np.sqrt(variance + eps)) + bias
    return np.asarray(np.maximum(x, 0))


@configure_ufuncs()
def convolve(x: Array, kernel: Array) -> Array:
    """Return out[n, y, x, o] = Σ padded[n, y + i, x + j, c] · kernel[i, j, c, o], in float64.

    The terms are added in the order of i, then j, then c. Each is a vector over all pixels.
    """
    image_count, height, width, channel_count = x.shape
    kh, kw, _, k = kernel.shape
    pixel_count = image_count * height * width
    planes = np.ascontiguousarray(np.moveaxis(x, 3, 0), np.float64)
    padded = np.pad(planes, [(0, 0), (0, 0), get_same_padding(kh), get_same_padding(kw)])
    sums, term = np.zeros((2, k, pixel_count))
    for i, j in product(range(kh), range(kw)):
        shifted = padded[:, :, i : i + height, j : j + width].reshape(channel_count, pixel_count)
        for plane, weights in zip(shifted, kernel[i, j].astype(np.float64), strict=True):
            sums += np.multiply(weights[:, None], plane, out=term)
    return np.asarray(sums.T.reshape(image_count, height, width, k))


@np.errstate(all="ignore")
def are_convs_finite(convs: Iterable[Conv], eps: float) -> bool:
    """Return whether all kernels are finite, and each BN is a finite scale and a shift.

    Otherwise the definition has NaNs that a backend loses if it skips the products with padding
    or folds BN. A shift of −∞ is allowed, because it only makes the ReLU's output zero.
    """
    norms = []
    for kernel, norm in convs:
        if not np.isfinite(kernel).all():
            return False
        if norm is not None:
            norms.append(norm)
    if not norms:
        return True
    # One pass over all channels is several times faster than one for each BN.
    joined_norm = BatchNorm(*map(np.concatenate, zip(*norms, strict=True)))
    scale, shift = joined_norm.compute_scale_shift(eps)
    return bool((np.isfinite(scale) & (shift < np.inf)).all())


def has_finite_weights(block: Block) -> bool:
    """Apply `are_convs_finite` to all convolutions of `block`."""
    return are_convs_finite(chain.from_iterable(block.layers), block.eps)

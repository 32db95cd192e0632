"""The reference's rounded sums at the speed of BLAS, for result types narrower than float64.

A float64 sum of terms tⱼ = aⱼ·wⱼ, of which tⱼ undergoes dⱼ roundings, is within 2⁻⁵³·Σ dⱼ·|tⱼ| of
the true sum, and therefore within 2⁻⁵³·‖a‖·‖d·w‖. Counting the roundings of both the reference and
BLAS gives an interval around BLAS's sum that contains the reference's. If both of its ends round to
the same bits, those are the result. The other sums, about one in 2,000, are ambiguous, and are
recomputed in the reference's order.
"""

import numpy as np

from densenet_cli.backends.cpu.kernels.planes import Convolver, convert_to_planes, view_as_nhwc
from densenet_cli.backends.cpu.runtime.tuning import MAX_AMBIGUOUS_FRACTION
from densenet_cli.common.arrays import Array, DType, cast_array
from densenet_cli.common.shapes import get_same_padding
from densenet_cli.common.windows import WINDOW_CHUNK_VALUES
from densenet_cli.reference import block as reference

# The unit roundoff of float64, with a margin for second-order terms and the norms' own rounding.
UNIT_ROUNDOFF = 2.0**-53 * 1.001
# The roundings of an inexact product on each side, and of the interval's ends.
EXTRA_ROUNDING_COUNT = 6


def compute_error_factors(kernel: Array) -> Array:
    """Return, for each output channel, the interval's radius divided by ‖a‖."""
    kh, kw, channel_count, k = kernel.shape
    reference_roundings = np.arange(kh * kw * channel_count, 0, -1.0)
    # Direct convolution sums each tap's channels, and then the taps.
    blas_roundings = channel_count + kh * kw
    rounding_counts = reference_roundings + (blas_roundings + EXTRA_ROUNDING_COUNT)
    weighted = rounding_counts[:, None] * kernel.reshape(-1, k)
    return np.asarray(UNIT_ROUNDOFF * np.sqrt(np.einsum("tk,tk->k", weighted, weighted)))


def compute_squared_norms(planes: Array) -> Array:
    """Return each pixel's sum of squares over the channels, as (1, H, N, W)."""
    return np.asarray(np.einsum("chnw,chnw->hnw", planes, planes)[None])


def convolve_certified(
    convolver: Convolver,
    planes: Array,
    squared_norms: Array,
    kernel: Array,
    error_factors: Array,
    dtype: DType,
) -> Array:
    """Return the reference's convolution of the float64 `planes`, rounded to `dtype`, as planes."""
    window_norms = np.sqrt(convolver(squared_norms, np.ones((*kernel.shape[:2], 1, 1))))
    radius = error_factors[:, None, None, None] * window_norms
    bound = convolver(planes, kernel)
    bound += radius  # The upper bound. This also turns −0, which the reference never gives, to +0.
    result = cast_array(bound, dtype)
    radius *= 2
    bound -= radius  # The lower bound.
    bits_dtype = np.dtype(f"u{dtype.itemsize}")
    rounds_differently = cast_array(bound, dtype).view(bits_dtype) != result.view(bits_dtype)
    ambiguous_indices = np.flatnonzero(rounds_differently | np.isnan(bound))
    if len(ambiguous_indices) > MAX_AMBIGUOUS_FRACTION * result.size:
        sums = reference.convolve(view_as_nhwc(planes), kernel)
        return convert_to_planes(reference.round_to_dtype(sums, dtype), dtype)
    chunk_size = max(1, WINDOW_CHUNK_VALUES // kernel[..., 0].size)
    for start in range(0, len(ambiguous_indices), chunk_size):
        indices = np.unravel_index(ambiguous_indices[start : start + chunk_size], result.shape)
        result[indices] = reference.round_to_dtype(_sum_in_order(planes, kernel, indices), dtype)
    return result


def _sum_in_order(planes: Array, kernel: Array, indices: tuple[Array, ...]) -> Array:
    """Return the sums at `indices`, (channel, row, image, column), in the reference's order."""
    kh, kw, _, _ = kernel.shape
    _, height, _, width = planes.shape
    channels, rows, images, columns = (index[:, None, None] for index in indices)
    rows = rows + np.arange(kh)[:, None] - get_same_padding(kh)[0]
    columns = columns + np.arange(kw) - get_same_padding(kw)[0]
    terms = view_as_nhwc(planes)[images, rows % height, columns % width]
    terms[(rows < 0) | (rows >= height) | (columns < 0) | (columns >= width)] = 0
    terms *= kernel.transpose(3, 0, 1, 2)[channels.ravel()]
    # Unlike a reduction, an accumulation adds sequentially. The reference starts from +0.
    return np.asarray(0.0 + np.add.accumulate(terms.reshape(len(terms), -1), axis=1)[:, -1])

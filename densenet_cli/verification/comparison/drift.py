"""The drift of an output: its end-to-end difference from the expected one, and a scale for it."""

from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array, get_result_dtype
from densenet_cli.verification.comparison.differences import Differences, compute_differences
from densenet_cli.verification.comparison.groups import ChannelGroups
from densenet_cli.verification.comparison.precision import Precision
from densenet_cli.verification.comparison.value_errors import compute_error_ratio

# A group with fewer values may hold only sums that nearly cancel, so it takes its sample's scale.
MIN_GROUP_VALUE_COUNT = 16
# A channel's typical peak is this multiple of the upper quartile of its sampled magnitudes.
PEAK_TO_QUARTILE_RATIO = 3
SAMPLED_PIXEL_COUNT = 61
# Multiples of a large prime spread the sampled pixels over any image size.
SAMPLING_STRIDE = 2_654_435_761


class Drift(NamedTuple):
    """The differences in a chunk. A value's scale lies between the (N, C) limits."""

    differences: Differences
    min_scales: Array
    max_scales: Array

    def compute_error_ratios(self, precision: Precision) -> Array:
        """Return (N, C) upper limits on the ratio of an error to its end-to-end bound."""
        bounds = compute_end_to_end_bound(self.min_scales, precision)
        return compute_error_ratio(self.differences.absolute, bounds)


def compute_end_to_end_bound(scales: Array, precision: Precision) -> Array:
    return precision.end_to_end_tolerance * np.maximum(scales, precision.underflow_threshold)


def _compute_quantile(values: Array, fraction: float) -> Array:
    """Return the quantile along the last axis, without interpolation. np.quantile is slower."""
    return np.sort(values, axis=-1)[..., int(fraction * (values.shape[-1] - 1))]


def _compute_typical_peaks(expected: Array, groups: ChannelGroups) -> tuple[Array, Array]:
    """Return the typical peaks of each channel, (N, C), and of each sample, (N, 1).

    A channel's peak is at least the median of its layer's. Neither a spike nor a large channel
    can raise it.
    """
    pixels = expected.reshape(len(expected), -1, expected.shape[3])
    pixel_count = pixels.shape[1]
    indices = np.arange(min(pixel_count, SAMPLED_PIXEL_COUNT)) * SAMPLING_STRIDE % pixel_count
    magnitudes = np.nan_to_num(np.abs(pixels[:, indices].swapaxes(1, 2)), posinf=0)
    peaks = PEAK_TO_QUARTILE_RATIO * _compute_quantile(magnitudes, 0.75).astype(np.float64)
    sample_peaks = 2 * _compute_quantile(peaks, 0.5)[:, None]
    if shape := groups.block_shape:
        for section, width in [(peaks[:, : shape.c0], shape.c0), (peaks[:, shape.c0 :], shape.k)]:
            layers = section.reshape(len(section), section.shape[1] // width, width)
            np.maximum(layers, _compute_quantile(layers, 0.5)[..., None], out=layers)
    return peaks, sample_peaks


def measure_drift(
    actual: Array, expected: Array, groups: ChannelGroups, precision: Precision
) -> Drift:
    """Compare two NHWC arrays of one shape."""
    dtype = get_result_dtype(actual.dtype, expected.dtype)
    expected = np.ascontiguousarray(expected, dtype)
    differences = compute_differences(np.ascontiguousarray(actual, dtype), expected, precision)
    peaks, sample_peaks = _compute_typical_peaks(expected, groups)
    pixel_count = expected.shape[1] * expected.shape[2]
    is_small = groups.expand_to_channels(groups.widths * pixel_count < MIN_GROUP_VALUE_COUNT)
    max_scales = np.where(
        is_small,
        differences.magnitude.max(axis=1, keepdims=True),
        groups.expand_to_channels(groups.reduce_max(differences.magnitude)),
    )
    peaks = np.where(is_small, np.maximum(peaks, sample_peaks), peaks)
    return Drift(differences, np.minimum(peaks, max_scales), max_scales)

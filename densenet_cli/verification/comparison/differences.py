"""The largest differences between two batches, for each sample and channel, in one pass."""

from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array, find_largest_divisor
from densenet_cli.verification.comparison.precision import Precision

# Squares of float32 values outside this range would overflow or underflow.
MIN_SQUARED_MAGNITUDE = 1e-12
MAX_SQUARED_MAGNITUDE = 1e12
# A pass works on this many values at a time, which stay in the cache.
PASS_VALUE_COUNT = 1 << 18
# Pixels are merged into rows of up to this many values, because NumPy reduces short rows slowly.
ROW_VALUE_COUNT = 2048


class Differences(NamedTuple):
    """The first four fields are (N, C) maxima, or (1, C) after `reduce_samples`."""

    absolute: Array
    relative: Array
    ulp: Array
    magnitude: Array  # Of the finite expected values.
    #: (3, C): the sums of e·e, d·e and d·d, where e is expected and d = actual − expected.
    products: Array
    #: Whether all values of both batches are known to be finite.
    is_finite: bool

    def reduce_samples(self) -> "Differences":
        absolute, relative, ulp, magnitude = np.max(self[:4], axis=1, keepdims=True)
        return Differences(absolute, relative, ulp, magnitude, self.products, self.is_finite)

    def merge(self, other: "Differences") -> "Differences":
        absolute, relative, ulp, magnitude = np.maximum(self[:4], other[:4])
        products = self.products + other.products
        is_finite = self.is_finite and other.is_finite
        return Differences(absolute, relative, ulp, magnitude, products, is_finite)


def _subtract_non_finite(actual: Array, expected: Array) -> tuple[Array, Array]:
    """Return the difference, and `expected` with zeros in place of NaN and infinity.

    NaN and infinity differ by 0 from themselves, and infinitely from everything else.
    """
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    difference = np.nan_to_num(actual - expected, nan=np.inf, posinf=np.inf, neginf=-np.inf)
    return np.where(is_same, 0, difference), np.where(np.isfinite(expected), expected, 0)


@np.errstate(all="ignore")
def compute_differences(actual: Array, expected: Array, precision: Precision) -> Differences:
    """Compare two contiguous NHWC arrays of one float type. A ULP is that of `precision`."""
    differences = _scan_differences(actual, expected, precision, assume_finite=True)
    magnitudes = differences.magnitude[differences.magnitude != 0]
    is_in_range = (magnitudes > MIN_SQUARED_MAGNITUDE) & (magnitudes < MAX_SQUARED_MAGNITUDE)
    if is_in_range.all() and np.isfinite(differences.products).all():
        return differences
    return _scan_differences(
        actual.astype(np.float64), expected.astype(np.float64), precision, assume_finite=False
    )


def _scan_differences(
    actual: Array, expected: Array, precision: Precision, *, assume_finite: bool
) -> Differences:
    sample_count, height, width, channel_count = actual.shape
    row_pixel_count = find_largest_divisor(height * width, max(1, ROW_VALUE_COUNT // channel_count))
    row_length = row_pixel_count * channel_count
    actual = actual.reshape(sample_count, -1, row_length)
    expected = expected.reshape(actual.shape)
    maxima = np.zeros((4, sample_count, row_length), actual.dtype)
    products = np.zeros((3, row_length))
    bits_dtype = np.dtype(f"i{actual.itemsize}")
    exponent_mask = np.array(np.inf, actual.dtype).view(bits_dtype)
    min_normal = np.full(row_length, np.finfo(actual.dtype).tiny, actual.dtype)
    if precision.name == "float16":
        min_normal[:] = precision.underflow_threshold

    def update_maxima(index: int, values: Array) -> None:
        np.fmax(maxima[index], np.fmax.reduce(values, 1), out=maxima[index])

    step = max(1, PASS_VALUE_COUNT // (sample_count * row_length))
    for start in range(0, actual.shape[1], step):
        rows = slice(start, start + step)
        if assume_finite:
            d, e = actual[:, rows] - expected[:, rows], expected[:, rows]
        else:
            d, e = _subtract_non_finite(actual[:, rows], expected[:, rows])
        for total, factors in zip(products, [(e, e), (d, e), (d, d)], strict=True):
            total += np.einsum("npc,npc->c", *factors)
        error = np.abs(d, out=d)
        magnitude = np.abs(e)
        update_maxima(0, error)
        update_maxima(1, error / magnitude)
        update_maxima(3, magnitude)
        # Clearing the significand leaves the power of two to which a ULP is proportional.
        np.bitwise_and(magnitude.view(bits_dtype), exponent_mask, out=magnitude.view(bits_dtype))
        power_of_two = np.maximum(magnitude, min_normal, out=magnitude)
        update_maxima(2, np.divide(error, power_of_two, out=power_of_two))
    maxima = maxima.reshape(4, sample_count, row_pixel_count, -1).max(axis=2).astype(np.float64)
    absolute, relative, ulp, magnitude = maxima
    return Differences(
        absolute,
        relative,
        ulp / (2 * precision.unit_roundoff),
        magnitude,
        products.reshape(3, row_pixel_count, -1).sum(axis=1),
        assume_finite,
    )

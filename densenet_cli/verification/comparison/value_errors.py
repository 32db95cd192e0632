"""Per-value errors and their bounds, which every criterion produces.

The arrays are planes, which have the axes (channels, rows, samples, columns).
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array, is_integer_valued
from densenet_cli.verification.comparison.precision import Precision

#: The bound under which two integers must be equal.
EQUALITY_BOUND = 0.5
#: A value is only excused, not checked, if its bound exceeds this fraction of the largest expected
#: magnitude in its layer and sample.
MAX_CHECKED_BOUND_FRACTION = 0.25


class BoundedErrors(NamedTuple):
    error: Array
    bound: Array
    error_ratio: Array  # A value mismatches if this exceeds 1.
    requires_equality: Array | bool = False


class GroupValues(NamedTuple):
    """One group's planes in a chunk of samples, and how a criterion bounds their errors."""

    group_index: int
    actual: Array
    expected: Array
    bound_errors: Callable[[Precision], BoundedErrors]
    #: Returns the mask of the values that read an operand that overflows in a precision.
    find_operand_overflow: Callable[[Precision], Array] | None = None


def zero_non_finite(values: Array) -> Array:
    is_finite = np.isfinite(values)
    return values if is_finite.all() else np.where(is_finite, values, 0)


def compute_absolute_error(actual: Array, expected: Array) -> Array:
    """Return |actual − expected|. NaN and infinity match only themselves, with an error of 0."""
    error = np.abs(actual - expected)
    if np.isfinite(error).all():
        return np.asarray(error)
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.asarray(np.where(is_same, 0, np.where(np.isnan(error), math.inf, error)))


def compute_error_ratio(error: Array, bound: Array | float) -> Array:
    """Return error / bound. Clipping the bound keeps NaN, which would pass, out of the result."""
    limits = np.finfo(np.result_type(error, bound))
    return np.asarray(error / np.clip(bound, limits.smallest_subnormal, limits.max))


def apply_bound(
    error: Array, bound: Array, requires_equality: Array | bool = False
) -> BoundedErrors:
    """Pair `error` with `bound`, or with `EQUALITY_BOUND` where `requires_equality` is true."""
    if np.any(requires_equality):
        bound = np.where(requires_equality, EQUALITY_BOUND, bound)
    return BoundedErrors(error, bound, compute_error_ratio(error, bound), requires_equality)


def require_equality(error: Array) -> BoundedErrors:
    return apply_bound(error, np.zeros_like(error), requires_equality=True)


def bound_input_errors(actual: Array, expected: Array, precision: Precision) -> BoundedErrors:
    """Allow a block's input channels one rounding, except for integers that `precision` holds."""
    magnitude = np.abs(zero_non_finite(expected))
    bound = 2 * precision.unit_roundoff * np.maximum(magnitude, precision.underflow_threshold)
    requires_equality: Array | bool = False
    if is_integer_valued(expected) and is_integer_valued(actual):
        requires_equality = magnitude <= 2**precision.significand_bits
    return apply_bound(compute_absolute_error(actual, expected), bound, requires_equality)


def reduce_pixels_max(planes: Array) -> Array:
    """Return the (N, C) maxima over each sample's pixels."""
    return np.asarray(planes.max(axis=1).max(axis=2).T)


def count_unchecked_values(
    expected: Array, errors: BoundedErrors, magnitudes: Array | None = None
) -> Array:
    """Return each channel's number of values that pass without being tested.

    Their expected value is NaN or infinite, or their bound is so wide that a wrong value could
    pass. `magnitudes` (N,) replaces each sample's largest magnitude in `expected`.
    """
    largest = np.abs(expected).max(axis=(0, 1)).max(axis=1)
    is_finite = bool(np.isfinite(largest).all())
    if magnitudes is None:
        magnitudes = largest if is_finite else np.abs(zero_non_finite(expected)).max(axis=(0, 1, 3))
    max_bounds = np.where(magnitudes > 0, MAX_CHECKED_BOUND_FRACTION * magnitudes, math.inf)
    if is_finite and errors.bound.max() <= max_bounds.min():
        return np.zeros(len(expected), np.int64)
    is_tested = (errors.bound <= max_bounds[:, None]) | errors.requires_equality
    is_checked = (is_tested & np.isfinite(expected)) | (errors.error_ratio > 1)
    return np.asarray(np.count_nonzero(~is_checked, axis=(1, 2, 3)))

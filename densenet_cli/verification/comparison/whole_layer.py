"""Tests of a low-precision layer as a whole, for errors that stay within every value's bound.

A value's bound covers the worst case, so with BN it can exceed a 5% error or even the value.
Rounding errors do not all take their worst case at once, however, and they do not produce zeros.
Two tests use that, each on a chunk of samples, on each sample and on each channel:

- The gain g = Σ t·r / Σ t² is the slope of a regression of the error on the expected value, where
  t and r are those two divided by the bound.
- Values that are all exactly zero need activations that are all zero, or terms that cancel.

A cheap screen selects the suspicious results. Simulations of correct implementations then decide,
because they reproduce what a formula omits: errors that pixels share, and the effect of ReLU.
"""

from typing import Literal

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.verification.comparison.bounds import (
    LayerReference,
    expand_channels,
    rectify_planes,
)
from densenet_cli.verification.comparison.precision import PRECISIONS, Precision, round_to_precision
from densenet_cli.verification.comparison.value_errors import BoundedErrors

# The number of simulations for each rounding mode.
SIMULATION_COUNT = 16
# A gain may differ from the simulations' mean by this many of their standard deviations, plus
# this many unit roundoffs.
MAX_GAIN_DEVIATIONS = 4.5
GAIN_SLACK_ROUNDINGS = 1
# The screen accepts a shrinkage of this many unit roundoffs for each convolution, which truncation
# causes, and the gain that errors of this fraction of their bounds typically cause.
TRUNCATION_ROUNDINGS = 3
SCREEN_ERROR_FRACTION = 0.12
# Zeros are simulated with this many fewer bits, so that a few simulations show even unlikely ones.
ZERO_TEST_DROPPED_BITS = 2
# A simulated value counts as zero within this many roundings of the accumulator.
ZERO_TEST_ACCUMULATOR_ROUNDINGS = 4

Scope = Literal["chunk", "sample", "channel"]
#: The axes of (C, N) totals that each scope sums over.
_SCOPE_AXES: dict[Scope, tuple[int, ...]] = {"chunk": (0, 1), "sample": (0,), "channel": (1,)}


def _sum_pixels(planes: Array) -> Array:
    """Return the (C, N) sums over each sample's pixels."""
    return np.asarray(planes.sum(axis=1).sum(axis=2))


def _sum_scope(totals: Array, scope: Scope) -> Array:
    """Sum (..., C, N) `totals` over a scope, keeping the axes."""
    axes = tuple(axis - 2 for axis in _SCOPE_AXES[scope])
    return np.asarray(totals.sum(axis=axes, keepdims=True))


def _simulate_layer(
    reference: LayerReference,
    precision: Precision,
    random: np.random.Generator,
    *,
    truncate: bool = False,
) -> Array:
    """Return the layer's planes as a correct implementation that folds BN might compute them.

    Each rounding uses a randomly scaled grid, so simulations differ from each other, while equal
    values still get equal errors.
    """

    def round_values(values: Array, truncate: bool = truncate) -> Array:
        grid_scale = 2 ** random.uniform(-0.5, 0.5)
        return round_to_precision(values * grid_scale, precision, truncate=truncate) / grid_scale

    x = reference.inputs
    for kernel, norm in reference.convs:
        x = round_values(x)
        if norm:
            weight, bias, mean, variance = (expand_channels(round_values(part)) for part in norm)
            scale = weight / np.sqrt(variance + reference.error_model.block.eps)
            product = round_values(x * round_values(scale, False), False)
            x = round_values(product + round_values(bias - mean * scale, False))
        x = reference.error_model.convolve(rectify_planes(x), round_values(kernel))
    return round_values(x)


def _find_unexplained_zeros(reference: LayerReference, precision: Precision) -> Array | None:
    """Return the (C, N) mask of all-zero results that no simulation reproduces, or None."""
    nonzero_counts = _sum_pixels(reference.actual != 0)
    if nonzero_counts.all():
        return None
    tolerance = precision.underflow_error + reference.compute_scale(precision) * (
        ZERO_TEST_ACCUMULATOR_ROUNDINGS * precision.accumulator_roundoff
    )
    expected_counts = _sum_pixels(np.abs(reference.expected) > tolerance)
    suspects = {
        # A large batch has single values that are zero by chance.
        scope: (_sum_scope(nonzero_counts, scope) == 0)
        & (_sum_scope(expected_counts, scope) >= (1 if scope == "chunk" else 2))
        for scope in _SCOPE_AXES
    }
    random = np.random.default_rng(0)
    coarser = precision._replace(
        significand_bits=precision.significand_bits - ZERO_TEST_DROPPED_BITS
    )
    for index in range(2 * SIMULATION_COUNT):
        if not any(is_suspect.any() for is_suspect in suspects.values()):
            return None
        simulated = _simulate_layer(reference, coarser, random, truncate=index % 2 == 1)
        simulated_counts = _sum_pixels(np.abs(simulated) > tolerance)
        for scope, is_suspect in suspects.items():
            is_suspect &= _sum_scope(simulated_counts, scope) > 0
    return np.asarray(suspects["chunk"] | suspects["sample"] | suspects["channel"])


class _GainTest:
    """The regression of a layer's errors on its expected values."""

    def __init__(self, reference: LayerReference, precision: Precision) -> None:
        self._reference = reference
        self._precision = precision
        self._bound = reference.compute_bound(precision)
        self._regressors = np.nan_to_num(reference.expected / self._bound, posinf=0, neginf=0)
        self._squares = _sum_pixels(np.square(self._regressors))
        self._products = self._sum_products(reference.actual)

    def _sum_products(self, values: Array) -> Array:
        """Return the (C, N) sums of t·r, where r is the error of `values` over the bound."""
        products = self._regressors * (values - self._reference.expected) / self._bound
        return _sum_pixels(np.where(np.isfinite(products), products, 0))

    def _compute_gains(self, products: Array, scope: Scope) -> Array:
        return np.asarray(
            np.nan_to_num(_sum_scope(products, scope) / _sum_scope(self._squares, scope))
        )

    def _screen_gains(self, scope: Scope) -> Array:
        """Return where the gain is too large to accept without simulations.

        A channel's pixels share their weights and BN parameters, so their errors may add up.
        """
        channel_sums = _sum_pixels(self._regressors)
        if scope != "sample":
            channel_sums = channel_sums.sum(axis=1, keepdims=True)
        squares = _sum_scope(self._squares, scope)
        deviation = np.sqrt(squares + _sum_scope(np.square(channel_sums), scope)) / squares
        roundoff = self._precision.unit_roundoff
        limit = GAIN_SLACK_ROUNDINGS * roundoff + SCREEN_ERROR_FRACTION * deviation
        shrinkage = TRUNCATION_ROUNDINGS * len(self._reference.convs) * roundoff
        gains = self._compute_gains(self._products, scope)
        return np.asarray((gains > limit) | (gains < -limit - shrinkage))

    def _simulate_products(self) -> Array:
        """Return the (rounding mode, simulation, C, N) sums of t·r."""
        random = np.random.default_rng(0)
        reference, precision = self._reference, self._precision
        # The simulation convolves directly, so Winograd's part of the bound becomes noise.
        winograd_bound = self._bound - reference.compute_bound(precision._replace(tile_roundings=0))
        noise_scale = (winograd_bound + reference.compute_bound(PRECISIONS["float32"])) / 4

        def run_simulation(truncate: bool) -> Array:
            values = _simulate_layer(reference, precision, random, truncate=truncate)
            return self._sum_products(values + noise_scale * random.standard_normal(values.shape))

        return np.array(
            [
                [run_simulation(truncate) for _ in range(SIMULATION_COUNT)]
                for truncate in (False, True)
            ]
        )

    def _compute_limit_ratios(self, simulated_products: Array, scope: Scope) -> Array:
        """Return each gain over its limit, which the simulations of both rounding modes set."""
        simulated_gains = self._compute_gains(simulated_products, scope)
        means = simulated_gains.mean(axis=1)
        margin = MAX_GAIN_DEVIATIONS * np.sqrt(simulated_gains.var(axis=1, ddof=1).mean(axis=0))
        margin += GAIN_SLACK_ROUNDINGS * self._precision.unit_roundoff
        upper_limit = means.max(axis=0, initial=0) + margin
        lower_limit = means.min(axis=0, initial=0) - margin
        gains = self._compute_gains(self._products, scope)
        return np.asarray(np.maximum(gains / upper_limit, gains / lower_limit))

    def compute_ratios(self) -> Array | None:
        """Return the (C, N) ratios of rejected gains to their limits, with 0 elsewhere."""
        suspects = {scope: self._screen_gains(scope) for scope in _SCOPE_AXES}
        if not any(is_suspect.any() for is_suspect in suspects.values()):
            return None
        simulated_products = self._simulate_products()
        ratios: dict[Scope, Array] = {}
        for scope, is_suspect in suspects.items():
            scope_ratios = self._compute_limit_ratios(simulated_products, scope)
            ratios[scope] = np.where(is_suspect & (scope_ratios > 1), scope_ratios, 0)
        return self._combine_scopes(ratios)

    def _combine_scopes(self, ratios: dict[Scope, Array]) -> Array:
        """Reject the values of the clearest scope first.

        A wrong sample also shifts the gain of each channel and of the chunk. So a later scope
        rejects its remaining values only if they have at least half of its gain themselves.
        """
        combined = np.zeros(self._squares.shape)
        for scope in sorted(ratios, key=lambda scope: -ratios[scope].max()):
            is_remaining = combined == 0
            remaining_gains = _sum_scope(self._products * is_remaining, scope) / _sum_scope(
                self._squares * is_remaining, scope
            )
            has_gain = remaining_gains / self._compute_gains(self._products, scope) >= 0.5
            combined = np.where(is_remaining & has_gain, ratios[scope], combined)
        return combined


def apply_whole_layer_tests(
    reference: LayerReference, precision: Precision, errors: BoundedErrors
) -> BoundedErrors:
    """Return `errors`, with an error ratio above 1 for the values that fail as a whole.

    In float32 and float64, the per-value bounds are far below any gain that these tests detect.
    """
    if not precision.is_low_precision:
        return errors
    ratios = None
    if (is_zeroed := _find_unexplained_zeros(reference, precision)) is not None and is_zeroed.any():
        ratios = np.where(is_zeroed, np.inf, 0)
    elif errors.error_ratio.max() <= 1:
        ratios = _GainTest(reference, precision).compute_ratios()
    if ratios is None:
        return errors
    is_raised = (errors.error > 0) & (errors.error_ratio <= 1) & (ratios[:, None, :, None] > 0)
    error_ratio = np.where(is_raised, ratios[:, None, :, None], errors.error_ratio)
    return errors._replace(error_ratio=error_ratio)

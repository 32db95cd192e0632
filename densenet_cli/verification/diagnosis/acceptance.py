"""The test that a hypothesis must pass to be reported, and the choice among those that pass.

A residual is `actual` minus a prediction, divided by the value's bound.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from densenet_cli.backends.convolution import (
    compute_neighborhood_max,
    convert_to_planes,
    view_as_nhwc,
)
from densenet_cli.common.arrays import Array
from densenet_cli.verification.diagnosis.cause import MIN_VALUES_PER_PARAMETER, Cause
from densenet_cli.verification.diagnosis.hypothesis import Hypothesis
from densenet_cli.verification.diagnosis.layer_sample import LayerSample

# Most hypotheses are rejected cheaply on a region of this height and width.
PROBE_SIDE = 5
# Below this error ratio, errors are so close to rounding that a fitted parameter can mimic them.
MIN_ERROR_RATIO_TO_FIT = 2
# A hypothesis affects a value if it changes it by more than this fraction of its bound.
MIN_EFFECT = 0.25
# A uniform gain also affects values that it changes by more than this many times the RMS residual.
MIN_GAIN_SIGNAL_TO_NOISE = 3
# On the affected values, the residuals' mean square, and their fraction of the squared errors.
MAX_MEAN_SQUARED_RESIDUAL = 0.06
MAX_UNEXPLAINED_FRACTION = 0.1
# A sample contradicts a hypothesis if its squared residuals sum to more than this many times its
# squared error ratios.
MAX_SAMPLE_RESIDUAL_GROWTH = 9
# A sum of squared residuals below this value neither contradicts nor favors a hypothesis.
NEGLIGIBLE_SQUARED_RESIDUAL = 0.01
# A hypothesis replaces a simpler one only if its squared residuals are this many times smaller.
SELECTION_MARGIN = 3
# They are compared on the values whose predictions differ by this fraction of the bound.
MIN_PREDICTION_DIFFERENCE = 1 / 8


class AcceptedHypothesis(NamedTuple):
    hypothesis: Hypothesis
    residuals: Array


def _compute_widened_residuals(sample: LayerSample, predicted: Array) -> Array:
    """Return the residuals relative to the bound that `predicted` would have if it were correct."""
    change = np.nan_to_num(np.abs(predicted - sample.expected), posinf=0)
    nearby_change = view_as_nhwc(compute_neighborhood_max(convert_to_planes(change)))
    widened_bound = sample.bound + 2 * sample.relative_bound * nearby_change
    return np.asarray((sample.actual - predicted) / widened_bound)


def _find_affected_values(sample: LayerSample, hypothesis: Hypothesis, residuals: Array) -> Array:
    min_effect = MIN_EFFECT
    if hypothesis.is_uniform_gain:
        noise = np.sqrt(np.square(residuals[np.isfinite(sample.bound)]).mean())
        min_effect = min(min_effect, MIN_GAIN_SIGNAL_TO_NOISE * noise)
    return np.asarray(np.abs(sample.error_ratios - residuals) > min_effect)


def _is_contradicted_by_a_sample(sample: LayerSample, residuals: Array) -> bool:
    """Return whether some sample fits the correct layer far better than it fits the hypothesis."""
    squared_residuals = np.square(residuals).sum(axis=(1, 2, 3))
    squared_errors = np.square(sample.error_ratios).sum(axis=(1, 2, 3))
    limits = MAX_SAMPLE_RESIDUAL_GROWTH * squared_errors + NEGLIGIBLE_SQUARED_RESIDUAL
    return bool((squared_residuals > limits).any())


def _misses_small_output(sample: LayerSample, residuals: Array, affected_mask: Array) -> bool:
    """Return whether the residuals are large beside the actual values of the affected channels.

    The bounds follow the expected values, so any two much smaller outputs are within them.
    """
    is_affected_channel = affected_mask.any(axis=(0, 1, 2))
    squared_residual = np.square(residuals[..., is_affected_channel]).sum()
    squared_output = np.square((sample.actual / sample.bound)[..., is_affected_channel]).sum()
    return bool(squared_residual > MAX_UNEXPLAINED_FRACTION * squared_output)


class AcceptanceTest:
    """Decides whether a hypothesis reproduces `sample.actual`. Several threads may use it."""

    def __init__(self, sample: LayerSample) -> None:
        self._sample = sample
        self._probe = sample.crop_around_largest_error(PROBE_SIDE, single_sample=True)
        self._allows_fitting = np.abs(sample.error_ratios).max() >= MIN_ERROR_RATIO_TO_FIT

    def evaluate_hypothesis(self, hypothesis: Hypothesis) -> AcceptedHypothesis | None:
        """Return None unless `hypothesis` reproduces far more values than it has parameters."""
        sample = self._sample
        if hypothesis.parameter_count >= 1 and not self._allows_fitting:
            return None
        if hypothesis.is_local:
            probe_output = hypothesis.predict_output(self._probe.x)
            if not np.abs(_compute_widened_residuals(self._probe, probe_output)).max() <= 1:
                return None
        predicted = hypothesis.predict_output(sample.x)
        widened_residuals = _compute_widened_residuals(sample, predicted)
        if not np.abs(widened_residuals).max() <= 1:
            return None
        residuals = (sample.actual - predicted) / sample.bound
        affected_mask = _find_affected_values(sample, hypothesis, residuals)
        if affected_mask.sum() < MIN_VALUES_PER_PARAMETER * (1 + hypothesis.parameter_count):
            return None
        squared_error = np.square(sample.error_ratios[affected_mask]).sum()
        if (
            np.square(widened_residuals[affected_mask]).mean() > MAX_MEAN_SQUARED_RESIDUAL
            or np.square(residuals[affected_mask]).sum() > MAX_UNEXPLAINED_FRACTION * squared_error
            or _is_contradicted_by_a_sample(sample, residuals)
            or _misses_small_output(sample, residuals, affected_mask)
        ):
            return None
        return AcceptedHypothesis(hypothesis, residuals)

    def filter_hypotheses(self, hypotheses: Iterable[Hypothesis]) -> list[AcceptedHypothesis]:
        return list(filter(None, map(self.evaluate_hypothesis, hypotheses)))


def _fits_clearly_better(candidate: AcceptedHypothesis, best: AcceptedHypothesis) -> bool:
    """Compare the squared residuals on the values for which the two predictions differ."""
    extra_parameter_count = candidate.hypothesis.parameter_count - best.hypothesis.parameter_count
    if best.hypothesis.is_uniform_gain and extra_parameter_count > 1:
        # A gain for each channel always fits better, because it absorbs the rounding of BN's scale.
        return False
    difference = np.abs(candidate.residuals - best.residuals)
    min_difference = MIN_PREDICTION_DIFFERENCE
    if extra_parameter_count == 0:
        # Without further parameters, a small improvement cannot come from fitting rounding errors.
        min_difference *= min(1, difference.max())
    differing_mask = difference > min_difference
    candidate_sum = np.square(candidate.residuals[differing_mask]).sum()
    best_sum = np.square(best.residuals[differing_mask]).sum()
    return bool(SELECTION_MARGIN * candidate_sum + NEGLIGIBLE_SQUARED_RESIDUAL < best_sum)


def select_cause(candidates: Iterable[AcceptedHypothesis]) -> Cause | None:
    """Return the first cause with the fewest parameters, unless another fits clearly better."""
    best = None
    for candidate in sorted(candidates, key=lambda candidate: candidate.hypothesis.parameter_count):
        if best is None or _fits_clearly_better(candidate, best):
            best = candidate
    return best.hypothesis.cause if best else None

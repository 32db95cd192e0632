"""95% confidence intervals for accuracy and AUC, for independent images.

Both are score intervals: they contain each true value θ for which the estimate lies within
1.96 · sqrt(variance(θ)) of θ. Unlike an interval from the sample's own variance, such as DeLong's
or a bootstrap's, a score interval does not collapse to a point when the estimate is 1.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.inference.metrics import compute_auc, compute_placements

# The 97.5th percentile of the standard normal distribution.
Z_SCORE = 1.959963984540054
BISECTION_STEP_COUNT = 50


class Estimate(NamedTuple):
    """A value with the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


def _solve_score_interval(value: float, compute_variance: Callable[[float], float]) -> Estimate:
    def find_bound(outside: float) -> float:
        inside = value
        for _ in range(BISECTION_STEP_COUNT):
            middle = (inside + outside) / 2
            if abs(middle - value) <= Z_SCORE * math.sqrt(compute_variance(middle)):
                inside = middle
            else:
                outside = middle
        return inside

    return Estimate(value, find_bound(0.0), find_bound(1.0))


def estimate_proportion(proportion: float, sample_count: int) -> Estimate:
    """Return `proportion` with its Wilson interval."""
    return _solve_score_interval(proportion, lambda theta: theta * (1 - theta) / sample_count)


def estimate_auc(auc: float, positive_count: int, negative_count: int) -> Estimate:
    """Return `auc` with Newcombe's interval: the Hanley–McNeil variance, made symmetric."""
    mean_count = (positive_count + negative_count) / 2

    def compute_variance(theta: float) -> float:
        shape = (1 - theta) / (2 - theta) + theta / (1 + theta)
        pair_count = positive_count * negative_count
        return theta * (1 - theta) * (1 + (mean_count - 1) * shape) / pair_count

    return _solve_score_interval(auc, compute_variance)


class AucAccumulator:
    """Estimates the AUC of one class at a time, and then their mean.

    The mean's margin on each side is sqrt(Σᵢⱼ rᵢⱼ mᵢ mⱼ) / classes, where mᵢ is class i's margin on
    that side. The classes share their images, and r is DeLong's correlation between their AUCs.
    With uᵢ as class i's unit vector of the images' influences, the root is ‖Σᵢ mᵢ uᵢ‖, so the
    memory does not grow with the number of classes. On few images r is noisy, so the margin is at
    least that of independent classes.
    """

    def __init__(self, image_count: int) -> None:
        self._aucs: list[float] = []
        #: Σ mᵢ uᵢ for the lower and for the upper margins.
        self._margin_vectors = np.zeros((2, image_count))
        #: Σ mᵢ of the classes without a uᵢ, such as perfect ones. They count as fully correlated.
        self._margin_sums = np.zeros(2)
        self._squared_margin_sums = np.zeros(2)

    def add_class(self, scores: Array, is_positive: Array, is_negative: Array) -> Estimate | None:
        """Return the AUC of the class with these (N,) arrays, or None if a score is NaN."""
        positives = scores[is_positive]
        negatives = scores[is_negative]
        auc = compute_auc(positives, negatives)
        if math.isnan(auc):
            return None
        estimate = estimate_auc(auc, len(positives), len(negatives))
        margins = np.array([auc - estimate.low, estimate.high - auc])
        influences = np.zeros(len(scores))
        influences[is_positive] = (compute_placements(positives, negatives) - auc) / len(positives)
        negative_placements = 1 - compute_placements(negatives, positives)
        influences[is_negative] = (negative_placements - auc) / len(negatives)
        norm = math.sqrt(np.square(influences).sum())
        if norm > np.finfo(float).eps:
            self._margin_vectors += np.outer(margins, influences / norm)
        else:
            self._margin_sums += margins
        self._squared_margin_sums += margins**2
        self._aucs.append(auc)
        return estimate

    def estimate_mean(self) -> Estimate | None:
        """Return the mean AUC of the classes added, or None if there are none."""
        if not self._aucs:
            return None
        mean = float(np.mean(self._aucs))
        margins = np.linalg.norm(self._margin_vectors, axis=1) + self._margin_sums
        margins = np.maximum(margins, np.sqrt(self._squared_margin_sums))
        lower_margin, upper_margin = (margins / len(self._aucs)).tolist()
        return Estimate(mean, max(mean - lower_margin, 0.0), min(mean + upper_margin, 1.0))

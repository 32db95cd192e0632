"""The ROC curve and the precision-recall curve of one class."""

from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array


class Curves(NamedTuple):
    """One point for each distinct score as the threshold, after a first point above all scores."""

    false_positive_rates: Array
    recalls: Array
    precisions: Array

    @property
    def average_precision(self) -> float:
        """The area under the precision-recall curve, taken as steps without interpolation."""
        return float((np.diff(self.recalls) * self.precisions[1:]).sum())

    @property
    def prevalence(self) -> float:
        """The fraction of positive images, which is the precision of a random classifier."""
        return float(self.precisions[-1])


def compute_curves(positive_scores: Array, negative_scores: Array) -> Curves:
    """Sweep a threshold down the scores. Neither array may be empty or contain NaN."""
    thresholds = np.unique(np.concatenate([positive_scores, negative_scores]))[::-1]
    true_positives = len(positive_scores) - np.sort(positive_scores).searchsorted(thresholds)
    false_positives = len(negative_scores) - np.sort(negative_scores).searchsorted(thresholds)
    return Curves(
        false_positive_rates=np.append(0, false_positives / len(negative_scores)),
        recalls=np.append(0, true_positives / len(positive_scores)),
        precisions=np.append(1, true_positives / (true_positives + false_positives)),
    )

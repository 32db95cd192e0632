"""Classification metrics, for evaluation and for each epoch of training.

`labels` are (N,) class indices, or (N, classes) multi-label rows of 1, 0 and −1. An entry of −1 is
left out of every metric. `predictions` have the form of `labels`, with `NO_PREDICTION` where the
network's output is NaN, which counts as incorrect.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.reference.loss import compute_sample_losses, count_classes, log_softmax

NO_PREDICTION = -1
MULTI_LABEL_THRESHOLD = 0.5


class ClassCounts(NamedTuple):
    """Each array has one image count for each class, taken against all other classes."""

    positives: Array
    negatives: Array
    predicted_positives: Array
    true_positives: Array
    true_negatives: Array
    is_multi_label: bool

    @property
    def correct_count(self) -> int:
        """The number of correct images or, for multi-label data, of correct 0s and 1s."""
        if self.is_multi_label:
            return int((self.true_positives + self.true_negatives).sum())
        return int(self.true_positives.sum())

    @property
    def label_count(self) -> int:
        """The number of images or, for multi-label data, of 0s and 1s."""
        if self.is_multi_label:
            return int((self.positives + self.negatives).sum())
        return int(self.positives.sum())

    @property
    def accuracy(self) -> float:
        return self.correct_count / max(self.label_count, 1)

    @property
    def two_sided_classes(self) -> Array:
        """The classes with both positive and negative images, which an AUC requires."""
        return np.flatnonzero((self.positives > 0) & (self.negatives > 0))

    @property
    def balanced_accuracy(self) -> float | None:
        """The mean recall or, for multi-label data, the mean of sensitivity and specificity."""
        if not self.is_multi_label:
            classes = np.flatnonzero(self.positives)
            return float((self.true_positives[classes] / self.positives[classes]).mean())
        classes = self.two_sided_classes
        if not len(classes):
            return None
        sensitivities = self.true_positives[classes] / self.positives[classes]
        specificities = self.true_negatives[classes] / self.negatives[classes]
        return float((sensitivities + specificities).mean() / 2)

    @property
    def unpredicted_classes(self) -> list[int]:
        """The classes that occur in the labels but in no prediction."""
        return np.flatnonzero((self.positives > 0) & (self.predicted_positives == 0)).tolist()


class Metrics(NamedTuple):
    """`auc` is the mean over the classes. A metric is None if no class defines it."""

    loss: float
    accuracy: float
    balanced_accuracy: float | None
    auc: float | None
    unpredicted_classes: list[int]


def count_predictions(predictions: Array, labels: Array, class_count: int) -> ClassCounts:
    positives = count_classes(labels, class_count)
    is_correct = predictions == labels
    if labels.ndim == 2:
        return ClassCounts(
            positives,
            negatives=(labels == 0).sum(axis=0),
            predicted_positives=((predictions == 1) & (labels >= 0)).sum(axis=0),
            true_positives=(is_correct & (labels == 1)).sum(axis=0),
            true_negatives=(is_correct & (labels == 0)).sum(axis=0),
            is_multi_label=True,
        )
    negatives = len(labels) - positives
    predicted_positives = count_classes(predictions[predictions != NO_PREDICTION], class_count)
    true_positives = count_classes(labels[is_correct], class_count)
    true_negatives = negatives - (predicted_positives - true_positives)
    return ClassCounts(
        positives, negatives, predicted_positives, true_positives, true_negatives, False
    )


def predict_labels(probabilities: Array, top_classes: Array | None) -> Array:
    """Return `top_classes` as predictions or, if it is None, threshold multi-label rows."""
    is_nan = np.isnan(probabilities)
    if top_classes is None:
        return np.where(is_nan, NO_PREDICTION, probabilities > MULTI_LABEL_THRESHOLD)
    return np.where(is_nan.any(axis=1), NO_PREDICTION, top_classes)


def get_class_masks(labels: Array, class_index: int) -> tuple[Array, Array]:
    """Return the masks of the positive and of the negative images of one class."""
    if labels.ndim == 2:
        column = labels[:, class_index]
        return column == 1, column == 0
    is_positive = labels == class_index
    return is_positive, ~is_positive


def compute_placements(scores: Array, other_scores: Array) -> Array:
    """Return the fraction of `other_scores` below each of `scores`. A tie counts as one half."""
    sorted_scores = np.sort(other_scores)
    rank_sums = sorted_scores.searchsorted(scores) + sorted_scores.searchsorted(scores, "right")
    return np.asarray(rank_sums / (2 * len(sorted_scores)))


def compute_auc(positive_scores: Array, negative_scores: Array) -> float:
    """Return the probability that a positive outscores a negative, or NaN if a score is NaN."""
    if np.isnan(positive_scores).any() or np.isnan(negative_scores).any():
        return np.nan
    # Sorted keys make the binary searches several times faster.
    return float(compute_placements(np.sort(positive_scores), negative_scores).mean())


def average_aucs(aucs: Iterable[float]) -> float | None:
    defined_aucs = [auc for auc in aucs if not np.isnan(auc)]
    return float(np.mean(defined_aucs)) if defined_aucs else None


def average_losses(sample_losses: Array, labels: Array) -> float:
    """Return the mean loss of the images or, for multi-label data, of the 0s and 1s."""
    if labels.ndim == 1:
        return float(sample_losses.mean())
    label_counts = (labels >= 0).sum(axis=1)
    return float((sample_losses * label_counts).sum() / max(label_counts.sum(), 1))


@np.errstate(all="ignore")
def compute_metrics(logits: Array, labels: Array) -> Metrics:
    """Score (N, classes) `logits`: by softmax for class indices, or by sigmoid for rows."""
    logits = logits.astype(np.float64)
    if labels.ndim == 2:
        probabilities = 1 / (1 + np.exp(-logits))
        predictions = predict_labels(probabilities, None)
    else:
        probabilities = np.exp(log_softmax(logits))
        predictions = predict_labels(probabilities, logits.argmax(axis=1))
    counts = count_predictions(predictions, labels, logits.shape[1])
    aucs = []
    for class_index in counts.two_sided_classes:
        scores = probabilities[:, class_index]
        is_positive, is_negative = get_class_masks(labels, class_index)
        aucs.append(compute_auc(scores[is_positive], scores[is_negative]))
    return Metrics(
        loss=average_losses(compute_sample_losses(logits, labels), labels),
        accuracy=counts.accuracy,
        balanced_accuracy=counts.balanced_accuracy,
        auc=average_aucs(aucs),
        unpredicted_classes=counts.unpredicted_classes,
    )

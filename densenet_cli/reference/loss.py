"""The classification losses, for training and for evaluation.

`logits` are (N, classes). `labels` are (N,) class indices, which use cross entropy, or (N, classes)
multi-label rows, which use binary cross entropy. A negative entry of a row is left out.
"""

from collections.abc import Callable

import numpy as np

from densenet_cli.common.arrays import Array

#: Maps logits and labels to the batch's loss and its gradient with respect to the logits.
LossFunction = Callable[[Array, Array], tuple[float, Array]]


def log_softmax(logits: Array) -> Array:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))


def log_sigmoid(logits: Array) -> Array:
    return np.asarray(-np.logaddexp(0, -logits))


def count_classes(labels: Array, class_count: int) -> Array:
    """Return the number of images of each class: for multi-label rows, the number of 1s."""
    if labels.ndim == 1:
        return np.bincount(labels, minlength=class_count)
    return np.asarray((labels > 0).sum(axis=0))


def count_correct(logits: Array, labels: Array) -> float:
    """Count the correct predictions. Each correct 0 or 1 of a row counts as 1 / classes."""
    if labels.ndim == 1:
        return int((logits.argmax(axis=1) == labels).sum())
    return int(((logits > 0) == labels).sum()) / int(labels.shape[1])


def compute_sample_losses(logits: Array, labels: Array) -> Array:
    """Return each image's unweighted loss.

    A row's loss is the mean over its 0s and 1s, or 0 if it has none.
    """
    if labels.ndim == 1:
        return np.asarray(-log_softmax(logits)[np.arange(len(labels)), labels])
    is_labeled = labels >= 0
    log_likelihoods = np.where(is_labeled, log_sigmoid(_get_signs(logits, labels) * logits), 0)
    return np.asarray(-log_likelihoods.sum(axis=1) / np.maximum(is_labeled.sum(axis=1), 1))


def compute_loss(
    logits: Array,
    labels: Array,
    class_weights: Array | None = None,
    normalize_weights: bool = False,
) -> tuple[float, Array]:
    """Return a batch's training loss and its gradient with respect to `logits`.

    For class indices, the loss is Σ class_weights[label] · cross entropy / N. With
    `normalize_weights`, the divisor is Σ class_weights[label], as in PyTorch. For multi-label rows,
    `class_weights` applies to the 1s, and the divisor is N · classes.
    """
    if labels.ndim == 1:
        return _compute_cross_entropy(logits, labels, class_weights, normalize_weights)
    return _compute_binary_cross_entropy(logits, labels, class_weights)


def compute_balanced_weights(labels: Array, class_count: int) -> Array:
    """Return the `class_weights` that balance the training set whose labels are `labels`.

    For class indices, all classes get the same total weight, and the mean over the images is 1.
    For multi-label rows, each class's 1s get the same total weight as its 0s.
    """
    positive_counts = np.maximum(count_classes(labels, class_count), 1)
    if labels.ndim == 1:
        return np.asarray(len(labels) / (class_count * positive_counts))
    return np.asarray(np.maximum((labels == 0).sum(axis=0), 1) / positive_counts)


def _get_signs(logits: Array, labels: Array) -> Array:
    return np.where(labels > 0, 1, -1).astype(logits.dtype)


def _compute_cross_entropy(
    logits: Array, labels: Array, class_weights: Array | None, normalize_weights: bool
) -> tuple[float, Array]:
    log_probabilities = log_softmax(logits)
    targets = (np.arange(len(labels)), labels)
    gradient = np.exp(log_probabilities)
    gradient[targets] -= 1
    if class_weights is None:
        return float(-log_probabilities[targets].mean()), gradient / len(labels)
    weights = class_weights[labels]
    divisor = weights.sum() if normalize_weights else len(labels)
    weights = (weights / divisor).astype(logits.dtype)
    return float(-(log_probabilities[targets] * weights).sum()), gradient * weights[:, None]


def _compute_binary_cross_entropy(
    logits: Array, labels: Array, class_weights: Array | None
) -> tuple[float, Array]:
    signs = _get_signs(logits, labels)
    weights = np.where(labels > 0, 1 if class_weights is None else class_weights, labels == 0)
    weights = (weights / labels.size).astype(logits.dtype)
    loss = -(weights * log_sigmoid(signs * logits)).sum()
    return float(loss), -signs * weights * np.exp(log_sigmoid(-signs * logits))

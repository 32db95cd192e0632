"""Score a network on the cached splits of a run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from densenet_cli.backends.protocols import NetworkExecutor
from densenet_cli.common.arrays import Array, split_range
from densenet_cli.common.shapes import Size
from densenet_cli.inference.metrics import Metrics, compute_metrics
from densenet_cli.model.lowering import LOGITS
from densenet_cli.reference.loss import compute_sample_losses, count_classes
from densenet_cli.training.prepared_data import PreparedSplit


class SplitEvaluation(NamedTuple):
    metrics: Metrics
    #: For each class, the number of images for which the network predicts it.
    prediction_counts: Array


def _iterate_logits(
    executor: NetworkExecutor, samples: Array, indices: Array, batch_size: int
) -> Iterator[Array]:
    for positions in split_range(len(indices), batch_size):
        batch = samples[indices[positions.start : positions.stop]]
        yield executor.compute_outputs(batch, [LOGITS])[LOGITS]


def _count_predictions(logits: Array, split: PreparedSplit) -> Array:
    predictions = logits > 0 if split.labels.ndim == 2 else logits.argmax(axis=1)
    return count_classes(predictions, logits.shape[1])


@np.errstate(all="ignore")
def evaluate_split(
    executor: NetworkExecutor, split: PreparedSplit, batch_size: int
) -> SplitEvaluation:
    """Score `split`. The loss is summed batch by batch, as in the epochs of a stored history."""
    batches = _iterate_logits(executor, split.samples, split.indices, batch_size)
    logits = np.concatenate(list(batches), dtype=np.float64)
    labels = split.labels[split.indices]
    labeled_fractions = (labels >= 0).reshape(len(labels), -1).mean(axis=1)
    losses = compute_sample_losses(logits, labels) * labeled_fractions
    loss_sum = 0.0
    for positions in split_range(len(losses), batch_size):
        loss_sum += float(losses[positions.start : positions.stop].sum())
    mean_loss = loss_sum / (float(labeled_fractions.sum()) or 1)
    metrics = compute_metrics(logits, labels)._replace(loss=mean_loss)
    return SplitEvaluation(metrics, _count_predictions(logits, split))


def select_checked_splits(splits: Mapping[str, PreparedSplit]) -> list[PreparedSplit]:
    """Return the validation and test splits or, if there is neither, the training split."""
    return [split for name, split in splits.items() if name != "train"] or [splits["train"]]


def iterate_prediction_counts(
    executor: NetworkExecutor, splits: Sequence[PreparedSplit], image_size: Size
) -> Iterator[Array]:
    """Yield the `prediction_counts` of each batch of `splits`."""
    batch_size = executor.choose_batch_size(image_size)
    for split in splits:
        # Shuffled, because the first batches of class directories would contain only one class.
        indices = np.random.RandomState(0).permutation(split.indices)
        for logits in _iterate_logits(executor, split.samples, indices, batch_size):
            yield _count_predictions(logits, split)


def find_unpredicted_classes(
    splits: Sequence[PreparedSplit], prediction_counts: Iterable[Array], class_count: int
) -> list[int]:
    """Return the classes that occur in `splits`, but are 0 in all of `prediction_counts`.

    It stops consuming `prediction_counts` once each class has been predicted.
    """
    is_unpredicted = np.zeros(class_count, bool)
    for split in splits:
        is_unpredicted |= count_classes(split.labels[split.indices], class_count) > 0
    for counts in prediction_counts:
        is_unpredicted &= counts == 0
        if not is_unpredicted.any():
            break
    return [int(index) for index in np.flatnonzero(is_unpredicted)]

"""Collect each image's prediction during an evaluation, and derive the metrics from them."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.inference.curves import Curves, compute_curves
from densenet_cli.inference.intervals import AucAccumulator, Estimate, estimate_proportion
from densenet_cli.inference.metrics import (
    NO_PREDICTION,
    ClassCounts,
    average_losses,
    count_predictions,
    get_class_masks,
    predict_labels,
)
from densenet_cli.io.streams import File
from densenet_cli.reference.loss import compute_sample_losses

MAX_BUFFERED_VALUES = 1 << 20
_ITEM_SIZE = np.dtype(np.float64).itemsize


class ColumnSpool:
    """A float64 matrix in `file` that is written by rows and then read by columns.

    The probabilities of ImageNet's validation set would otherwise take 400 MB of memory.
    """

    def __init__(self, file: File, row_count: int) -> None:
        self._file = file
        self._row_count = row_count
        self._flushed_row_count = 0
        self._buffered_rows: list[Array] = []
        self._buffered_value_count = 0

    def append_rows(self, rows: Array) -> None:
        self._buffered_rows.append(rows)
        self._buffered_value_count += rows.size
        if self._buffered_value_count >= MAX_BUFFERED_VALUES:
            self._flush_rows()

    def read_column(self, index: int) -> Array:
        if self._buffered_rows:
            self._flush_rows()
        self._file.seek(index * self._row_count * _ITEM_SIZE)
        return np.frombuffer(self._file.read(self._row_count * _ITEM_SIZE), np.float64)

    def _flush_rows(self) -> None:
        rows = np.concatenate(self._buffered_rows, dtype=np.float64)
        for index, column in enumerate(rows.T):
            self._file.seek((index * self._row_count + self._flushed_row_count) * _ITEM_SIZE)
            self._file.write(column.tobytes())
        self._flushed_row_count += len(rows)
        self._buffered_rows.clear()
        self._buffered_value_count = 0


class AucEstimates(NamedTuple):
    """`by_class` lacks the classes whose AUC is undefined. `mean` is over the others."""

    by_class: dict[int, Estimate]
    mean: Estimate | None


class EvaluationResults:
    """The results for the images with `labels`, whose form `inference.metrics` describes.

    Read the metrics only after the last `add_batch`, and while `spool_file` is open.
    """

    def __init__(self, labels: Array, class_count: int, spool_file: File) -> None:
        self.labels = labels
        self.class_count = class_count
        self.is_multi_label = labels.ndim == 2
        self.image_count = 0
        self.predictions = np.empty_like(labels)
        self.losses = np.empty(len(labels))
        self.probabilities = ColumnSpool(spool_file, len(labels))
        # These three are filled only for single-label data.
        self.prediction_probabilities = np.empty(len(labels))
        self.label_probabilities = np.empty(len(labels))
        self.top5_count = 0

    @np.errstate(all="ignore")
    def add_batch(self, logits: Array, probabilities: Array, ranking: Array) -> None:
        """Add the next images. `ranking` lists each image's classes by descending probability."""
        images = slice(self.image_count, self.image_count + len(logits))
        self.image_count = images.stop
        labels = self.labels[images]
        self.losses[images] = compute_sample_losses(logits, labels)
        self.probabilities.append_rows(probabilities)
        if self.is_multi_label:
            self.predictions[images] = predict_labels(probabilities, None)
            return
        predictions = predict_labels(probabilities, ranking[:, 0])
        rows = np.arange(len(labels))
        self.predictions[images] = predictions
        self.prediction_probabilities[images] = probabilities[rows, ranking[:, 0]]
        self.label_probabilities[images] = probabilities[rows, labels]
        is_in_top5 = (ranking[:, :5] == labels[:, None]).any(axis=1)
        self.top5_count += int((is_in_top5 & (predictions != NO_PREDICTION)).sum())

    @cached_property
    def counts(self) -> ClassCounts:
        return count_predictions(self.predictions, self.labels, self.class_count)

    @cached_property
    def labeled_classes(self) -> list[int]:
        """The classes that occur in the labels or, for multi-label data, that have a 0 or a 1."""
        counts = self.counts
        totals = counts.positives + counts.negatives if self.is_multi_label else counts.positives
        return np.flatnonzero(totals).tolist()

    @property
    def loss(self) -> float:
        return average_losses(self.losses, self.labels)

    @property
    def accuracy(self) -> Estimate:
        """An image's labels are correlated, so the interval counts each image as one sample."""
        is_labeled = (self.labels >= 0).reshape(self.image_count, -1).any(axis=1)
        return estimate_proportion(self.counts.accuracy, int(is_labeled.sum()))

    @cached_property
    def aucs(self) -> AucEstimates:
        accumulator = AucAccumulator(self.image_count)
        by_class = {}
        for class_index in self.counts.two_sided_classes.tolist():
            scores = self.probabilities.read_column(class_index)
            if auc := accumulator.add_class(scores, *get_class_masks(self.labels, class_index)):
                by_class[class_index] = auc
        return AucEstimates(by_class, accumulator.estimate_mean())

    def compute_curves(self, class_index: int) -> Curves:
        """Return the curves of a class that has an AUC."""
        scores = self.probabilities.read_column(class_index)
        is_positive, is_negative = get_class_masks(self.labels, class_index)
        return compute_curves(scores[is_positive], scores[is_negative])

    def compute_confusion_row(self, class_index: int) -> Array:
        """Count a class's images by prediction. Multi-label data gives [[TN, FP], [FN, TP]]."""
        if not self.is_multi_label:
            predictions = self.predictions[self.labels == class_index]
            predictions = predictions[predictions != NO_PREDICTION]
            return np.bincount(predictions, minlength=self.class_count)
        true_negatives = self.counts.true_negatives[class_index]
        true_positives = self.counts.true_positives[class_index]
        false_positives = self.counts.negatives[class_index] - true_negatives
        false_negatives = self.counts.positives[class_index] - true_positives
        return np.array([[true_negatives, false_positives], [false_negatives, true_positives]])

    def iterate_confusion_rows(self) -> Iterator[Array]:
        return map(self.compute_confusion_row, range(self.class_count))

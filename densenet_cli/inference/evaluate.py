"""Evaluate a model on one split of a data set."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from densenet_cli.api.model import Model
from densenet_cli.common.arrays import Array
from densenet_cli.common.progress import ProgressCallback
from densenet_cli.data.datasets import open_dataset
from densenet_cli.data.label_files.summary import LabelFileSummary
from densenet_cli.data.options import DatasetOptions
from densenet_cli.data.splits import Dataset, Split
from densenet_cli.errors import DenseNetError, MultipleErrors
from densenet_cli.inference.class_mapping import map_evaluation_labels
from densenet_cli.inference.results import EvaluationResults
from densenet_cli.inference.split_selection import LegacyHoldOutFinder, TrainingRole, select_split
from densenet_cli.io.streams import PathLike, check_output_is_not_input, create_temporary_file
from densenet_cli.model.lowering import LOGITS


class Evaluation(NamedTuple):
    model: Model
    split: Split
    training_role: TrainingRole
    results: EvaluationResults
    class_names: list[str]
    label_summary: LabelFileSummary | None


@contextmanager
def evaluate_model(
    model: Model,
    data_path: PathLike,
    dataset_options: DatasetOptions,
    *,
    split_name: str | None,
    find_legacy_hold_out: LegacyHoldOutFinder,
    output_path: PathLike | None,
    normalized: bool,
    progress: ProgressCallback,
) -> Iterator[Evaluation]:
    """Run `model` on a split. The results can be read until the `with` block ends.

    `output_path` is a file that the caller will write. It is checked before the images are run.
    """
    model.check_classifier()
    with create_temporary_file() as spool_file:
        with open_dataset(data_path, dataset_options) as dataset:
            split, training_role = select_split(
                dataset, split_name, model.training_record, find_legacy_hold_out
            )
            image_files = split.images if isinstance(split.images, list) else []
            input_files = [*dataset.input_files, *model.source_files, *image_files]
            check_output_is_not_input(output_path, input_files)
            labels = map_evaluation_labels(
                model, dataset, split, normalized, is_training_data=training_role is not None
            )
            # A single output distinguishes two classes.
            class_count = max(model.network.shape.class_count, 2)
            results = EvaluationResults(labels, class_count, spool_file)
            _run_split(model, split, results, progress)
        class_names = _get_class_names(model, dataset, split, class_count)
        yield Evaluation(model, split, training_role, results, class_names, dataset.label_summary)


def _run_split(
    model: Model, split: Split, results: EvaluationResults, progress: ProgressCallback
) -> None:
    failures: list[DenseNetError] = []
    with model.create_loader().load_batches(split, failures) as batches:
        for images in batches:
            logits = model.compute_outputs(images, [LOGITS])[LOGITS].astype(np.float64)
            results.add_batch(*_score_logits(model, logits))
            progress("Evaluating", results.image_count, len(split.labels))
    if failures:
        raise MultipleErrors(failures)


def _score_logits(model: Model, logits: Array) -> tuple[Array, Array, Array]:
    """Return the logits, probabilities and ranking. A single output becomes two classes."""
    probabilities, ranking = model.rank_outputs(logits)
    if logits.shape[1] > 1:
        return logits, probabilities, ranking
    # The softmax of (0, logit) is the sigmoid of the logit.
    logits = np.hstack([np.zeros_like(logits), logits])
    probabilities = np.hstack([1 - probabilities, probabilities])
    return logits, probabilities, np.argsort(-probabilities, axis=1, kind="stable")


def _get_class_names(model: Model, dataset: Dataset, split: Split, class_count: int) -> list[str]:
    """Return the model's names, or else a published data set's, or else the indices."""
    published_names = split.class_names if dataset.has_standard_class_order else None
    for names in (model.preprocessing.labels, published_names):
        if names and len(names) == class_count:
            return list(names)
    return [str(index) for index in range(class_count)]

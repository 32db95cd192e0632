"""Select the images to evaluate. A model is scored on its training images only on request."""

from collections.abc import Callable
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.data.splits import Dataset, Split
from densenet_cli.data.training_record import (
    TrainingRecord,
    compute_image_digests,
    detect_training_images,
    find_hold_out,
)
from densenet_cli.errors import DenseNetError

#: Returns the indices of a split's held-out images if the state of an earlier release's run shows
#: that the split is training data, and otherwise None.
LegacyHoldOutFinder = Callable[[Dataset, Split], Array | None]
#: "training" if the model was trained on some of the images, "hold-out" if they are the hold-out of
#: its training data, and None if neither is known.
TrainingRole = Literal["training", "hold-out"] | None


class SplitSelection(NamedTuple):
    split: Split
    training_role: TrainingRole


def select_split(
    dataset: Dataset,
    requested_name: str | None,
    record: TrainingRecord | None,
    find_legacy_hold_out: LegacyHoldOutFinder,
) -> SplitSelection:
    """Return the split `requested_name`, or by default the test or validation images.

    A hold-out serves as the "val" split, and is not part of the "train" split.
    """
    if requested_name is None:
        split = dataset.require_split("test", "val", "all", "train")
    elif requested_name == "val":
        split = dataset.require_split("val", "train", "all")
    elif requested_name == "train":
        split = dataset.require_split("train", "all")
    else:
        split = dataset.require_split(requested_name)
    hold_out = None
    if record:
        digests = compute_image_digests(split)
        hold_out = find_hold_out(record, digests)
    # A resumed run of an earlier release has a record, but of other rows of its label file.
    if hold_out is None and (record is None or dataset.label_summary):
        hold_out = find_legacy_hold_out(dataset, split)
    if hold_out is None and record and detect_training_images(record, digests):
        if requested_name != split.name:
            raise _create_overlap_error(record, dataset, split)
        return SplitSelection(split, "training")
    if hold_out is None:
        _check_foreign_split(dataset, split, requested_name)
        return SplitSelection(split, None)
    if requested_name == "train":
        training_indices = np.setdiff1d(np.arange(len(split.labels)), hold_out)
        training_split = split.select_images(training_indices) if len(hold_out) else split
        return SplitSelection(replace(training_split, name="train"), "training")
    if requested_name == split.name:
        return SplitSelection(split, "training")
    if not len(hold_out):
        explicit_name = "train" if split.name == "all" else split.name
        raise DenseNetError(
            f"the model was trained on all {len(split.labels):,} images, with no hold-out.",
            f"Evaluate on other images, or add --split {explicit_name} to score these anyway.",
            dataset.path,
        )
    return SplitSelection(replace(split.select_images(hold_out), name="val"), "hold-out")


def _create_overlap_error(record: TrainingRecord, dataset: Dataset, split: Split) -> DenseNetError:
    remedy = "the training data as it was"
    if dataset.label_summary:  # These flags decide which rows have a label.
        remedy += ", with the --columns and --uncertain of the training run"
    return DenseNetError(
        f"the model was trained on some of these {len(split.labels):,} images. They differ from "
        f"the {record.image_count:,} that its run read, so its hold-out cannot be identified.",
        f"Evaluate on new images only, or on {remedy}. Add --split {split.name} to score these "
        "anyway.",
        dataset.path,
    )


def _check_foreign_split(dataset: Dataset, split: Split, requested_name: str | None) -> None:
    """Raise unless `split`, which is not the model's training data, satisfies the request."""
    if split.name == requested_name or (requested_name is None and split.name != "train"):
        return
    raise DenseNetError(
        f"has no {requested_name or 'test'} split, only {' and '.join(dataset.split_readers)}, "
        "and the model does not record these images as its training data.",
        f"Add --split {split.name} to score that split's {len(split.labels):,} images.",
        dataset.path,
    )

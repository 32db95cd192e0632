"""The data of a run once it is cached: its hashes, its division into splits, and its summary."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from densenet_cli.api.model import Model
from densenet_cli.common.arrays import Array
from densenet_cli.data.label_files.summary import LabelFileSummary
from densenet_cli.data.splits import SPLITS, Dataset, Split
from densenet_cli.data.training_record import compute_image_digests
from densenet_cli.io.npy import wrap_array
from densenet_cli.reference.loss import count_classes
from densenet_cli.training.prepared_data import PreparedSplit, compute_training_checksum


class SplitOverlap(NamedTuple):
    """How many images of `second_split` have a counterpart in `first_split`."""

    first_split: str
    second_split: str
    #: The images with identical pixels in both.
    identical_image_count: int
    #: The images whose group, such as a patient, has images in both.
    shared_group_image_count: int


class DataSummary(NamedTuple):
    """The data of a run, for its report. A hold-out is the split "val"."""

    image_counts: dict[str, int]
    #: For each split, the number of images of each class.
    class_counts: dict[str, list[int]]
    #: The files in the data's directories that are not used.
    skipped_count: int
    label_summary: LabelFileSummary | None
    hold_out_count: int
    #: The images of the training data, with its hold-out, that are copies of an earlier one.
    duplicate_count: int
    overlaps: list[SplitOverlap]
    #: Whether a new run had too few images or groups for the default hold-out.
    is_hold_out_impossible: bool = False
    #: The held-out images of a new run that the model of `--from` was trained on.
    source_trained_count: int = 0
    #: Whether that model was trained on some of the images, but not on exactly this set.
    has_partial_source_overlap: bool = False


class RunData:
    """The `prepared` form of `splits`, with its hashes. `dataset` must be open at construction."""

    def __init__(
        self, dataset: Dataset, splits: Mapping[str, Split], prepared: dict[str, PreparedSplit]
    ) -> None:
        self._dataset = dataset
        self._splits = splits
        self._prepared = prepared
        self.training = prepared["train"]
        self.group_ids = splits["train"].group_ids
        self.has_validation_split = "val" in splits
        self.checksum = compute_training_checksum(self.training.labels, [self.training.samples])
        #: For each training image, the digest of its file or array, as in a training record.
        self.source_digests = compute_image_digests(splits["train"])
        #: For each split, digests that are equal for identical images.
        self.pixel_digests: dict[str, Array] = {}
        for name, split in splits.items():
            if isinstance(split.images, list):
                self.pixel_digests[name] = _compute_pixel_digests(split, prepared[name].samples)
            elif name == "train":
                self.pixel_digests[name] = self.source_digests
            else:
                self.pixel_digests[name] = compute_image_digests(split)

    def apply_hold_out(self, hold_out_indices: Array) -> dict[str, PreparedSplit]:
        """Return the splits in the order of `SPLITS`, with the hold-out as "val"."""
        splits = dict(self._prepared)
        if len(hold_out_indices):
            training_indices = np.setdiff1d(self.training.indices, hold_out_indices)
            splits["train"] = self.training._replace(indices=training_indices)
            splits["val"] = self.training._replace(indices=hold_out_indices)
        return {name: splits[name] for name in SPLITS if name in splits}

    def summarize_splits(self, splits: Mapping[str, PreparedSplit], model: Model) -> DataSummary:
        """Describe `splits`, which is a result of `apply_hold_out`."""
        class_count = model.network.shape.class_count
        skipped_counts = [split.skipped_count for split in self._splits.values()]
        training_count = len(self.training.indices)
        return DataSummary(
            image_counts={name: len(split.indices) for name, split in splits.items()},
            class_counts={
                name: count_classes(split.labels[split.indices], class_count).tolist()
                for name, split in splits.items()
            },
            skipped_count=self._dataset.skipped_count + sum(skipped_counts),
            label_summary=self._dataset.label_summary,
            hold_out_count=training_count - len(splits["train"].indices),
            duplicate_count=training_count - len(np.unique(self.pixel_digests["train"])),
            overlaps=_find_overlaps(self._splits, self.pixel_digests),
        )


def _compute_pixel_digests(split: Split, images: Array) -> Array:
    """Hash the decoded `images` of `split`, so that a file's format and metadata do not matter."""
    return compute_image_digests(replace(split, images=wrap_array("", split.name, images)))


def _find_overlaps(splits: Mapping[str, Split], digests: Mapping[str, Array]) -> list[SplitOverlap]:
    """Return the pairs of `splits` that share images or groups. `digests` has the same keys."""
    overlaps = []
    for first_name, second_name in combinations(splits, 2):
        identical_count = int(np.isin(digests[second_name], digests[first_name]).sum())
        first_ids = splits[first_name].group_ids
        second_ids = splits[second_name].group_ids
        shared_group_count = 0
        if first_ids is not None and second_ids is not None:
            shared_group_count = int(np.isin(second_ids, first_ids).sum())
        if identical_count or shared_group_count:
            overlaps.append(
                SplitOverlap(first_name, second_name, identical_count, shared_group_count)
            )
    return overlaps

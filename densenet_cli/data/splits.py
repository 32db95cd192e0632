"""A data set and its splits, independent of the format that they were read from."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.data.label_files.summary import LabelFileSummary
from densenet_cli.data.labels import split_words
from densenet_cli.data.pixels import ImageSource, iterate_array_samples, select_array_samples
from densenet_cli.errors import DenseNetError, add_error_context, format_list
from densenet_cli.io.npy import LazyArray

DatasetFormat = Literal["arrays", "folders", "table", "cifar", "svhn"]
SPLITS = ("train", "val", "test")
#: The canonical name for each accepted spelling of a split's name.
SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
#: In multi-label data, this label is left out of the loss and the metrics.
IGNORED_LABEL = -1


@dataclass(frozen=True)
class Split:
    """The images and labels of one split. Data without splits has one split, named "all"."""

    name: str
    images: list[Path] | LazyArray
    #: (N,) class indices, or (N, classes) int8 rows of 1, 0 and `IGNORED_LABEL`.
    labels: Array
    #: None if the data identifies its classes only by index.
    class_names: tuple[str, ...] | None
    #: The files in the split's directory that are not images of a class.
    skipped_count: int = 0
    #: (N,) int64. Images of one patient or lesion have the same id, in all splits of a data set.
    group_ids: Array | None = None
    #: For a selection from an array, each image's index in that array.
    source_indices: Array | None = None

    def __post_init__(self) -> None:
        if isinstance(self.images, LazyArray) and self.images.shape[0] != len(self.labels):
            raise DenseNetError(
                f"the {self.name} split has {self.images.shape[0]:,} images but "
                f"{len(self.labels):,} labels."
            )

    @property
    def is_multi_label(self) -> bool:
        return self.labels.ndim == 2

    def get_image_name(self, index: int) -> str:
        """Return the image's path, or its array's key and index, as in "x_test[3]"."""
        if isinstance(self.images, list):
            return str(self.images[index])
        source_index = index if self.source_indices is None else self.source_indices[index]
        return f"{self.images.key}[{source_index}]"

    def iterate_samples(self) -> Iterator[ImageSource]:
        if isinstance(self.images, list):
            return iter(self.images)
        return iterate_array_samples(self.images)

    def select_images(self, indices: Array) -> "Split":
        """Return the images at `indices`, in their original order, without reading any.

        `get_image_name` of the result still names each image by its index in the source array.
        """
        indices = np.unique(indices).astype(np.int64)
        group_ids = None if self.group_ids is None else self.group_ids[indices]
        if isinstance(self.images, list):
            paths = [self.images[index] for index in indices.tolist()]
            return replace(self, images=paths, labels=self.labels[indices], group_ids=group_ids)
        return replace(
            self,
            images=select_array_samples(self.images, indices),
            labels=self.labels[indices],
            group_ids=group_ids,
            source_indices=indices if self.source_indices is None else self.source_indices[indices],
        )


@dataclass(frozen=True)
class Dataset:
    path: str
    format: DatasetFormat
    #: For each split's name, a function that reads it.
    split_readers: Mapping[str, Callable[[], Split]]
    #: The files that belong to no split.
    skipped_count: int = 0
    #: None unless the data set was read from label files.
    label_summary: LabelFileSummary | None = None

    @property
    def has_standard_class_order(self) -> bool:
        """Whether all software assigns the same indices to the data set's classes."""
        return self.format in ("cifar", "svhn")

    @property
    def input_files(self) -> tuple[Path, ...]:
        """The data set's path and its label files. The images are listed in the splits."""
        return (Path(self.path), *(self.label_summary.files if self.label_summary else ()))

    def read_split(self, *names: str) -> Split | None:
        """Read the first of the splits in `names` that exists, or return None."""
        for name in names:
            if name in self.split_readers:
                with add_error_context(self.path):
                    split = self.split_readers[name]()
                    if not len(split.labels):
                        raise DenseNetError(f"the {name} split has no images.")
                return split
        return None

    def require_split(self, *names: str) -> Split:
        """Read the first of the splits in `names` that exists, or raise an error."""
        split = self.read_split(*names)
        if split is None:
            raise DenseNetError(
                f"has no {names[0]} split, only {format_list(self.split_readers)}.",
                subject=self.path,
            )
        return split


def find_split_alias(name: str) -> str | None:
    """Return the only key of `SPLIT_ALIASES` that is a word of `name`, as in "seg_train"."""
    aliases = {word.removesuffix("set") for word in split_words(name)} & SPLIT_ALIASES.keys()
    return aliases.pop() if len(aliases) == 1 else None


def map_splits_to_sources(sources: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Map each split to its source, given (directory or array name, split alias) pairs."""
    source_by_split: dict[str, str] = {}
    for source, alias in sources:
        split_name = SPLIT_ALIASES[alias]
        first_source = source_by_split.setdefault(split_name, source)
        if first_source != source:
            raise DenseNetError(
                f"contains {first_source} and {source}, which are both a {split_name} split.",
                "Merge them, or rename one of them.",
            )
    return source_by_split

"""The options that control how a data set is read. This module does not import NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from os import PathLike

from densenet_cli.errors import DenseNetError

UNCERTAIN_CHOICES = ("ignore", "0", "1")


@dataclass(frozen=True)
class DatasetOptions:
    """Overrides for reading a label file. A field that is None is inferred from the file."""

    #: The headers of the label columns.
    columns: Sequence[str] | None = None
    #: The header of the column that names the image files.
    image_column: str | None = None
    #: The directory that contains the images.
    image_root: str | PathLike[str] | None = None
    #: The header of the column whose equal values form a group, or "none" for no groups.
    group_column: str | None = None
    #: The meaning of −1 in a 0/1 column: "ignore" (the default), 0 or 1.
    uncertain: str | int | None = None

    def __post_init__(self) -> None:
        if self.uncertain is not None and str(self.uncertain) not in UNCERTAIN_CHOICES:
            raise DenseNetError(f"uncertain is {self.uncertain!r}, but must be 'ignore', 0 or 1.")
        if isinstance(self.columns, str):
            raise DenseNetError(
                f"columns is the string {self.columns!r}, but must be a list of column names."
            )

    @property
    def uncertain_label(self) -> int | None:
        """The label that replaces −1, or None if uncertain labels are left out."""
        return None if self.uncertain in (None, "ignore") else int(self.uncertain or 0)


DATASET_OPTION_NAMES = tuple(field.name for field in fields(DatasetOptions))

"""The record of how a data set's label files were interpreted."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class LabelFileSummary:
    """The columns that were used, and the counts of special cells in all splits together."""

    files: tuple[Path, ...]
    #: Other CSV files in the data set's directory, which supplied no labels.
    ignored_files: tuple[Path, ...]
    image_column: str
    label_columns: tuple[str, ...]
    split_columns: tuple[str, ...]
    #: The source of `Split.group_ids`. It is `image_column` if the paths identify the groups.
    group_column: str | None
    #: Cells such as "NA", which give no label.
    missing_count: int
    #: Empty cells that were read as 0.
    blank_count: int
    #: Cells of −1 in 0/1 columns.
    uncertain_count: int
    #: The label that replaced −1, or None if those cells were left out.
    uncertain_label: int | None
    #: Rows that were left out because they have no label.
    unlabeled_row_count: int

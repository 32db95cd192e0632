"""Find the columns of a label file that assign its rows to splits."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from densenet_cli.data.label_files.cells import Indicator, parse_indicator
from densenet_cli.data.label_files.table import Column
from densenet_cli.data.labels import normalize_name, split_words
from densenet_cli.data.splits import SPLIT_ALIASES
from densenet_cli.errors import DenseNetError, format_list

_SPLIT_WORDS = {"split", "set", "subset", "partition", "phase", "fold", "usage"}
# A cell may use more spellings than a directory, whose name could also be that of a class.
_SPLIT_BY_CELL = {
    **SPLIT_ALIASES,
    **dict.fromkeys(["trainval", "trainvalid"], "train"),
    **dict.fromkeys(["dev", "eval", "evaluation"], "val"),
    **dict.fromkeys(["holdout", "heldout"], "test"),
}
# "is_valid_image" describes an image's quality, whereas "is_training_image" is a split.
_FLAG_HEADER = re.compile(r"is (?!valid image)(\w+)( (set|split|image))?")


class SplitAssignment(NamedTuple):
    columns: list[Column]
    #: The split of each row, or None if no column gives it.
    split_names: list[str] | None


def _parse_split_name(cell: str) -> str | None:
    return _SPLIT_BY_CELL.get("".join(filter(str.isalnum, cell.lower())))


def _has_split_names(column: Column) -> bool:
    """A misspelled split must be reported, so a column need not consist only of split names."""
    if normalize_name(column.header) == "split":
        return True
    counts = Counter[str | None]()
    for cell, cell_count in Counter(column.cells).items():
        counts[_parse_split_name(cell)] += cell_count
    other_count = counts.pop(None, 0)
    if not counts:
        return False
    if other_count == 0 or not _SPLIT_WORDS.isdisjoint(split_words(column.header)):
        return True
    # One name is not enough: "train" is also a class of vehicles.
    return len(counts) > 1 and counts.total() > other_count


def _get_flagged_split(column: Column) -> str | None:
    """Return the split that a column such as `is_valid` marks, or None for any other column."""
    match = _FLAG_HEADER.fullmatch(" ".join(split_words(column.header)))
    return SPLIT_ALIASES.get(match[1]) if match else None


def _read_split_names(column: Column, row_numbers: Sequence[int]) -> list[str]:
    split_by_cell = {cell: name for cell in set(column.cells) if (name := _parse_split_name(cell))}
    for row_number, cell in zip(row_numbers, column.cells, strict=True):
        if cell not in split_by_cell:
            raise DenseNetError(
                f"row {row_number} has the split {cell!r} under {column.header}.",
                "A split is train, val or test.",
            )
    return [split_by_cell[cell] for cell in column.cells]


def _read_split_flags(flag_columns: dict[str, Column], row_numbers: Sequence[int]) -> list[str]:
    """Return each row's flagged split. A row with no flag is train, or test beside `is_train`."""
    flagged_splits: dict[int, str] = {}
    for split_name, column in flag_columns.items():
        for index, cell in enumerate(column.cells):
            flag = parse_indicator(cell)
            if flag not in (Indicator.POSITIVE, Indicator.NEGATIVE, Indicator.BLANK):
                raise DenseNetError(
                    f"row {row_numbers[index]} has {cell!r} under {column.header}.",
                    "A split flag is 0, 1, true or false.",
                )
            if flag is Indicator.POSITIVE:
                if index in flagged_splits:
                    raise DenseNetError(
                        f"row {row_numbers[index]} is flagged as both {flagged_splits[index]} "
                        f"and {split_name}."
                    )
                flagged_splits[index] = split_name
    default_name = "test" if "train" in flag_columns else "train"
    return [flagged_splits.get(index, default_name) for index in range(len(row_numbers))]


def assign_splits(columns: Sequence[Column], row_numbers: Sequence[int]) -> SplitAssignment:
    """Read the splits from a column of split names, or else from flags such as `is_valid`."""
    name_columns = [column for column in columns if _has_split_names(column)]
    if not name_columns:
        flag_columns = {name: column for column in columns if (name := _get_flagged_split(column))}
        split_names = _read_split_flags(flag_columns, row_numbers) if flag_columns else None
        return SplitAssignment(list(flag_columns.values()), split_names)
    # A constant column, such as a status that is always "valid", yields to one that varies.
    name_columns = (
        [column for column in name_columns if normalize_name(column.header) == "split"]
        or [column for column in name_columns if len(set(column.cells)) > 1]
        or name_columns
    )
    readings = [_read_split_names(column, row_numbers) for column in name_columns]
    if any(reading != readings[0] for reading in readings):
        raise DenseNetError(
            f"the columns {format_list(column.header for column in name_columns)} assign "
            "different splits.",
            'Give the one to use the header "split".',
        )
    return SplitAssignment(name_columns, readings[0])


def is_split_column(column: Column) -> bool:
    """Return whether `column` describes splits, even if another column takes precedence."""
    return _has_split_names(column) or _get_flagged_split(column) is not None

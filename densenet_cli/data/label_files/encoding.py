"""Convert label columns to arrays: class indices, or one row of 0 and 1 per image."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.data.label_files.cells import (
    CLASS_SEPARATOR,
    Indicator,
    find_missing_values,
    is_empty_class_set,
    parse_indicator,
    parse_integer,
)
from densenet_cli.data.label_files.table import Column
from densenet_cli.data.labels import normalize_name
from densenet_cli.data.options import DatasetOptions
from densenet_cli.data.splits import IGNORED_LABEL
from densenet_cli.errors import DenseNetError, format_list

#: Returns the location of a row index for a message, as in "row 3".
RowDescriber = Callable[[int], str]


@dataclass(frozen=True)
class EncodedLabels:
    #: (N,) class indices or (N, classes) int8. Rows that are not `is_labeled` are arbitrary.
    labels: Array
    class_names: tuple[str, ...]
    is_labeled: Array
    missing_count: int = 0
    blank_count: int = 0
    uncertain_count: int = 0


def encode_labels(
    columns: Sequence[Column], options: DatasetOptions, describe_row: RowDescriber
) -> EncodedLabels:
    """Encode several 0/1 columns, or one column of 0 and 1, class names or joined class names."""
    values = set(columns[0].cells)
    if len(columns) > 1 or _is_binary(values):
        return _encode_indicators(columns, options, describe_row)
    if any(CLASS_SEPARATOR in value for value in values):
        return _encode_class_sets(columns[0], describe_row)
    return _encode_class_names(columns[0], describe_row)


def _is_binary(values: set[str]) -> bool:
    """In a column of their own, "yes" and "no" are the names of two classes."""
    has_names = any(value.lower() in ("yes", "no") for value in values)
    return not has_names and all(map(parse_indicator, values))


def _parse_indicator_column(column: Column, describe_row: RowDescriber) -> Array:
    """Return the `Indicator` value of each cell."""
    code_by_cell = {}
    for cell in dict.fromkeys(column.cells):
        indicator = parse_indicator(cell)
        if indicator is None:
            raise DenseNetError(
                f"{describe_row(column.cells.index(cell))} has {cell} under {column.header}, "
                "where 0, 1, -1 or an empty cell is expected.",
                "Correct the cell, or choose the label columns with --columns A,B.",
            )
        code_by_cell[cell] = indicator.value
    return np.array([code_by_cell[cell] for cell in column.cells], np.int8)


def _encode_indicators(
    columns: Sequence[Column], options: DatasetOptions, describe_row: RowDescriber
) -> EncodedLabels:
    codes = np.column_stack([_parse_indicator_column(column, describe_row) for column in columns])
    masks = {indicator: codes == indicator.value for indicator in Indicator}
    counts = {indicator: int(mask.sum()) for indicator, mask in masks.items()}
    class_names = tuple(column.header for column in columns)
    has_zeros = counts[Indicator.NEGATIVE] or counts[Indicator.BLANK]
    if counts[Indicator.UNCERTAIN] and not has_zeros and options.uncertain is None:
        raise DenseNetError(
            f"has -1 but never 0 under {format_list(class_names)}, so -1 may mean negative.",
            "Add --uncertain 0 if it does, or --uncertain ignore if it means uncertain.",
        )
    labels = masks[Indicator.POSITIVE].astype(np.int8)
    labels[masks[Indicator.MISSING]] = IGNORED_LABEL
    uncertain_label = options.uncertain_label
    labels[masks[Indicator.UNCERTAIN]] = (
        IGNORED_LABEL if uncertain_label is None else uncertain_label
    )
    is_labeled = ~masks[Indicator.MISSING].all(axis=1)
    if len(columns) == 1:
        labels = labels[:, 0].astype(np.int64)
        is_labeled = labels != IGNORED_LABEL
        class_names = ("0", "1")
    elif _is_one_hot(labels, masks):
        is_labeled = (labels == 1).any(axis=1)
        labels = labels.argmax(axis=1)
    return EncodedLabels(
        labels,
        class_names,
        is_labeled,
        missing_count=counts[Indicator.MISSING],
        blank_count=counts[Indicator.BLANK],
        uncertain_count=counts[Indicator.UNCERTAIN],
    )


def _is_one_hot(labels: Array, masks: dict[Indicator, Array]) -> bool:
    """Return whether each row has exactly one class, unless a missing cell may hide it."""
    if (masks[Indicator.UNCERTAIN] & (labels == IGNORED_LABEL)).any():
        return False
    positive_counts = (labels == 1).sum(axis=1)
    is_hidden = (positive_counts == 0) & masks[Indicator.MISSING].any(axis=1)
    return bool(((positive_counts == 1) | is_hidden).all())


def _check_spellings(
    names_by_cell: dict[str, list[str]], column: Column, describe_row: RowDescriber
) -> None:
    """Refuse class names that differ only in case, spacing or underscores."""
    first_spellings: dict[str, str] = {}
    for cell, names in names_by_cell.items():
        for name in names:
            first_spelling = first_spellings.setdefault(normalize_name(name), name)
            if first_spelling != name:
                raise DenseNetError(
                    f"{describe_row(column.cells.index(cell))} has the class {name}, but earlier "
                    f"rows have {first_spelling}.",
                    "Spell each class in one way.",
                )


def _check_no_joined_names(cells: list[str], column: Column, describe_row: RowDescriber) -> None:
    """Refuse a cell such as "a;b" or "['a', 'b']" if each of its names also occurs alone."""
    parts_by_cell = {
        cell: {part.strip(" []'\"") for part in re.split("[;,]", cell)} for cell in cells
    }
    single_names = {name for parts in parts_by_cell.values() if len(parts) == 1 for name in parts}
    for cell, parts in parts_by_cell.items():
        # "1,5" is a number with a decimal comma.
        if len(parts) > 1 and parts <= single_names and not re.fullmatch(r"\d+,\d+", cell):
            raise DenseNetError(
                f"{describe_row(column.cells.index(cell))} has {cell} under {column.header}, "
                "which lists several classes.",
                f"Join them as {CLASS_SEPARATOR.join(sorted(parts))} for multi-label data, or as "
                f"{'+'.join(sorted(parts))} if the combination is one class.",
            )


def _index_classes(name_lists: Iterable[list[str]]) -> dict[str, int]:
    names = sorted({name for names in name_lists for name in names})
    return {name: index for index, name in enumerate(names)}


def _encode_class_names(column: Column, describe_row: RowDescriber) -> EncodedLabels:
    missing_values = find_missing_values(set(column.cells))
    cells = [cell for cell in dict.fromkeys(column.cells) if cell not in missing_values]
    _check_no_joined_names(cells, column, describe_row)
    # pandas writes the class 2 as "2.0" once any label is missing.
    is_numeric = all(parse_integer(cell) is not None for cell in cells)
    names_by_cell = {cell: [str(parse_integer(cell)) if is_numeric else cell] for cell in cells}
    _check_spellings(names_by_cell, column, describe_row)
    class_indices = _index_classes(names_by_cell.values())
    label_by_cell = {cell: class_indices[name] for cell, (name,) in names_by_cell.items()}
    labels = np.array([label_by_cell.get(cell, IGNORED_LABEL) for cell in column.cells], np.int64)
    is_labeled = labels != IGNORED_LABEL
    return EncodedLabels(
        labels, tuple(class_indices), is_labeled, missing_count=int((~is_labeled).sum())
    )


def _split_class_set(
    cell: str, column: Column, missing_values: set[str], describe_row: RowDescriber
) -> list[str]:
    names = [name for part in cell.split(CLASS_SEPARATOR) if (name := part.strip())]
    if len(names) == 1 and is_empty_class_set(names[0]):
        return []
    for name in names:
        if is_empty_class_set(name) or name in missing_values:
            raise DenseNetError(
                f"{describe_row(column.cells.index(cell))} has {cell} under {column.header}, "
                f"but {name} cannot be combined with a class.",
                f"Remove {name}, or the other names.",
            )
    return names


def _encode_class_sets(column: Column, describe_row: RowDescriber) -> EncodedLabels:
    """An empty cell is the join of no names, so it means that no class applies."""
    parts = {part.strip() for cell in set(column.cells) for part in cell.split(CLASS_SEPARATOR)}
    missing_values = {
        value for value in find_missing_values(parts) if value and not is_empty_class_set(value)
    }
    names_by_cell = {
        cell: _split_class_set(cell, column, missing_values, describe_row)
        for cell in dict.fromkeys(column.cells)
        if cell not in missing_values
    }
    _check_spellings(names_by_cell, column, describe_row)
    class_indices = _index_classes(names_by_cell.values())
    labels = np.zeros((len(column.cells), len(class_indices)), np.int8)
    for row_index, cell in enumerate(column.cells):
        for name in names_by_cell.get(cell, ()):
            labels[row_index, class_indices[name]] = 1
    is_labeled = np.array([cell in names_by_cell for cell in column.cells])
    return EncodedLabels(
        labels,
        tuple(class_indices),
        is_labeled,
        missing_count=int((~is_labeled).sum()),
        blank_count=column.cells.count(""),
    )

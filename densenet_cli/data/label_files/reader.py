"""Build a data set from one label file, or from the label files in a directory."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from densenet_cli.data.label_files import discovery, groups
from densenet_cli.data.label_files.cells import is_missing
from densenet_cli.data.label_files.discovery import LabelFile
from densenet_cli.data.label_files.encoding import encode_labels
from densenet_cli.data.label_files.image_locator import ImageIndex, ImageLocator
from densenet_cli.data.label_files.label_columns import infer_label_columns
from densenet_cli.data.label_files.rows import CombinedRows
from densenet_cli.data.label_files.split_columns import assign_splits, is_split_column
from densenet_cli.data.label_files.summary import LabelFileSummary
from densenet_cli.data.label_files.table import Column, LabelTable, find_column, read_table
from densenet_cli.data.labels import normalize_name
from densenet_cli.data.options import DatasetOptions
from densenet_cli.data.splits import Dataset, Split
from densenet_cli.errors import DenseNetError, add_error_context, format_list

_NO_GROUP_COLUMN = "none"


class _RowSplits(NamedTuple):
    headers: tuple[str, ...]
    #: For each row, its split, or None if neither a column nor the file's name gives one.
    split_names: list[str | None]


def read_label_file(path: Path, options: DatasetOptions) -> Dataset:
    """Read the file at `path`. Without a split column, its rows form the split "all"."""
    locator = _create_locator_factory(path.parent, options)(path)
    table = read_table(path, locator, options.image_column)
    file = LabelFile(path, discovery.get_file_split(path, path.parent))
    return _build_dataset(path, {file: table}, [path], options, is_discovered=False)


def read_label_directory(root: Path, options: DatasetOptions) -> Dataset | None:
    """Read the label files in the directory `root`, or return None if it has none."""
    create_locator = _create_locator_factory(root, options)
    csv_paths = discovery.list_csv_files(root)
    tables = {
        file: read_table(file.path, create_locator(file.path), options.image_column)
        for file in discovery.select_label_files(root, csv_paths, create_locator, options)
    }
    return _build_dataset(root, tables, csv_paths, options, is_discovered=True) if tables else None


def _create_locator_factory(root: Path, options: DatasetOptions) -> Callable[[Path], ImageLocator]:
    """Return a function that creates a label file's locator. All locators share one index."""
    image_root = None if options.image_root is None else Path(options.image_root)
    if image_root is not None and not image_root.is_dir():
        raise DenseNetError(f"--image-root {image_root} is not a directory.", "Check the path.")
    index = ImageIndex(image_root or root)
    return lambda path: ImageLocator(image_root or path.parent, index)


def _select_label_columns(
    columns: Sequence[Column], options: DatasetOptions, is_discovered: bool
) -> list[Column]:
    if options.columns:
        requested = (find_column(columns, name) for name in options.columns)
        return list({column.header: column for column in requested}.values())
    group_header = normalize_name(options.group_column or "")
    candidates = [
        column
        for column in columns
        if normalize_name(column.header) != group_header and not is_split_column(column)
    ]
    return infer_label_columns(candidates, is_discovered=is_discovered)


def _has_labels(table: LabelTable, label_columns: Sequence[Column]) -> bool:
    label_headers = {normalize_name(column.header) for column in label_columns}
    return any(
        normalize_name(column.header) in label_headers and not all(map(is_missing, column.cells))
        for column in table.columns
    )


def _exclude_columns(columns: Sequence[Column], excluded: Sequence[Column]) -> list[Column]:
    headers = {normalize_name(column.header) for column in excluded}
    return [column for column in columns if normalize_name(column.header) not in headers]


def _read_row_splits(
    tables: dict[LabelFile, LabelTable], label_columns: Sequence[Column]
) -> _RowSplits:
    headers: list[str] = []
    split_names: list[str | None] = []
    for file, table in tables.items():
        # Beside other files, only the training file can be subdivided, as by `is_valid`.
        is_divisible = len(tables) == 1 or file.split_name == "train"
        columns = _exclude_columns(table.columns, label_columns) if is_divisible else []
        with add_error_context(table.path):
            assignment = assign_splits(columns, table.row_numbers)
        headers += [column.header for column in assignment.columns]
        split_names += assignment.split_names or [file.split_name] * len(table.row_numbers)
    return _RowSplits(tuple(headers), split_names)


def _find_groups(
    rows: CombinedRows,
    label_columns: Sequence[Column],
    indices: list[int],
    paths: list[str],
    options: DatasetOptions,
) -> groups.Grouping | None:
    """Group the rows at `indices`, whose images are at `paths`."""
    if options.group_column == _NO_GROUP_COLUMN:
        return None
    if options.group_column is not None:
        columns = [find_column(rows.columns, options.group_column)]
    else:
        columns = groups.find_group_columns(_exclude_columns(rows.columns, label_columns))
    if not columns:
        return groups.group_by_paths(rows.tables[0].image_column.header, paths)
    grouping = groups.group_by_columns(columns)
    return grouping._replace(group_ids=grouping.group_ids[indices])


def _create_split(
    all_images: Split, split_names: list[str], name: str, drop_absent_classes: bool
) -> Split:
    """Select the images whose entry in `split_names` is `name`."""
    indices = np.flatnonzero(np.array(split_names) == name)
    split = replace(all_images.select_images(indices), name=name)
    if not drop_absent_classes or split.is_multi_label or split.class_names is None:
        return split
    present_labels, labels = np.unique(split.labels, return_inverse=True)
    class_names = tuple(split.class_names[label] for label in present_labels)
    return replace(split, labels=labels, class_names=class_names)


def _build_dataset(
    data_path: Path,
    tables: dict[LabelFile, LabelTable],
    csv_paths: list[Path],
    options: DatasetOptions,
    *,
    is_discovered: bool,
) -> Dataset:
    """Interpret `tables`, which were selected from `csv_paths`.

    If `is_discovered`, they were found in a directory, and their file names give their splits.
    """
    with add_error_context(next(iter(tables)).path if len(tables) == 1 else data_path):
        rows = CombinedRows(list(tables.values()))
        label_columns = _select_label_columns(rows.columns, options, is_discovered)
        # A competition's test file lists its images, but their labels are withheld.
        labeled_tables = {
            file: table for file, table in tables.items() if _has_labels(table, label_columns)
        }
        if 0 < len(labeled_tables) < len(tables):
            tables = labeled_tables
            rows = CombinedRows(list(tables.values()))
            label_columns = [find_column(rows.columns, column.header) for column in label_columns]
        label_headers = tuple(column.header for column in label_columns)
        row_splits = _read_row_splits(tables, label_columns)
        encoded = encode_labels(label_columns, options, rows.describe_row)
        indices = np.flatnonzero(encoded.is_labeled).tolist()
        if not indices:
            raise DenseNetError(f"has no row with a label under {format_list(label_headers)}.")
        paths = rows.resolve_images(indices, row_splits.split_names)
        rows.check_repeated_images(indices, paths, encoded.labels)
        grouping = _find_groups(rows, label_columns, indices, paths, options)

    all_images = Split(
        "all",
        list(map(Path, paths)),
        encoded.labels[indices],
        encoded.class_names,
        group_ids=grouping.group_ids if grouping else None,
    )
    split_names = ["all"] * len(indices)
    if is_discovered or row_splits.headers:
        split_names = [row_splits.split_names[index] or "all" for index in indices]
    # A column of class names declares only the classes that occur, as class directories do.
    drop_absent_classes = len(label_columns) == 1
    split_readers = {
        name: partial(_create_split, all_images, split_names, name, drop_absent_classes)
        for name in dict.fromkeys(split_names)
    }
    files = tuple(file.path for file in tables)
    summary = LabelFileSummary(
        files=files,
        ignored_files=tuple(path for path in csv_paths if path not in files),
        image_column=rows.tables[0].image_column.header,
        label_columns=label_headers,
        split_columns=row_splits.headers,
        group_column=grouping.header if grouping else None,
        missing_count=encoded.missing_count,
        blank_count=encoded.blank_count,
        uncertain_count=encoded.uncertain_count,
        uncertain_label=options.uncertain_label,
        unlabeled_row_count=len(encoded.is_labeled) - len(indices),
    )
    return Dataset(str(data_path), "table", split_readers, label_summary=summary)

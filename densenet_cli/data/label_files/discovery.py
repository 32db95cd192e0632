"""Find the label files in a data set's directory, and the split that each of them describes."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from densenet_cli.data.image_directories import list_files, list_subdirectories
from densenet_cli.data.label_files import headers
from densenet_cli.data.label_files.cells import parse_integer
from densenet_cli.data.label_files.csv_rows import Row, parse_rows
from densenet_cli.data.label_files.image_locator import ImageLocator
from densenet_cli.data.label_files.table import find_header_row, find_image_cells
from densenet_cli.data.labels import check_no_nul_bytes, normalize_name, split_words
from densenet_cli.data.options import DatasetOptions
from densenet_cli.data.splits import SPLIT_ALIASES, SPLITS, find_split_alias
from densenet_cli.errors import DenseNetError, add_error_context, format_list

_ANNOTATION_DIRECTORIES = {"annotation", "annotations", "csv", "label", "labels", "metadata"}
# A CSV file of pixel values can be large, so only its start is examined.
_PROBE_CHARACTER_COUNT = 1 << 18
# A file with this many times the rows of each other one describes the data set, not a subset.
_MAIN_FILE_ROW_RATIO = 10


class LabelFile(NamedTuple):
    path: Path
    #: The split that the file's name or directory states, if any.
    split_name: str | None


def is_label_file_name(path: Path) -> bool:
    return path.suffix.lower() in (".csv", ".tsv")


def get_file_split(path: Path, root: Path) -> str | None:
    """Return the split in the name of `path`, or else in that of its directory below `root`."""
    alias = find_split_alias(path.stem)
    if alias is None and path.parent != root:
        alias = find_split_alias(path.parent.name)
    return None if alias is None else SPLIT_ALIASES[alias]


def list_csv_files(root: Path) -> list[Path]:
    """List the CSV files in `root`, in its split directories and in its annotation directories."""
    directories = [
        directory
        for directory in list_subdirectories(root)
        if find_split_alias(directory.name) or directory.name.lower() in _ANNOTATION_DIRECTORIES
    ]
    return [
        path
        for directory in [root, *directories]
        for path in list_files(directory)
        if is_label_file_name(path) and path.is_file()
    ]


def _matches_images_by_chance(rows: list[Row], locator: ImageLocator, is_split_file: bool) -> bool:
    """Return whether only numbers, such as epochs or class indices, match files such as 1.png.

    `rows` start with the header.
    """
    header = rows[0].cells
    cells_by_column = find_image_cells(rows[1:], range(len(header)), locator)
    if any(parse_integer(cell) is None for cells in cells_by_column.values() for cell in cells):
        return False
    if not any(headers.suggests_identifier(header[index]) for index in cells_by_column):
        return True
    # A list of classes has one row for each directory, and a label file has more.
    return not is_split_file and len(rows) - 1 <= locator.index.count_directories()


def _read_label_headers(
    path: Path, locator: ImageLocator, options: DatasetOptions
) -> list[str] | None:
    """Return the headers of `path`, or None if it is not a label file."""
    if "submission" in split_words(path.stem):
        return None  # A competition's template has placeholders for labels.
    with add_error_context(path):
        # An unrelated file may have any encoding. A label file is decoded strictly later.
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = file.read(_PROBE_CHARACTER_COUNT)
        check_no_nul_bytes(text)
        rows = parse_rows(text, is_complete=False)
        header_index = find_header_row(rows, locator, options.image_column)
    if header_index is None:
        return None
    rows = rows[max(header_index, 0) :]
    header = rows[0].cells
    if headers.is_model_output(header):
        return None
    is_split_file = get_file_split(path, locator.index.root) is not None
    if options.image_column is None and _matches_images_by_chance(rows, locator, is_split_file):
        return None
    # An unnamed column of numbers is pandas' index. A list of images has only one other column.
    names = [
        name
        for index, name in enumerate(header)
        if not headers.is_unnamed(name) or rows[-1].get_cell(index).strip("0123456789")
    ]
    return names if len(names) > 1 else None


def _count_lines(path: Path) -> int:
    with add_error_context(path), path.open("rb") as file:
        return sum(1 for _ in file)


def _choose_main_file(paths: list[Path]) -> Path:
    """Choose among label files that describe the same split."""
    paths = [path for path in paths if path.stem.lower() in SPLIT_ALIASES] or paths
    if len(paths) == 1:
        return paths[0]
    line_counts = {path: _count_lines(path) for path in paths}
    largest, second_largest, *_ = sorted(paths, key=lambda path: -line_counts[path])
    if line_counts[largest] < _MAIN_FILE_ROW_RATIO * line_counts[second_largest]:
        raise _create_ambiguity_error(paths)
    return largest


def _create_ambiguity_error(paths: list[Path]) -> DenseNetError:
    return DenseNetError(
        f"has several label files: {format_list(paths)}.",
        "Name one of them as DATA, or name them train.csv, val.csv and test.csv.",
    )


def select_label_files(
    root: Path,
    csv_paths: list[Path],
    create_locator: Callable[[Path], ImageLocator],
    options: DatasetOptions,
) -> list[LabelFile]:
    """Select one of `csv_paths` per split, or one for all. Return [] if none has labels."""
    headers_by_path = {
        path: set(map(normalize_name, names))
        for path in csv_paths
        if (names := _read_label_headers(path, create_locator(path), options))
    }
    requested_headers = set(map(normalize_name, options.columns or ()))
    matching_paths = [path for path, names in headers_by_path.items() if names & requested_headers]
    paths_by_split = defaultdict(list)
    for path in matching_paths or headers_by_path:
        paths_by_split[get_file_split(path, root)].append(path)
    if None in paths_by_split and "train" not in paths_by_split:
        if len(paths_by_split) > 1:
            raise _create_ambiguity_error(matching_paths or list(headers_by_path))
        return [LabelFile(_choose_main_file(paths_by_split[None]), None)]
    return [
        LabelFile(_choose_main_file(paths_by_split[name]), name)
        for name in SPLITS
        if name in paths_by_split
    ]

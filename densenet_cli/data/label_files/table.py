"""Read one label file: find its header row and the column that names the images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from densenet_cli.data.image_directories import has_image_suffix, is_image_file
from densenet_cli.data.label_files import headers
from densenet_cli.data.label_files.cells import parse_integer
from densenet_cli.data.label_files.csv_rows import Row, parse_rows
from densenet_cli.data.label_files.image_locator import ImageLocator
from densenet_cli.data.labels import normalize_name, read_text
from densenet_cli.errors import DenseNetError, add_error_context, format_list

#: The image column is identified from this many leading rows, and as many evenly spaced ones.
_SAMPLE_ROW_COUNT = 32
_MIN_UNIQUE_ID_FRACTION = 0.75
IMAGE_ROOT_HINT = "If the images are in another directory, name it with --image-root DIR."


class Column(NamedTuple):
    header: str
    cells: Sequence[str]


@dataclass(frozen=True)
class LabelTable:
    """The data rows of one label file, by column."""

    path: Path
    locator: ImageLocator
    row_numbers: list[int]
    image_column: Column
    #: All other columns that have a header.
    columns: list[Column]


def find_column(columns: Sequence[Column], name: str) -> Column:
    """Return the only column whose header is `name`, ignoring case and underscores."""
    matches = [
        column for column in columns if normalize_name(column.header) == normalize_name(name)
    ]
    if len(matches) > 1:
        matches = [column for column in matches if column.header == name] or matches
    if len(matches) != 1:
        raise DenseNetError(
            f"has {len(matches) or 'no'} columns named {name}.",
            f"Its other columns are {format_list((column.header for column in columns), 30)}.",
        )
    return matches[0]


def _sample_rows(rows: Sequence[Row]) -> list[Row]:
    step = max(1, len(rows) // _SAMPLE_ROW_COUNT)
    return [*rows[:_SAMPLE_ROW_COUNT], *rows[_SAMPLE_ROW_COUNT::step]]


def find_image_cells(
    rows: Sequence[Row], column_indices: Sequence[int], locator: ImageLocator
) -> dict[int, set[str]]:
    """Map each column that names images to its cells that do, in a sample of `rows`.

    The strongest kind of match that occurs decides, so that plain paths need no directory walk.
    """
    sample = _sample_rows(rows)

    def is_image_path(cell: str) -> bool:
        path = locator.find_by_path(cell)
        return path is not None and is_image_file(Path(path))

    def is_indexed_image(cell: str) -> bool:
        return bool(locator.index.find_paths(cell))

    predicates: list[Callable[[str], bool]] = [is_image_path, is_indexed_image, has_image_suffix]
    for names_image in predicates:
        cells_by_column = {}
        for index in column_indices:
            distinct_cells = {row.get_cell(index) for row in sample} - {""}
            cells = set(filter(names_image, distinct_cells))
            # Beside 0.png and 1.png, class indices also resolve to files, but they repeat.
            is_numeric = all(parse_integer(cell) is not None for cell in cells)
            is_unique = len(distinct_cells) >= _MIN_UNIQUE_ID_FRACTION * len(sample)
            if cells and (is_unique or not is_numeric):
                cells_by_column[index] = cells
        if cells_by_column:
            return cells_by_column
    return {}


def find_header_row(
    rows: Sequence[Row], locator: ImageLocator, image_header: str | None
) -> int | None:
    """Return the header's index in `rows`, or None if the file names no images.

    Title rows may precede the header. A file that has images but no header gives −1.
    """
    if image_header is not None:
        for index, row in enumerate(rows[:_SAMPLE_ROW_COUNT]):
            if normalize_name(image_header) in map(normalize_name, row.cells):
                return index
    column_count = max((len(row.cells) for row in _sample_rows(rows)), default=0)
    cells_by_column = find_image_cells(rows, range(column_count), locator)
    if not cells_by_column:
        return None
    column_index = max(cells_by_column, key=lambda index: len(cells_by_column[index]))
    first_data_index = next(
        index
        for index, row in enumerate(rows)
        if row.get_cell(column_index) in cells_by_column[column_index]
        or any(map(has_image_suffix, row.cells))
    )

    def rank_as_header(index: int) -> tuple[int, int, int]:
        """A title has fewer cells than the header, and a row whose image is absent has digits."""
        names = [cell for cell in rows[index].cells if any(map(str.isalpha, cell))]
        return len(names), -sum(any(map(str.isdigit, name)) for name in names), index

    return max(range(first_data_index), key=rank_as_header, default=-1)


def _find_image_column(header: list[str], rows: Sequence[Row], locator: ImageLocator) -> int:
    """Return the index of the column that resolves to the most files."""
    all_indices = range(len(header))
    preferred_indices = [
        index
        for index, name in enumerate(header)
        if not headers.is_unnamed(name)
        and not headers.suggests_label(name)
        and not headers.suggests_derived_image(name)
    ]
    cells_by_column = find_image_cells(rows, preferred_indices, locator) or find_image_cells(
        rows, all_indices, locator
    )
    if not cells_by_column:
        raise _create_no_images_error(rows, locator)
    # File names outrank ids, because row numbers match files such as 1.png by chance.
    cells_by_column = {
        index: cells
        for index, cells in cells_by_column.items()
        if any(map(has_image_suffix, cells))
    } or cells_by_column
    best_count = max(map(len, cells_by_column.values()))
    indices = [index for index, cells in cells_by_column.items() if len(cells) == best_count]
    indices = [index for index in indices if headers.suggests_image(header[index])] or indices

    def resolve_sample(index: int) -> tuple[tuple[str, ...], ...]:
        return tuple(tuple(locator.find_matches(row.get_cell(index))) for row in _sample_rows(rows))

    if len(indices) > 1 and len(set(map(resolve_sample, indices))) > 1:
        raise DenseNetError(
            f"the columns {format_list(header[index] for index in indices)} name different images.",
            "Choose one with --image-column NAME.",
        )
    return indices[0]


def _create_no_images_error(rows: Sequence[Row], locator: ImageLocator) -> DenseNetError:
    return DenseNetError(
        f"no column names an image file in or below {locator.index.root}. "
        f"Row {rows[-1].number} is: {format_list(rows[-1].cells)}.",
        IMAGE_ROOT_HINT,
    )


def _transpose_rows(header: list[str], rows: Sequence[Row]) -> list[Column]:
    column_count = 1 + max(index for index, name in enumerate(header) if name)
    # A last column without a header may be pandas' index. Other cells there have been shifted.
    if len(header) > column_count and all(row.get_cell(column_count).isdecimal() for row in rows):
        column_count += 1
    for row in rows:
        if any(row.cells[column_count:]):
            raise DenseNetError(
                f"row {row.number} has more cells than the header's {column_count}.",
                "Put quotation marks around a cell that contains the delimiter.",
            )
    return [
        Column(header[index], [row.get_cell(index) for row in rows])
        for index in range(column_count)
    ]


def read_table(path: Path, locator: ImageLocator, image_header: str | None) -> LabelTable:
    """Read the label file at `path`. `image_header` overrides the search for the image column."""
    with add_error_context(path):
        rows = parse_rows(read_text(path))
        if len(rows) < 2:
            raise DenseNetError("needs a header and a row per image, but has fewer than two rows.")
        header_index = find_header_row(rows, locator, image_header)
        if header_index is None:
            raise _create_no_images_error(rows, locator)
        if header_index < 0:
            raise DenseNetError(
                f"has no header: row {rows[0].number} already names an image.",
                "Add a header, such as image,label.",
            )
        header = rows[header_index].cells
        # Concatenated files repeat their header.
        rows = [row for row in rows[header_index + 1 :] if row.cells != header]
        if not rows:
            raise DenseNetError("has no rows below its header.")
        columns = _transpose_rows(header, rows)
        if image_header is None:
            image_column = columns[_find_image_column(header[: len(columns)], rows, locator)]
        else:
            image_column = find_column(columns, image_header)
    other_columns = [
        column
        for column in columns
        if column is not image_column and not headers.is_unnamed(column.header)
    ]
    return LabelTable(path, locator, [row.number for row in rows], image_column, other_columns)

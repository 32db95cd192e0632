"""The rows of all label files of a data set, as one table."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from densenet_cli.common.arrays import Array
from densenet_cli.data.label_files.cells import ABSENT_CELL
from densenet_cli.data.label_files.table import IMAGE_ROOT_HINT, Column, LabelTable
from densenet_cli.data.labels import normalize_name
from densenet_cli.errors import DenseNetError, format_list


class RowSource(NamedTuple):
    table: LabelTable
    row_index: int


class CombinedRows:
    """The rows of `tables` in order, with their columns aligned by header."""

    def __init__(self, tables: Sequence[LabelTable]) -> None:
        self.tables = tables
        self._sources = [
            RowSource(table, index) for table in tables for index in range(len(table.row_numbers))
        ]
        self.columns = self._align_columns()

    def _align_columns(self) -> list[Column]:
        # The occurrence number keeps a header that one file repeats apart from itself.
        columns: dict[tuple[str, int], tuple[str, list[str]]] = {}
        start = 0
        for table in self.tables:
            occurrences = Counter[str]()
            for header, cells in table.columns:
                name = normalize_name(header)
                occurrences[name] += 1
                key = (name, occurrences[name])
                if key not in columns:
                    columns[key] = (header, [ABSENT_CELL] * len(self._sources))
                columns[key][1][start : start + len(cells)] = cells
            start += len(table.row_numbers)
        return [Column(header, cells) for header, cells in columns.values()]

    def describe_row(self, index: int) -> str:
        """Return "row 3", or "row 3 of valid.csv" if there are several files."""
        table, row_index = self._sources[index]
        description = f"row {table.row_numbers[row_index]}"
        return description if len(self.tables) == 1 else f"{description} of {table.path}"

    def _get_image_cell(self, index: int) -> str:
        table, row_index = self._sources[index]
        return table.image_column.cells[row_index]

    def resolve_images(self, indices: list[int], split_names: Sequence[str | None]) -> list[str]:
        """Return the image path of each row in `indices`. `split_names` has an entry per row."""
        paths: list[str] = []
        unresolved_indices = []
        for index in indices:
            cell = self._get_image_cell(index)
            matches = self._sources[index].table.locator.find_matches(cell, split_names[index])
            if len(matches) > 1:
                raise DenseNetError(
                    f"{self.describe_row(index)} names {cell}, which matches {len(matches):,} "
                    f"files: {format_list(map(Path, matches))}.",
                    "Name the right directory with --image-root DIR, or give paths in the file.",
                )
            paths += matches
            if not matches:
                unresolved_indices.append(index)
        if unresolved_indices:
            raise self._create_unresolved_error(unresolved_indices, len(indices))
        return paths

    def _create_unresolved_error(self, indices: list[int], row_count: int) -> DenseNetError:
        table = self._sources[indices[0]].table
        cell = self._get_image_cell(indices[0])
        problem = f"has an empty cell under {table.image_column.header}"
        if cell:
            problem = f"names {cell}, which matches no file in or below {table.locator.index.root}"
        return DenseNetError(
            f"{self.describe_row(indices[0])} {problem}. "
            f"Rows without an image: {len(indices):,} of {row_count:,}.",
            f"Add the images or remove the rows. {IMAGE_ROOT_HINT}",
        )

    def check_repeated_images(self, indices: list[int], paths: list[str], labels: Array) -> None:
        """Refuse two rows that give one image different labels. `labels` has an entry per row."""
        first_indices: dict[str, int] = {}
        for index, path in zip(indices, paths, strict=True):
            first_index = first_indices.setdefault(os.path.normpath(path), index)
            if first_index != index and (labels[first_index] != labels[index]).any():
                raise DenseNetError(
                    f"{self.describe_row(first_index)} and {self.describe_row(index)} give "
                    f"{self._get_image_cell(index)} different labels.",
                    'Give each image one row, and join its classes with "|" if it has several.',
                )

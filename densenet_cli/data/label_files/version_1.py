"""Read a label file by the rules of reader version 1, for a training run that began with them.

The first column has the image paths, a column named "split" has the splits, and every cell of the
label columns is a label. Version 1 validated the file when the run began, and the run's checksum
detects any later change, so nothing is validated here.
"""

import csv
import io
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from densenet_cli.data.label_files.cells import Indicator, parse_indicator
from densenet_cli.data.labels import normalize_name, read_text
from densenet_cli.data.splits import SPLIT_ALIASES, Dataset, Split
from densenet_cli.errors import translate_parse_errors

_BINARY_CELLS = {"false", "true"} | {
    digit + decimals for digit in "01" for decimals in ("", ".0", ",0", ".00", ",00")
}


def _read_rows(path: Path) -> list[list[str]]:
    text = read_text(path)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    records = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = ([cell.strip() for cell in record] for record in records)
    return [row for row in rows if any(row)]


def _parse_binary(cell: str) -> int:
    return int(parse_indicator(cell) is Indicator.POSITIVE)


def read_version_1_label_file(path: Path, label_headers: Sequence[str] | None) -> Dataset:
    with translate_parse_errors("label file of this training run"):
        header, *rows = _read_rows(path)
        column_by_name = {
            normalize_name(name): index for index, name in enumerate(header) if index and name
        }
        split_column = column_by_name.get("split")
        names = list(map(normalize_name, label_headers or ()))
        names = names or [name for name in column_by_name if name != "split"]
        label_columns = [column_by_name[name] for name in dict.fromkeys(names)]
        split_names = np.array(
            [SPLIT_ALIASES[row[split_column].lower()] if split_column else "all" for row in rows]
        )
        cells = np.array([[row[index] for index in label_columns] for row in rows], object)
    labels = cells
    if {cell.lower() for cell in cells.flat} <= _BINARY_CELLS:
        labels = np.vectorize(_parse_binary, otypes=[np.int8])(cells)
    is_one_hot = len(label_columns) > 1 and (labels.sum(axis=1) == 1).all()

    def read_split(name: str) -> Split:
        indices = np.flatnonzero(split_names == name)
        images = [path.parent / rows[index][0].replace("\\", "/") for index in indices]
        if len(label_columns) == 1:
            classes, class_indices = np.unique(labels[indices, 0], return_inverse=True)
            return Split(name, images, class_indices, tuple(map(str, classes)))
        split_labels = labels[indices].argmax(axis=1) if is_one_hot else labels[indices]
        return Split(name, images, split_labels, tuple(header[index] for index in label_columns))

    readers = {name: partial(read_split, name) for name in dict.fromkeys(split_names.tolist())}
    return Dataset(str(path), "table", readers)

"""Find the images of one patient or lesion, which a hold-out must keep together."""

import re
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.data.label_files.cells import is_missing, parse_integer
from densenet_cli.data.label_files.table import Column
from densenet_cli.data.labels import split_words

# From the widest group to the narrowest: a patient has several lesions and studies.
_GROUP_NOUNS = ("patient", "subject", "participant", "person", "case", "lesion", "study", "group")
_ID_SUFFIX = "(id|uid|instanceuid|no|nr|num|number)"
_PERSON_IN_PATH = re.compile(
    r"(?<![a-z])(?:patient|subject|participant|person)[-_ ]?\d+", re.IGNORECASE
)


class Grouping(NamedTuple):
    header: str
    group_ids: Array


def _number_keys(keys: Iterable[Hashable]) -> Array:
    id_by_key: dict[Hashable, int] = {}
    return np.array([id_by_key.setdefault(key, len(id_by_key)) for key in keys], np.int64)


def find_group_columns(columns: Sequence[Column]) -> list[Column]:
    """Return the columns with a header such as "Patient ID" or "lesion_id", the widest first."""
    matches = []
    for noun in _GROUP_NOUNS:
        for column in columns:
            name = "".join(split_words(column.header))
            is_id = name == noun == "patient" or re.search(f"{noun}{_ID_SUFFIX}$", name)
            if is_id and not all(map(is_missing, column.cells)):
                matches.append(column)
    return matches


def group_by_columns(columns: Sequence[Column]) -> Grouping:
    """Group each row by the first of `columns` that has a value. A row with none stands alone."""

    def get_key(row_index: int) -> Hashable:
        for column_index, column in enumerate(columns):
            cell = column.cells[row_index]
            if not is_missing(cell):
                number = parse_integer(cell)
                return column_index, cell.casefold() if number is None else number
        return row_index

    return Grouping(columns[0].header, _number_keys(map(get_key, range(len(columns[0].cells)))))


def group_by_paths(image_header: str, paths: Sequence[str]) -> Grouping | None:
    """Group by an id such as "patient00012" if every path has one and they are not all equal."""
    keys = []
    for path in paths:
        matches = _PERSON_IN_PATH.findall(path)
        if not matches:
            return None
        keys.append(matches[-1].casefold())
    return Grouping(image_header, _number_keys(keys)) if len(set(keys)) > 1 else None

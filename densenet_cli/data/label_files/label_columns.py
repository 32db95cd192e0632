"""Choose the label columns of a label file, or list the candidates if that is ambiguous."""

import csv
import io
import shlex
from collections import Counter
from collections.abc import Sequence

from densenet_cli.data.label_files import headers
from densenet_cli.data.label_files.cells import CLASS_SEPARATOR, is_missing, parse_indicator
from densenet_cli.data.label_files.table import Column, find_column
from densenet_cli.data.splits import SPLIT_ALIASES
from densenet_cli.errors import DenseNetError, format_list

# A 0/1 column with a few invalid cells is still one, so that they are reported and it is not lost.
_MIN_INDICATOR_FRACTION = 0.9
# A column with more distinct values than this, most of them unique, holds ids or measurements.
_MAX_SMALL_CARDINALITY = 20
_MAX_SUGGESTION_COUNT = 8

#: Columns that would be the labels together.
Candidate = list[Column]


def _is_indicator_column(column: Column) -> bool:
    counts = Counter(cell for cell in column.cells if not is_missing(cell))
    indicator_count = sum(count for cell, count in counts.items() if parse_indicator(cell))
    return indicator_count >= _MIN_INDICATOR_FRACTION * counts.total()


def _is_categorical(column: Column) -> bool:
    return len(set(column.cells)) <= max(_MAX_SMALL_CARDINALITY, len(column.cells) // 2)


def _has_joined_classes(column: Column) -> bool:
    return any(CLASS_SEPARATOR in cell for cell in column.cells)


def _rank_candidates(columns: Sequence[Column]) -> tuple[list[Candidate], list[Candidate]]:
    """Return the candidates that look like labels, and those that merely could be labels."""
    indicator_group: Candidate = []
    evident: list[Candidate] = []
    possible: list[Candidate] = []
    for column in columns:
        if headers.is_label_word(column.header):
            evident.append([column])
        elif _is_indicator_column(column):
            if not headers.is_metadata_header(column.header):
                indicator_group.append(column)
        elif headers.suggests_label(column.header):
            evident.append([column])
        elif headers.suggests_metadata(column.header):
            continue
        elif _has_joined_classes(column):
            evident.append([column])
        elif _is_categorical(column):
            possible.append([column])
    if len(indicator_group) == 1:
        is_evident = headers.suggests_label(indicator_group[0].header)
        (evident if is_evident else possible).append(indicator_group)
    elif indicator_group:
        # The group may also be attributes of the class in another column, which then competes.
        evident = [indicator_group, *evident, *possible]
        possible = []
    return evident, possible


def _format_columns_flag(candidate: Candidate) -> str:
    """Return the flag that selects `candidate`, quoted for a shell."""
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(column.header for column in candidate)
    return f"--columns {shlex.quote(text.getvalue())}"


def _check_no_split_flag(candidate: Candidate) -> None:
    """Refuse a 0/1 column such as "test". The name "train" is too common as a class to refuse."""
    for column in candidate:
        if SPLIT_ALIASES.get(column.header.lower()) in ("val", "test") and _is_indicator_column(
            column
        ):
            raise DenseNetError(
                f"the 0/1 column {column.header} may be a label or may mark a split.",
                f"If it marks a split, rename it to is_{column.header.lower()}. Otherwise add "
                f"`{_format_columns_flag(candidate)}`.",
            )


def infer_label_columns(columns: Sequence[Column], *, is_discovered: bool) -> list[Column]:
    """Return the labels among `columns`, which exclude the image and split columns.

    A file that `is_discovered` in a directory, and not named by the user, may be only metadata.
    """
    columns = [column for column in columns if not all(map(is_missing, column.cells))]
    if not columns:
        raise DenseNetError(
            "has no column of labels.", "Add a column of class names, or a 0/1 column per class."
        )
    if len(columns) == 1 and not is_discovered:
        return list(columns)
    evident, possible = _rank_candidates(columns)
    if len(best := evident or possible) == 1:
        _check_no_split_flag(best[0])
        # The lookup refuses a header that occurs twice.
        return [find_column(columns, column.header) for column in best[0]]
    candidates = [*evident, *possible] or [[column] for column in columns]
    flags = (f"`{_format_columns_flag(item)}`" for item in candidates[:_MAX_SUGGESTION_COUNT])
    hint = f"Add {' or '.join(flags)}."
    if is_discovered:
        hint += " If the directories are the classes, move the CSV file elsewhere."
    raise DenseNetError(
        "the labels cannot be inferred from the columns "
        f"{format_list(column.header for column in columns)}.",
        hint,
    )

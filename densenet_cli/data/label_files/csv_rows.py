"""Split the text of a CSV file into rows of cells."""

import csv
import io
import re
from collections import Counter
from typing import NamedTuple

from densenet_cli.errors import DenseNetError, translate_parse_errors

_DELIMITERS = "\t;,"
_DELIMITER_SAMPLE_LINES = 100
# Excel's declaration of the delimiter.
_DELIMITER_LINE = re.compile(r'\s*"?sep=([^\w"\n])"?[,;\t]*\n', re.IGNORECASE)


class Row(NamedTuple):
    #: Counted from 1, as in a spreadsheet.
    number: int
    cells: list[str]

    def get_cell(self, column_index: int) -> str:
        """Return the cell at `column_index`, or "" if the row is shorter."""
        return self.cells[column_index] if column_index < len(self.cells) else ""


def _detect_delimiter(text: str) -> str:
    """Return the delimiter that splits the most lines into the same number of cells."""
    if declaration := _DELIMITER_LINE.match(text):
        return declaration[1]
    lines = text.lstrip().split("\n", _DELIMITER_SAMPLE_LINES)[:_DELIMITER_SAMPLE_LINES]

    def count_consistent_lines(delimiter: str) -> int:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        line_counts = Counter(len(row) for row in rows if len(row) > 1)
        return max(line_counts.values(), default=0)

    return max(_DELIMITERS, key=count_consistent_lines)


def parse_rows(text: str, *, is_complete: bool = True) -> list[Row]:
    """Return the non-empty rows, with stripped cells. `is_complete` is False for a file's start."""
    with translate_parse_errors("CSV file"):
        # The appended empty line is a record of its own unless a quoted cell absorbs it.
        lines = io.StringIO(text + "\n\n")
        records = list(csv.reader(lines, delimiter=_detect_delimiter(text), skipinitialspace=True))
    if records[-1] and is_complete:
        raise DenseNetError(
            f"row {len(records)} opens a quotation that is never closed.",
            'Close it with a second ", or remove the first.',
        )
    rows = (
        Row(number, [cell.strip() for cell in record]) for number, record in enumerate(records, 1)
    )
    return [row for row in rows if any(row.cells)]

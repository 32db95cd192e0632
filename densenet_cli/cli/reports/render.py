"""Write a report as tables, JSON or CSV. Text from a user's file stays inert in each format."""

import csv
import json
import math
import re
import sys
from collections.abc import Sequence
from contextlib import suppress
from itertools import batched, chain
from typing import TYPE_CHECKING, Any, TextIO

from densenet_cli.cli.reports.record import Column, LazyRows, Report, Row, Table
from densenet_cli.errors import DenseNetError, MultipleErrors

if TYPE_CHECKING:
    import rich.table

#: Tables aim for this width, in characters.
TERMINAL_WIDTH = 80
COLUMN_GAP = 2
# A spreadsheet evaluates a cell that starts with one of these as a formula.
_FORMULA_PREFIXES = ("=", "+", "-", "@")
# Control characters, line breaks, bidirectional overrides, surrogates and noncharacters.
_UNPRINTABLE_PATTERN = r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
# A console of this width never crops or wraps a cell.
_UNLIMITED_WIDTH = 1 << 20
# rich needs about a kilobyte for each cell that it lays out, so it gets this many rows at a time.
_ROW_BATCH_SIZE = 2000


def escape_unprintable(text: str) -> str:
    """Escape the characters that could control the terminal or start a new row."""
    if text.isprintable():
        return text
    return re.sub(_UNPRINTABLE_PATTERN, lambda match: ascii(match[0])[1:-1], text)


def print_error(error: DenseNetError) -> None:
    """Print `error` and its hint to stderr. A failure to write does not change the exit code."""
    with suppress(OSError):
        for single_error in error.errors if isinstance(error, MultipleErrors) else [error]:
            print(f"error: {escape_unprintable(str(single_error))}", file=sys.stderr)
            if single_error.hint:
                print(f"hint: {escape_unprintable(single_error.hint)}", file=sys.stderr)


def _replace_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings "nan", "inf" and "-inf"."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replace_non_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def write_json(report: Report, stream: TextIO) -> None:
    """Write `report.json_fields`. `LazyRows` are streamed, with one row on each line."""
    stream.write("{")
    for field_index, (key, value) in enumerate(report.json_fields.items()):
        stream.write(f"{',' if field_index else ''}\n  {json.dumps(key)}: ")
        if isinstance(value, LazyRows):
            stream.write("[")
            for row_index, row in enumerate(value):
                separator = "," if row_index else ""
                stream.write(f"{separator}\n    {json.dumps(_replace_non_finite(row))}")
            stream.write("\n  ]")
        else:
            stream.write(json.dumps(_replace_non_finite(value), indent=2).replace("\n", "\n  "))
    stream.write("\n}\n")


def _format_csv_cell(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return "x".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        prefix = "'" if value.lstrip().startswith(_FORMULA_PREFIXES) else ""
        return prefix + escape_unprintable(value)
    return value


def write_csv(report: Report, stream: TextIO) -> None:
    """Write `report.csv_rows`. Without rows, the header is that of the first table."""
    keys = list(dict.fromkeys(key for row in report.csv_rows for key in row))
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerow(keys or [column.key for table in report.tables[:1] for column in table.columns])
    writer.writerows([_format_csv_cell(row.get(key)) for key in keys] for row in report.csv_rows)


def _format_table_cell(column: Column, row: Row) -> str:
    value = row.get(column.key)
    if value is None:
        return ""
    return escape_unprintable(value if isinstance(value, str) else column.format_value(value))


def measure_column_widths(table: Table) -> list[int]:
    from rich.cells import cell_len

    widths = [cell_len(column.header) for column in table.columns]
    for row in chain(table.rows, [table.footer or {}]):
        cell_widths = (cell_len(_format_table_cell(column, row)) for column in table.columns)
        widths = list(map(max, widths, cell_widths))
    return widths


def _split_columns(table: Table) -> list[Table]:
    """Split a wide table into tables that repeat its first column, unless that is itself wide."""
    if not table.split_wide:
        return [table]
    first_width, *widths = measure_column_widths(table)
    if first_width > TERMINAL_WIDTH // 2:
        return [table]
    tables: list[Table] = []
    used_width = TERMINAL_WIDTH
    for column, width in zip(table.columns[1:], widths, strict=True):
        if used_width + COLUMN_GAP + width > TERMINAL_WIDTH:
            tables.append(Table(table.columns[:1], table.rows, table.footer))
            used_width = first_width
        tables[-1].columns.append(column)
        used_width += COLUMN_GAP + width
    return tables


def _create_rich_table(
    table: Table, widths: list[int], rows: Sequence[Row], *, show_header: bool
) -> "rich.table.Table":
    """Return the part of `table` that has `rows` or, if those are empty, its footer."""
    import rich.box
    import rich.table
    from rich.text import Text

    rich_table = rich.table.Table(
        box=rich.box.SIMPLE,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        show_header=show_header,
        show_footer=not rows,
    )
    for column, width in zip(table.columns, widths, strict=True):
        footer = _format_table_cell(column, table.footer or {})
        rich_table.add_column(
            column.header, footer, justify="left" if column.left_aligned else "right", width=width
        )
    if rows:
        # rich lays out one multi-line cell for each column several times faster than many rows.
        styles = ["red" if row.get("match") is False else "" for row in rows]
        rich_table.add_row(
            *(
                Text("\n").join(
                    map(Text, (_format_table_cell(column, row) for row in rows), styles)
                )
                for column in table.columns
            )
        )
    return rich_table


def write_tables(report: Report, stream: TextIO) -> None:
    """Write the title, tables and notes. Only a terminal gets colors, whatever the environment."""
    from rich.console import Console

    console = Console(
        file=stream,
        force_terminal=stream.isatty(),
        width=_UNLIMITED_WIDTH,
        markup=False,
        emoji=False,
        highlight=False,
    )

    def print_stripped(renderable: Any, style: str = "") -> None:
        with console.capture() as capture:
            console.print(renderable, style=style)
        stream.writelines(line.rstrip() + "\n" for line in capture.get().splitlines())

    print_stripped(escape_unprintable(report.title), "bold")
    for table_index, table in enumerate(chain.from_iterable(map(_split_columns, report.tables))):
        if table_index:
            stream.write("\n")
        widths = measure_column_widths(table)
        for batch_index, rows in enumerate(batched(table.rows, _ROW_BATCH_SIZE)):
            print_stripped(_create_rich_table(table, widths, rows, show_header=batch_index == 0))
        if table.footer is not None and any(table.rows):
            print_stripped(_create_rich_table(table, widths, [], show_header=False))
    for note in report.notes:
        print_stripped(escape_unprintable(note))

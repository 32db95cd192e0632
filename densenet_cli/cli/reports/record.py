"""`Report`, the one record from which a command's tables, JSON and CSV are rendered."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from densenet_cli.errors import DenseNetError

Row = dict[str, Any]
MAX_BAR_WIDTH = 20


@dataclass(frozen=True)
class LazyRows:
    """Rows that may not fit in memory. Each iteration creates them again."""

    create_iterator: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Row]:
        return self.create_iterator()


class Column(NamedTuple):
    key: str
    header: str
    format_value: Callable[[Any], str] = "{:,}".format
    left_aligned: bool = False


def create_text_column(key: str, header: str) -> Column:
    return Column(key, header, str, left_aligned=True)


def create_number_column(key: str, header: str, format_spec: str = ".4g") -> Column:
    return Column(key, header, lambda value: format(value, format_spec))


def create_bar_column(key: str, header: str, max_value: float, width: int) -> Column:
    """Return a column of bars, in which `max_value` is `width` characters long."""
    return Column(
        key, header, lambda value: "█" * round(value / max_value * width), left_aligned=True
    )


def format_layer_name(layer_index: int) -> str:
    return "input" if layer_index < 0 else str(layer_index)


def format_count(count: int, noun: str) -> str:
    """Return a phrase such as "1 layer" or "1,200 layers"."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_dimensions(shape: Sequence[int]) -> str:
    return "×".join(map(str, shape)) or "scalar"


def format_byte_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.{0 if unit == 'B' else 1}f} {unit}"
        size /= 1024
    return f"{size:,.1f} TiB"


@dataclass
class Table:
    columns: list[Column]
    rows: Iterable[Row]
    footer: Row | None = None
    split_wide: bool = False  # Whether columns beyond the terminal's width move to more tables.


@dataclass
class Report:
    """The text form consists of `title`, `tables` and `notes`.

    After the report is written, `failures` make the exit code 2, and `has_mismatch` makes it 1.
    """

    title: str
    json_fields: dict[str, Any]
    csv_rows: Iterable[Row]
    tables: list[Table]
    notes: list[str] = field(default_factory=list)
    has_mismatch: bool = False
    failures: Sequence[DenseNetError] = ()

"""Interpret the text of one cell of a label file."""

import re
import unicodedata
from enum import Enum, auto

from densenet_cli.data.labels import normalize_name

#: Separates the classes of one image, as in "Edema|Effusion".
CLASS_SEPARATOR = "|"
#: The text of a cell in a column that one of several label files lacks.
ABSENT_CELL = "NA"

_MISSING_MARKERS = {"na", "n/a", "n.a.", "#n/a", "#na", "<na>", "nan", "null", "missing"}
# These mean "no value" among numbers, but can be class names among other names.
_PLACEHOLDER_WORDS = {"none", "unknown"}
_PLACEHOLDER_SYMBOLS = {"-", "--", "–", "—", "?", "."}
_EMPTY_SET_NAMES = {"no finding", "no findings", "no label", "no labels", "none"}
_BOOLEANS = {"false": 0, "true": 1, "no": 0, "yes": 1}
# A decimal comma has at most two zeros after it, because "1,000" is not 1.
_INTEGER = re.compile(r"([-+]?(?:0|[1-9]\d{0,17}))(?:\.0+|,00?)?", re.ASCII)
# As `numpy.savetxt` writes numbers. The exponent's sign tells it from an id such as "12e4".
_SCIENTIFIC_NUMBER = re.compile(r"[-+]?\d(\.\d+)?[eE][-+]\d\d?", re.ASCII)


class Indicator(Enum):
    """The meaning of a cell in a 0/1 column."""

    NEGATIVE = auto()
    POSITIVE = auto()
    UNCERTAIN = auto()
    BLANK = auto()
    MISSING = auto()


_INDICATOR_BY_VALUE = {0: Indicator.NEGATIVE, 1: Indicator.POSITIVE, -1: Indicator.UNCERTAIN}


def parse_integer(cell: str) -> int | None:
    """Return the value of "2", "2.0", "2,0" or "2.0e+00", and None for other text, such as "02"."""
    text = unicodedata.normalize("NFKC", cell).replace("−", "-")
    if match := _INTEGER.fullmatch(text):
        return int(match[1])
    if _SCIENTIFIC_NUMBER.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    return None


def parse_indicator(cell: str) -> Indicator | None:
    """Return the meaning of `cell` in a 0/1 column, or None if it cannot occur in one."""
    text = cell.lower()
    if not text:
        return Indicator.BLANK
    if text in _MISSING_MARKERS or text in _PLACEHOLDER_WORDS or text in _PLACEHOLDER_SYMBOLS:
        return Indicator.MISSING
    value = _BOOLEANS.get(text, parse_integer(text))
    return None if value is None else _INDICATOR_BY_VALUE.get(value)


def is_missing(cell: str) -> bool:
    """Return whether `cell` is empty or a marker such as "NA", which no column uses as a value."""
    return not cell or cell.lower() in _MISSING_MARKERS


def is_empty_class_set(name: str) -> bool:
    """Return whether `name` stands for no class at all in a column of joined class names."""
    return normalize_name(name) in _EMPTY_SET_NAMES


def find_missing_values(values: set[str]) -> set[str]:
    """Return those of a class column's distinct `values` that mean "no label"."""
    missing = {value for value in values if is_missing(value)}
    words = {value for value in values if value.lower() in _PLACEHOLDER_WORDS}
    symbols = values & _PLACEHOLDER_SYMBOLS
    names = values - missing - words - symbols
    integers = [parse_integer(name) for name in names]
    if names and None not in integers:
        missing |= words
    # "-" is a class beside "+", and −1 is a class on a scale that also has −2.
    if all(any(character.isalnum() for character in name) for name in names):
        missing |= symbols
    if all(integer is None or integer >= -1 for integer in integers):
        missing |= {name for name in names if parse_integer(name) == -1}
    return missing

"""Read lists of class names, and normalize names for comparison."""

import csv
import json
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from densenet_cli.errors import DenseNetError, add_error_context, translate_parse_errors
from densenet_cli.io.input_guard import register_input
from densenet_cli.io.streams import PathLike

#: All names of one class. The last is the one that reports show.
ClassAliases = tuple[str, ...]

_ENCODING_HINT = "Save it as UTF-8."


def normalize_name(name: str) -> str:
    """Return a key that ignores case, spacing, underscores and the encoding of accents."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


def split_words(name: str) -> list[str]:
    """Return the lower-case ASCII words of a name such as "PatientID" or "seg_train"."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+", name)]


def split_synonyms(text: str) -> ClassAliases:
    """Split comma-separated synonyms. ImageNet's "tench, Tinca tinca" is shown as "tench"."""
    first_name, *other_names = (name.strip() for name in text.split(","))
    return (text, *other_names, first_name) if other_names else (first_name,)


def check_no_nul_bytes(text: str) -> None:
    """Refuse UTF-16, whose ASCII characters are also valid UTF-8."""
    if "\0" in text:
        raise DenseNetError("is not UTF-8 text: it contains NUL bytes.", _ENCODING_HINT)


def read_text(path: PathLike) -> str:
    """Read a UTF-8 file, with or without a byte order mark."""
    register_input(path)
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise DenseNetError(
            f"is not UTF-8 text: byte {error.start:,} is {error.object[error.start]:#04x}.",
            _ENCODING_HINT,
        ) from error
    check_no_nul_bytes(text)
    return text


def read_class_list(path: PathLike, class_count: int) -> list[ClassAliases]:
    """Read JSON, or text with a line per class. A model with one output may have two classes."""
    with add_error_context(path), translate_parse_errors("class list"):
        text = unicodedata.normalize("NFC", read_text(path))
        try:
            document = json.loads(text)
        except ValueError:
            if Path(path).suffix.lower() == ".json":
                raise
            document = None
        if isinstance(document, list | dict):
            classes = _parse_json_classes(document)
        else:
            classes = _parse_lines([line.strip() for line in text.split("\n") if line.strip()])
        if len(classes) != class_count and (class_count, len(classes)) != (1, 2):
            raise DenseNetError(
                f"names {len(classes)} classes, but there are {class_count}.",
                "Put one name on each line.",
            )
    return classes


def _parse_json_classes(document: Any) -> list[ClassAliases]:
    """Parse a list, a map between indices and names, or a configuration with `id2label`."""
    if isinstance(document, dict):
        document = document.get("id2label", document)
    if isinstance(document, dict) and all(type(index) is int for index in document.values()):
        return _sort_by_index([(str(index), name) for name, index in document.items()])
    rows = []
    for key, entry in document.items() if isinstance(document, dict) else enumerate(document):
        names = entry if isinstance(entry, list) else [entry]
        if not names or not all(type(name) in (str, int) for name in names):
            raise DenseNetError(f"its entry {key} is neither a name nor a list of names.")
        *ids, name = map(str, names)
        synonyms = split_synonyms(name) if "," in name else ()
        rows.append((str(key), *ids, *synonyms, name))
    return _sort_by_index(rows) if all(row[0].isdecimal() for row in rows) else rows


def _split_indexed_lines(lines: list[str], delimiter: str) -> list[ClassAliases] | None:
    """Split `lines` at `delimiter` if that leaves an index before each name, below any header."""
    records = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = [tuple(cell.strip() for cell in record) for record in records]
    indices = [row[0] for row in rows if len(row) > 1 and row[0].isdecimal()]
    # Names such as "1,2-diol" have repeated numbers, or none that is 0.
    is_indexed = "0" in indices and len(set(indices)) == len(indices) >= max(len(rows) - 1, 2)
    return rows if is_indexed else None


def _parse_lines(lines: list[str]) -> list[ClassAliases]:
    if all(re.match(r"n\d{2,} ", line) for line in lines):  # Each starts with a WordNet id.
        return [(line, line.split()[0], *split_synonyms(line.split(None, 1)[1])) for line in lines]
    rows = [tuple(cell.strip() for cell in line.split("\t")) for line in lines]
    if all(len(row) == 1 for row in rows):
        rows = _split_indexed_lines(lines, ";") or _split_indexed_lines(lines, ",") or rows
    if len(rows) > 1 and all(len(row) > 1 and row[0].isdecimal() for row in rows[1:]):
        has_header = not rows[0][0].isdecimal()
        return _sort_by_index(rows[1:] if has_header else rows)
    return rows


def _sort_by_index(rows: Sequence[ClassAliases]) -> list[ClassAliases]:
    """Order rows of (index, *names) by their index, and remove it."""
    names_by_index = {int(row[0]): row[1:] for row in rows}
    if sorted(names_by_index) != list(range(len(rows))) or not all(names_by_index.values()):
        raise DenseNetError(
            f"its first column does not contain each index from 0 to {len(rows) - 1}."
        )
    return [names_by_index[index] for index in range(len(rows))]

"""manifest.json, which describes a golden directory and records the checksum of each file."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from densenet_cli.common.shapes import ITEM_BYTES, Layout
from densenet_cli.errors import DenseNetError, add_error_context, check_format_version
from densenet_cli.io.npy import LazyArray
from densenet_cli.io.streams import PathLike

MANIFEST_FILE = "manifest.json"
MANIFEST_FORMAT = "densenet golden files"
MANIFEST_VERSION = 1
MAX_MANIFEST_BYTES = 1 << 26
# A journal is a copy of the next manifest. It exists only while files are being replaced.
_JOURNAL_NAME = re.compile(r"\.manifest\.[0-9a-f]{8}\.journal")

#: The arrays of each raw file, by the file's name without its extension.
ArrayGroups = Mapping[str, Sequence[LazyArray]]


class FileEntry(NamedTuple):
    byte_count: int
    sha256: str


class Manifest(NamedTuple):
    """The fields that densenet reads back. Only a whole network has `stage_names`."""

    layout: Layout
    dtype_name: str | None
    stage_names: tuple[str, ...] | None
    checksums: Mapping[str, str]


def compute_checksum(path: PathLike) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _serialize_arrays(groups: ArrayGroups) -> Iterator[dict[str, Any]]:
    for group_name, arrays in groups.items():
        byte_offset = 0
        for array in arrays:
            yield {
                "name": array.key,
                "file": f"{group_name}.bin",
                "offset": byte_offset,
                "shape": array.shape,
                "dtype": array.dtype.name,
            }
            byte_offset += array.size * array.dtype.itemsize


def serialize_manifest(
    layout: Layout,
    description: Mapping[str, object],
    groups: ArrayGroups,
    files: Mapping[str, FileEntry],
) -> bytes:
    """Return manifest.json's content. `description` has the key `block` or `stages`."""
    document = {
        "format": MANIFEST_FORMAT,
        "format_version": MANIFEST_VERSION,
        "layout": layout,
        "dtype": groups["input"][0].dtype.name,
        **description,
        "arrays": list(_serialize_arrays(groups)),
        "files": {
            name: {"bytes": entry.byte_count, "sha256": entry.sha256}
            for name, entry in files.items()
        },
    }
    return f"{json.dumps(document, indent=2)}\n".encode()


def _create_manifest_error(problem: str) -> DenseNetError:
    return DenseNetError(
        f"is not a readable manifest: {problem}.",
        "Restore it, or write the directory again with --force.",
    )


def _check_choice(field_name: str, value: object, choices: Iterable[str]) -> None:
    if value not in tuple(choices):
        raise _create_manifest_error(f"{field_name} is {value!r}, not one of {', '.join(choices)}")


def _deserialize_manifest(document: Mapping[str, Any]) -> Manifest:
    check_format_version(document.get("format_version"), MANIFEST_VERSION)
    # The earliest manifests of version 1 have neither a layout nor a dtype.
    layout = document.get("layout", "nhwc")
    _check_choice("layout", layout, ("nhwc", "nchw"))
    if "dtype" in document:
        _check_choice("dtype", document["dtype"], ITEM_BYTES)
    stages = document.get("stages")
    if stages is not None and not isinstance(stages, list):
        raise _create_manifest_error(f"stages is {stages!r}, not a list")
    try:
        checksums = {name: entry["sha256"] for name, entry in document["files"].items()}
    except (LookupError, TypeError, AttributeError) as error:
        raise _create_manifest_error("files does not give each file's sha256") from error
    stage_names = None if stages is None else tuple(map(str, stages))
    return Manifest(layout, document.get("dtype"), stage_names, checksums)


def read_manifest(path: Path) -> Manifest | None:
    """Read a manifest or a journal, and raise an error if it is damaged.

    Return None if `path` does not exist, or is valid JSON of another program.
    """
    if not os.path.lexists(path):
        return None
    with add_error_context(path):
        if not path.is_file():
            raise _create_manifest_error("it is not a regular file")
        if (byte_count := path.stat().st_size) > MAX_MANIFEST_BYTES:
            raise _create_manifest_error(
                f"its {byte_count:,} bytes exceed the limit of {MAX_MANIFEST_BYTES:,}"
            )
        try:
            document = json.loads(path.read_bytes())
        except (ValueError, RecursionError) as error:
            raise _create_manifest_error(f"it is not valid JSON ({error})") from error
        if not isinstance(document, dict):
            return None
        if document.get("format") == MANIFEST_FORMAT:
            return _deserialize_manifest(document)
        if {"format_version", "arrays", "files"} <= document.keys():
            raise _create_manifest_error(
                f"format is {document.get('format')!r}, not {MANIFEST_FORMAT!r}"
            )
        return None


def create_journal_path(directory: Path) -> Path:
    """Return a new journal path, so that the journals of earlier interrupted writes survive."""
    return directory / f".manifest.{os.urandom(4).hex()}.journal"


def list_journals(directory: Path) -> list[Path]:
    with add_error_context(directory):
        return [directory / name for name in os.listdir(directory) if _JOURNAL_NAME.fullmatch(name)]

"""List the image files in a directory tree, in a reproducible order."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from densenet_cli.data.images import has_image_signature
from densenet_cli.errors import add_error_context

# It includes formats that cannot be decoded, so that their files are reported and not skipped.
_IMAGE_SUFFIX = re.compile(
    r"\.(jpe?g|jpe|jfif|a?png|bmp|gif|p[bgnp]m|tiff?|webp|jp2|j2k|avif|hei[cf]|jxl|dcm)",
    re.IGNORECASE,
)
_HIDDEN_NAME = re.compile(r"\..*|__MACOSX|Thumbs\.db|desktop\.ini", re.DOTALL)
_DIGITS = re.compile(r"(\d+)")
#: A directory with one of these files is a training run, whose plots are not data.
RUN_STATE_FILE = "state.safetensors"
RUN_LOCK_FILE = ".densenet.lock"


class ImageListing(NamedTuple):
    images: list[Path]
    #: The files that are neither images nor hidden.
    skipped_count: int
    #: The directories of training runs, which were not entered.
    run_count: int


def _get_natural_sort_key(entry: os.DirEntry[str]) -> tuple[list[str | int], str]:
    """Sort img2 before img10, and img02 before img2."""
    parts = _DIGITS.split(entry.name)
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], entry.name


def _scan_directory(directory: Path | str) -> list[os.DirEntry[str]]:
    with add_error_context(directory), os.scandir(directory) as entries:
        visible_entries = [entry for entry in entries if not _HIDDEN_NAME.fullmatch(entry.name)]
    return sorted(visible_entries, key=_get_natural_sort_key)


def _is_directory(entry: os.DirEntry[str]) -> bool:
    """`entry.is_dir()` raises an error for a symbolic link that leads to itself."""
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()


def list_files(directory: Path) -> list[Path]:
    """List the visible entries of `directory` that are not directories, in natural order."""
    return [Path(entry) for entry in _scan_directory(directory) if not _is_directory(entry)]


def list_subdirectories(directory: Path) -> list[Path]:
    """List the visible subdirectories other than training runs, in natural order."""
    return [
        Path(entry)
        for entry in _scan_directory(directory)
        if _is_directory(entry) and not is_run_directory(entry.path)
    ]


def has_image_suffix(name: str) -> bool:
    return bool(_IMAGE_SUFFIX.fullmatch(os.path.splitext(name)[1]))


def is_image_file(path: Path) -> bool:
    """Decide by the extension, or else by the content. A backup such as a.png.bak is no image."""
    if has_image_suffix(path.name):
        return True
    return not _IMAGE_SUFFIX.search(path.name) and path.is_file() and has_image_signature(path)


def is_run_directory(directory: Path | str) -> bool:
    return any(
        os.path.exists(os.path.join(directory, name)) for name in (RUN_STATE_FILE, RUN_LOCK_FILE)
    )


def walk_directory(root: Path) -> Iterator[tuple[str, bool]]:
    """Yield (path, is_run) for each file and each training run's directory below `root`.

    Symbolic links lead into each directory at most once, and never up the tree.
    """
    visited = {parent.resolve() for parent in root.absolute().parents} | {root.resolve()}

    def walk(directory: str, real_directory: Path) -> Iterator[tuple[str, bool]]:
        for entry in _scan_directory(directory):
            if not _is_directory(entry):
                yield entry.path, False
            elif is_run_directory(entry.path):
                yield entry.path, True
            else:
                target = (
                    Path(entry).resolve() if entry.is_symlink() else real_directory / entry.name
                )
                is_ancestor = entry.is_symlink() and target in real_directory.parents
                if target not in visited and not is_ancestor:
                    visited.add(target)
                    yield from walk(entry.path, target)

    return walk(str(root), root.resolve())


def list_images(directory: Path) -> ImageListing:
    """List the images in `directory` and its subdirectories, in natural order."""
    images = []
    skipped_count = 0
    run_count = 0
    for name, is_run in walk_directory(directory):
        if is_run:
            run_count += 1
        elif is_image_file(path := Path(name)):
            images.append(path)
        else:
            skipped_count += 1
    return ImageListing(images, skipped_count, run_count)

"""Find the image file that a cell of a label file names."""

import filecmp
import os
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from densenet_cli.data.image_directories import has_image_suffix, walk_directory
from densenet_cli.data.splits import SPLIT_ALIASES, find_split_alias


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _split_path(cell: str) -> list[str]:
    return [part for part in cell.replace("\\", "/").split("/") if part not in ("", ".")]


class ImageIndex:
    """The image files below `root`, by the ends of their paths. It walks `root` at most once."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._paths_by_suffix: dict[int, dict[str, list[str]]] = {}

    @cached_property
    def _paths(self) -> list[str]:
        return [
            path
            for path, is_run in walk_directory(self.root)
            if not is_run and (has_image_suffix(path) or _get_stem(path) == path)
        ]

    def count_directories(self) -> int:
        """Count the directories that directly contain images."""
        return len(set(map(os.path.dirname, self._paths)))

    def find_paths(self, cell: str) -> list[str]:
        """Return the paths that end with `cell`, which may lack the extension.

        Case matters only between files whose paths differ in nothing else.
        """
        parts = _split_path(cell)
        if not parts:
            return []
        suffix = os.sep.join(parts)
        paths = self._get_lookup_table(len(parts)).get(_fold_case(suffix), [])
        if len(paths) < 2:
            return paths
        exact_paths = [
            path for path in paths if path.endswith(suffix) or _get_stem(path).endswith(suffix)
        ]
        return exact_paths or paths

    def _get_lookup_table(self, part_count: int) -> dict[str, list[str]]:
        """Map the last `part_count` parts of each path, with and without its extension, to it.

        A table of file names alone would make the lookup quadratic if all names were the same.
        """
        if part_count not in self._paths_by_suffix:
            table = defaultdict(list)
            for path in self._paths:
                suffix = _fold_case(os.sep.join(path.split(os.sep)[-part_count:]))
                for key in {suffix, _get_stem(suffix)}:
                    table[key].append(path)
            self._paths_by_suffix[part_count] = dict(table)
        return self._paths_by_suffix[part_count]


def _get_stem(path: str) -> str:
    return os.path.splitext(path)[0]


class ImageLocator:
    """Resolves cells relative to `directory` and its parent, or else by a search of `index`."""

    def __init__(self, directory: Path, index: ImageIndex) -> None:
        self.index = index
        self._directory = str(directory)
        self._parent = os.path.normpath(directory / os.pardir)

    def find_by_path(self, cell: str) -> str | None:
        """Return the file whose path `cell` is, without a search."""
        cell = cell.replace("\\", "/")
        if os.path.isfile(path := os.path.join(self._directory, cell)):
            return path
        parts = _split_path(cell)
        if len(parts) > 1 and os.path.isfile(path := os.path.join(self._parent, cell)):
            return path
        # The leading directories may have been renamed, or be those of another computer.
        while len(parts) > 1 and not os.path.isdir(os.path.join(self._directory, parts[0])):
            del parts[0]
            if os.path.isfile(path := os.path.join(self._directory, *parts)):
                return path
        return None

    def find_matches(self, cell: str, split_name: str | None = None) -> list[str]:
        """Return all files that `cell` can mean. `split_name` decides between several."""
        if path := self.find_by_path(cell):
            return [path]
        paths = self.index.find_paths(cell)
        if not paths:
            path = os.path.join(self._parent, cell)
            return [path] if os.path.isfile(path) else []
        if len(paths) > 1 and split_name:
            paths = [path for path in paths if self._is_in_split(path, split_name)] or paths
        return paths[:1] if len(paths) > 1 and _are_copies(paths) else paths

    def _is_in_split(self, path: str, split_name: str) -> bool:
        directories = Path(path).relative_to(self.index.root).parts[:-1]
        return any(
            SPLIT_ALIASES[alias] == split_name
            for directory in directories
            if (alias := find_split_alias(directory))
        )


def _are_copies(paths: list[str]) -> bool:
    """Detect an archive that stores one directory twice, under names that differ only in case."""
    first = paths[0]
    return all(
        _fold_case(path) == _fold_case(first) and filecmp.cmp(path, first, shallow=False)
        for path in paths[1:]
    )

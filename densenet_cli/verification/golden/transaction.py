"""Write a golden directory and its block subdirectories as one transaction.

Every new file is first staged under a hidden name. `GoldenTransaction.commit` then:

1. checks that each file that it would replace or remove was written by densenet and is not an
   input of the command, so that a refusal changes nothing;
2. writes a journal, which is a copy of the new manifest, into each directory;
3. renames the staged files, and removes the obsolete ones;
4. replaces the manifests, the outermost last, and removes the journals.

If the process dies after step 2, each file matches the old manifest or a journal. Readers refuse a
file that does not match the manifest, and the next transaction accepts both as densenet's own.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from densenet_cli.errors import DenseNetError, add_error_context, translate_os_errors
from densenet_cli.io.input_guard import check_not_input, get_input_name
from densenet_cli.io.staging import (
    StagedFile,
    lock_directory,
    remove_abandoned_files,
    stage_file,
    sync_directory,
)
from densenet_cli.io.streams import (
    File,
    PathLike,
    create_directory,
    list_missing_directories,
    open_output_file,
)
from densenet_cli.verification.golden.manifest import (
    MANIFEST_FILE,
    FileEntry,
    compute_checksum,
    create_journal_path,
    list_journals,
    read_manifest,
)

_BLOCK_DIRECTORY_NAME = re.compile(r"block\d+")
# An entry with one of these names could be mistaken for a part of the new output.
_GOLDEN_NAME = re.compile(
    r"(input|kernels|requant|expected|stem|block\d+|transition\d+|logits)\.(bin|hex)"
    r"|golden\.h|kernels\.npz|expected\.npy|stages\.npz|model\.safetensors|block\d+"
)


class _PreviousOutput:
    """What the manifest and the journals of `directory` say that densenet wrote there.

    Only names that the directory really lists count, so a manifest cannot point outside it.
    """

    def __init__(self, directory: Path, *, ignore_damage: bool) -> None:
        self.directory = directory
        self.journals = list_journals(directory)
        self.has_manifest = False
        self._manifests = []
        for path in [directory / MANIFEST_FILE, *self.journals]:
            try:
                manifest = read_manifest(path)
            except DenseNetError:
                if ignore_damage:
                    continue
                raise
            if manifest is not None:
                self._manifests.append(manifest)
                self.has_manifest |= path.name == MANIFEST_FILE
        with add_error_context(directory):
            self._entry_names = sorted(os.listdir(directory))

    def list_files(self) -> list[str]:
        """Return the names of the existing files that a manifest lists, modified or not."""
        listed_names = {name for manifest in self._manifests for name in manifest.checksums}
        listed_names.discard(MANIFEST_FILE)
        return [name for name in self._entry_names if name in listed_names]

    def list_block_directories(self) -> list[Path]:
        """Return the subdirectories that a manifest lists as blocks, without symbolic links."""
        stage_names = {name for manifest in self._manifests for name in manifest.stage_names or ()}
        paths = [
            self.directory / name
            for name in self._entry_names
            if name in stage_names and _BLOCK_DIRECTORY_NAME.fullmatch(name)
        ]
        return [path for path in paths if path.is_dir() and not path.is_symlink()]

    def is_unmodified(self, name: str) -> bool:
        """Return whether the file `name` is still as densenet wrote it."""
        if name == MANIFEST_FILE:
            return self.has_manifest
        path = self.directory / name
        checksums = [manifest.checksums.get(name) for manifest in self._manifests]
        with add_error_context(path):
            return any(checksums) and path.is_file() and compute_checksum(path) in checksums


class StagedDirectory:
    """The new files of one directory. `manifest.json` is written like any other, but last."""

    def __init__(self, path: Path, cleanup: ExitStack) -> None:
        self.path = path
        self.entries: dict[str, FileEntry] = {}
        self.staged_files: dict[str, StagedFile] = {}
        self._cleanup = cleanup

    @property
    def file_sizes(self) -> dict[str, int]:
        return {name: entry.byte_count for name, entry in self.entries.items()}

    def write_file(self, name: str, write: Callable[[File], object]) -> Path:
        """Stage the content that `write` produces for `name`, and return the staging path."""
        with translate_os_errors(self.path / name):
            staged_file = self._cleanup.enter_context(stage_file(self.path / name))
            with staged_file.open(durable=True) as file:
                write(file)
            staging_path = staged_file.staging_path
            entry = FileEntry(staging_path.stat().st_size, compute_checksum(staging_path))
        self.entries[name] = entry
        self.staged_files[name] = staged_file
        return staging_path

    def check_replaceable(self, previous: _PreviousOutput, *, force: bool) -> None:
        """Refuse to replace an input or, without `force`, content that densenet did not write."""
        for name, entry in self.entries.items():
            path = self.path / name
            check_not_input(path, path)
            if force or not path.exists() or previous.is_unmodified(name):
                continue
            with add_error_context(path):
                if compute_checksum(path) != entry.sha256:
                    raise DenseNetError(
                        f"would be replaced, but no {MANIFEST_FILE} lists it with its current "
                        "checksum, so it may be your own file.",
                        "Choose another directory, or add --force.",
                    )

    def write_journal(self) -> Path:
        path = create_journal_path(self.path)
        with open_output_file(path, durable=True) as file:
            file.write(self.staged_files[MANIFEST_FILE].staging_path.read_bytes())
        return path


def _commit_files(staged_files: list[StagedFile]) -> None:
    for staged_file in staged_files:
        with add_error_context(staged_file.path):
            staged_file.commit()
    for directory in {staged_file.target.parent for staged_file in staged_files}:
        sync_directory(directory)


def _remove_files(paths: list[Path]) -> None:
    for path in paths:
        with add_error_context(path):
            path.unlink(missing_ok=True)
    for directory in {path.parent for path in paths}:
        sync_directory(directory)


def _remove_empty_directory(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()
        sync_directory(path.parent)


class GoldenTransaction:
    """Stages `root` and its subdirectories. Use `open_transaction` to create one."""

    def __init__(self, path: PathLike, cleanup: ExitStack, *, force: bool) -> None:
        self._cleanup = cleanup
        self._force = force
        self.root = self._stage_directory(path)
        # In commit order, which ends with the root.
        self._directories = [self.root]

    def _stage_directory(self, path: PathLike) -> StagedDirectory:
        with add_error_context(path):
            for missing_directory in reversed(list_missing_directories(Path(path))):
                # After a commit the directory is not empty, so it stays.
                self._cleanup.callback(_remove_empty_directory, missing_directory)
        directory = create_directory(path)
        remove_abandoned_files(directory)
        return StagedDirectory(directory, self._cleanup)

    def add_subdirectory(self, name: str) -> StagedDirectory:
        directory = self._stage_directory(self.root.path / name)
        self._directories.insert(-1, directory)
        return directory

    def _check_distinct_targets(self) -> None:
        paths_by_target: dict[Path, PathLike] = {}
        for directory in self._directories:
            for path, target, _ in directory.staged_files.values():
                if target in paths_by_target:
                    raise DenseNetError(
                        f"is linked to the same file as {paths_by_target[target]}.",
                        "Remove the symbolic link, or choose another directory.",
                        path,
                    )
                paths_by_target[target] = path

    def _find_obsolete_files(self, previous_outputs: list[_PreviousOutput]) -> list[Path]:
        """Return the unmodified files of `previous_outputs` that this transaction does not write.

        A manifest comes after the files that it lists, and so outlives them if the process dies.
        """
        new_paths = {
            directory.path / name for directory in self._directories for name in directory.entries
        }
        obsolete_paths = [
            previous.directory / name
            for previous in previous_outputs
            for name in [*previous.list_files(), MANIFEST_FILE]
            if previous.directory / name not in new_paths and previous.is_unmodified(name)
        ]
        for path in obsolete_paths:
            check_not_input(path, path, "removed")
        return obsolete_paths

    def _find_leftovers(self, previous_outputs: list[_PreviousOutput]) -> list[str]:
        """Return the remaining entries that are, or look like, a part of an earlier output."""
        current_paths = {directory.path for directory in self._directories}
        candidates = set()
        for directory in self._directories:
            current_paths |= {directory.path / name for name in directory.entries}
            paths = directory.path.iterdir()
            candidates |= {path for path in paths if _GOLDEN_NAME.fullmatch(path.name)}
        for previous in previous_outputs:
            candidates |= {previous.directory / name for name in previous.list_files()}
        return sorted(
            path.relative_to(self.root.path).as_posix()
            for path in candidates - current_paths
            if os.path.lexists(path) and get_input_name(path) is None
        )

    def commit(self) -> list[str]:
        """Replace the previous output. Return the leftover paths, relative to the root."""
        with lock_directory(self.root.path):
            self._check_distinct_targets()
            previous_outputs = []
            for directory in self._directories:
                previous = _PreviousOutput(directory.path, ignore_damage=self._force)
                directory.check_replaceable(previous, force=self._force)
                previous_outputs.append(previous)
            staged_paths = {directory.path for directory in self._directories}
            obsolete_directories = [
                path
                for path in previous_outputs[-1].list_block_directories()
                if path not in staged_paths
            ]
            obsolete_outputs = [
                _PreviousOutput(path, ignore_damage=True) for path in obsolete_directories
            ]
            obsolete_files = self._find_obsolete_files(previous_outputs + obsolete_outputs)

            journals = [directory.write_journal() for directory in reversed(self._directories)]
            for directory in self._directories:
                staged_files = directory.staged_files.items()
                _commit_files([file for name, file in staged_files if name != MANIFEST_FILE])
            _remove_files(obsolete_files)
            for previous in obsolete_outputs:
                _remove_files(previous.journals)
                remove_abandoned_files(previous.directory)
                _remove_empty_directory(previous.directory)
            for directory in self._directories:
                _commit_files([directory.staged_files[MANIFEST_FILE]])
            old_journals = [path for previous in previous_outputs for path in previous.journals]
            _remove_files(journals + old_journals)
            return self._find_leftovers(previous_outputs + obsolete_outputs)


@contextmanager
def open_transaction(path: PathLike, *, force: bool) -> Iterator[GoldenTransaction]:
    """Yield a transaction on the directory `path`. Unless it is committed, nothing changes there.

    With `force`, it may replace files that densenet did not write, but never an input.
    """
    with ExitStack() as cleanup:
        yield GoldenTransaction(path, cleanup, force=force)

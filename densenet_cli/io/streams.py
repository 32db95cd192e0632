"""Open inputs and outputs, which may be regular files, pipes, devices or `-`."""

import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from densenet_cli.errors import DenseNetError, add_error_context, translate_os_errors
from densenet_cli.io.input_guard import FileReference, check_not_input, get_file_id, register_input
from densenet_cli.io.input_guard import PathLike as PathLike
from densenet_cli.io.staging import stage_file, sync_directory

File = IO[bytes]
#: The path that stands for stdin as an input, and for stdout as an output.
STANDARD_STREAM = "-"
_STDIN, _STDOUT = 0, 1
_SIGNATURE_BYTES = 32
_COPY_BUFFER_BYTES = 1 << 20


def get_display_name(path: PathLike) -> str:
    """Return the name of the input `path` for messages."""
    return "stdin" if str(path) == STANDARD_STREAM else str(path)


def create_temporary_file(directory: Path | None = None) -> File:
    import tempfile  # Slow to import, and most commands do not need it.

    return tempfile.TemporaryFile(dir=directory)


def _resolve_stream(path: PathLike, descriptor: int) -> FileReference:
    """Return `descriptor` if `path` is `-`, and otherwise `path`."""
    return descriptor if str(path) == STANDARD_STREAM else path


def _get_status(file: FileReference) -> os.stat_result | None:
    with suppress(OSError):
        return os.stat(file)
    return None


@contextmanager
def open_input_file(path: PathLike, *, protect: bool = True) -> Iterator[File]:
    """Open `path` as a seekable, non-empty file. A pipe is first copied to a temporary file.

    With `protect`, the current command can no longer replace or remove the file.
    """
    name = get_display_name(path)
    with ExitStack() as stack:
        with add_error_context(name):
            file: File
            if str(path) == STANDARD_STREAM:
                file = sys.stdin.buffer
            else:
                file = stack.enter_context(open(path, "rb"))
            if file.isatty():
                raise DenseNetError("is a terminal.", "Pipe a file in, or pass a file's path.")
            if protect:
                register_input(_resolve_stream(path, _STDIN), name)
            if not file.seekable() or file.tell():
                pipe = file
                file = stack.enter_context(create_temporary_file())
                file.writelines(iter(lambda: pipe.read(_COPY_BUFFER_BYTES), b""))
            signature = read_signature(file)
            if not signature:
                raise DenseNetError("is empty.", "Check the step that wrote it.")
            if signature.startswith(b"version https://git-lfs"):
                raise DenseNetError("is a Git LFS pointer, not the data.", "Run `git lfs pull`.")
        yield file


def read_signature(file: File) -> bytes:
    """Return the first bytes of `file`, which identify its format, and rewind it."""
    file.seek(0)
    signature = file.read(_SIGNATURE_BYTES)
    file.seek(0)
    return signature


def is_same_file(first_input: PathLike, second_input: PathLike) -> bool:
    first_status = _get_status(_resolve_stream(first_input, _STDIN))
    second_status = _get_status(_resolve_stream(second_input, _STDIN))
    return bool(first_status and second_status and os.path.samestat(first_status, second_status))


def is_stdout(path: PathLike | None) -> bool:
    """Return whether `path` is `-` or another name of stdout's pipe or file, like /dev/stdout."""
    if path is None:
        return False
    if str(path) == STANDARD_STREAM:
        return True
    status = _get_status(path)
    stdout_status = _get_status(_STDOUT)
    if status is None or stdout_status is None:
        return False
    return os.path.samestat(status, stdout_status) and not stat.S_ISCHR(status.st_mode)


def check_single_stdin(*paths: PathLike | None) -> None:
    stdin_count = [str(path) for path in paths].count(STANDARD_STREAM)
    if stdin_count > 1:
        frequency = "twice" if stdin_count == 2 else f"{stdin_count} times"
        raise DenseNetError(
            f"`-` is given {frequency}, but stdin contains only one file.",
            "Use process substitution, `<(...)`, for the other inputs.",
        )


def check_output_is_not_input(output: PathLike | None, inputs: Iterable[PathLike | None]) -> None:
    """Refuse `output` if it is one of `inputs` or a file that the command has already read.

    `open_output_file` refuses it too. Call this first where long work precedes the write.
    """
    if output is None:
        return
    output_file = _resolve_stream(output, _STDOUT)
    if (output_id := get_file_id(output_file)) is None:
        return
    for path in inputs:
        if path is not None and get_file_id(_resolve_stream(path, _STDIN)) == output_id:
            raise DenseNetError(
                f"is also the input {get_display_name(path)}.",
                "Choose another output path.",
                output,
            )
    check_not_input(output_file, output)


@contextmanager
def _open_in_place(file: FileReference) -> Iterator[File]:
    with open(file, "wb", closefd=file != _STDOUT) as stream:
        if stream.isatty():
            raise DenseNetError(
                "binary output cannot be written to a terminal.", "Redirect it, or use -o FILE."
            )
        yield stream


@contextmanager
def open_output_file(path: PathLike, *, durable: bool = False) -> Iterator[File]:
    """Open `path` for writing. A regular file is replaced atomically when the block succeeds.

    Pipes and devices are written in place. With `durable`, a regular file and its directory are
    synced, so that the new content survives a power failure.
    """
    if is_stdout(path):
        check_not_input(_STDOUT, "stdout", "overwritten")
        with translate_os_errors("stdout"), _open_in_place(_STDOUT) as stream:
            yield stream
        return
    status = _get_status(path)
    with translate_os_errors(path):
        if status and not stat.S_ISREG(status.st_mode):
            with _open_in_place(path) as stream:
                yield stream
            return
        with stage_file(path) as staged_file:
            with staged_file.open(durable=durable) as file:
                yield file
            staged_file.commit()
        if durable:
            sync_directory(staged_file.target.parent)


def create_directory(path: PathLike) -> Path:
    """Create the output directory `path` and its missing parents, durably."""
    if not os.fspath(path):
        raise DenseNetError(
            "the output directory's name is empty.", "Use `.` for the current directory."
        )
    directory = Path(path)
    with translate_os_errors(path):
        missing_directories = list_missing_directories(directory)
        directory.mkdir(parents=True, exist_ok=True)
    for created_directory in missing_directories:
        sync_directory(created_directory.parent)
    return directory


def list_missing_directories(directory: Path) -> list[Path]:
    """Return `directory` and its parents, innermost first, as far as they do not exist."""
    return [path for path in (directory, *directory.parents) if not path.exists()]


def check_suffix(path: PathLike, choices: tuple[str, ...]) -> str:
    """Return the lower-case extension of `path`, which must be one of `choices`."""
    suffix = Path(path).suffix.lower()
    if suffix not in choices:
        problem = f"has the unknown extension {suffix}." if suffix else "has no extension."
        raise DenseNetError(problem, f"The choices are {', '.join(choices)}.", path)
    return suffix

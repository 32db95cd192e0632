"""Prevent a command from removing or replacing a file that it reads.

Inside `protect_inputs`, `streams.open_input_file` registers each file that it opens, and every
write or removal in this package first calls `check_not_input`. Files are identified by device and
inode, so symbolic links, hard links and redirections are covered.
"""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from densenet_cli.errors import DenseNetError

PathLike = str | os.PathLike[str]
#: A path or an open file descriptor.
FileReference = PathLike | int

# One entry for each active `protect_inputs` scope: the inputs' names by (device, inode). It is
# not a context variable, because worker threads open inputs too.
_scopes: list[dict[tuple[int, int], str]] = []


@contextmanager
def protect_inputs() -> Iterator[None]:
    """Protect the files that any thread registers until the end of the `with` block."""
    _scopes.append({})
    try:
        yield
    finally:
        _scopes.pop()


def get_file_id(file: FileReference) -> tuple[int, int] | None:
    """Return the (device, inode) of `file`, or None unless it is an existing regular file."""
    with suppress(OSError):
        status = os.stat(file)
        if stat.S_ISREG(status.st_mode):
            return status.st_dev, status.st_ino
    return None


def register_input(file: FileReference, name: str | None = None) -> None:
    """Protect `file`, which errors call `name`. Outside `protect_inputs`, this does nothing."""
    if _scopes and (file_id := get_file_id(file)):
        _scopes[-1].setdefault(file_id, name or str(file))


def get_input_name(file: FileReference) -> str | None:
    """Return the name under which `file` was registered, or None if it is not an input."""
    file_id = get_file_id(file)
    return _scopes[-1].get(file_id) if _scopes and file_id else None


def check_not_input(file: FileReference, subject: object, action: str = "replaced") -> None:
    """Raise an error about `subject` if `file`, which is about to be `action`, is an input."""
    if (input_name := get_input_name(file)) is not None:
        raise DenseNetError(
            f"would be {action}, but it is also the input {input_name}.",
            "Choose another output path.",
            subject,
        )

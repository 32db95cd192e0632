"""Replace files atomically: write a hidden file beside the target, then rename it over the target.

A staging file is locked while its process lives, so a later process can tell which ones were
abandoned by a killed process and remove them.
"""

import errno
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from densenet_cli.errors import DenseNetError
from densenet_cli.io.input_guard import PathLike, check_not_input, get_input_name

# A staging file's name includes this much of its target's, and stays within the system's limit.
_NAME_PREFIX_LENGTH = 40
_STAGING_NAME = re.compile(r"\.(.+)\.[0-9a-f]{8}\.unfinished", re.DOTALL)


def _lock_descriptor(descriptor: int, *, blocking: bool) -> None:
    """Take an exclusive lock that lasts until `descriptor` is closed or its process dies."""
    if sys.platform != "win32":  # Windows already refuses to remove an open file.
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX if blocking else fcntl.LOCK_EX | fcntl.LOCK_NB)


@contextmanager
def _open_directory(directory: PathLike) -> Iterator[int]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_directory(directory: PathLike) -> None:
    """Flush the renames and removals in `directory` to the disk, where the system supports it."""
    try:
        with _open_directory(directory) as descriptor:
            os.fsync(descriptor)
    except OSError as error:
        # Windows cannot open a directory, and some network file systems cannot sync one.
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOTSUP, errno.EBADF):
            raise


@contextmanager
def lock_directory(directory: PathLike) -> Iterator[None]:
    """Wait for an exclusive lock on `directory`, where the system supports it."""
    with ExitStack() as stack:
        with suppress(OSError):
            _lock_descriptor(stack.enter_context(_open_directory(directory)), blocking=True)
        yield


def remove_abandoned_files(directory: Path, target_name: str | None = None) -> None:
    """Remove the staging files of dead processes: all, or only those for `target_name`."""
    prefix = target_name and target_name[:_NAME_PREFIX_LENGTH]
    with suppress(OSError):
        for match in map(_STAGING_NAME.fullmatch, os.listdir(directory)):
            if match is None or prefix not in (None, match[1]):
                continue
            path = directory / match[0]
            if path.is_file() and get_input_name(path) is None:
                with suppress(OSError), open(path, "r+b") as file:
                    _lock_descriptor(file.fileno(), blocking=False)
                    path.unlink()


class StagedFile(NamedTuple):
    """The pending content of `path`. `target` is `path` with its symbolic links resolved."""

    path: PathLike
    target: Path
    staging_path: Path

    @contextmanager
    def open(self, *, durable: bool) -> Iterator[IO[bytes]]:
        """Open the staging file for writing. With `durable`, sync it before closing it."""
        with open(self.staging_path, "r+b") as file:
            with suppress(FileNotFoundError):
                self.staging_path.chmod(stat.S_IMODE(self.target.stat().st_mode))
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())

    def commit(self) -> None:
        """Replace the target, unless it has been registered as an input since staging began."""
        check_not_input(self.target, self.path)
        self.staging_path.replace(self.target)


@contextmanager
def stage_file(path: PathLike) -> Iterator[StagedFile]:
    """Check that `path` may be replaced, and create an empty staging file for it.

    The staging file is removed at the end of the `with` block unless it has been committed.
    """
    target = Path(os.path.realpath(path))
    check_not_input(target, path)
    if target.exists() and not target.is_file():
        raise DenseNetError("is not a regular file.", "Choose another output path.", path)
    if target.exists() and not os.access(target, os.W_OK):
        raise DenseNetError("is read-only.", "Choose another output path.", path)
    remove_abandoned_files(target.parent, target.name)
    while True:
        name = f".{target.name[:_NAME_PREFIX_LENGTH]}.{os.urandom(4).hex()}.unfinished"
        staging_path = target.with_name(name)
        try:
            with open(staging_path, "xb") as lock_holder:
                with suppress(OSError):  # Some network file systems have no locks.
                    _lock_descriptor(lock_holder.fileno(), blocking=True)
                if sys.platform == "win32":
                    lock_holder.close()  # Windows cannot rename an open file.
                # Another process may have removed the file before it was locked.
                if staging_path.exists():
                    yield StagedFile(path, target, staging_path)
                    return
        finally:
            staging_path.unlink(missing_ok=True)

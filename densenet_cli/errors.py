"""The package's exceptions. An error names its subject, the invalid value and the remedy."""

import errno
import importlib
import signal
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from types import ModuleType

#: The signals of Ctrl-C, `kill` and a closed terminal, as far as the platform has them.
STOP_SIGNALS = [
    member for member in signal.Signals if member.name in ("SIGINT", "SIGTERM", "SIGHUP")
]
_MAX_CAUSE_LENGTH = 200
_HINT_BY_ERRNO = {
    errno.ENOENT: "Check the path.",
    errno.ENOSPC: "Free some space, or write to another disk.",
    errno.EACCES: "Check the permissions.",
    errno.EISDIR: "Name a file, not a directory.",
}


class MismatchExit(BaseException):
    """Ends a command with exit code 1, after it has reported that two results differ."""


class DenseNetError(ValueError):
    """Invalid input.

    `hint` is the remedy, if there is one. `subject`, usually a path, prefixes the message.
    """

    def __init__(self, message: str, hint: str = "", subject: object = None) -> None:
        super().__init__(message)
        self.hint = hint
        self.subject = subject

    def __str__(self) -> str:
        return super().__str__() if self.subject is None else f"{self.subject}: {self.args[0]}"


class MultipleErrors(DenseNetError):
    """The errors of several inputs, collected so that one invocation reports them all."""

    def __init__(self, errors: Sequence[DenseNetError]) -> None:
        super().__init__(format_list(errors), errors[0].hint)
        self.errors = errors


@contextmanager
def translate_os_errors(path: object) -> Iterator[None]:
    """Convert an `OSError` other than a broken pipe to a `DenseNetError` about `path`."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        hint = _HINT_BY_ERRNO.get(error.errno or 0, "")
        raise DenseNetError(f"{error.strerror or error}.", hint, path) from error


@contextmanager
def add_error_context(subject: object) -> Iterator[None]:
    """Translate OS errors, and set `subject` on any `DenseNetError` that has none yet."""
    try:
        with translate_os_errors(subject):
            yield
    except DenseNetError as error:
        error.subject = error.subject or subject
        raise


@contextmanager
def translate_parse_errors(format_name: str) -> Iterator[None]:
    """Convert any exception of a parser for `format_name` to a `DenseNetError`."""
    try:
        yield
    except DenseNetError:
        raise
    except Exception as error:
        first_line = str(error).partition("\n")[0]
        cause = first_line[:_MAX_CAUSE_LENGTH].rstrip(".") or type(error).__name__
        raise DenseNetError(
            f"is not a readable {format_name}: {cause}.",
            "It may be truncated or corrupt: copy or save it again.",
        ) from error


def check_format_version(version: object, max_version: int) -> None:
    """Refuse a stored file whose `version` is not from 1 to `max_version`."""
    if version not in range(1, max_version + 1):
        raise DenseNetError(
            f"has format_version {version}, but this densenet reads versions up to {max_version}.",
            "Upgrade densenet.",
        )


def format_list(items: Iterable[object], max_count: int = 12) -> str:
    """Join `items` with commas for a message, with "..." for any after the first `max_count`."""
    texts = [str(item) for item in islice(items, max_count + 1)]
    if len(texts) > max_count:
        texts[max_count] = "..."
    return ", ".join(texts)


def import_optional_module(module_name: str, extra: str) -> ModuleType:
    """Import `module_name`, or raise an error that names the `extra` which installs it."""
    try:
        return importlib.import_module(module_name)
    except ImportError as error:
        package_name = module_name.partition(".")[0]
        raise DenseNetError(
            f"this needs {package_name}, which is not installed.",
            f'Run `pip install ".[{extra}]"` in your clone of densenet.',
        ) from error

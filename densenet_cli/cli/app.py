"""The entry point, and the only place where an exception becomes a message and an exit code."""

import atexit
import gc
import os
import signal
import sys
import warnings

from densenet_cli.cli import process
from densenet_cli.cli.reports.render import print_error
from densenet_cli.errors import DenseNetError, MismatchExit

#: Python, Click and OpenBLAS exit with 1 after a failure. Here that code means only a mismatch.
EXIT_MISMATCH = 1
EXIT_ERROR = 2
EXIT_BROKEN_PIPE = 141


def _dispatch_command(arguments: list[str]) -> None:
    from densenet_cli.cli.registry import COMMANDS, build_app

    # Typer inspects every registered command, so only the requested one is registered.
    names = tuple(name for name in COMMANDS if name in arguments[:1]) or COMMANDS
    try:
        build_app(names)(arguments, prog_name="densenet")
    finally:
        sys.stdout.flush()


def _convert_exception(error: BaseException) -> DenseNetError:
    match error:
        case DenseNetError():
            return error
        case MemoryError():
            hint = "Use smaller images or fewer --threads."
            return DenseNetError("there is not enough memory.", hint)
        case OSError():
            return DenseNetError(f"{error.strerror or error}.", subject=error.filename)
        case ImportError():
            return DenseNetError(f"{error}.", "Install densenet again.")
    message = f"unexpected {type(error).__name__}: {error}"
    return DenseNetError(message, "This is a bug in densenet.")


def run_command(arguments: list[str]) -> int:
    """Run the command line `arguments` in this process, and return the exit code."""
    try:
        _dispatch_command(arguments)
    except MismatchExit:
        return EXIT_MISMATCH
    except SystemExit as request:
        if isinstance(request.__context__, BrokenPipeError):
            return EXIT_BROKEN_PIPE
        return EXIT_ERROR if request.code == EXIT_MISMATCH else int(request.code or 0)
    except BrokenPipeError:
        return EXIT_BROKEN_PIPE
    except KeyboardInterrupt:
        return process.SIGNAL_EXIT_OFFSET + signal.SIGINT
    except BaseException as error:
        print_error(_convert_exception(error))
        return EXIT_ERROR
    return 0


def main() -> None:
    exit_code = EXIT_ERROR
    # The first handler registered runs last. It bypasses C's exit() and Python's final flush, which
    # would both replace the exit code.
    atexit.register(lambda: os._exit(exit_code))
    process.override_c_exit_code(EXIT_ERROR)
    process.reopen_standard_streams()
    process.install_stop_handlers()
    if not sys.warnoptions:
        warnings.simplefilter("ignore")  # Programmers can see a library's warnings with -W.
    # Most objects come from imports and live until the end, so frequent collections find nothing.
    gc.set_threshold(100_000)
    process.raise_mmap_threshold()
    exit_code = run_command(sys.argv[1:])
    if exit_code >= EXIT_ERROR:
        os._exit(exit_code)  # Python would first join any thread that is blocked on a pipe.

"""Process-wide settings behind the documented exit codes. Only `app.main` applies them."""

import os
import signal
import sys
from threading import Timer

from densenet_cli.errors import STOP_SIGNALS

#: A process that a signal stops exits with this plus the signal's number, as shells report it.
SIGNAL_EXIT_OFFSET = 128


def reopen_standard_streams() -> None:
    """Make stdout and stderr buffered UTF-8 streams, whatever the environment selects.

    Under PYTHONUNBUFFERED, a partial write would lose the remaining bytes without an error.
    """
    # A closed descriptor would be assigned to the next file opened. Writes to stdout still fail.
    for descriptor, flags in enumerate([os.O_RDONLY, os.O_RDONLY, os.O_WRONLY]):
        try:
            os.fstat(descriptor)
        except OSError:
            os.open(os.devnull, flags)
    sys.stdin = sys.stdin or os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", -1, "utf-8", "backslashreplace", closefd=False)
    sys.stderr = os.fdopen(2, "w", 1, "utf-8", "backslashreplace", closefd=False)


def override_c_exit_code(exit_code: int) -> None:
    """Make a call of C's exit() end with `exit_code`. OpenBLAS calls exit(1) when out of memory."""
    if sys.platform == "linux":
        import ctypes

        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(exit_code), None)


def _resend_dropped_signal(unraisable: "sys.UnraisableHookArgs") -> None:
    """Python drops the exception of a signal handler that runs in a C callback or a finalizer."""
    exception = unraisable.exc_value
    if isinstance(exception, KeyboardInterrupt):
        signal_number = int(signal.SIGINT)
    elif isinstance(exception, SystemExit):
        signal_number = int(exception.code or 0) - SIGNAL_EXIT_OFFSET
    else:
        sys.__unraisablehook__(unraisable)
        return
    Timer(0.01, os.kill, (os.getpid(), signal_number)).start()


def install_stop_handlers() -> None:
    """Turn the stop signals into exceptions, so that unwinding removes unfinished files."""
    for stop_signal in STOP_SIGNALS:
        if signal.getsignal(stop_signal) == signal.SIG_DFL:
            signal.signal(stop_signal, lambda number, _: sys.exit(SIGNAL_EXIT_OFFSET + number))
    sys.unraisablehook = _resend_dropped_signal


def raise_mmap_threshold() -> None:
    """Make glibc reuse freed arrays instead of mapping new pages, which halves a long comparison.

    Freeing a mapped block raises the threshold to that block's size, up to 32 MiB.
    """
    bytes(30 << 20)

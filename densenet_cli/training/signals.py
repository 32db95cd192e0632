"""Defer a stop signal until the current step has finished and the state is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from densenet_cli.errors import STOP_SIGNALS


@contextmanager
def defer_signals() -> Iterator[list[int]]:
    """Collect stop signals in the yielded list, and raise the first when the block has ended."""
    received_signals: list[int] = []
    previous_handlers = {}

    def record_signal(signal_number: int, _frame: object) -> None:
        received_signals.append(signal_number)

    if threading.current_thread() is threading.main_thread():
        for stop_signal in STOP_SIGNALS:
            if signal.getsignal(stop_signal) not in (signal.SIG_IGN, None):
                previous_handlers[stop_signal] = signal.signal(stop_signal, record_signal)
    try:
        yield received_signals
    finally:
        for stop_signal, handler in previous_handlers.items():
            signal.signal(stop_signal, handler)
    if received_signals:
        signal.raise_signal(received_signals[0])

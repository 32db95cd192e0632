"""Helpers for the tests of training."""

import csv
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from densenet_cli import train
from densenet_cli.backends.cpu.backend import CpuBackend

SMALL_NETWORK = "--depth 10 --k 3 --bc --batch-size 10"
TINY_RUN = "--depth 7 --k 2 --epochs 1"
COLOR_NAMES = ["red", "green", "blue"]


def read_model_bytes(directory):
    return Path(directory, "model.safetensors").read_bytes()


def read_metric_rows(directory):
    """Return the rows of metrics.csv without the durations, which differ between runs."""
    rows = csv.DictReader(Path(directory, "metrics.csv").read_text().splitlines())
    return [row | {"seconds": ""} for row in rows]


@contextmanager
def spy_on_session(after_step=None):
    """Yield a list that receives a mock around each CPU session. `after_step` gets each batch."""
    spies = []
    create_session = CpuBackend.create_session

    def create_spy(backend, state, config, data):
        session = create_session(backend, state, config, data)

        def run_step(batch):
            session.run_step(batch)
            if after_step:
                after_step(batch)

        spy = mock.Mock(wraps=session)
        spy.run_step.side_effect = run_step
        spy.config = config
        spies.append(spy)
        return spy

    with mock.patch.object(CpuBackend, "create_session", create_spy):
        yield spies


def get_batch_indices(spy):
    """Return the sample indices of each step that the session `spy` ran."""
    return [call.args[0].indices.tolist() for call in spy.run_step.call_args_list]


def train_until_interrupt(data, output, epoch, step, **flags):
    """Start a run, and press Ctrl-C during its `step` of `epoch`, both counted from 0."""

    def interrupt_at_step(batch):
        if batch.dropout_key[1:] == (epoch, step):
            signal.raise_signal(signal.SIGINT)

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with spy_on_session(interrupt_at_step), pytest.raises(KeyboardInterrupt):
            train(data, output, **flags)
    finally:
        signal.signal(signal.SIGINT, previous_handler)

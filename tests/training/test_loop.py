"""The loop's use of the session and of the background writer."""

import threading

import pytest

from densenet_cli import train
from densenet_cli.errors import DenseNetError
from densenet_cli.training import loop
from densenet_cli.training.background_writer import BackgroundWriter
from densenet_cli.training.callbacks import TrainingCallback
from densenet_cli.training.metrics_file import read_metrics
from tests.support import save_npz_dataset
from tests.training.support import spy_on_session

FLAGS = {"depth": 7, "k": 2, "epochs": 3, "batch_size": 4}


@pytest.fixture(autouse=True)
def dataset(densenet):
    save_npz_dataset()


@pytest.mark.parametrize(("interval_seconds", "expected_count"), [(1e9, 1 + 3 * 2), (0, 36 + 3)])
def test_totals_are_read_only_at_intervals_and_at_the_end_of_an_epoch(
    monkeypatch, interval_seconds, expected_count
):
    monkeypatch.setattr(loop, "SYNC_INTERVAL_SECONDS", interval_seconds)
    with spy_on_session() as spies:
        train("data.npz", "run", **FLAGS)
    assert spies[0].run_step.call_count == 36
    assert spies[0].read_totals.call_count == expected_count
    assert spies[0].export_state.call_count == 3


def test_an_epoch_is_written_during_the_next_and_reported_once_saved(monkeypatch):
    second_epoch_started = threading.Event()
    save_run = loop.save_run
    saved_epoch_counts = []

    def save_during_next_epoch(directory, state):
        if state.position.epoch == 1:
            assert second_epoch_started.wait(timeout=30)
        save_run(directory, state)

    def detect_second_epoch(batch):
        if batch.dropout_key[1] == 1:
            second_epoch_started.set()

    class MetricsReader(TrainingCallback):
        def on_epoch_saved(self, metrics):
            saved_epoch_counts.append((metrics["epoch"], len(read_metrics("run"))))

    monkeypatch.setattr(loop, "save_run", save_during_next_epoch)
    with spy_on_session(detect_second_epoch):
        train("data.npz", "run", callback=MetricsReader(), **FLAGS)
    assert saved_epoch_counts == [(1, 1), (2, 2), (3, 3)]


@pytest.mark.parametrize("failing_epoch", [1, 3])
def test_a_background_write_error_stops_the_run(monkeypatch, failing_epoch):
    attempted_epochs = []

    def fail_to_save(directory, state):
        attempted_epochs.append(state.position.epoch)
        if state.position.epoch == failing_epoch:
            raise DenseNetError("No space left on device.")

    monkeypatch.setattr(loop, "save_run", fail_to_save)
    with pytest.raises(DenseNetError, match="No space"):
        train("data.npz", "run", **FLAGS)
    assert attempted_epochs == list(range(failing_epoch + 1))


def test_a_pending_write_finishes_when_the_loop_fails():
    events = []
    with pytest.raises(ZeroDivisionError), BackgroundWriter() as writer:
        writer.submit_write(lambda: events.append("written"), lambda: events.append("reported"))
        raise ZeroDivisionError
    assert events == ["written", "reported"]

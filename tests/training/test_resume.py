"""Stopping and resuming a run."""

import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest

from densenet_cli import train
from densenet_cli.training.callbacks import TrainingCallback
from densenet_cli.training.state import read_state
from tests.support import (
    COMMAND,
    create_colored_images,
    create_environment,
    run_shell,
    save_class_directories,
    save_npz_dataset,
)
from tests.training.support import (
    SMALL_NETWORK,
    TINY_RUN,
    get_batch_indices,
    read_metric_rows,
    read_model_bytes,
    spy_on_session,
    train_until_interrupt,
)

TRAIN = f"train data.npz {SMALL_NETWORK}"


@pytest.fixture(autouse=True)
def dataset(densenet):
    save_npz_dataset()


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_resumes_to_the_same_weights(densenet, signal_number):
    command = f"{TRAIN} --epochs 25 --augment --dropout 0.1 --validation 8"
    densenet.ok(command, "-o", "uninterrupted")
    for delay in np.random.RandomState(signal_number).uniform(0, 0.01, 3):
        process = subprocess.Popen(
            [*COMMAND, *command.split(), "-o", "run", "--resume"],
            env=create_environment(),
            stderr=subprocess.PIPE,
        )
        assert any(line.startswith(b"epoch ") for line in process.stderr)
        time.sleep(delay)
        process.send_signal(signal_number)
        process.communicate()
        assert process.returncode in (-signal_number, 128 + signal_number)
        assert 0 < read_state(Path("run/state.safetensors")).position.epoch < 25
    densenet.ok("train data.npz -o run --resume")
    assert read_model_bytes("run") == read_model_bytes("uninterrupted")
    assert read_metric_rows("run") == read_metric_rows("uninterrupted")
    assert len(list(Path("run").iterdir())) == 3


@pytest.mark.parametrize(("step", "remaining_step_count"), [(0, 2), (2, 0)])
def test_ctrl_c_saves_the_current_step(step, remaining_step_count):
    images, labels = create_colored_images(60)
    np.savez("data.npz", x_train=images, y_train=labels)
    flags = {"depth": 7, "k": 2, "epochs": 2, "batch_size": 16, "balance": True}
    train_until_interrupt("data.npz", "run", epoch=1, step=step, **flags)
    with spy_on_session() as spies:
        train("data.npz", "run", resume=True)
    train("data.npz", "uninterrupted", **flags)
    assert len(get_batch_indices(spies[0])) == remaining_step_count
    assert read_model_bytes("run") == read_model_bytes("uninterrupted")
    assert read_metric_rows("run") == read_metric_rows("uninterrupted")


def test_a_run_is_never_overwritten_or_reconfigured(densenet):
    densenet.ok(f"{TRAIN} --epochs 1 -o run")
    original_bytes = read_model_bytes("run")
    assert "--resume" in densenet.error(f"{TRAIN} -o run")
    assert "--lr 0.1" in densenet.error(f"{TRAIN} -o run --resume --lr 0.5")
    densenet.ok(f"{TRAIN} -o run --resume --lr 0.1 --device cpu --threads 1")
    save_npz_dataset(count=45)
    assert "other training images" in densenet.error(f"{TRAIN} -o run --resume")
    assert read_model_bytes("run") == original_bytes


def test_resuming_a_missing_run_requires_flags_and_reports_a_new_run(densenet):
    assert "no run to resume" in densenet.error("train data.npz -o typo --resume --threads 1")
    assert not Path("typo").exists()
    command = f"train data.npz {TINY_RUN} -o run --resume"
    assert "this is a new run" in densenet(command).err
    assert "Resuming after epoch 1" in densenet(command).err


def test_a_resumed_run_keeps_its_label_options_and_follows_moved_images(densenet):
    images, labels = create_colored_images(12)
    save_class_directories("elsewhere/first", images, [0] * 12, ["images"])
    Path("labels").mkdir()
    rows = [f"{index}.png,{label},{index % 2}\n" for index, label in enumerate(labels)]
    Path("labels/data.csv").write_text("image,color,parity\n" + "".join(rows))
    command = "train labels/data.csv -o run"
    densenet.ok(f"{command} {TINY_RUN} --columns color --image-root elsewhere/first")
    Path("elsewhere/first").rename("elsewhere/second")
    report = densenet.json(f"{command} --resume --image-root elsewhere/second")
    assert len(report["classes"]) == 3


def test_a_second_process_in_the_same_directory_is_refused():
    results = []

    class CompetingProcess(TrainingCallback):
        def on_start(self, run):
            results.append(run_shell(f"densenet {TRAIN} --epochs 1 -o run --resume"))

    train("data.npz", "run", callback=CompetingProcess(), depth=7, k=2, epochs=1)
    assert results[0].returncode == 2
    assert b"in use by another" in results[0].stderr

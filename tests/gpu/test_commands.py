"""The commands on a GPU."""

import shutil
import signal

import numpy as np
import pytest
import torch

from benchmarks.cases import Case
from densenet_cli import train
from densenet_cli.backends.selection import create_backend
from densenet_cli.model.block_weights import build_plain_block
from densenet_cli.training.loop import Trainer
from tests.support import create_colored_images, run_shell

TRAIN = "train data.npz --depth 16 --bc --epochs 3 --batch-size 32 --augment --dropout 0.2"


@pytest.fixture
def training_data(densenet):
    images, labels = create_colored_images(400, size=16)
    np.savez(
        "data.npz",
        x_train=images[:301],
        y_train=labels[:301],
        x_test=images[301:],
        y_test=labels[301:],
    )


@pytest.mark.parametrize("block_flags", ["", "--bn", "--bottleneck"])
@pytest.mark.parametrize("precision", ["float32", "tf32", "bfloat16"])
def test_output_of_run_passes_compare(densenet, precision, block_flags):
    densenet.ok(
        f"generate --c0 131 --k 11 --layers 4 --size 21x37 --batch 3 {block_flags} -o golden"
    )
    densenet.ok(f"run golden --device cuda --compute-precision {precision} -o out.npy")
    densenet.ok(f"compare out.npy golden --precision {precision}")
    if precision != "float32":
        assert densenet("compare out.npy golden").code == 1, "the precision had no effect"


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_output_passes_compare(densenet, dtype):
    densenet.ok(f"generate --c0 21 --k 11 --layers 3 --size 9x13 --dtype {dtype} -o golden")
    densenet.ok("run golden --device cuda -o out.npy")
    densenet.ok("compare out.npy golden")


def test_stopped_run_gives_the_same_model_and_resumes_on_the_cpu(
    densenet, training_data, monkeypatch, tmp_path
):
    report = densenet.json(f"{TRAIN} --device cuda -o whole")
    assert report["compute_precision"] == "bfloat16"
    assert report["history"][-1]["train_top1"] > 0.8
    run_step = Trainer.run_step
    step_numbers = iter(range(1, 1000))

    def stop_at_every_seventh_step(trainer):
        run_step(trainer)
        if next(step_numbers) % 7 == 0:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "run_step", stop_at_every_seventh_step)
    flags = {
        "depth": 16,
        "bc": True,
        "epochs": 3,
        "batch_size": 32,
        "augment": True,
        "dropout": 0.2,
    }
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            train("data.npz", "stopped", resume=True, device="cuda", **flags)
    monkeypatch.setattr(Trainer, "run_step", run_step)
    shutil.copytree("stopped", "moved")
    densenet.ok(f"{TRAIN} --device cuda -o stopped --resume")
    model_bytes = (tmp_path / "stopped/model.safetensors").read_bytes()
    assert model_bytes == (tmp_path / "whole/model.safetensors").read_bytes()
    assert densenet.json(f"{TRAIN} -o moved --resume")["history"][-1]["train_top1"] > 0.8


def test_exhausted_memory_is_a_clear_error(densenet, training_data):
    script = (
        "import torch; from densenet_cli.cli.app import main;"
        "torch.cuda.set_per_process_memory_fraction(1e-4); main()"
    )
    result = run_shell(
        f'python -c "{script}" train data.npz --depth 100 --batch-size 301 --device cuda -o run'
    )
    assert result.returncode == 2
    assert b"cuda:0 ran out of memory" in result.stderr


def test_missing_device_index_is_refused(densenet):
    densenet.ok("generate --c0 4 --k 2 --layers 1 --size 4 -o golden")
    assert "the last GPU is" in densenet.error("run golden --device cuda:99")


def test_offsets_beyond_32_bits_reach_the_last_image():
    case = Case(1, 512, 512, 240, 8, 2)
    x, kernels = case.generate_arrays()
    backend = create_backend("cuda", compute_precision="bfloat16")
    executor = backend.compile_block(build_plain_block(kernels))
    image = torch.from_numpy(x).to("cuda", torch.bfloat16)
    expected = executor.compute_on_device(image)[0, ..., case.c0 :].clone()
    output = executor.compute_on_device(image.expand(33, -1, -1, -1))
    assert output.numel() > 2**31
    assert expected.abs().max() > 1
    assert torch.equal(output[-1, ..., case.c0 :], expected)

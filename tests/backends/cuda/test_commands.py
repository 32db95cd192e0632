"""`--device cuda` and `device="cuda"`, through the commands and the library."""

import shutil

import numpy as np
import pytest
import torch
import triton

from densenet_cli import DenseBlock, DenseNetError, load_model
from densenet_cli.backends.cuda.session import CudaTrainingSession
from tests.support import (
    create_colored_images,
    create_kernels,
    create_normal_array,
    save_model,
    save_npz_dataset,
)

GENERATE = "generate --c0 7 --k 3 --layers 2 --size 5x7 --batch 2 -o golden"
TRAIN = "train data.npz --depth 5 --blocks 2 --k 2 --epochs 2 --batch-size 3 --dropout 0 -o"
CUDA = "--device cuda --compute-precision float32"


@pytest.fixture
def training_data(densenet):
    images, labels = create_colored_images(8, size=4)
    np.savez("data.npz", x_train=images[:5], y_train=labels[:5], x_test=images, y_test=labels)


@pytest.mark.parametrize("flags", ["", "--bottleneck", "--dtype float16", "--layout nchw"])
def test_output_of_run_passes_compare(densenet, flags):
    densenet.ok(f"{GENERATE} {flags}")
    assert densenet.json("run golden --device cuda -o out.npy")["exact"] is False
    densenet.ok("compare out.npy golden")


@pytest.mark.parametrize(
    ("generate_flags", "run_flags", "message"),
    [
        ("", "--exact", "--exact"),
        ("--dtype int8", "", "int8"),
        ("", "--dtype float64", "--dtype float32"),
        ("", "--compute-precision bfloat16", "interpreter cannot compute in bfloat16"),
    ],
)
def test_run_refuses_what_only_the_cpu_computes(densenet, generate_flags, run_flags, message):
    densenet.ok(f"{GENERATE} {generate_flags}")
    assert message in densenet.error(f"run golden --device cuda {run_flags}")


def test_missing_gpu_is_reported_with_a_remedy(densenet, monkeypatch):
    densenet.ok(GENERATE)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        error = densenet.error("run golden --device cuda")
    assert "requires an NVIDIA GPU" in error
    assert "--device cpu" in error


def test_dense_block_matches_the_cpu():
    kernels = create_kernels(5, 3, 2)
    x = create_normal_array(2, 4, 6, 5)
    block = DenseBlock(kernels, device="cuda:0")
    np.testing.assert_allclose(block(x), DenseBlock(kernels)(x), atol=1e-5)
    with pytest.raises(DenseNetError, match="float64"):
        block(x.astype(np.float64))


def test_model_and_eval_match_the_cpu(densenet):
    save_model(size=(8, 8))
    save_npz_dataset()
    x = create_normal_array(2, 8, 8, 3)
    actual = load_model("model.safetensors", device="cuda")(x)
    np.testing.assert_allclose(actual, load_model("model.safetensors")(x), atol=1e-5)
    expected = densenet.json("eval model.safetensors data.npz")
    report = densenet.json("eval model.safetensors data.npz --device cuda")
    assert report["top1"] == expected["top1"]
    assert report["loss"] == pytest.approx(expected["loss"], 1e-5)


@pytest.mark.parametrize("flags", ["", "--from start --freeze"])
def test_training_matches_the_cpu(densenet, training_data, flags):
    command = TRAIN
    if flags:
        densenet.ok(f"{TRAIN} start")
        command = f"train data.npz {flags} --epochs 2 -o"
    report = densenet.json(f"{command} gpu {CUDA}")
    expected = densenet.json(f"{command} cpu")
    assert (report["device"], report["compute_precision"]) == ("cuda:0", "float32")
    for name in ("train_loss", "test_loss"):
        assert report["history"][-1][name] == pytest.approx(expected["history"][-1][name], 1e-3)


def test_run_that_exhausts_memory_resumes_on_either_device(densenet, training_data, monkeypatch):
    expected = densenet.json(f"{TRAIN} whole {CUDA}")["history"][-1]["test_loss"]
    prepare_step = CudaTrainingSession.prepare_step
    batch_sizes = []

    def fail_in_second_epoch(session, batch_size):
        batch_sizes.append(batch_size)
        if len(batch_sizes) == 4:
            raise torch.OutOfMemoryError
        return prepare_step(session, batch_size)

    monkeypatch.setattr(CudaTrainingSession, "prepare_step", fail_in_second_epoch)
    assert "ran out of memory" in densenet.error(f"{TRAIN} gpu {CUDA}")
    shutil.copytree("gpu", "cpu")
    resumed = densenet.json(f"{TRAIN} gpu {CUDA} --resume")
    assert len(batch_sizes) == 6, "the first epoch was not kept"
    assert resumed["history"][-1]["test_loss"] == expected
    on_cpu = densenet.json(f"{TRAIN} cpu --resume")
    assert on_cpu["history"][-1]["test_loss"] == pytest.approx(expected, 1e-3)

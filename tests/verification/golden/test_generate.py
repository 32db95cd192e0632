"""The values that `generate` writes, and their coverage."""

import re
from pathlib import Path

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

from densenet_cli.model.block_weights import build_plain_block
from densenet_cli.reference.block import compute_dense_block, convolve
from densenet_cli.verification import integer_sums

GENERATE = "generate --c0 3 --k 2 --layers 2 --size 4 -o g"


def load_golden_arrays():
    kernels = list(np.load("g/kernels.npz").values())
    return np.load("g/input.npz")["input"], kernels, np.load("g/expected.npy")


def test_deep_blocks_neither_vanish_nor_explode(densenet):
    densenet.ok("generate --c0 8 --k 4 --layers 60 --size 6x7 --batch 2 --kernel 3x2 -o g")
    x, kernels, expected = load_golden_arrays()
    assert expected.tobytes() == compute_dense_block(x, build_plain_block(kernels), "f4").tobytes()
    assert np.abs(kernels[9]).max() == pytest.approx(np.sqrt(6 / (6 * 44)), rel=0.02)
    assert 0.1 < expected[..., -8:].std() < 2


@pytest.mark.parametrize(
    ("flags", "significand_bits"),
    [
        ("--layers 40 --size 8 --batch 70", 24),
        ("--layers 8 --size 5x9 --kernel 2x3 --dtype float64", 53),
        ("--layers 8 --size 8 --batch 3 --dtype float16", 11),
    ],
)
def test_integers_are_exact_and_dense(densenet, flags, significand_bits):
    assert densenet.json(f"generate --c0 8 --k 4 {flags} --integers -o g")["coverage"] == 1
    _, kernels, expected = load_golden_arrays()
    assert np.array_equal(expected, np.rint(expected))
    for kernel in kernels:
        assert set(kernel.flat) == {-1, 1}
        absolute_sums = convolve(np.maximum(expected[..., : kernel.shape[2]], 0), np.abs(kernel))
        assert absolute_sums.max() < 2**significand_bits


@pytest.mark.parametrize("flags", ["--integers", "--dtype int8"])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_the_kernel_search_uses_the_requested_threads(densenet, monkeypatch, flags, thread_count):
    conv2d = integer_sums.conv2d
    thread_counts = set()
    blas = ThreadpoolController().select(user_api="blas")

    def record_thread_count(x, kernel, *, thread_count):
        thread_counts.add(thread_count)
        assert {library["num_threads"] for library in blas.info()} <= {1}
        return conv2d(x, kernel, thread_count=thread_count)

    monkeypatch.setattr(integer_sums, "conv2d", record_thread_count)
    densenet.ok(f"{GENERATE} {flags} --threads {thread_count}")
    assert thread_counts == {thread_count}


@pytest.mark.parametrize("flags", ["--integers", "--dtype int8", "--bottleneck"])
@pytest.mark.parametrize(
    "shape_flags", ["--c0 24 --k 12 --layers 16 --size 16", "--c0 64 --k 32 --layers 24 --size 14"]
)
def test_vectors_exercise_every_weight(densenet, flags, shape_flags):
    assert densenet.json(f"generate {shape_flags} {flags} -o g")["coverage"] >= 0.999


def test_coverage_is_the_fraction_of_weights_whose_removal_changes_the_output(densenet):
    command_line = "generate --c0 3 --k 2 --layers 3 --size 2x3 --dtype float64 -o g"
    coverage = densenet.json(command_line)["coverage"]
    x, kernels, expected = load_golden_arrays()
    changes_output = []
    for kernel in kernels:
        for index in np.ndindex(kernel.shape):
            weight = kernel[index]
            kernel[index] = 0
            actual = compute_dense_block(x, build_plain_block(kernels))
            changes_output.append((actual != expected).any())
            kernel[index] = weight
    assert coverage == np.mean(changes_output) < 0.99
    assert "Raise --size or --batch" in densenet.ok(command_line)


def test_full_coverage_says_that_it_counts_weights(densenet):
    report = " ".join(densenet.ok(f"{GENERATE} --size 8").split())
    assert "Coverage: 100.00%" in report and "counts weights, not shapes" in report


@pytest.mark.parametrize("flags", ["--integers --bn", "--dtype int8 --bottleneck"])
def test_integer_blocks_refuse_bn(densenet, flags):
    assert "plain block" in densenet.error(f"{GENERATE} {flags}")
    assert not Path("g").exists()


def test_too_many_integer_layers_reports_a_depth_that_fits(densenet):
    command_line = "generate --c0 12 --k 6 --size 6 --integers --dtype bfloat16 -o g --layers"
    max_depth = int(re.search(r"--layers (\d+) fits", densenet.error(command_line, 500))[1])
    densenet.ok(command_line, max_depth)
    assert "cannot stay exact" in densenet.error(command_line, max_depth + 1)

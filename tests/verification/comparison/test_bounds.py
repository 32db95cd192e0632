"""Correct arithmetic passes. tests/peers and tests/real check the same with other runtimes."""

import numpy as np
import pytest

from benchmarks import implementations
from benchmarks.implementations import LayerImplementation, convolve_winograd, run_block
from benchmarks.random_blocks import generate_random_block
from benchmarks.verdict import run_compare
from densenet_cli.backends.convolution import compute_neighborhood_max
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import BatchNorm, Block, Conv, build_plain_block
from densenet_cli.verification.comparison.precision import PRECISIONS, round_to_precision
from tests.support import create_kernels, create_normal_array

IMPLEMENTATIONS = [
    LayerImplementation(convolve=convolve_winograd),
    *(LayerImplementation(name) for name in ("float32", "float16", "tf32", "bfloat16")),
    *(LayerImplementation(name, truncate=True) for name in ("tf32", "bfloat16")),
]


def create_case(name):
    if name == "same sign":
        kernel = np.full((3, 3, 300, 2), 0.001, "f4")
        return build_plain_block([kernel]), np.full((1, 6, 6, 300), 0.7, "f4")
    if name == "half inactive":
        block, x = generate_random_block(np.random.default_rng(1), "plain")
        x[:, :, 6:] = -1
        return block, x
    return generate_random_block(np.random.default_rng(1), name)


@pytest.mark.parametrize(
    "implementation", IMPLEMENTATIONS, ids=lambda case: f"{case.precision}-{case.truncate}"
)
@pytest.mark.parametrize("case", ["plain", "bn", "bottleneck", "half inactive", "same sign"])
def test_correct_implementation_passes_in_its_precision(densenet, implementation, case):
    block, x = create_case(case)
    report = run_compare(run_block(x, block, implementation), x, block, implementation.precision)
    assert report["match"]
    assert report["checked_values"] > 0.99 * report["total_values"]


def test_float32_result_that_is_only_stored_in_bfloat16_passes(densenet):
    block = build_plain_block(create_kernels(8, 4, 6))
    x = create_normal_array(2, 16, 16, 8)
    output = run_block(x, block, LayerImplementation())
    stored = implementations.round_to_precision(output, "bfloat16")
    assert run_compare(stored, x, block, "bfloat16")["fits"] == "bfloat16"


def test_overflow_inside_a_bottleneck_is_named(densenet):
    def create_conv(hwio, weight, norm_weight):
        ones = np.ones(hwio[2], "f4")
        norm = BatchNorm(norm_weight * ones, 0 * ones, 0 * ones, ones)
        return Conv(np.full(hwio, weight, "f4"), norm)

    layer = create_conv((1, 1, 2, 4), 500, 1), create_conv((3, 3, 4, 1), 0.01, 0.001)
    block = Block(BlockShape(2, 1, 1, (3, 3), True, 4), (layer,))
    x = np.ones((1, 6, 6, 2), "f4")
    x[0, 2, 2] = 100
    report = run_compare(run_block(x, block, LayerImplementation("float16")), x, block, "float16")
    assert (report["mistake"], report["bad_values"]) == ("overflow", 9)
    assert abs(report["worst"]["expected"]) < 10


@pytest.mark.parametrize(
    ("name", "truncate"), [("float16", False), ("tf32", False), ("bfloat16", False), ("tf32", True)]
)
def test_round_to_precision_agrees_with_bit_manipulation(name, truncate):
    values = create_normal_array(5000) * np.float32(10) ** np.linspace(-8, 3, 5000, dtype="f4")
    np.testing.assert_array_equal(
        round_to_precision(values, PRECISIONS[name], truncate=truncate),
        implementations.round_to_precision(values, name, truncate),
    )


def test_neighborhood_spans_four_pixels_of_one_channel_and_sample():
    planes = np.zeros((2, 12, 3, 11))
    planes[1, 2, 1, 9] = 1
    expected = np.zeros_like(planes)
    expected[1, :7, 1, 5:] = 1
    np.testing.assert_array_equal(compute_neighborhood_max(planes), expected)

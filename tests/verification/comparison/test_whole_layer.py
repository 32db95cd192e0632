"""Errors that stay within every value's bound, and correct results that resemble them."""

import numpy as np
import pytest

from benchmarks.implementations import LayerImplementation, run_block
from densenet_cli.common.arrays import get_dtype
from densenet_cli.io.npy import wrap_array
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import BatchNorm, Block, Conv, build_plain_block
from densenet_cli.verification.comparison.bounds import ErrorModel, LayerReference, OutputPlanes
from densenet_cli.verification.comparison.criteria import LayerwiseCriterion
from densenet_cli.verification.comparison.precision import PRECISIONS
from densenet_cli.verification.driver import compare_arrays
from densenet_cli.verification.vectors.floats import generate_uniform_block


def create_bottleneck_case(c0, k, batch_shape, precision="bfloat16", seed=0):
    """Return a one-layer block as `densenet generate` makes it, its input and a correct output."""
    x = np.random.default_rng(seed).uniform(-1, 1, (*batch_shape, c0)).astype(get_dtype(precision))
    shape = BlockShape(c0, k, 1, (3, 3), True, 4 * k)
    block = generate_uniform_block(shape, seed, wrap_array("", "x", x)).astype(np.dtype("f4"))
    x = x.astype("f4")
    return block, x, run_block(x, block, LayerImplementation(precision))


def compare_layers(actual, x, block, precision="bfloat16"):
    criterion = LayerwiseCriterion(PRECISIONS[precision], ErrorModel(block))
    return compare_arrays(actual, x, criterion, block=block, explain=False)


def assert_within_value_bounds(actual, block, precision="bfloat16"):
    reference = LayerReference(ErrorModel(block), 0, OutputPlanes(actual))
    assert reference.bound_errors(PRECISIONS[precision]).error_ratio.max() <= 1


@pytest.mark.parametrize("gain", [0.96, 1.02, 1.04])
def test_gain_of_a_layer_is_a_mismatch(gain):
    block, x, output = create_bottleneck_case(256, 32, (1, 8, 8))
    assert compare_layers(output, x, block).match
    output[..., 256:] *= gain
    assert_within_value_bounds(output, block)
    assert compare_layers(output, x, block).statistics.mismatches[1].value_count > 0.99 * 32 * 64


@pytest.mark.parametrize(
    ("region", "axis", "index"), [(np.s_[2, ..., 64:], "samples", 2), ((..., 70), "channels", 70)]
)
def test_gain_of_one_sample_or_channel_is_located(region, axis, index):
    block, x, output = create_bottleneck_case(64, 16, (3, 8, 8))
    output[region] *= 1.045
    assert_within_value_bounds(output, block)
    assert compare_layers(output, x, block).statistics.mismatches[1].indices[axis] == {index}


@pytest.mark.parametrize("seed", range(4))
def test_zeroed_layer_is_a_mismatch_although_the_bounds_exceed_its_values(seed):
    block, x, output = create_bottleneck_case(8, 4, (1, 1, 1), seed=seed)
    result = compare_layers(output, x, block)
    assert result.match and result.statistics.unchecked_counts[8:].tolist() == [1] * 4
    output[..., 8:] = 0
    assert_within_value_bounds(output, block)
    assert compare_layers(output, x, block).statistics.mismatches[1].common_value == "zero"


@pytest.mark.parametrize(
    ("region", "axis", "index"), [(np.s_[1, ..., 8:], "samples", 1), ((..., 9), "channels", 9)]
)
def test_zeroed_sample_or_channel_is_located(region, axis, index):
    block, x, output = create_bottleneck_case(8, 4, (1, 1, 1))
    x, output = x.repeat(3, axis=0), output.repeat(3, axis=0)
    output[region] = 0
    assert_within_value_bounds(output, block)
    assert compare_layers(output, x, block).statistics.mismatches[1].indices[axis] == {index}


def test_zeros_pass_if_rounding_deactivates_the_only_activation():
    norm = BatchNorm(*np.array([[1], [0], [1], [1]], "f4"))
    block = Block(BlockShape(1, 4, 1, (3, 3), True), ((Conv(np.ones((3, 3, 1, 4), "f4"), norm),),))
    x = np.full((1, 1, 1, 1), 1.001, "f4")
    output = run_block(x, block, LayerImplementation("bfloat16"))
    assert not output[..., 1:].any()
    output[..., :1] = x
    assert compare_layers(output, x, block).match


def test_zeros_pass_if_rounded_terms_cancel():
    block = build_plain_block([np.array([0.3, -0.3], "f4").reshape(1, 1, 2, 1)])
    x = np.tile(np.array([0.7, 0.7001], "f4"), (1, 4, 4, 1))
    output = run_block(x, block, LayerImplementation("bfloat16"))
    assert not output[..., 2:].any()
    output[..., :2] = x
    assert compare_layers(output, x, block).match


@pytest.mark.parametrize("truncate", [False, True])
def test_correct_implementations_pass_from_one_pixel_up(truncate):
    for seed in range(30):
        c0, k, *batch_shape = np.random.default_rng(seed).integers(1, [12, 6, 4, 4, 4]).tolist()
        block, x, _ = create_bottleneck_case(c0, k, batch_shape, seed=seed)
        output = run_block(x, block, LayerImplementation("bfloat16", truncate))
        assert compare_layers(output, x, block).match, seed

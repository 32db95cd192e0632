"""The causes that `densenet compare` names in floating-point blocks."""

import threading
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from threadpoolctl import threadpool_info

from benchmarks.bugs import BUG_KINDS, NOISE, WHOLE_LAYER_BUG_KINDS
from benchmarks.implementations import LayerImplementation, run_block
from benchmarks.random_blocks import generate_random_block
from benchmarks.verdict import (
    PRECISION_NAMES,
    Outcome,
    count_outcomes,
    run_compare,
    run_overflow_trial,
    score_bug_kinds,
)
from densenet_cli.model.block_weights import build_plain_block
from densenet_cli.verification.comparison.bounds import ErrorModel
from densenet_cli.verification.comparison.precision import PRECISIONS
from densenet_cli.verification.diagnosis import hypothesis
from densenet_cli.verification.diagnosis.search import diagnose_layer
from tests.support import create_kernels, create_normal_array

# `run_compare` writes its files into the fixture's temporary directory.
pytestmark = pytest.mark.usefixtures("densenet")

C0 = 6
K = 4
BLOCK = build_plain_block(create_kernels(C0, K, 2))
X = create_normal_array(2, 12, 11, C0)
LAST_LAYER = np.s_[..., C0 + K :]
CORRECT = LayerImplementation()


def count_all_outcomes(*arguments, **keywords):
    return sum(score_bug_kinds(*arguments, **keywords).values(), Counter())


def run_with_bug(x=X, block=BLOCK, **changes):
    """Return the output of `block`, with `changes` to the implementation of its layer 1."""
    return run_block(x, block, CORRECT, {1: replace(CORRECT, **changes)})


def diagnose_last_layer(output, is_failing, thread_count=1):
    return diagnose_layer(
        ErrorModel(BLOCK),
        1,
        output,
        PRECISIONS["float32"],
        is_failing=np.array(is_failing),
        thread_count=thread_count,
    )


@pytest.mark.parametrize("precision", PRECISION_NAMES)
def test_injected_bugs_are_detected_and_explained(precision):
    counts = count_all_outcomes(BUG_KINDS, precision, trial_count=1, seed=0)
    assert counts[Outcome.WRONG_CAUSE] == counts[Outcome.MISSED] == 0
    assert counts[Outcome.TRUE_CAUSE] >= 25
    assert counts[Outcome.LOCATED] >= 5


@pytest.mark.parametrize("precision", PRECISION_NAMES)
def test_gains_and_zeroed_layers_are_explained_in_small_bn_blocks(precision):
    counts = count_all_outcomes(WHOLE_LAYER_BUG_KINDS, precision, 5, seed=0, from_one_pixel=True)
    assert counts[Outcome.WRONG_CAUSE] == counts[Outcome.MISSED] == 0
    assert counts[Outcome.TRUE_CAUSE] >= 8


def test_overflow_is_explained_in_small_bn_blocks():
    assert count_outcomes(run_overflow_trial, 5, seed=0, label="") == {Outcome.TRUE_CAUSE: 5}


def test_a_zeroed_weight_is_named_in_bfloat16():
    bug_kind = BUG_KINDS["A weight is zero"]._replace(block_types=("plain",))
    counts = count_all_outcomes({"": bug_kind}, "bfloat16", trial_count=12, seed=0)
    assert counts[Outcome.TRUE_CAUSE] >= 10


@pytest.mark.parametrize("precision", PRECISION_NAMES)
def test_a_constant_offset_gets_a_cause_but_noise_does_not(precision):
    bug_kinds = {
        "noise": NOISE,
        "bias": BUG_KINDS["A bias is added"]._replace(block_types=("plain",)),
    }
    noise_counts, bias_counts = score_bug_kinds(bug_kinds, precision, 4, seed=0).values()
    assert noise_counts[Outcome.DETECTED] > 0
    assert noise_counts[Outcome.WRONG_CAUSE] == 0
    assert bias_counts == {Outcome.TRUE_CAUSE: 4}


def test_noise_above_the_bound_withdraws_a_cause():
    output = run_with_bug(activate=np.asarray)
    assert run_compare(output, X, BLOCK, "float32")["mistake"] == "missing_relu"
    output[LAST_LAYER] += 0.01 * create_normal_array(*output[LAST_LAYER].shape, seed=5)
    report = run_compare(output, X, BLOCK, "float32")
    assert (report["match"], report["mistake"]) == (False, None)


@pytest.mark.parametrize("gain", [1.05, 0.95])
def test_a_gain_within_every_bound_is_named(densenet, gain):
    densenet.ok("generate --c0 256 --k 32 --layers 1 --size 8 --bottleneck --dtype bfloat16 -o g")
    densenet.ok("run g --dtype float32 -o actual.npy")
    output = np.load("actual.npy")
    output[..., 256:] *= gain
    np.save("actual.npy", output)
    report = densenet.json("compare actual.npy g", code=1)
    assert (report["mistake"], report["cause"]) == (
        "scaled_kernel",
        f"the kernel is scaled by {gain}",
    )


@pytest.mark.parametrize("gain", [1.0005, 0.5, 2, -1])
def test_a_gain_is_printed_with_the_digits_that_it_needs(gain):
    output = run_with_bug(postprocess=lambda values: gain * values)
    assert run_compare(output, X, BLOCK, "float32")["cause"] == f"the kernel is scaled by {gain}"


def test_a_zeroed_layer_is_named_even_if_another_kernel_also_gives_zeros():
    """On one row of pixels, layer 0's kernel, extended with zeros, could also give zeros."""
    block, _ = generate_random_block(np.random.default_rng(0), "bn")
    x = create_normal_array(2, 1, 3, block.shape.c0)
    last_index = block.shape.layer_count - 1
    output = run_block(x, block, CORRECT, {last_index: replace(CORRECT, postprocess=np.zeros_like)})
    assert run_compare(output, x, block, "float32")["mistake"] == "zero_outputs"


@pytest.mark.parametrize("gain", [0, 2])
def test_a_bug_in_the_last_sample_is_not_attributed_to_the_whole_layer(gain):
    x = create_normal_array(33, 8, 8, C0)
    output = run_block(x, BLOCK, CORRECT)
    output[32][LAST_LAYER] *= gain
    report = run_compare(output, x, BLOCK, "float32")
    assert (report["where"]["samples"], report["cause"]) == ([32], None)


def test_a_passing_sample_refutes_a_cause_even_within_its_bounds():
    """A gain of 1.00002 keeps any sample within float32's bounds, but far above its rounding."""
    x = create_normal_array(41, 8, 8, C0)
    output = run_with_bug(x, postprocess=lambda values: np.float32(1.00002) * values)
    assert diagnose_last_layer(output, [True] * 41).code == "scaled_kernel"
    output[0] = run_block(x[:1], BLOCK, CORRECT)[0]
    assert diagnose_last_layer(output, [False] + [True] * 40) is None


def test_a_cause_that_does_not_affect_the_passing_samples_is_named():
    x = X.copy()
    x[0] *= 0.01
    output = run_with_bug(x, activate=lambda values: np.clip(values, 0, 1))
    report = run_compare(output, x, BLOCK, "float32")
    assert (report["where"]["samples"], report["mistake"]) == ([1], "clamped_relu")


def test_a_layer_is_explained_although_an_earlier_layer_produced_nan():
    def set_one_nan(values):
        values[0, 3, 3, 0] = np.nan
        return values

    flipped_kernel = BLOCK.layers[1][0].kernel[::-1, ::-1]
    layer_overrides = {
        0: replace(CORRECT, postprocess=set_one_nan),
        1: replace(CORRECT, kernels=(flipped_kernel,)),
    }
    report = run_compare(run_block(X, BLOCK, CORRECT, layer_overrides), X, BLOCK, "float32")
    causes = {entry["layer"]: entry["mistake"] for entry in report["mismatches"]}
    assert causes == {0: None, 1: "flipped_kernel"}


def test_a_bias_is_not_attributed_to_the_weights_of_a_constant_input():
    x = X.copy()
    x[..., 2] = 1
    output = run_with_bug(x, postprocess=lambda values: values + np.array([0.5, -0.2, 0.1, 0.3]))
    assert run_compare(output, x, BLOCK, "float32")["mistake"] == "added_bias"


@pytest.mark.parametrize(("constant_channels", "weight_count"), [([1], 1), ([1, 2], 0)])
def test_a_bottleneck_weight_is_named_unless_two_inputs_are_constant(
    constant_channels, weight_count
):
    block, x = generate_random_block(np.random.default_rng(0), "bottleneck")
    (first_kernel, first_norm), (second_kernel, second_norm) = block.layers[1]
    first_norm.weight[:] = np.sqrt(first_norm.running_var)
    first_norm.weight[constant_channels] = 0
    first_norm.bias[constant_channels] = 0.5
    second_norm.weight[0] = second_norm.bias[0] = 1
    applied_kernel = first_kernel.copy()
    applied_kernel[0, 0, 1, 0] += 0.05
    output = run_with_bug(x, block, kernels=(applied_kernel, second_kernel))
    report = run_compare(output, x, block, "float32")
    assert report["first_bad_layer"] == 1
    assert len(report["weights"] or []) == weight_count


def test_an_inactive_channel_is_not_reported_as_ignored():
    x = X.copy()
    x[..., -1] = -1
    kernel = BLOCK.layers[1][0].kernel.copy()
    kernel[:, :, : C0 - 1] = 0
    report = run_compare(run_with_bug(x, kernels=(kernel,)), x, BLOCK, "float32")
    assert report["cause"] == "input channels 0–4 are ignored"


def swap_two_taps(kernel):
    kernel[[0, 2], [0, 1]] = kernel[[2, 0], [1, 0]]
    return kernel


def scale_entries(index, factor):
    def scale_kernel(kernel):
        kernel[index] *= factor
        return kernel

    return scale_kernel


@pytest.mark.parametrize(
    ("change_kernel", "code", "phrase"),
    [
        (scale_entries(np.s_[:, :, 3], 0.7), "scaled_inputs", "input channel 3 is scaled by 0.7"),
        (scale_entries(np.s_[0, 1], 2), "repeated_taps", "tap [0, 1] is counted more than once"),
        (swap_two_taps, "reordered_taps", "2 of the taps are misplaced"),
        (lambda kernel: kernel[::-1], "flipped_kernel", "flipped top to bottom"),
    ],
)
def test_a_changed_kernel_is_described(change_kernel, code, phrase):
    kernel = change_kernel(BLOCK.layers[1][0].kernel.copy())
    report = run_compare(run_with_bug(kernels=(kernel,)), X, BLOCK, "float32")
    assert report["mistake"] == code
    assert phrase in report["cause"]


def test_a_padding_constant_is_measured():
    output = run_with_bug(pad=lambda x, pad_widths: np.pad(x, pad_widths, constant_values=0.25))
    report = run_compare(output, X, BLOCK, "float32")
    assert report["cause"] == "the padding is 0.25, but it must be zero"


def test_an_image_larger_than_the_crop_is_explained():
    x = create_normal_array(1, 150, 130, C0)
    kernel = BLOCK.layers[1][0].kernel.swapaxes(0, 1)
    report = run_compare(run_with_bug(x, kernels=(kernel,)), x, BLOCK, "float32")
    assert report["mistake"] == "transposed_kernel"


@pytest.mark.parametrize("thread_count", [1, 2])
def test_the_search_uses_at_most_the_given_threads(monkeypatch, thread_count):
    conv2d = hypothesis.conv2d
    inner_thread_counts = {}

    def record_conv2d(*arguments, thread_count):
        if threading.get_ident() not in inner_thread_counts:
            pools = [pool for pool in threadpool_info() if "numpy" in pool["filepath"]]
            blas_thread_counts = [pool["num_threads"] for pool in pools]
            inner_thread_counts[threading.get_ident()] = max(thread_count, *blas_thread_counts, 1)
        return conv2d(*arguments, thread_count=thread_count)

    monkeypatch.setattr(hypothesis, "conv2d", record_conv2d)
    cause = diagnose_last_layer(run_with_bug(activate=np.asarray), [True, True], thread_count)
    assert cause.code == "missing_relu"
    assert len(inner_thread_counts) <= thread_count
    assert set(inner_thread_counts.values()) == {1}

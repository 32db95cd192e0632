"""What each criterion accepts and rejects, and which values it counts as checked."""

import numpy as np
import pytest

from benchmarks.implementations import LayerImplementation, run_block
from densenet_cli import DenseBlock
from densenet_cli.model.block_weights import build_plain_block
from densenet_cli.reference.block import compute_dense_block
from tests.verification.blocks import (
    COMMAND_LINE,
    END_TO_END,
    EXPECTED,
    KERNELS,
    LAYERWISE,
    NO_KERNELS,
    X,
    replace_values,
    run_compare,
)

BLOCK = build_plain_block(KERNELS)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f2", 4e-3), ("f4", 2e-5), ("f8", 1e-12)])
@pytest.mark.parametrize(("error_ratio", "code"), [(0.9, 0), (1.1, 1)])
def test_coarser_dtype_sets_the_tolerance(densenet, dtype, tolerance, error_ratio, code):
    neighbor = 9
    actual = replace_values((0, 4, 5, 7), neighbor).astype(dtype)
    expected = actual.astype(float)
    expected[0, 4, 4, 7] += error_ratio * tolerance * neighbor
    run_compare(densenet, actual, END_TO_END, expected, code)


@pytest.mark.parametrize("region", [np.s_[..., 12:15], np.s_[2]])
@pytest.mark.parametrize("scale", [1e-9, 1e-30])
def test_small_layer_or_sample_has_its_own_scale(densenet, region, scale):
    expected = replace_values(region, EXPECTED[region] * scale)
    actual = expected.copy()
    actual[2, ..., 12:15] *= 1.01
    assert run_compare(densenet, actual, END_TO_END, expected)["first_bad_layer"] == 2


def test_layer_of_few_values_takes_the_sample_scale_and_is_not_counted_as_checked(densenet):
    expected = replace_values(np.s_[..., 6:9], 1e-9, EXPECTED[:, :2, :2])
    report = run_compare(
        densenet, replace_values((..., 7), 1e-7, expected), END_TO_END, expected, 0
    )
    assert [row["checked_values"] for row in report["layers"]] == [72, 0, 36, 36, 36, 36]


@pytest.mark.parametrize("flags", ["", NO_KERNELS, END_TO_END])
@pytest.mark.parametrize("region", [np.s_[..., 9], np.s_[1, 0, 0, 9:12]])
def test_large_channel_or_spike_hides_no_other_error(densenet, flags, region):
    expected = replace_values(region, EXPECTED[region] * 1e6)
    run_compare(densenet, expected * np.float32(1 + 1e-6), "", expected, 0)
    actual = expected.copy()
    actual[1, 8, 8, 10] += 1e-3
    report = run_compare(densenet, actual, flags, expected)
    assert report["where"] == {"samples": [1], "rows": [8], "columns": [8], "channels": [10]}


def test_integers_must_be_equal_end_to_end(densenet):
    expected = np.rint(EXPECTED * 1e6)
    actual = expected.copy()
    actual[2, 0, 0, 20] += 0.5
    run_compare(densenet, actual, END_TO_END, expected, 0)
    actual[2, 0, 0, 20] += 0.5
    assert run_compare(densenet, actual, END_TO_END, expected)["first_bad_layer"] == 4


def test_integers_must_be_equal_if_the_precision_holds_their_sums(densenet):
    kernels = [np.sign(kernel) for kernel in KERNELS[:2]]
    expected = compute_dense_block(np.rint(X * 100), build_plain_block(kernels), "f4")
    actual = expected.copy()
    actual[2, 5, 5, 10] += 1
    assert run_compare(densenet, actual, LAYERWISE, expected, kernels=kernels)["bad_values"] == 1
    run_compare(densenet, actual, f"{LAYERWISE} --precision float16", expected, 0, kernels)


@pytest.mark.parametrize("flags", [LAYERWISE, NO_KERNELS])
def test_equal_small_integers_count_as_checked(densenet, flags):
    x = np.ones((1, 1, 1, 6), "f4")
    kernels = [replace_values((1, 1, 0), 1, np.zeros_like(KERNELS[0]))]
    output = DenseBlock(kernels)(x)
    assert run_compare(densenet, output, flags, output, 0, kernels)["checked_values"] == 9


@pytest.mark.parametrize("flags", [NO_KERNELS, f"{NO_KERNELS} --rtol 0.1"])
@pytest.mark.parametrize(
    ("actual", "expected", "code"),
    [
        (np.nan, np.nan, 0),
        (np.inf, np.inf, 0),
        (np.nan, 1, 1),
        (1, np.nan, 1),
        (np.inf, -np.inf, 1),
        (1e38, np.inf, 1),
    ],
)
def test_nan_and_infinity_match_only_themselves(densenet, flags, actual, expected, code):
    index = (0, 0, 0, 6)
    report = run_compare(
        densenet, replace_values(index, actual), flags, replace_values(index, expected), code
    )
    assert report["first_bad_layer"] == (0 if code else None)
    assert report["checked_values"] == EXPECTED.size - (0 if code else 1)


@pytest.mark.parametrize(
    ("flags", "code"), [("--rtol 0.02", 0), ("--rtol 0.005", 1), ("--atol 0.5", 0), ("--atol 0", 1)]
)
def test_isclose(densenet, flags, code):
    assert run_compare(densenet, EXPECTED * 1.01, flags, code=code)["fits"] is None


def test_tolerance_as_large_as_the_values_checks_nothing(densenet):
    assert run_compare(densenet, EXPECTED * 0, "--atol 100", code=0)["checked_values"] == 0


@pytest.mark.parametrize(
    ("precision", "finest"), [("float16", "float16"), ("tf32", "float16"), ("bfloat16", "bfloat16")]
)
@pytest.mark.parametrize("flags", [LAYERWISE, NO_KERNELS])
def test_coarser_precision_is_suggested_but_never_assumed(densenet, flags, precision, finest):
    actual = run_block(X, BLOCK, LayerImplementation(precision))
    report = run_compare(densenet, actual, flags)
    assert (report["precision"], report["fits"], report["mistake"]) == ("float32", finest, None)
    assert f"add --precision {finest}" in densenet(f"{COMMAND_LINE} {flags}").out
    report = run_compare(densenet, actual, f"{flags} --precision {precision}", code=0)
    assert report["precision"] == precision


@pytest.mark.parametrize("flags", [LAYERWISE, NO_KERNELS])
def test_no_precision_is_suggested_for_a_large_error(densenet, flags):
    assert run_compare(densenet, EXPECTED + 1, flags)["fits"] is None


def test_values_beyond_the_float16_range_suggest_tf32(densenet):
    actual = run_block(X * 1e5, BLOCK, LayerImplementation("tf32"))
    assert run_compare(densenet, actual, expected=X * 1e5)["fits"] == "tf32"


def test_input_channels_may_differ_by_one_rounding(densenet):
    index = (1, 2, 3, 4)
    run_compare(densenet, replace_values(index, np.nextafter(X[index], 9)), code=0)
    report = run_compare(densenet, replace_values(index, X[index] * (1 + 5e-7)))
    assert (report["first_bad_layer"], report["bad_values"]) == (-1, 1)


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30, 1e-30])
def test_extreme_inputs_pass_and_hide_no_other_error(densenet, value):
    x = X * np.float32(value) if value < 1 else replace_values((0, 0, 0, 0), value, X)
    output = DenseBlock(KERNELS)(x)
    run_compare(densenet, output, expected=x, code=0)
    output[0, 9, 9, 7] *= 1.01
    assert run_compare(densenet, output, expected=x)["first_bad_layer"] == 0


def test_nan_that_spreads_from_the_input_is_not_counted_as_checked(densenet):
    x = replace_values((0, 1, 1, 0), np.nan, X[:1, :3, :3])
    report = run_compare(densenet, DenseBlock(KERNELS)(x), expected=x, code=0)
    assert [row["status"] for row in report["layers"]] == ["ok"] + ["unchecked"] * 5
    text = densenet.ok(f"{COMMAND_LINE} {LAYERWISE}")
    assert "Match, but only 53 of 189 values could be checked." in text


@pytest.mark.parametrize(("scale", "layer_index"), [(60_000, 0), (100_000, -1)])
def test_overflow_is_a_mismatch_with_that_cause(densenet, scale, layer_index):
    x = np.minimum(np.abs(X), 1) * scale
    actual = run_block(x, BLOCK, LayerImplementation("float16")).astype("f2")
    report = run_compare(densenet, actual, expected=x)
    assert (report["first_bad_layer"], report["mistake"]) == (layer_index, "overflow")
    assert "float16 overflows" in report["cause"]


def test_overflow_is_a_mismatch_even_if_the_expected_file_has_it(densenet):
    x = (np.minimum(np.abs(X), 1) * 60_000).astype("f2")
    output = run_block(x, BLOCK, LayerImplementation("float16")).astype("f2")
    assert run_compare(densenet, output, expected=output)["mistake"] == "overflow"


def test_infinity_in_place_of_a_small_value_is_not_overflow(densenet):
    actual = replace_values((0, 0, 0, 20), np.inf).astype("f2")
    assert run_compare(densenet, actual)["mistake"] is None

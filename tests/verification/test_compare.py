"""`densenet compare` on files: layouts, shapes, causes and the report."""

import csv
import io

import numpy as np
import pytest

from densenet_cli import DenseBlock
from tests.support import create_normal_array
from tests.verification.blocks import (
    COMMAND_LINE,
    END_TO_END,
    EXPECTED,
    KERNELS,
    LAYERWISE,
    NO_KERNELS,
    X,
    compute_output,
    replace_values,
    run_compare,
)


@pytest.mark.parametrize(
    "bug",
    ["flipped_kernel", "transposed_kernel", "missing_relu", "rectified_output", "border_only"],
)
@pytest.mark.parametrize("layer_index", [0, 3])
def test_cause_is_found_in_either_file(densenet, bug, layer_index):
    wrong = compute_output({layer_index: bug})
    for report in run_compare(densenet, wrong), run_compare(densenet, EXPECTED, END_TO_END, wrong):
        assert (report["first_bad_layer"], report["mistake"]) == (layer_index, bug)


def test_wrong_concatenation_order_is_found_without_kernels(densenet):
    actual = compute_output(dict.fromkeys(range(5), "new_channels_first"))
    report = run_compare(densenet, actual, NO_KERNELS)
    assert (report["first_bad_layer"], report["mistake"]) == (-1, "new_channels_first")


@pytest.mark.parametrize("fraction", [1, 0.01, 0.002])
def test_noise_has_no_cause(densenet, fraction):
    for seed in range(2):
        mask = np.random.RandomState(seed).rand(*EXPECTED.shape) < fraction
        mask[..., :9] = False
        report = run_compare(
            densenet, EXPECTED + mask * create_normal_array(*mask.shape, seed=seed)
        )
        assert {mismatch["mistake"] for mismatch in report["mismatches"]} == {None}


def test_status_separates_wrong_layers_from_inherited_errors(densenet):
    actual = replace_values((..., 16), 1, compute_output({1: "flipped_kernel"}))
    statuses = [row["status"] for row in run_compare(densenet, actual)["layers"]]
    assert statuses == ["ok", "ok", "wrong", "inherited", "wrong", "wrong"]


def test_every_wrong_layer_has_its_own_location_and_cause(densenet):
    actual = compute_output({0: "flipped_kernel", 1: "missing_relu", 3: "missing_relu"})
    actual[:, :, -1, 18:] = 0
    report = run_compare(densenet, actual)
    causes = [(mismatch["layer"], mismatch["mistake"]) for mismatch in report["mismatches"]]
    assert causes == [(0, "flipped_kernel"), (1, "missing_relu"), (3, "missing_relu"), (4, None)]
    assert report["mismatches"][-1]["where"]["columns"] == [9]
    assert report["mistake"] == "flipped_kernel"
    text = densenet(f"{COMMAND_LINE} {LAYERWISE}").out
    assert "Also different in layers 1 and 3:" in text
    assert "Also different in layer 4: 90 wrong values.\nWhere: column 9 is zero" in text


def test_end_to_end_explains_only_the_first_layer_because_errors_propagate(densenet):
    report = run_compare(densenet, compute_output({1: "flipped_kernel"}), END_TO_END)
    assert [mismatch["layer"] for mismatch in report["mismatches"]] == [1]


def test_error_metrics(densenet):
    expected = replace_values((1, 2, 3, 10), 3)
    actual = replace_values((1, 2, 3, 10), 3.5)
    report = run_compare(densenet, actual, END_TO_END, expected)
    assert report["worst"] == {"index": [1, 2, 3, 10], "actual": 3.5, "expected": 3}
    row = report["layers"][2]
    errors = [row["max_abs_error"], row["max_rel_error"], row["max_ulp_error"]]
    assert errors == pytest.approx([0.5, 1 / 6, 2**21])
    a, e = (array[..., 9:12].astype(float).ravel() for array in (actual, expected))
    assert 1 - row["cosine"] == pytest.approx(1 - a @ e / np.sqrt((a @ a) * (e @ e)), rel=1e-3)


def test_without_a_block_each_channel_counts_as_a_layer(densenet):
    assert run_compare(densenet, replace_values((0, 0, 0, 13), 9), "")["first_bad_layer"] == 13
    logits = create_normal_array(4, 30)
    report = run_compare(densenet, replace_values((2, 25), 9, logits), "", logits)
    assert report["worst"]["index"] == [2, 25]


def test_nchw_index_follows_the_file(densenet):
    nchw = EXPECTED.transpose(0, 3, 1, 2)
    actual = replace_values((1, 13, 2, 3), 9, nchw)
    report = run_compare(densenet, actual, f"{NO_KERNELS} --layout nchw", nchw)
    assert (report["first_bad_layer"], report["worst"]["index"]) == (2, [1, 13, 2, 3])
    assert "--layout nchw" in densenet.error(f"{COMMAND_LINE} {NO_KERNELS}")


def test_one_image_equals_a_batch_of_one_but_other_shapes_differ(densenet):
    assert run_compare(densenet, EXPECTED[0], expected=EXPECTED[:1], code=0)["match"]
    assert run_compare(densenet, EXPECTED[..., :18])["first_bad_layer"] is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--isolate", "--kernels"),
        ("--rtol 0.1 --precision tf32", "--precision tf32"),
        ("--atol -1", "--atol is -1"),
        (f"{LAYERWISE} --layers 2 --layer 1", "--layers 2 and --layer 1"),
        (f"{LAYERWISE} --layer 5", "only 5 layers"),
    ],
)
def test_conflicting_flags_are_named(densenet, flags, message):
    run_compare(densenet, EXPECTED, code=0)
    assert message in densenet.error(f"{COMMAND_LINE} {flags}")


def test_signaling_nan_is_a_mismatch_without_a_warning(densenet):
    actual = EXPECTED.copy()
    actual.view("u4")[0, 1, 1, 9] = 0x7FA00000
    assert run_compare(densenet, actual)["first_bad_layer"] == 1


@pytest.mark.parametrize("flags", [LAYERWISE, END_TO_END, f"{LAYERWISE} --atol 1e-4"])
def test_input_replaces_the_expected_output(densenet, flags):
    assert run_compare(densenet, EXPECTED, flags, X, 0)["layers"][-1]["max_abs_error"] < 1e-6
    wrong = compute_output({2: "flipped_kernel"})
    assert run_compare(densenet, wrong, flags, X)["mistake"] == "flipped_kernel"
    assert run_compare(densenet, EXPECTED, flags, -X)["first_bad_layer"] == -1
    for truncated in (X, EXPECTED[..., :18]):
        assert run_compare(densenet, truncated, flags, X)["expected_shape"] == [3, 10, 10, 21]


@pytest.mark.parametrize("actual", [EXPECTED, compute_output({3: "flipped_kernel"})])
def test_expected_output_from_other_kernels_is_an_error(densenet, actual):
    np.savez("k.npz", *KERNELS)
    np.save("actual.npy", actual)
    np.save("expected.npy", compute_output({3: "flipped_kernel"}))
    message = densenet.error(f"{COMMAND_LINE} {LAYERWISE}")
    assert "expected.npy: was not produced by the kernels in k.npz: its layer 3" in message


@pytest.mark.parametrize(
    ("index", "value", "location"),
    [
        (np.s_[:, :, [3, 4, 7, 8], 9:12], 50, "columns 3, 4, 7 and 8 only"),
        (np.s_[..., 10:12], 0, "channels 10 and 11 are all zero"),
        (np.s_[1:, ..., 9:12], 50, "samples 1 and 2 only"),
        (np.s_[:, -1, :, 9:12], np.nan, "row 9 is NaN (the last row)"),
        (np.s_[:, 2:6, :, 9:12], np.inf, "rows 2–5 are all infinite"),
        (np.s_[2, 3, 4, 9], 50, "sample 2, row 3, column 4, channel 9 only"),
        (np.s_[..., 9:12], 50, "all over the layer"),
    ],
)
def test_location(densenet, index, value, location):
    report = run_compare(
        densenet, replace_values(index, value)[..., :12], f"{LAYERWISE} --layers 2"
    )
    assert report["location"] == location
    assert report["bad_values"] == pytest.approx(EXPECTED[index].size, rel=0.01)
    assert report["mistake"] in (None, "zero_outputs")
    assert f"Where: {location}." in densenet(f"{COMMAND_LINE} {LAYERWISE} --layers 2").out


@pytest.mark.parametrize(
    ("layout", "feature_axes", "kernel_axes"),
    [("nhwc", range(4), range(4)), ("nchw", (0, 3, 1, 2), (3, 2, 0, 1))],
)
def test_wrong_weight_is_indexed_as_in_the_kernel_file(densenet, layout, feature_axes, kernel_axes):
    hwio_index = (2, 0, 11, 1)
    weight = KERNELS[3][hwio_index]
    applied = [*KERNELS[:3], replace_values(hwio_index, 0, KERNELS[3]), KERNELS[4]]
    report = run_compare(
        densenet,
        DenseBlock(applied)(X).transpose(feature_axes),
        f"{LAYERWISE} --layout {layout}",
        X.transpose(feature_axes),
        kernels=[kernel.transpose(kernel_axes) for kernel in KERNELS],
    )
    index = [hwio_index[axis] for axis in kernel_axes]
    assert report["weights"] == [{"index": index, "expected": weight, "acts_as": 0}]
    assert f"kernel{index} were 0, not {weight:.3g}" in report["cause"]


@pytest.mark.parametrize("x", [np.abs(X[:1, :2, :2]), X[..., [0, 1, 2, 2, 4, 5]]])
def test_no_weight_is_named_for_few_pixels_or_duplicate_channels(densenet, x):
    applied = [replace_values((1, 1, 2, 1), 0, KERNELS[0]), *KERNELS[1:]]
    assert run_compare(densenet, DenseBlock(applied)(x), expected=x)["weights"] is None


def test_match_reports_the_checked_values_in_each_format(densenet):
    report = run_compare(densenet, DenseBlock(KERNELS)(X), code=0)
    assert (report["checked_values"], report["total_values"]) == (6300, 6300)
    title, header, _, *rows, summary = densenet.ok(f"{COMMAND_LINE} {LAYERWISE}").splitlines()
    assert title == "Comparison" and "error ÷ bound" in header and "checked" in header
    assert len(rows) == 6 and all("100%" in row for row in rows)
    assert summary == "Match. 6,300 values checked, within float32's rounding."
    csv_rows = csv.DictReader(io.StringIO(densenet.ok(f"{COMMAND_LINE} {LAYERWISE} --csv")))
    assert [int(row["checked_values"]) for row in csv_rows] == [1800] + [900] * 5


def test_empty_batch_matches(densenet):
    report = run_compare(densenet, EXPECTED[:0], expected=EXPECTED[:0], code=0)
    assert (report["checked_values"], report["layers"]) == (0, [])

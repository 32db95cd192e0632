"""A scalar beside the kernels is accepted only if ignoring it cannot change the output."""

import numpy as np
import pytest

GENERATE = "generate --c0 3 --k 2 --layers 2 --size 4 -o g"


def save_kernels_with(densenet, flags, scalars):
    densenet.ok(f"{GENERATE} {flags}")
    np.savez("k.npz", **np.load("g/kernels.npz"), **scalars)


@pytest.mark.parametrize(
    ("flags", "key", "value"),
    [
        ("--dtype int8", "layer0.conv1.zero_point", np.int32(-11)),
        ("--dtype int8", "inputZeroPoint", 128),
        ("--dtype int8", "layer1.conv1.clamp_max", 6),
        ("--dtype int8", "layer7.conv3.alpha", 0.5),
        ("--dtype int8", "output_activation_min", 0),
        ("", "clip_max", 6.0),
        ("", "zero_point", 3),
        ("", "weight_scale", 0.02),
        ("", "bias", 0.5),
        ("", "use_bias", True),
        ("", "stride", 2),
        ("", "dilation_rate", 2),
        ("", "groups", 3),
        ("", "padding", 0),
        ("", "padding", "valid"),
        ("", "activation", "gelu"),
        ("", "negative_slope", 0.1),
        ("--bn", "layer1.norm1.eps", 1e-3),
    ],
)
def test_a_parameter_that_would_be_ignored_is_refused(densenet, flags, key, value):
    save_kernels_with(densenet, flags, {key: value})
    for command_line in ("run g k.npz", "compare g/expected.npy g --kernels k.npz"):
        message = densenet.error(command_line)
        assert f"k.npz: {key} is " in message and "would be ignored" in message


@pytest.mark.parametrize("value", [-11, np.int32(-11)])
def test_a_parameter_in_a_pickled_dict_is_refused(densenet, value):
    save_kernels_with(densenet, "--dtype int8", {"quantization": {"zero_point": value}})
    assert "quantization.zero_point is -11" in densenet.error("run g k.npz")


def test_a_number_in_the_namespace_of_a_plain_kernel_is_refused(densenet):
    densenet.ok(GENERATE)
    first_kernel, second_kernel = np.load("g/kernels.npz").values()
    np.savez("k.npz", **{"a.weight": first_kernel, "b.weight": second_kernel, "b.alpha": 0.1})
    assert "b.alpha is 0.1" in densenet.error("run g k.npz")


@pytest.mark.parametrize(
    ("flags", "scalars"),
    [
        ("", {"stride": 1, "padding": 1, "groups": 1, "use_bias": False, "bias": None}),
        ("", {"padding": "SAME", "activation": b"ReLU", "eps": 1e-3, "lr": 0.1, "seed": 7}),
        ("", {"group": "baseline", "scale": "log", "created": np.datetime64("2020-01-01")}),
        ("--dtype int8", {"layer0.conv1.zero_point": 0, "layer0.note": "calibrated"}),
        ("--dtype int8", {"activation_min": -128, "activation_max": 127}),
        ("", {"config": {"stride": np.int64(1), "lr": 0.1, "date": np.datetime64("2020-01-01")}}),
        ("--bn", {"layer0.norm1.num_batches_tracked": 900, "layer0.norm1.eps": np.float32(1e-5)}),
    ],
)
def test_notes_and_matching_parameters_are_accepted(densenet, flags, scalars):
    save_kernels_with(densenet, flags, scalars)
    densenet.ok("run g k.npz -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), np.load("g/expected.npy"), strict=True)


def test_a_zero_point_beside_the_input_is_refused(densenet):
    densenet.ok(f"{GENERATE} --dtype int8")
    np.savez("x.npz", **np.load("g/input.npz"), zero_point=[-11])
    assert "x.npz: zero_point is -11" in densenet.error("run x.npz g/kernels.npz")

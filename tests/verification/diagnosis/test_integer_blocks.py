"""Causes in blocks of small integers, whose sums are the same in any accumulator."""

import numpy as np
import pytest


def compare_with_bug(densenet, dtype_name, inject_bug):
    """Return the report on an output whose new channels `inject_bug` has modified in place."""
    flags = f"--c0 19 --k 6 --layers 1 --size 9x13 --batch 2 --integers --dtype {dtype_name}"
    densenet.ok(f"generate {flags} -o golden")
    densenet.ok("run golden --dtype float32 -o actual.npy")
    output = np.load("actual.npy")
    inject_bug(output[..., 19:])
    np.save("actual.npy", output)
    return densenet.json("compare actual.npy golden", code=1)


@pytest.mark.parametrize("dtype_name", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "index",
    [np.s_[:, :, -1], np.s_[1, 4, 5], np.s_[:, :, -1, 0]],
    ids=["column", "pixel", "column of one channel"],
)
def test_local_bug_is_not_attributed_to_the_accumulator(densenet, dtype_name, index):
    report = compare_with_bug(densenet, dtype_name, lambda values: values[index].fill(0))
    assert report["cause"] is None


@pytest.mark.parametrize("channels", [np.s_[:], np.s_[2:3]], ids=["all channels", "one channel"])
def test_clamped_output_is_not_attributed_to_a_small_gain(densenet, channels):
    def clamp_output(values):
        values[..., channels] = values[..., channels].clip(-1, 1)

    assert compare_with_bug(densenet, "bfloat16", clamp_output)["cause"] is None

"""The hints at why an actual file has an unexpected shape."""

import numpy as np
import pytest

from tests.verification.blocks import EXPECTED, KERNELS, X, run_compare

CHANNELS_FIRST = EXPECTED.transpose(0, 3, 1, 2)
FIRST_LAYER = EXPECTED[..., X.shape[3] : X.shape[3] + KERNELS[0].shape[3]]


@pytest.mark.parametrize(
    ("actual", "expected_hint"),
    [
        (EXPECTED[..., :9], "the file has only 1 of the 5 layers: add --layers 1"),
        (EXPECTED[:2], "the file's batch size is 2, not 3"),
        (CHANNELS_FIRST, "add --layout nchw"),
        (FIRST_LAYER, "add --layer with"),
    ],
)
def test_hint_names_the_likely_reason(densenet, actual, expected_hint):
    assert expected_hint in run_compare(densenet, actual)["hint"]


@pytest.mark.parametrize(
    ("actual", "expected_ending"),
    [(CHANNELS_FIRST, "NCHW: transpose it."), (FIRST_LAYER, "one layer's new channels.")],
)
def test_run_suggests_no_flag_that_only_compare_has(densenet, actual, expected_ending):
    np.save("input.npy", X)
    np.savez("kernels.npz", *KERNELS)
    np.save("actual.npy", actual)
    output = densenet("run input.npy kernels.npz --expect actual.npy").out
    assert output.rstrip().endswith(expected_ending)

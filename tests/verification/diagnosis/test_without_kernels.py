"""The causes that `densenet compare` names from two output files alone."""

import numpy as np
import pytest

from benchmarks.implementations import LayerImplementation, run_block
from densenet_cli.model.block_weights import build_plain_block
from tests.support import create_kernels, create_normal_array

C0 = 6
K = 3
BLOCK = build_plain_block(create_kernels(C0, K, 2))
X = create_normal_array(2, 16, 14, C0)
CORRECT_OUTPUT = run_block(X, BLOCK, LayerImplementation())


def run_with_bug(**changes):
    return run_block(X, BLOCK, LayerImplementation(**changes))


@pytest.fixture
def find_cause_code(densenet):
    def run_compare(actual, expected):
        np.save("actual.npy", actual)
        np.save("expected.npy", expected)
        line = f"compare actual.npy expected.npy --c0 {C0} --k {K}"
        return densenet.json(line, code=1)["mistake"]

    return run_compare


@pytest.mark.parametrize(
    ("output", "code"),
    [
        (np.roll(CORRECT_OUTPUT, -C0, axis=3), "new_channels_first"),
        (CORRECT_OUTPUT.transpose(0, 3, 1, 2).reshape(CORRECT_OUTPUT.shape), "other_layout"),
        (CORRECT_OUTPUT.swapaxes(1, 2).reshape(CORRECT_OUTPUT.shape), "other_layout"),
        (run_with_bug(postprocess=lambda values: np.maximum(values, 0)), "rectified_output"),
        (run_with_bug(pad=lambda x, pad_widths: np.pad(x, pad_widths, "edge")), "border_only"),
        (run_with_bug(activate=np.asarray), None),
    ],
)
def test_the_cause_is_found_in_either_file(find_cause_code, output, code):
    assert find_cause_code(output, CORRECT_OUTPUT) == code
    assert find_cause_code(CORRECT_OUTPUT, output) == code


def test_a_border_of_zeros_is_not_attributed_to_the_padding(find_cause_code):
    output = CORRECT_OUTPUT.copy()
    output[:, [0, -1], :, C0:] = 0
    assert find_cause_code(output, CORRECT_OUTPUT) is None

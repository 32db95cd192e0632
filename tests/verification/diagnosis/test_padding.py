"""The causes that `densenet compare` names for missing bounds checks."""

from itertools import product

import numpy as np
import pytest

from benchmarks.implementations import LayerImplementation, run_block
from benchmarks.verdict import run_compare
from densenet_cli.model.block_weights import build_plain_block
from tests.support import create_kernels, create_normal_array

# `run_compare` writes its files into the fixture's temporary directory.
pytestmark = pytest.mark.usefixtures("densenet")

BATCH_SIZE = 3
HEIGHT = 5
WIDTH = 7
BLOCK = build_plain_block(create_kernels(6, 4, 1))
X = create_normal_array(BATCH_SIZE, HEIGHT, WIDTH, 6)


@pytest.mark.parametrize(
    ("is_in_bounds", "expected_text"),
    [
        (lambda row, column: True, "next row"),
        (lambda row, column: 0 <= row * WIDTH + column < HEIGHT * WIDTH, "next row"),
        (lambda row, column: 0 <= row < HEIGHT, "next row"),
        (lambda row, column: 0 <= column < WIDTH, "adjacent samples"),
    ],
    ids=["no check", "pixel index", "row only", "column only"],
)
def test_incomplete_bounds_check_is_named(is_in_bounds, expected_text):
    def pad_from_memory(x, pad_widths):
        pixels = x.reshape(-1, x.shape[3])
        padded = np.pad(x, pad_widths)
        positions = product(range(BATCH_SIZE), range(-1, HEIGHT + 1), range(-1, WIDTH + 1))
        for sample_index, row, column in positions:
            offset = (sample_index * HEIGHT + row) * WIDTH + column
            if is_in_bounds(row, column) and 0 <= offset < len(pixels):
                padded[sample_index, row + 1, column + 1] = pixels[offset]
        return padded

    output = run_block(X, BLOCK, LayerImplementation(pad=pad_from_memory))
    report = run_compare(output, X, BLOCK, "float32")
    assert report["mistake"] == "border_only"
    assert expected_text in report["cause"]

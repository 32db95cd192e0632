from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from densenet_cli import DenseBlock, DenseNetError
from densenet_cli.backends.cpu.block import int8
from densenet_cli.model.block_weights import Requantization, build_plain_block
from densenet_cli.reference.int8 import compute_int8_block


def create_int8_block(kernel_size):
    random = np.random.RandomState(0)
    kernels = [random.randint(-128, 128, (*kernel_size, c, 3), np.int8) for c in (5, 8)]
    requantization = Requantization(np.array([1, 3, 5], np.int32), np.array([10, 10, 8], np.int32))
    return replace(build_plain_block(kernels), requantization=(requantization,) * 2)


@pytest.mark.parametrize("kernel_size", [(3, 3), (1, 1), (2, 5)])
@pytest.mark.parametrize("chunk_values", [1, 1 << 18])
def test_output_equals_reference(kernel_size, chunk_values):
    block = create_int8_block(kernel_size)
    x = np.random.RandomState(1).randint(-128, 128, (3, 6, 7, 5), np.int8)
    with mock.patch.object(int8, "INT8_CHUNK_VALUES", chunk_values):
        actual = DenseBlock(block, threads=2)(x)
    np.testing.assert_array_equal(actual, compute_int8_block(x, block), strict=True)


@pytest.mark.parametrize("value", [0.5, 128, np.nan])
def test_input_outside_int8_is_refused(value):
    with pytest.raises(DenseNetError, match=f"the input contains {value}"):
        DenseBlock(create_int8_block((3, 3)))(np.full((1, 2, 2, 5), value))

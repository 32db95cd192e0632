import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from densenet_cli import DenseBlock
from densenet_cli.model.block_weights import build_plain_block
from densenet_cli.reference.block import compute_dense_block
from tests.support import NETWORKS, create_kernels, create_normal_array, create_parameters

SIDES = st.integers(1, 7)


@settings(max_examples=60)
@given(
    shape=st.tuples(st.integers(0, 3), SIDES, SIDES),
    kernel_size=st.tuples(SIDES, SIDES),
    dtype=st.sampled_from(["f4", "f8"]),
)
def test_plain_block_gives_reference_bytes(shape, kernel_size, dtype):
    x = create_normal_array(*shape, 3, dtype=dtype)
    kernels = create_kernels(3, 2, 3, kernel_size, dtype)
    expected = compute_dense_block(x, build_plain_block(kernels), dtype)
    assert DenseBlock(kernels, exact=True)(x).tobytes() == expected.tobytes()


@pytest.mark.parametrize("name", ["plain", "bc"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_bn_block_gives_reference_bytes(name, dtype):
    block = create_parameters(NETWORKS[name]).network.get_block(0)
    x = create_normal_array(2, 5, 6, 6, dtype=dtype)
    expected = compute_dense_block(x, block, dtype)
    assert DenseBlock(block, exact=True)(x).tobytes() == expected.tobytes()


def test_identity_kernel_with_mostly_ambiguous_sums_is_exact():
    x = create_normal_array(1, 9, 9, 4)
    kernels = [np.eye(4, dtype=np.float32)[None, None]]
    assert DenseBlock(kernels, exact=True)(x)[..., 4:].tobytes() == np.maximum(x, 0).tobytes()


def test_thread_count_and_batch_size_change_no_byte():
    x = create_normal_array(3, 140, 140, 3)
    kernels = create_kernels(3, 12, 2)
    expected = DenseBlock(kernels, exact=True, threads=1)(x)
    parallel_block = DenseBlock(kernels, exact=True, threads=2)
    assert parallel_block(x).tobytes() == expected.tobytes()
    assert parallel_block(x[1:2]).tobytes() == expected[1].tobytes()


@pytest.mark.parametrize(("item_size", "bits"), [(4, 0x7FC00000), (8, 0x7FF8000000000000)])
def test_computed_nan_has_canonical_bit_pattern(item_size, bits):
    x = create_normal_array(1, 5, 5, 3, dtype=f"f{item_size}")
    x[0, 0, 0, 0] = -np.nan
    x[0, 4, 4] = np.inf
    features = DenseBlock(create_kernels(3, 2, 2), exact=True)(x)[..., 3:]
    assert set(features[np.isnan(features)].view(f"u{item_size}").tolist()) == {bits}

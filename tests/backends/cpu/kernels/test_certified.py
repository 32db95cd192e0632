from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from densenet_cli.backends.cpu.kernels import certified
from densenet_cli.backends.cpu.kernels.planes import Convolver, convert_to_planes, view_as_nhwc
from densenet_cli.common.arrays import cast_array, get_dtype
from densenet_cli.reference.block import convolve, round_to_dtype
from tests.support import create_normal_array

FLOAT32 = np.dtype(np.float32)
KERNEL_SIDES = st.sampled_from([1, 2, 3, 5, 8])
SPECIAL_VALUES = [0, 0, 0, -0.0, 1e-42, 1e-7, 3e38, np.inf, np.nan]


@np.errstate(all="ignore")
def assert_reference_bytes(x, kernel, dtype):
    """With no limit on the ambiguous sums, the result never comes from the reference itself."""
    planes = convert_to_planes(x)
    squared_norms = certified.compute_squared_norms(planes)
    error_factors = certified.compute_error_factors(kernel)
    with mock.patch.object(certified, "MAX_AMBIGUOUS_FRACTION", 1):
        actual = certified.convolve_certified(
            Convolver(), planes, squared_norms, kernel, error_factors, dtype
        )
    assert view_as_nhwc(actual).tobytes() == round_to_dtype(convolve(x, kernel), dtype).tobytes()


@settings(max_examples=80)
@given(
    dtype=st.sampled_from(["float32", "float16", "bfloat16"]).map(get_dtype),
    kernel_size=st.tuples(KERNEL_SIDES, KERNEL_SIDES),
    seed=st.integers(0, 1000),
    special_fraction=st.sampled_from([0, 0.01, 0.9]),
)
def test_special_values_give_reference_bytes(dtype, kernel_size, seed, special_fraction):
    random = np.random.RandomState(seed)
    x = np.abs(create_normal_array(2, 6, 5, 7, seed=seed))
    kernel = create_normal_array(*kernel_size, 7, 3, seed=seed + 1)
    special_values = SPECIAL_VALUES[: 4 + seed % 6]
    for values in (x, kernel):
        mask = random.random_sample(values.shape) < special_fraction
        values[mask] = np.sign(values[mask]) * random.choice(special_values, mask.sum())
    assert_reference_bytes(cast_array(x, dtype), cast_array(kernel, dtype), dtype)


def create_rounding_ties(dtype, kernel_size, seed):
    """Return an input and a kernel whose sums are halfway between 1 and its successor in `dtype`.

    Each sum also has tiny terms, which float64 keeps or loses depending on the order of summation.
    """
    random = np.random.RandomState(seed)
    kh, kw = kernel_size
    channel_count, k = 12, 6
    signs = random.choice([-1, 1], (k, kh * kw * channel_count))
    terms = signs * 2.0 ** random.randint(-57, -52, k)[:, None]
    terms[:, :4] = (1, np.finfo(dtype).eps / 2, 4, -4)
    kernel = np.stack([random.permutation(row) for row in terms], axis=1)
    x = np.ones((1, kh + 2, kw + 2, channel_count), FLOAT32)
    return x, kernel.reshape(kh, kw, channel_count, k).astype(FLOAT32)


@settings(max_examples=60)
@given(
    dtype=st.sampled_from([FLOAT32, np.dtype(np.float16)]),
    kernel_size=st.tuples(KERNEL_SIDES, KERNEL_SIDES),
    seed=st.integers(0, 1000),
)
def test_rounding_ties_give_reference_bytes(dtype, kernel_size, seed):
    assert_reference_bytes(*create_rounding_ties(dtype, kernel_size, seed), dtype)


def test_rounding_ties_fail_without_interval():
    cases = [create_rounding_ties(FLOAT32, (3, 3), seed) for seed in range(20)]
    with mock.patch.object(certified, "UNIT_ROUNDOFF", 0), pytest.raises(AssertionError):
        for x, kernel in cases:
            assert_reference_bytes(x, kernel, FLOAT32)


def test_zero_has_reference_sign():
    x = np.zeros((1, 9, 9, 2), FLOAT32)
    x[0, 0, 0] = 1e-45
    x[0, 8, 8] = 1
    kernel = np.full((3, 3, 2, 2), -1e-3, FLOAT32)
    kernel[..., 1, 1] = 1e-3
    assert_reference_bytes(x, kernel, FLOAT32)


def test_few_random_sums_are_recomputed():
    x = np.maximum(create_normal_array(4, 16, 16, 100), 0)
    kernel = create_normal_array(3, 3, 100, 12, seed=1)
    with mock.patch.object(certified, "_sum_in_order", wraps=certified._sum_in_order) as spy:
        assert_reference_bytes(x, kernel, FLOAT32)
    recomputed_count = sum(len(call.args[2][0]) for call in spy.call_args_list)
    assert 0 < recomputed_count < 4 * 16 * 16 * 12 / 500

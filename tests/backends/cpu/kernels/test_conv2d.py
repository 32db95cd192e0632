import threading
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_limits

from densenet_cli import conv2d
from densenet_cli.backends.cpu.kernels import conv2d as conv2d_module
from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.backends.cpu.runtime.blas import get_blas_thread_counts
from densenet_cli.reference.block import convolve
from tests.backends.conformance.cases import assert_same_nonfinite_values
from tests.support import create_normal_array

KERNEL_SIDES = st.integers(1, 7)
# With four input channels, these select direct convolution and im2col.
OUTPUT_CHANNEL_COUNTS = [2, 9]


@settings(max_examples=300)
@given(
    image_count=st.integers(0, 3),
    kh=KERNEL_SIDES,
    kw=KERNEL_SIDES,
    padding=st.integers(0, 3),
    extra_length=st.sampled_from([0, 1, 5, 150]),
    channel_count=st.sampled_from([1, 3, 20]),
    chunk_pixels=st.sampled_from([1, 300, 4096]),
)
def test_output_matches_reference_for_any_chunking(
    image_count, kh, kw, padding, extra_length, channel_count, chunk_pixels
):
    size = (kh + extra_length, kw + extra_length % 50)
    x = create_normal_array(image_count, *size, channel_count, dtype=float)
    kernel = create_normal_array(kh, kw, channel_count, 2)
    same = convolve(np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)]), kernel)
    _, height, width, _ = same.shape
    expected = same[:, (kh - 1) // 2 : height - kh // 2, (kw - 1) // 2 : width - kw // 2]
    with mock.patch.multiple(
        tuning, CONV_PIXELS=chunk_pixels, BAND_ROWS=1, MIN_PARALLEL_MACS=chunk_pixels**2
    ):
        actual = conv2d(x, kernel, padding, threads=2)
    np.testing.assert_allclose(actual, expected, atol=1e-11, strict=True)


@pytest.mark.parametrize("k", OUTPUT_CHANNEL_COUNTS)
def test_nan_input_reaches_only_its_windows_and_its_call(k):
    x = create_normal_array(3, 6, 5, 4)
    kernel = create_normal_array(3, 3, 4, k)
    x_with_nan = x.copy()
    x_with_nan[1, 0, 4, 0] = np.nan
    expected_mask = np.zeros((3, 6, 5, k), bool)
    expected_mask[1, :2, 3:] = True
    np.testing.assert_array_equal(np.isnan(conv2d(x_with_nan, kernel, 1)), expected_mask)
    assert np.isfinite(conv2d(x, kernel, 1)).all()


@pytest.mark.parametrize("k", OUTPUT_CHANNEL_COUNTS)
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_nonfinite_weight_is_multiplied_with_padding(k, value):
    x = create_normal_array(2, 4, 4, 4)
    kernel = create_normal_array(3, 3, 4, k)
    kernel[0, 0, 1, 1] = value
    assert_same_nonfinite_values(conv2d(x, kernel, 1), convolve(x, kernel))
    only_padding = conv2d(x[:, :0], kernel, 2)
    assert np.isnan(only_padding[..., 1]).all() and not only_padding[..., 0].any()


@pytest.mark.parametrize("k", OUTPUT_CHANNEL_COUNTS)
def test_integer_input_in_fortran_order_gives_float64(k):
    x = np.asfortranarray(create_normal_array(2, 6, 5, 4) * 9, np.int8)
    kernel = create_normal_array(3, 3, 4, k)
    np.testing.assert_allclose(conv2d(x, kernel, 1), convolve(x, kernel), atol=1e-11, strict=True)


@pytest.mark.parametrize("image_count", [1, 64], ids=["one chunk", "many chunks"])
@pytest.mark.parametrize("source", ["argument", "PYTHON_CPU_COUNT", "OMP_NUM_THREADS"])
def test_thread_count_of_one_limits_workers_and_blas(monkeypatch, image_count, source):
    if source != "argument":
        monkeypatch.setenv(source, "1")
    observations = set()

    def record_threads(*arguments):
        observations.add((threading.get_ident(), *get_blas_thread_counts()))

    monkeypatch.setattr(conv2d_module._Im2colPlan, "run", record_threads)
    x = create_normal_array(image_count, 32, 32, 8)
    with threadpool_limits(2):
        conv2d(x, np.ones((3, 3, 8, 16), "f4"), threads=1 if source == "argument" else None)
    assert observations == {(threading.get_ident(), *[1] * len(get_blas_thread_counts()))}


def test_default_cap_does_not_limit_blas_for_single_chunk(monkeypatch):
    monkeypatch.setenv("PYTHON_CPU_COUNT", "16")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(conv2d_module, "get_blas_thread_counts", lambda: [16])
    map_spy = mock.Mock(wraps=conv2d_module.map_with_serial_blas)
    monkeypatch.setattr(conv2d_module, "map_with_serial_blas", map_spy)
    x = create_normal_array(1, 32, 32, 8)
    kernel = create_normal_array(3, 3, 8, 16)
    conv2d(x, kernel)
    map_spy.assert_not_called()
    conv2d(x, kernel, threads=8)
    map_spy.assert_called_once()

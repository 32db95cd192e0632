import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided
from threadpoolctl import threadpool_info

from densenet_cli import DenseBlock, DenseNetError, conv2d, dense_net_block
from tests.support import create_kernels, create_normal_array

X = create_normal_array(1, 4, 4, 3)
KERNELS = create_kernels(3, 2, 3)


def test_invalid_out_is_refused_and_unchanged():
    block = DenseBlock(create_kernels(2, 1, 2))
    buffer = np.ones((1, 5, 5, 6), np.float32)
    x = buffer[..., :2]
    for out, message in [
        (buffer, r"\(1, 5, 5, 6\) float32, but the result is \(1, 5, 5, 4\) float32"),
        (np.ones((1, 5, 5, 4)), "float64, but"),
        (np.broadcast_to(np.float32(1), (1, 5, 5, 4)), "read-only"),
        (as_strided(np.ones(4, np.float32), (1, 5, 5, 4), (0, 0, 0, 4)), "its elements overlap"),
        (buffer[..., 1:5], "overlaps the input"),
        (buffer[..., 2:].tolist(), "a list"),
    ]:
        with pytest.raises(DenseNetError, match=message):
            block(x, out=out)
        assert (np.asarray(out) == 1).all()
    np.testing.assert_array_equal(block(x, out=buffer[..., 2:]), block(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, kernel: DenseBlock([kernel], threads=2)(x),
        lambda x, kernel: DenseBlock([kernel], threads=2, exact=True)(
            x.reshape(-1, 1, 1, 2)[:1000]
        ),
        lambda x, kernel: conv2d(x.reshape(1, 1, -1, 2)[:, :, :4000], kernel, 31, threads=2),
    ],
    ids=["fast", "exact", "conv2d"],
)
def test_memory_does_not_grow_with_kernel_area(function):
    tracemalloc.start()
    try:
        function(create_normal_array(1, 128, 256, 2), create_normal_array(63, 63, 2, 2))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50 << 20


@pytest.mark.parametrize("exact", [False, True])
def test_unpickled_block_keeps_its_options(exact):
    x = create_normal_array(2, 9, 9, 3)
    block = DenseBlock(KERNELS, threads=np.int64(2), exact=exact)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(block))(x), block(x))


def test_concurrent_calls_share_no_buffers_and_restore_blas():
    block = DenseBlock(create_kernels(8, 4, 4))
    original_blas_info = threadpool_info()
    batches = [create_normal_array(1 + seed % 3, 32, 32, 8, seed=seed) + 1 for seed in range(24)]
    expected = [block(x).copy() for x in batches]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_equal(list(pool.map(block, batches)), expected)
    assert threadpool_info() == original_blas_info


def test_block_copies_its_kernels():
    kernels = create_kernels(3, 2, 2)
    block = DenseBlock(kernels)
    expected = dense_net_block(X, 2, 2, kernels)
    kernels[0][:] = 0
    np.testing.assert_array_equal(block(X), expected)


@pytest.mark.parametrize("shape", [(0, 4, 4), (2, 0, 4), (2, 4, 0)])
def test_empty_input_gives_empty_output(shape):
    assert DenseBlock(KERNELS)(np.ones((*shape, 3))).shape == (*shape, 9)


def test_nan_weight_reaches_every_output_of_its_channel():
    kernel = KERNELS[0].copy()
    kernel[0, 0, 0, 0] = np.nan
    for output in (DenseBlock([kernel])(X), dense_net_block(X, 1, 2, [kernel])):
        assert np.isnan(output).sum(axis=(0, 1, 2)).tolist() == [0, 0, 0, 16, 0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"kernels": None}, "kernels is None"),
        ({"kernels": "kernels.npz"}, "kernels is 'kernels.npz'"),
        ({"kernels": []}, "empty"),
        ({"threads": "2"}, "threads is '2'"),
        ({"threads": 0}, "threads is 0"),
        ({"device": "tpu"}, "device is 'tpu'"),
        ({"compute_precision": "tf32"}, "tf32 applies only to a GPU"),
    ],
)
def test_invalid_constructor_argument_is_named(arguments, message):
    with pytest.raises(DenseNetError, match=message):
        DenseBlock(**{"kernels": KERNELS} | arguments)


@pytest.mark.parametrize(
    ("input_dtype", "kernel_dtype", "result_dtype"),
    [
        ("f2", "f2", "f4"),
        ("f4", "f8", "f8"),
        (">f4", "f4", "f4"),
        ("u1", "f4", "f8"),
        ("?", "i1", "f8"),
    ],
)
def test_result_has_wider_float_type(input_dtype, kernel_dtype, result_dtype):
    x = np.ones((1, 3, 3, 2), input_dtype)
    output = dense_net_block(x, 1, 1, [np.ones((3, 3, 2, 1), kernel_dtype)])
    assert output.dtype == result_dtype
    assert output[0, :, :, 2].tolist() == [[8, 12, 8], [12, 18, 12], [8, 12, 8]]


def test_dense_net_block_runs_first_kernels():
    np.testing.assert_array_equal(dense_net_block(X, 2, 2, KERNELS), DenseBlock(KERNELS[:2])(X))


def test_dense_net_block_without_layers_copies_input():
    output = dense_net_block(X, 0, 2, KERNELS)
    np.testing.assert_array_equal(output, X)
    assert not np.shares_memory(output, X)


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_layers": np.uint8(3), "growth_rate": np.int16(2)},
        {"growth_rate": 2.0, "kernel_size": 3.0},
        {"kernel_size": 3},
        {"kernel_size": [3, 3]},
        {"kernel_size": np.array([3, 3], np.uint8)},
        {"kernels": dict(zip("cba", KERNELS, strict=True))},
    ],
    ids=lambda arguments: ",".join(arguments),
)
def test_dense_net_block_accepts_equivalent_arguments(arguments):
    defaults = {"input_data": X, "num_layers": 3, "growth_rate": 2, "kernels": KERNELS}
    np.testing.assert_array_equal(dense_net_block(**defaults | arguments), DenseBlock(KERNELS)(X))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"num_layers": 4}, "num_layers is 4.* 3 kernels"),
        ({"num_layers": -1}, "num_layers is -1"),
        ({"num_layers": 1.5}, "num_layers is 1.5"),
        ({"num_layers": "3"}, "num_layers is '3'"),
        ({"growth_rate": 5}, "growth_rate is 5.* 2"),
        ({"growth_rate": np.array([2, 2])}, "growth_rate is array"),
        ({"kernel_size": (5, 5)}, r"kernel_size is \(5, 5\).*\(3, 3\)"),
        ({"kernel_size": (3, 3, 3)}, r"kernel_size is \(3, 3, 3\)"),
        ({"input_data": create_normal_array(1, 4, 4, 6)}, "6 channels.* 3"),
        ({"input_data": X * 1j}, "complex"),
        ({"kernels": KERNELS[::-1]}, "5 input channels"),
        ({"kernels": 3}, "kernels is 3"),
    ],
)
def test_invalid_dense_net_block_argument_is_named(arguments, message):
    defaults = {"input_data": X, "num_layers": 3, "growth_rate": 2, "kernels": KERNELS}
    with pytest.raises(DenseNetError, match=message):
        dense_net_block(**defaults | arguments)

"""The direct and Winograd paths, each forced through schedules that small inputs never get."""

import gc
import tracemalloc
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from densenet_cli import DenseBlock
from densenet_cli.backends.cpu.block import costs, guard
from densenet_cli.backends.cpu.block.direct_plan import DirectPlan
from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.model.block_weights import build_plain_block
from densenet_cli.reference.block import compute_dense_block
from tests.backends.conformance.cases import assert_close, assert_same_nonfinite_values
from tests.oracle import check_block_output
from tests.support import NETWORKS, create_kernels, create_normal_array, create_parameters

FLOAT_TYPES = st.sampled_from([np.float32, np.float64])
IMAGE_SIDES = st.integers(1, 14)
SCHEDULE_OPTIONS = st.fixed_dictionaries(
    {
        "chunk_size": st.integers(1, 4),
        "band_rows": st.integers(1, 5),
        "chunk_thread_count": st.integers(1, 2),
        "band_thread_count": st.integers(1, 3),
        "is_grouped": st.booleans(),
    }
)


def force_schedule(
    is_tiled, chunk_size=4, band_rows=8, chunk_thread_count=1, band_thread_count=2, is_grouped=True
):
    """Patch the cost model to return one schedule. On tiles, `band_rows` counts 4 pixels each."""

    def choose_schedule(shape, grid, thread_count, allow_tiles):
        uses_tiles = is_tiled and allow_tiles
        band_height = 4 * band_rows if uses_tiles else band_rows
        return costs.Schedule(
            chunk_size, band_height, chunk_thread_count, band_thread_count, uses_tiles, is_grouped
        )

    return mock.patch.object(costs, "choose_schedule", choose_schedule)


def forbid_direct_path():
    return mock.patch.object(DirectPlan, "run", side_effect=AssertionError)


@st.composite
def draw_input(draw, c0):
    """Draw a read-only, possibly strided input with outliers, non-finite values and zero areas."""
    shape = (draw(st.integers(0, 5)), draw(IMAGE_SIDES), draw(IMAGE_SIDES), c0)
    x = create_normal_array(*shape, dtype=draw(FLOAT_TYPES))
    random = np.random.RandomState(draw(st.integers(0, 99)))
    if draw(st.booleans()):
        x[..., 0] = np.abs(x[..., 0]) + 1  # With no small pixel, the guard allows tiles.
    special_values = st.lists(st.sampled_from([np.nan, np.inf, -np.inf, 1e3, 1e9, 0]), max_size=2)
    for value in draw(special_values) if x.size else []:
        image, row, column, channel = random.randint(shape)
        if value == 0:
            x[image, row : row + 4, column : column + 4] = 0
        else:
            x[image, row, column, channel] = value
    if draw(st.booleans()):
        x = np.repeat(x, 2, axis=2)[::-1, :, ::2]
    x.flags.writeable = False
    return x


@settings(max_examples=600)
@given(
    data=st.data(),
    c0=st.integers(1, 20),
    k=st.integers(1, 5),
    layer_count=st.integers(1, 7),
    is_tiled=st.booleans(),
)
def test_every_path_meets_local_error_bound(data, c0, k, layer_count, is_tiled):
    any_kernel_size = st.tuples(st.integers(1, 11), st.integers(1, 11))
    kernel_size = data.draw(st.sampled_from([(3, 3), (5, 5)]) if is_tiled else any_kernel_size)
    x = data.draw(draw_input(c0))
    kernels = create_kernels(c0, k, layer_count, kernel_size, data.draw(FLOAT_TYPES))
    with force_schedule(is_tiled, **data.draw(SCHEDULE_OPTIONS)):
        output = DenseBlock(kernels)(x)
    assert output.dtype == np.result_type(x, kernels[0])
    check_block_output(output, x, kernels)


def test_local_error_check_detects_value_in_zero_window():
    x = create_normal_array(1, 8, 8, 3)
    kernels = create_kernels(3, 2, 1)
    x[0, :4, :4] = 0
    output = DenseBlock(kernels)(x)
    check_block_output(output, x, kernels)
    output[0, 1, 1, 3] += 1e-12
    with pytest.raises(AssertionError):
        check_block_output(output, x, kernels)


@pytest.mark.parametrize(
    "shape",
    [
        (1, 64, 64),
        (1, 65, 129),
        (3, 91, 91),
        (63, 8, 8),
        (65, 8, 8),
        (129, 7, 9),
        (1, 1, 9000),
        (1, 9000, 1),
    ],
)
@pytest.mark.parametrize("is_tiled", [False, True])
def test_all_schedules_of_cost_model_agree(shape, is_tiled):
    x = create_normal_array(*shape, 12) + 2
    kernels = create_kernels(12, 2, 3)
    workload = costs.list_workloads(build_plain_block(kernels).shape, is_tiled)[-1]
    first_schedule, *other_schedules = set(costs.generate_schedules(workload, Grid(*shape), 3))
    with mock.patch.object(costs, "choose_schedule", return_value=first_schedule) as chooser:
        expected = DenseBlock(kernels)(x)
        check_block_output(expected, x, kernels)
        for schedule in other_schedules:
            chooser.return_value = schedule
            assert_close(DenseBlock(kernels)(x), expected, 1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-12)])
@pytest.mark.parametrize("side", [3, 5])
def test_normal_input_uses_tiles_and_meets_overall_bound(dtype, tolerance, side):
    x = create_normal_array(8, 32, 32, 48, dtype=dtype)
    kernels = create_kernels(48, 12, 8, (side, side), dtype)
    with forbid_direct_path():
        output = DenseBlock(kernels)(x)
    assert_close(output[:1], compute_dense_block(x[:1], build_plain_block(kernels)), tolerance)


@pytest.mark.parametrize("side", [3, 5])
@pytest.mark.parametrize("corner", [0, -1])
def test_worst_kernel_meets_bound_at_limit_of_guard(side, corner):
    (kernel,) = create_kernels(128, 8, 1, (side, side))
    kernel[corner, corner] *= 1000
    x = 1 - np.abs(create_normal_array(4, 28, 28, 128)) / 100
    max_ratio = guard.compute_limits(build_plain_block([kernel]), x.dtype).max_ratios[0]
    is_small = np.arange(28) % 7 < side
    x[:, is_small[:, None] & is_small] /= 0.98 * max_ratio
    with force_schedule(is_tiled=True), forbid_direct_path():
        check_block_output(DenseBlock([kernel])(x), x, [kernel])


@pytest.mark.parametrize("path", ["direct", "tiled", "exact"])
@pytest.mark.parametrize("index", [np.s_[:, :, :, :13], np.s_[::-1, :, :, ::2]])
def test_every_path_fills_strided_out(path, index):
    x = create_normal_array(3, 9, 10, 7) + 2
    x[1, 4, 4] = 1e9  # The guard sends this sample to direct convolution.
    block = DenseBlock(create_kernels(7, 2, 3), exact=path == "exact")
    buffer = np.full((3, 9, 10, 26), np.nan, np.float32)
    out = buffer[index]
    with force_schedule(is_tiled=path == "tiled"):
        assert block(x, out=out) is out
        np.testing.assert_array_equal(out, block(x))
    assert np.isnan(buffer).sum() == out.size


@pytest.mark.parametrize("kernel_size", [(1, 120), (64, 1), (20, 21), (63, 63)])
@pytest.mark.parametrize("shape", [(2, 9, 70), (3, 1, 1), (1, 30, 4)])
def test_large_kernel_meets_local_error_bound(kernel_size, shape):
    x = create_normal_array(*shape, 2)
    kernels = create_kernels(2, 2, 2, kernel_size)
    with force_schedule(is_tiled=False, band_rows=4):
        check_block_output(DenseBlock(kernels)(x), x, kernels)


@pytest.mark.parametrize("is_tiled", [False, True])
def test_integers_stay_exact(is_tiled):
    x = np.rint(create_normal_array(4, 16, 16, 6) + 3)
    kernels = [np.rint(5 * kernel) for kernel in create_kernels(6, 4, 3)]
    with force_schedule(is_tiled):
        output = DenseBlock(kernels)(x)
    np.testing.assert_array_equal(output, compute_dense_block(x, build_plain_block(kernels)))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20])
@pytest.mark.parametrize("is_tiled", [False, True])
def test_sample_does_not_affect_other_samples(value, is_tiled):
    x = create_normal_array(6, 8, 8, 16) + 1
    block = DenseBlock(create_kernels(16, 4, 3), threads=1)
    with force_schedule(is_tiled):
        expected = block(x)
        x[2] = value
        actual = block(x)
    np.testing.assert_array_equal(np.delete(actual, 2, 0), np.delete(expected, 2, 0))


def test_only_chunks_with_unsafe_sample_are_recomputed():
    x = create_normal_array(16, 32, 32, 4) + 3
    kernels = create_kernels(4, 2, 2)
    x[5, 9, 9] = x[6, 0, 0] = x[15, 3, 3] = 1e9
    with (
        force_schedule(is_tiled=True, chunk_size=16),
        mock.patch.object(DirectPlan, "run", autospec=True, side_effect=DirectPlan.run) as run_spy,
    ):
        check_block_output(DenseBlock(kernels)(x), x, kernels)
    assert [len(call.args[1]) for call in run_spy.call_args_list] == [4, 4]


@settings(max_examples=40)
@given(
    name=st.sampled_from(["plain", "bc"]),
    shape=st.tuples(st.integers(1, 3), IMAGE_SIDES, IMAGE_SIDES),
    options=SCHEDULE_OPTIONS,
)
def test_bn_block_matches_reference_on_every_schedule(name, shape, options):
    block = create_parameters(NETWORKS[name], np.float64).network.get_block(0)
    x = create_normal_array(*shape, block.shape.c0, dtype=float)
    with force_schedule(is_tiled=False, **options):
        actual = DenseBlock(block, threads=2)(x)
    np.testing.assert_allclose(actual, compute_dense_block(x, block), atol=1e-12)


@pytest.mark.parametrize(
    ("field_name", "value"),
    [("weight", np.inf), ("weight", np.nan), ("bias", -np.inf), ("running_var", -1e-5)],
)
def test_nonfinite_bn_gives_reference_nans(field_name, value):
    block = create_parameters(NETWORKS["plain"], np.float64).network.get_block(0)
    getattr(block.layers[1][0].norm, field_name)[0] = value
    x = create_normal_array(2, 5, 6, block.shape.c0, dtype=float)
    assert_same_nonfinite_values(DenseBlock(block)(x), compute_dense_block(x, block))


@pytest.mark.parametrize("is_tiled", [False, True])
def test_deleted_block_frees_buffers_without_garbage_collection(is_tiled):
    x = create_normal_array(1, 200, 200, 8) + 2
    kernels = create_kernels(8, 4, 3)
    gc.disable()
    tracemalloc.start()
    try:
        with force_schedule(is_tiled):
            DenseBlock(kernels, threads=2)(x)
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert retained_bytes < x.nbytes

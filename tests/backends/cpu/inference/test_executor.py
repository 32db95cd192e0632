from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from densenet_cli.backends.cpu.backend import CpuBackend
from densenet_cli.backends.cpu.inference import executor as executor_module
from densenet_cli.backends.cpu.kernels import row_winograd
from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.model.lowering import EMBEDDING, LOGITS
from densenet_cli.model.presets import build_network_shape
from densenet_cli.model.stages import ConvPosition
from densenet_cli.reference.network import compute_network_outputs
from tests.backends.conformance.cases import assert_close, assert_same_nonfinite_values
from tests.support import NETWORKS, create_normal_array, create_parameters

IMAGE_SIDES = st.integers(5, 37)
NAMES = ["block1", "block2", EMBEDDING, LOGITS]


def compute_outputs(network, x, thread_count, names=NAMES):
    return CpuBackend(thread_count).compile_network(network, None).compute_outputs(x, names)


def assert_logits_match_reference(network, x, thread_count):
    with mock.patch.object(tuning, "MIN_BARRIER_MACS", 1):
        actual = compute_outputs(network, x, thread_count, [LOGITS])[LOGITS]
    assert_close(actual, compute_network_outputs(network, x)[LOGITS], 1e-5)


@settings(max_examples=120)
@given(
    name=st.sampled_from(list(NETWORKS)),
    shape=st.tuples(st.integers(1, 5), IMAGE_SIDES, IMAGE_SIDES),
    thread_count=st.integers(1, 3),
    use_small_chunks=st.booleans(),
    use_winograd=st.booleans(),
)
def test_every_schedule_matches_reference_in_float64(
    name, shape, thread_count, use_small_chunks, use_winograd
):
    network = create_parameters(NETWORKS[name], np.float64).network
    x = create_normal_array(*shape, 3, dtype=float)
    constants = {"MIN_BARRIER_MACS": 1}
    if use_small_chunks:
        constants |= {"NETWORK_PIXELS": 40, "BAND_ROWS": 3, "LOOKAHEAD_MAX_PIXELS": 0}

    def should_use_winograd(conv, grid):
        return use_winograd and conv.kernel_size == (3, 3)

    with (
        mock.patch.multiple(tuning, **constants),
        mock.patch.object(row_winograd, "is_faster_than_direct", should_use_winograd),
    ):
        outputs = compute_outputs(network, x, thread_count)
    expected = compute_network_outputs(network, x)
    for output_name, actual in outputs.items():
        np.testing.assert_allclose(actual, expected[output_name], atol=1e-11, strict=True)


@pytest.mark.parametrize("channel_count", [1, 5])
def test_threads_share_single_image_with_any_channel_count(channel_count):
    shape = build_network_shape(
        [3, 7, 3], 12, bottleneck=True, compression=0.5, in_channels=channel_count
    )
    x = create_normal_array(1, 32, 32, channel_count)
    assert_logits_match_reference(create_parameters(shape).network, x, thread_count=3)


def set_bn_values(network, values_by_field):
    """Overwrite the first two channels of every BN."""
    for _, norm in network.convs.values():
        if norm is not None:
            for field_name, value in values_by_field.items():
                getattr(norm, field_name)[:2] = value


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("thread_count", [1, 2])
@pytest.mark.parametrize(
    "values_by_field",
    [
        {"bias": -1e6},
        {"bias": -np.inf},
        {"running_mean": 1e5, "weight": 1},
        {"running_mean": 50, "running_var": 0, "weight": 1},
        {"running_mean": -50, "running_var": 0, "weight": -1},
        {"running_mean": 50, "weight": 1e4},
        {"running_var": np.inf},
    ],
    ids=str,
)
def test_inactive_channel_costs_no_accuracy_on_folded_path(name, thread_count, values_by_field):
    network = create_parameters(NETWORKS[name]).network
    set_bn_values(network, values_by_field)
    with mock.patch.object(executor_module, "compute_network_outputs", side_effect=AssertionError):
        assert_logits_match_reference(network, create_normal_array(1, 40, 40, 3), thread_count)


@pytest.mark.parametrize(
    ("field_name", "value"),
    [
        ("weight", np.nan),
        ("weight", np.inf),
        ("bias", np.inf),
        ("running_mean", np.nan),
        ("running_var", -1),
    ],
)
def test_nonfinite_bn_gives_reference_nans(field_name, value):
    network = create_parameters(NETWORKS["plain"]).network
    getattr(network.convs[ConvPosition("layer", block=1, layer=1)].norm, field_name)[0] = value
    x = create_normal_array(2, 6, 7, 3)
    expected = compute_network_outputs(network, x)
    assert not np.isfinite(expected["block2"]).all()
    outputs = compute_outputs(network, x, thread_count=2)
    assert_close(outputs["block1"], expected["block1"], 1e-5)
    for name, actual in outputs.items():
        assert_same_nonfinite_values(actual, expected[name], name)


def test_reproducible_outputs_do_not_depend_on_thread_count():
    network = create_parameters(build_network_shape([3, 3], 12, bottleneck=True)).network
    x = create_normal_array(25, 16, 16, 3)
    results = set()
    for thread_count in (1, 2, 3):
        executor = CpuBackend(thread_count).compile_network(network, None, reproducible=True)
        batch_size = executor.choose_batch_size((16, 16))
        batches = np.split(x, range(batch_size, len(x), batch_size))
        embeddings = [executor.compute_outputs(batch, [EMBEDDING])[EMBEDDING] for batch in batches]
        results.add(np.concatenate(embeddings).tobytes())
    assert len(results) == 1


@pytest.mark.parametrize(
    ("thread_count", "image_count", "expected_counts"),
    [(None, 1, (1, 4)), (None, 32, (8, 1)), (6, 1, (1, 6)), (12, 36, (12, 1))],
)
def test_only_default_thread_count_is_capped(
    monkeypatch, thread_count, image_count, expected_counts
):
    """`expected_counts` are the workers that take groups of images, and each plan's threads."""
    monkeypatch.setenv("PYTHON_CPU_COUNT", "64")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    map_spy = mock.Mock(wraps=executor_module.map_with_serial_blas)
    plan_spy = mock.Mock(wraps=executor_module.InferencePlan)
    monkeypatch.setattr(executor_module, "map_with_serial_blas", map_spy)
    monkeypatch.setattr(executor_module, "InferencePlan", plan_spy)
    network = create_parameters(NETWORKS["bc"]).network
    compute_outputs(network, create_normal_array(image_count, 8, 8, 3), thread_count)
    assert (map_spy.call_args.args[2], plan_spy.call_args.args[3]) == expected_counts

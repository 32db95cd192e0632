"""The driver on arrays in memory, and `run --expect`, which feeds it a stream."""

import threading
from unittest import mock

import numpy as np
import pytest

from benchmarks.implementations import LayerImplementation, run_block
from densenet_cli import DenseBlock
from densenet_cli.model.block_weights import build_plain_block
from densenet_cli.verification.comparison.bounds import ErrorModel
from densenet_cli.verification.comparison.criteria import EndToEndCriterion, LayerwiseCriterion
from densenet_cli.verification.comparison.precision import PRECISIONS
from densenet_cli.verification.diagnosis import search
from densenet_cli.verification.driver import compare_arrays
from tests.support import create_normal_array
from tests.verification.blocks import EXPECTED, KERNELS, X, compute_output, replace_values

BLOCK = build_plain_block(KERNELS)
LAYERWISE = LayerwiseCriterion(PRECISIONS["float32"], ErrorModel(BLOCK))
END_TO_END = EndToEndCriterion(PRECISIONS["float32"])


@pytest.mark.parametrize("criterion", [LAYERWISE, END_TO_END])
@pytest.mark.parametrize("expected", [X, EXPECTED])
def test_each_criterion_compares_arrays(criterion, expected):
    assert compare_arrays(EXPECTED, expected, criterion, block=BLOCK).match
    result = compare_arrays(compute_output({2: "missing_relu"}), expected, criterion, block=BLOCK)
    assert not result.match and result.causes[3].code == "missing_relu"


@pytest.mark.parametrize(
    ("actual", "expected"), [(X, X), (EXPECTED[:2], EXPECTED), (EXPECTED, EXPECTED[..., :9])]
)
def test_other_shapes_do_not_match(actual, expected):
    assert not compare_arrays(actual, expected, LAYERWISE, block=BLOCK).match


@pytest.mark.parametrize("thread_count", [1, 3])
def test_mismatches_are_merged_across_chunks(thread_count):
    x = create_normal_array(90, 10, 10, 6)
    actual = replace_values(np.s_[5, 0, 0, 18], 50, DenseBlock(KERNELS)(x))
    actual[[30, 85], [1, 2], 3, 12] = 50
    result = compare_arrays(
        actual, x, LAYERWISE, block=BLOCK, explain=False, thread_count=thread_count
    )
    mismatches = result.statistics.mismatches
    assert list(mismatches) == [3, 4, 5]
    indices = {"samples": {30, 85}, "rows": {1, 2}, "columns": {3}, "channels": {12}}
    assert mismatches[3].indices == indices
    assert mismatches[5].indices["samples"] == {5, 30, 85}


@pytest.mark.parametrize("wrong_samples", [np.s_[-1:], np.s_[:-1]])
def test_diagnosis_gets_failing_samples_and_then_passing_ones(wrong_samples):
    x = create_normal_array(201, 10, 10, 6)
    actual = replace_values((wrong_samples, ..., slice(18, 21)), 0, DenseBlock(KERNELS)(x))
    with mock.patch.object(search, "diagnose_layer", return_value=None) as diagnose:
        compare_arrays(actual, x, LAYERWISE, block=BLOCK, thread_count=1)
    (call,) = diagnose.call_args_list
    samples, is_failing = call.args[2], call.kwargs["is_failing"]
    assert is_failing[0] and not is_failing[-1] and len(samples) < 100
    np.testing.assert_array_equal(is_failing, ~samples[..., 18:].any(axis=(1, 2, 3)))
    assert call.kwargs["thread_count"] == 1


def test_search_stops_after_the_first_layer_if_a_coarser_precision_explains_all():
    actual = run_block(X, BLOCK, LayerImplementation("tf32"))
    with mock.patch.object(search, "diagnose_layer", return_value=None) as diagnose:
        result = compare_arrays(actual, X, LAYERWISE, block=BLOCK)
    assert (len(result.statistics.mismatches), diagnose.call_count) == (5, 1)


def save_run_files(sample_count):
    x = create_normal_array(sample_count, 10, 10, 6)
    np.save("x.npy", x)
    np.savez("k.npz", *KERNELS)
    return DenseBlock(KERNELS)(x)


def test_run_expect_finds_what_compare_finds(densenet):
    output = save_run_files(333)
    output[[0, 170, 332], 4, 5, 20] = 9
    np.save("file.npy", output)
    report = densenet.json("run x.npy k.npz --expect file.npy --threads 2", code=1)["comparison"]
    direct = densenet.json("compare file.npy x.npy --kernels k.npz", code=1)
    assert report["mismatches"] == direct["mismatches"]
    assert report["where"]["samples"] == [0, 170, 332]
    assert report["checked_values"] == output.size


def test_run_expect_checks_chunks_on_all_threads(densenet):
    np.save("file.npy", save_run_files(60))
    barrier = threading.Barrier(3, timeout=60)
    check_chunk = LayerwiseCriterion.check_chunk

    def check_chunk_concurrently(*arguments):
        barrier.wait()
        return check_chunk(*arguments)

    with mock.patch.object(LayerwiseCriterion, "check_chunk", check_chunk_concurrently):
        assert densenet.json("run x.npy k.npz --expect file.npy --threads 3")["match"]

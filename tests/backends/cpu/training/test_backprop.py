from unittest import mock

import numpy as np
import pytest

from densenet_cli.backends.cpu.kernels.pooling import AveragePool
from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.backends.cpu.training.backprop import Backprop
from densenet_cli.backends.cpu.training.dropout import Dropout
from densenet_cli.checkpoints.keys import build_state_dict
from densenet_cli.model.presets import build_paper_shape
from densenet_cli.reference.loss import compute_loss
from densenet_cli.reference.training import compute_gradient
from tests.backends.conformance.cases import assert_close
from tests.support import NETWORKS, create_normal_array, create_parameters

DIFFERENCE_STEP = 1e-6


def create_differentiable_parameters(shape, dtype):
    """A zero scale makes all values of a max pool's window equal, where it has no derivative."""
    parameters = create_parameters(shape, dtype)
    for _, norm in parameters.network.convs.values():
        if norm is not None:
            norm.weight[np.abs(norm.weight) < 0.01] = 0.05
    return parameters


def create_batch(image_count, height, width, dtype=np.float32):
    images = create_normal_array(image_count, height, width, 3).astype(dtype)
    return images, np.arange(image_count) % 4


def find_wrong_gradients(shape, dropout_rate=0):
    """Return the tensors whose gradient differs from a finite difference in a random direction."""
    parameters = create_differentiable_parameters(shape, np.float64)
    backprop = Backprop(parameters, compute_loss, dropout_rate, thread_count=2)
    batch = create_batch(5, 13, 11, np.float64)
    backprop.compute_gradient(*batch, [0])
    gradients = {
        key: array.copy() for key, array in build_state_dict(backprop.gradient.network).items()
    }
    wrong_keys = []
    for key, array in build_state_dict(parameters.network).items():
        if "running" in key:
            continue
        direction = create_normal_array(*array.shape, dtype=float)
        direction /= np.linalg.norm(direction)
        original = array.copy()
        losses = []
        for step in (DIFFERENCE_STEP, -DIFFERENCE_STEP):
            array[...] = original + step * direction
            losses.append(backprop.compute_gradient(*batch, [0])[0])
        array[...] = original
        expected_slope = (losses[0] - losses[1]) / (2 * DIFFERENCE_STEP)
        if not np.isclose((gradients[key] * direction).sum(), expected_slope, 1e-5, 1e-8):
            wrong_keys.append(key)
    return wrong_keys


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("chunk_pixels", [100, 4096])
def test_gradient_matches_reference_in_float64(name, chunk_pixels):
    parameters = create_differentiable_parameters(NETWORKS[name], np.float64)
    batch = create_batch(5, 13, 11, np.float64)
    backprop = Backprop(parameters, compute_loss, thread_count=2)
    with mock.patch.object(tuning, "TRAINING_CHUNK_PIXELS", chunk_pixels):
        loss, logits = backprop.compute_gradient(*batch)
    expected_loss, expected_logits, expected = compute_gradient(
        parameters.network, *batch, compute_loss
    )
    assert loss == pytest.approx(expected_loss, rel=1e-12)
    assert_close(logits, expected_logits, 1e-12)
    assert_close(backprop.gradient.trainable, expected.trainable, 1e-11)
    assert_close(backprop.gradient.running_statistics, expected.running_statistics, 1e-12)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("chunk_pixels", [100, 4096])
def test_dropout_gradient_matches_finite_differences(name, chunk_pixels):
    with mock.patch.object(tuning, "TRAINING_CHUNK_PIXELS", chunk_pixels):
        assert find_wrong_gradients(NETWORKS[name], dropout_rate=0.3) == []


def test_finite_differences_detect_error_of_one_percent():
    plan_backward = AveragePool.plan_backward

    def plan_scaled_backward(self, thread, d_out, d_x):
        plan_backward(self, thread, d_out, d_x)
        thread.add_step(np.multiply, d_x, 1.01, d_x)

    with mock.patch.object(AveragePool, "plan_backward", plan_scaled_backward):
        wrong_keys = find_wrong_gradients(NETWORKS["plain"])
    assert "features.conv0.weight" in wrong_keys
    assert "classifier.weight" not in wrong_keys


@pytest.mark.parametrize("name", NETWORKS)
def test_thread_count_and_earlier_batches_change_no_bit(name):
    results = set()
    for thread_count, batch_sizes in [(1, [22]), (2, [5, 22]), (3, [22, 5, 22])]:
        backprop = Backprop(create_parameters(NETWORKS[name]), compute_loss, 0.2, thread_count)
        for batch_size in batch_sizes:
            backprop.compute_gradient(*create_batch(batch_size, 32, 32), [7])
        gradient = backprop.gradient
        results.add((gradient.trainable.tobytes(), gradient.running_statistics.tobytes()))
    assert len(results) == 1


def test_dropout_keeps_expected_fraction():
    keep_mask = np.empty((100, 7, 1, 143), bool)
    dropout = Dropout(0.2)
    dropout.seed_generators([0], sample_count=1)
    dropout.draw_mask(range(1), keep_mask)
    assert keep_mask.mean() == pytest.approx(0.8, abs=0.005)


@pytest.mark.parametrize("name", NETWORKS)
def test_chunk_size_changes_no_dropout_mask(name):
    gradients = []
    for chunk_pixels in (100, 4096):
        backprop = Backprop(create_parameters(NETWORKS[name], np.float64), compute_loss, 0.3)
        with mock.patch.object(tuning, "TRAINING_CHUNK_PIXELS", chunk_pixels):
            backprop.compute_gradient(*create_batch(7, 12, 12, np.float64), [1])
        gradients.append(backprop.gradient.trainable)
    np.testing.assert_allclose(*gradients, atol=1e-10)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("large_bias", [-1e3, -1e6, -1e30])
def test_inactive_channels_cost_gradient_no_accuracy(name, large_bias):
    gradients = []
    for dtype, bias in [(np.float32, large_bias), (np.float64, -100)]:
        parameters = create_differentiable_parameters(NETWORKS[name], dtype)
        for _, norm in parameters.network.convs.values():
            if norm is not None:
                norm.bias[:2] = bias
        backprop = Backprop(parameters, compute_loss)
        backprop.compute_gradient(*create_batch(6, 16, 16, dtype))
        gradients.append(backprop.gradient.trainable)
    assert_close(*gradients, 1e-5)


def test_memory_grows_linearly_with_depth():
    byte_counts = []
    for depth in (40, 76, 112):
        backprop = Backprop(create_parameters(build_paper_shape(depth, bc=True)), compute_loss)
        backprop.compute_gradient(*create_batch(16, 8, 8))
        byte_counts.append(backprop.nbytes)
    first_increase, second_increase = np.diff(byte_counts)
    assert second_increase < 1.25 * first_increase

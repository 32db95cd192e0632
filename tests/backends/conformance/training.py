"""Conformance of `Backend.create_session`."""

from dataclasses import replace

import numpy as np
import pytest

from densenet_cli.backends.protocols import (
    BatchSpec,
    LossConfig,
    StepConfig,
    StepTotals,
    TrainingData,
    TrainingState,
)
from densenet_cli.model.lowering import LOGITS
from densenet_cli.model.parameters import Parameters
from densenet_cli.reference.inputs import augment_images, normalize_images
from densenet_cli.reference.loss import compute_loss, count_correct
from densenet_cli.reference.network import compute_network_outputs
from densenet_cli.reference.optimizer import BN_MOMENTUM
from densenet_cli.reference.training import compute_gradient, update_parameters
from tests.backends.conformance.cases import (
    NORMALIZATION,
    STANDARD_NETWORK_CASES,
    ConformanceSuite,
    NetworkCase,
    assert_close,
    format_case,
)
from tests.support import create_pixels

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
DEFAULT = NetworkCase(image_count=7, layer_counts=(1, 1))
CONFIG = StepConfig(LossConfig(), weight_decay=0.01)
CLASS_WEIGHTS = np.array([0.5, 3.0, 1.0, 2.0])


def create_state(case):
    network = case.create_network()
    if (stem_norm := network.stem.norm) is not None:
        # A zero scale makes all values of a max pool's window equal, where it has no derivative.
        stem_norm.weight[np.abs(stem_norm.weight) < 0.01] = 0.05
    return TrainingState(network, Parameters(network.shape, FLOAT32).network)


def create_data(case):
    labels = np.random.RandomState(2).randint(case.class_count, size=case.image_count)
    return TrainingData(case.create_images(), labels, None)


def create_batch(indices, step=0, augmentation=None, learning_rate=0.1):
    return BatchSpec(np.array(indices), augmentation, (5, 0, step), learning_rate)


def list_tensors(network):
    """Return the trainable tensors and the running statistics of `network`, each by name."""
    trainable = {"classifier bias": network.bias}
    statistics = {}
    for position, (kernel, norm) in network.convs.items():
        trainable[f"{position} kernel"] = kernel
        if norm is not None:
            trainable[f"{position} BN weight"] = norm.weight
            trainable[f"{position} BN bias"] = norm.bias
            statistics[f"{position} running mean"] = norm.running_mean
            statistics[f"{position} running variance"] = norm.running_var
    return trainable, statistics


def serialize_state(state):
    network = Parameters.from_network(state.network, FLOAT32)
    velocity = Parameters.from_network(state.velocity, FLOAT32)
    arrays = (network.trainable, network.running_statistics, velocity.trainable)
    return [array.tobytes() for array in arrays], state.totals


def run_reference_step(state, config, data, batch):
    """Return the float64 state after `batch`, and the step's logits."""
    x = normalize_images(data.images[batch.indices], data.normalization)
    if batch.augmentation is not None:
        x = augment_images(x, batch.augmentation)
    labels = data.labels[batch.indices]
    parameters = Parameters.from_network(state.network, FLOAT64)
    velocity = Parameters.from_network(state.velocity, FLOAT64)
    loss, logits, gradient = compute_gradient(
        parameters.network, x, labels, lambda *arrays: compute_loss(*arrays, *config.loss)
    )
    update_parameters(parameters, gradient, velocity, batch.learning_rate, config.weight_decay)
    totals = StepTotals(
        state.totals.loss_sum + loss * len(x),
        state.totals.correct_count + count_correct(logits, labels),
    )
    return TrainingState(parameters.network, velocity.network, totals), logits


def count_near_ties(logits, labels, tolerance):
    """Return an upper bound on the change of `correct_count` that rounding the logits can cause."""
    margin = 10 * tolerance * np.abs(logits).max()
    if labels.ndim == 2:
        return (np.abs(logits) < margin).sum() / labels.shape[1]
    return ((logits > logits.max(axis=1, keepdims=True) - margin).sum(axis=1) > 1).sum()


class TrainingConformance(ConformanceSuite):
    def list_cases(self):
        return [*STANDARD_NETWORK_CASES, *self.spec.training_cases]

    def assert_states_close(self, actual, expected, learning_rate):
        weights, statistics = list_tensors(actual.network)
        expected_weights, expected_statistics = list_tensors(expected.network)
        velocities, _ = list_tensors(actual.velocity)
        expected_velocities, _ = list_tensors(expected.velocity)
        # Some gradients vanish by symmetry, so the limit has a floor from the network's others.
        typical_norm = np.median([np.linalg.norm(value) for value in expected_velocities.values()])
        for name, expected_velocity in expected_velocities.items():
            gradient_norm = max(np.linalg.norm(expected_velocity), typical_norm)
            limit = self.spec.gradient_tolerance * gradient_norm
            error = np.linalg.norm(velocities[name] - expected_velocity)
            assert error <= limit, f"the velocity of {name} is off by {error}, above {limit}"
            rounding = np.finfo(FLOAT32).eps * np.linalg.norm(expected_weights[name])
            limit = 2 * learning_rate * limit + rounding
            error = np.linalg.norm(weights[name] - expected_weights[name])
            assert error <= limit, f"{name} is off by {error}, above {limit}"
            assert weights[name].dtype == velocities[name].dtype == FLOAT32, name
        for name, expected_values in expected_statistics.items():
            assert_close(statistics[name], expected_values, self.spec.loss_tolerance, name)

    def assert_steps_match_reference(self, backend, state, config, data, batches):
        """Compare each step with a reference step from the state that the backend had before it."""
        tolerance = self.spec.loss_tolerance
        session = backend.create_session(state, config, data)
        for batch in batches:
            expected, logits = run_reference_step(state, config, data, batch)
            session.run_step(batch)
            state = session.export_state()
            self.assert_states_close(state, expected, batch.learning_rate)
            assert state.totals == session.read_totals()
            np.testing.assert_allclose(state.totals.loss_sum, expected.totals.loss_sum, tolerance)
            np.testing.assert_allclose(
                state.totals.correct_count,
                expected.totals.correct_count,
                atol=count_near_ties(logits, data.labels, tolerance) + 1e-6,
            )

    def test_step_matches_reference(self, backend, case):
        batch = create_batch(range(case.image_count))
        state = create_state(case)
        self.assert_steps_match_reference(backend, state, CONFIG, create_data(case), [batch])

    def test_uneven_batches_with_changing_rates_match_reference(self, backend):
        batches = [
            create_batch([6, 0, 3], step=0),
            create_batch([5, 1, 2, 4], step=1, learning_rate=0.03),
            create_batch([2, 2, 0], step=2, learning_rate=0.2),
            create_batch([4], step=3),
        ]
        state = create_state(DEFAULT)
        self.assert_steps_match_reference(backend, state, CONFIG, create_data(DEFAULT), batches)

    @pytest.mark.parametrize("is_uint8", [False, True])
    def test_augmented_batch_matches_reference(self, backend, is_uint8):
        data = create_data(DEFAULT)
        if is_uint8:
            data = TrainingData(create_pixels(*data.images.shape), data.labels, NORMALIZATION)
        draws = np.array([[0, 4, 4], [1, 4, 4], [0, 0, 8], [1, 8, 1], [1, 3, 6]])
        batches = [create_batch([4, 0, 6, 1, 2], 0, draws), create_batch([3, 5, 0, 1, 2], 1)]
        self.assert_steps_match_reference(backend, create_state(DEFAULT), CONFIG, data, batches)

    @pytest.mark.parametrize(
        ("is_multi_label", "loss_config"),
        [
            pytest.param(False, LossConfig(CLASS_WEIGHTS), id="weighted"),
            pytest.param(False, LossConfig(CLASS_WEIGHTS, True), id="weights normalized"),
            pytest.param(True, LossConfig(), id="multi-label"),
            pytest.param(True, LossConfig(CLASS_WEIGHTS), id="multi-label weighted"),
        ],
    )
    def test_each_loss_matches_reference(self, backend, is_multi_label, loss_config):
        data = create_data(DEFAULT)
        if is_multi_label:
            shape = (DEFAULT.image_count, DEFAULT.class_count)
            data = data._replace(labels=np.random.RandomState(0).randint(-1, 2, shape, np.int8))
        config = CONFIG._replace(loss=loss_config)
        batch = create_batch([5, 0, 2, 3, 6])
        self.assert_steps_match_reference(backend, create_state(DEFAULT), config, data, [batch])

    def test_eps_of_network_is_used_and_exported(self, backend):
        state = create_state(DEFAULT)
        state = state._replace(network=replace(state.network, eps=0.3))
        data = create_data(DEFAULT)
        self.assert_steps_match_reference(backend, state, CONFIG, data, [create_batch([0, 1, 2])])
        assert backend.create_session(state, CONFIG, data).export_state().network.eps == 0.3

    @pytest.mark.parametrize("dropout", [0.0, 0.3])
    def test_resumed_session_gives_identical_bits(self, backend, dropout):
        config = CONFIG._replace(dropout=dropout)
        data = create_data(DEFAULT)
        batches = [
            create_batch([0, 1, 2, 3]),
            create_batch([4, 5, 6], 1),
            create_batch([6, 2, 0], 2),
        ]
        uninterrupted = backend.create_session(create_state(DEFAULT), config, data)
        state = create_state(DEFAULT)
        for batch in batches:
            uninterrupted.run_step(batch)
            resumed = self.spec.create_backend().create_session(state, config, data)
            resumed.run_step(batch)
            state = resumed.export_state()
        assert serialize_state(state) == serialize_state(uninterrupted.export_state())

    def test_session_copies_its_initial_and_exported_states(self, backend):
        initial_state = create_state(DEFAULT)._replace(totals=StepTotals(2.5, 3.0))
        expected = serialize_state(initial_state)
        session = backend.create_session(initial_state, CONFIG, create_data(DEFAULT))
        exported_state = session.export_state()
        session.run_step(create_batch([0, 1, 2]))
        assert serialize_state(session.export_state()) != expected
        assert serialize_state(initial_state) == expected
        assert serialize_state(exported_state) == expected

    def test_reset_discards_totals_of_enqueued_steps(self, backend):
        session = backend.create_session(create_state(DEFAULT), CONFIG, create_data(DEFAULT))
        batch = create_batch([0, 1, 2], learning_rate=0.0)
        session.run_step(batch)
        one_step_totals = session.read_totals()
        session.run_step(batch)
        session.reset_totals()
        assert session.read_totals() == StepTotals()
        session.run_step(batch)
        assert session.read_totals() == one_step_totals != StepTotals()

    def test_executor_uses_current_weights_and_normalization(self, backend):
        data = create_data(DEFAULT)
        data = TrainingData(create_pixels(*data.images.shape), data.labels, NORMALIZATION)
        config = CONFIG._replace(dropout=0.3)
        session = backend.create_session(create_state(DEFAULT), config, data)
        x = normalize_images(data.images, NORMALIZATION)
        for step in range(2):
            session.run_step(create_batch([0, 1, 2], step))
            actual = session.create_executor().compute_outputs(data.images, [LOGITS])[LOGITS]
            expected = compute_network_outputs(session.export_state().network, x)[LOGITS]
            assert_close(actual, expected, self.spec.network_tolerance)

    def run_dropout_step(self, backend, state, data, dropout, step=0):
        """Return the state after one step from zero velocity, whose velocity is the gradient."""
        session = backend.create_session(state, StepConfig(LossConfig(), 0.0, dropout), data)
        session.run_step(create_batch(range(len(data.labels)), step, learning_rate=0.0))
        return session.export_state()

    def test_dropout_masks_depend_on_key(self, backend):
        state = create_state(DEFAULT)
        data = create_data(DEFAULT)
        totals = [self.run_dropout_step(backend, state, data, 0.3, step).totals for step in (0, 1)]
        assert totals[0].loss_sum != totals[1].loss_sum

    @pytest.mark.parametrize("dropout", [0.2, 0.5])
    def test_dropout_scales_second_moment(self, backend, dropout):
        """Dropping at the rate p and scaling by 1 / (1 − p) divides E[x²] by 1 − p."""
        case = NetworkCase(image_count=6, height=12, width=12, k=8, layer_counts=(1,))
        state = create_state(case)
        state.network.head.norm.running_mean[:] = 0
        state.network.head.norm.running_var[:] = 0
        second_moments = []
        for rate in (0.0, dropout):
            norm = self.run_dropout_step(backend, state, create_data(case), rate).network.head.norm
            second_moments.append(
                norm.running_var / BN_MOMENTUM + (norm.running_mean / BN_MOMENTUM) ** 2
            )
        ratios = second_moments[0] / second_moments[1]
        np.testing.assert_allclose(ratios[: case.c0], 1, 1e-3, err_msg="the stem has no dropout")
        np.testing.assert_allclose(ratios[case.c0 :].mean(), 1 - dropout, 0.06)

    @pytest.mark.parametrize("network_case", STANDARD_NETWORK_CASES[:2], ids=format_case)
    def test_dropout_gradient_matches_finite_difference(self, backend, network_case):
        """The reference cannot know the masks, but both passes must use the same ones."""
        state = create_state(network_case)
        data = create_data(network_case)
        velocity = self.run_dropout_step(backend, state, data, 0.4).velocity
        gradient = Parameters.from_network(velocity, FLOAT32).trainable
        gradient_norm = np.linalg.norm(gradient)
        # A larger rounding error of the loss needs a longer step.
        step_length = max(2e-3, 2 * self.spec.loss_tolerance)
        losses = []
        for distance in (step_length, -step_length):
            moved = Parameters.from_network(state.network, FLOAT32)
            moved.trainable += distance * gradient / gradient_norm
            moved_state = state._replace(network=moved.network)
            losses.append(self.run_dropout_step(backend, moved_state, data, 0.4).totals.loss_sum)
        slope = (losses[0] - losses[1]) / (2 * step_length * network_case.image_count)
        np.testing.assert_allclose(slope, gradient_norm, max(0.02, self.spec.gradient_tolerance))

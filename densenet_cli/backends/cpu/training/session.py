"""A training run's state on the CPU, and the step that updates it."""

from functools import partial

import numpy as np

from densenet_cli.backends.cpu.inference.executor import CpuNetworkExecutor
from densenet_cli.backends.cpu.training.backprop import Backprop
from densenet_cli.backends.protocols import (
    BatchSpec,
    NetworkExecutor,
    StepConfig,
    StepTotals,
    TrainingData,
    TrainingState,
)
from densenet_cli.common.arrays import get_result_dtype
from densenet_cli.common.threads import resolve_thread_count
from densenet_cli.model.parameters import Parameters
from densenet_cli.reference.inputs import augment_images, normalize_images
from densenet_cli.reference.loss import compute_loss, count_correct
from densenet_cli.reference.training import update_parameters


class CpuTrainingSession:
    """A `TrainingSession` whose steps are synchronous. A float64 state trains in float64."""

    def __init__(
        self, state: TrainingState, config: StepConfig, data: TrainingData, thread_count: int | None
    ) -> None:
        self._dtype = get_result_dtype(state.network.stem.kernel.dtype)
        self._parameters = Parameters.from_network(state.network, self._dtype)
        self._velocity = Parameters.from_network(state.velocity, self._dtype)
        self._totals = state.totals
        self._weight_decay = config.weight_decay
        self._data = data
        self._thread_count = thread_count
        loss_function = partial(
            compute_loss,
            class_weights=config.loss.class_weights,
            normalize_weights=config.loss.normalize_weights,
        )
        self._backprop = Backprop(
            self._parameters, loss_function, config.dropout, resolve_thread_count(thread_count)
        )

    @np.errstate(all="ignore")
    def run_step(self, batch: BatchSpec) -> None:
        x = normalize_images(self._data.images[batch.indices], self._data.normalization)
        if batch.augmentation is not None:
            x = augment_images(x, batch.augmentation)
        labels = self._data.labels[batch.indices]
        loss, logits = self._backprop.compute_gradient(x, labels, batch.dropout_key)
        update_parameters(
            self._parameters,
            self._backprop.gradient,
            self._velocity,
            batch.learning_rate,
            self._weight_decay,
        )
        self._totals = self._totals.add_step(loss, len(labels), count_correct(logits, labels))

    def read_totals(self) -> StepTotals:
        return self._totals

    def reset_totals(self) -> None:
        self._totals = StepTotals()

    def export_state(self) -> TrainingState:
        return TrainingState(
            network=Parameters.from_network(self._parameters.network, self._dtype).network,
            velocity=Parameters.from_network(self._velocity.network, self._dtype).network,
            totals=self._totals,
        )

    def create_executor(self) -> NetworkExecutor:
        return CpuNetworkExecutor(
            self._parameters.network, self._data.normalization, self._thread_count
        )

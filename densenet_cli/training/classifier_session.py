"""Training with `--freeze`: a linear classifier on cached embeddings, always on the host."""

from collections.abc import Sequence

import numpy as np

from densenet_cli.backends.convolution import limit_blas_threads
from densenet_cli.backends.protocols import BatchSpec, StepConfig, StepTotals, TrainingState
from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import Size
from densenet_cli.model.lowering import LOGITS
from densenet_cli.model.network_weights import Network
from densenet_cli.reference.loss import compute_loss, count_correct
from densenet_cli.reference.optimizer import apply_sgd_step

EVALUATION_BATCH_SIZE = 1024


class LinearClassifier:
    """A copy of a network's classifier: a `NetworkExecutor` whose inputs are (N, features)."""

    def __init__(self, network: Network) -> None:
        #: (classes, features)
        self.weights = np.array(network.head.kernel[0, 0].T, np.float32, order="C")
        self.bias = np.array(network.bias, np.float32)

    def choose_batch_size(self, image_size: Size) -> int:
        return EVALUATION_BATCH_SIZE

    def compute_outputs(self, images: Array, names: Sequence[str]) -> dict[str, Array]:
        with limit_blas_threads():
            return {LOGITS: self.compute_logits(images)}

    def compute_logits(self, embeddings: Array) -> Array:
        return np.asarray(embeddings @ self.weights.T + self.bias)

    def copy_into(self, network: Network) -> Network:
        """Return `network` with a copy of this classifier."""
        return network.replace_classifier(self.weights.T.copy(), self.bias.copy())


class ClassifierSession:
    """A `TrainingSession` that updates only the classifier. `embeddings` is (N, features)."""

    def __init__(
        self, state: TrainingState, config: StepConfig, embeddings: Array, labels: Array
    ) -> None:
        self._initial_state = state
        self._classifier = LinearClassifier(state.network)
        self._velocity = LinearClassifier(state.velocity)
        self._totals = state.totals
        self._config = config
        self._embeddings = embeddings
        self._labels = labels

    @np.errstate(all="ignore")  # The loop reports a loss that is not finite.
    def run_step(self, batch: BatchSpec) -> None:
        embeddings = self._embeddings[batch.indices]
        labels = self._labels[batch.indices]
        # With several BLAS threads, the order of the sums could depend on the core count.
        with limit_blas_threads():
            logits = self._classifier.compute_logits(embeddings)
            loss, logit_gradient = compute_loss(logits, labels, *self._config.loss)
            weight_gradient = logit_gradient.T @ embeddings
        for values, gradient, velocity in [
            (self._classifier.weights, weight_gradient, self._velocity.weights),
            (self._classifier.bias, logit_gradient.sum(axis=0), self._velocity.bias),
        ]:
            apply_sgd_step(
                values, gradient, velocity, batch.learning_rate, self._config.weight_decay
            )
        self._totals = self._totals.add_step(loss, len(labels), count_correct(logits, labels))

    def read_totals(self) -> StepTotals:
        return self._totals

    def reset_totals(self) -> None:
        self._totals = StepTotals()

    def export_state(self) -> TrainingState:
        return TrainingState(
            self._classifier.copy_into(self._initial_state.network),
            self._velocity.copy_into(self._initial_state.velocity),
            self._totals,
        )

    def create_executor(self) -> LinearClassifier:
        return self._classifier

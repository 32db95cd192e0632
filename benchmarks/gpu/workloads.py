"""The networks of the GPU benchmark, with seeded weights and data."""

from typing import NamedTuple

import numpy as np

from densenet_cli.backends.protocols import (
    BatchSpec,
    LossConfig,
    StepConfig,
    TrainingData,
    TrainingState,
)
from densenet_cli.model.parameters import Parameters
from densenet_cli.model.presets import PRESETS, build_paper_shape
from densenet_cli.model.stages import NetworkShape
from densenet_cli.reference.inputs import AUGMENTATION_PADDING, Normalization
from densenet_cli.reference.optimizer import initialize_parameters

FLOAT32 = np.dtype(np.float32)
BATCH_SIZE = 64
NORMALIZATION = Normalization(mean=(0.49, 0.48, 0.45), std=(0.25, 0.24, 0.26))
STEP_CONFIG = StepConfig(LossConfig(), weight_decay=1e-4)


class Workload(NamedTuple):
    shape: NetworkShape
    image_side: int

    def create_state(self):
        """Return the state in which training starts."""
        parameters = initialize_parameters(self.shape, FLOAT32, np.random.RandomState(0))
        return TrainingState(parameters.network, Parameters(self.shape, FLOAT32).network)

    def create_data(self, image_count=BATCH_SIZE):
        """Return random uint8 images with random labels."""
        rng = np.random.default_rng(0)
        images = rng.integers(0, 256, (image_count, self.image_side, self.image_side, 3), np.uint8)
        labels = rng.integers(0, self.shape.class_count, image_count)
        return TrainingData(images, labels, NORMALIZATION)


WORKLOADS = {
    "DenseNet-40-12": Workload(build_paper_shape(40, 12, c0=16), 32),
    "DenseNet-BC-100-12": Workload(build_paper_shape(100, 12, bc=True), 32),
    "DenseNet-121": Workload(PRESETS["densenet121"], 224),
    "DenseNet-BC-250-24": Workload(build_paper_shape(250, 24, bc=True), 32),
}


def create_batch(image_count=BATCH_SIZE, *, augment=False, learning_rate=0.01):
    """Return a step on the first `image_count` images."""
    limits = [2, 2 * AUGMENTATION_PADDING + 1, 2 * AUGMENTATION_PADDING + 1]
    draws = np.random.default_rng(1).integers(0, limits, (image_count, 3)) if augment else None
    return BatchSpec(np.arange(image_count), draws, (0, 0, 0), learning_rate)

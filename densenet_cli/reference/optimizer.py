"""Weight initialization, and SGD with Nesterov momentum as PyTorch computes it."""

import numpy as np

from densenet_cli.common.arrays import Array, DType
from densenet_cli.model.parameters import Parameters
from densenet_cli.model.stages import NetworkShape

MOMENTUM = 0.9
BN_MOMENTUM = 0.1
# An update makes several passes over the weights, which are fastest on chunks that stay in cache.
UPDATE_CHUNK_SIZE = 1 << 16


def initialize_parameters(
    shape: NetworkShape, dtype: DType, random: np.random.RandomState
) -> Parameters:
    """Draw MSRA normal kernels, scaled by fan-out as in the authors' code. BN is the identity."""
    parameters = Parameters(shape, dtype)
    for position, (kernel, norm) in parameters.network.convs.items():
        if position.part != "head":
            fan_out = kernel[:, :, 0].size
            kernel[...] = random.normal(0, np.sqrt(2 / fan_out), kernel.shape)
        if norm:
            norm.weight[:] = 1
            norm.running_var[:] = 1
    classifier = parameters.network.head.kernel[0, 0]
    classifier[...] = initialize_classifier(classifier.shape, random)
    return parameters


def initialize_classifier(shape: tuple[int, ...], random: np.random.RandomState) -> Array:
    """Draw weights of `shape` (features, classes), uniform within ±1 / sqrt(features)."""
    return np.asarray(random.uniform(-1, 1, shape) / np.sqrt(shape[0]))


def apply_sgd_step(
    weights: Array, gradient: Array, velocity: Array, learning_rate: float, weight_decay: float
) -> None:
    """Update `weights` and `velocity` in place. All three arrays have the same shape."""
    for start in range(0, len(weights), UPDATE_CHUNK_SIZE):
        chunk = slice(start, start + UPDATE_CHUNK_SIZE)
        update = gradient[chunk] + weight_decay * weights[chunk]
        velocity[chunk] *= MOMENTUM
        velocity[chunk] += update
        update += MOMENTUM * velocity[chunk]
        weights[chunk] -= learning_rate * update

"""The random draws of a training run, and the division of an epoch into batches.

Each draw is seeded by its purpose, epoch and step. No generator state is carried from one step to
the next, so a run can resume after any step.
"""

from enum import IntEnum

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.reference.inputs import AUGMENTATION_PADDING

# The exclusive upper bounds of an image's (mirror, top, left).
_AUGMENTATION_BOUNDS = np.array([2, 2 * AUGMENTATION_PADDING + 1, 2 * AUGMENTATION_PADDING + 1])


class RandomPurpose(IntEnum):
    """The values are part of the seeds, so a stored run depends on them."""

    WEIGHTS = 0
    HOLD_OUT = 1
    SHUFFLE = 2
    AUGMENT = 3


def create_random_stream(
    seed: int, purpose: RandomPurpose, epoch: int = 0, step: int = 0
) -> np.random.RandomState:
    return np.random.RandomState([seed, purpose, epoch, step])


def compute_batch_sizes(image_count: int, max_batch_size: int) -> list[int]:
    """Divide `image_count` images into batches whose sizes differ by at most one.

    A step on a few remaining images would distort BN's statistics and the gradient. BN needs two
    images, so with a `max_batch_size` of 2, one batch may have 3.
    """
    min_step_count = -(-image_count // max_batch_size)
    max_step_count = max(image_count // min(max_batch_size, 2), 1)
    step_count = min(min_step_count, max_step_count)
    return [
        image_count // step_count + (step < image_count % step_count) for step in range(step_count)
    ]


class BatchSampler:
    """Draws the batches of the training images `indices`, and their augmentation."""

    def __init__(self, indices: Array, max_batch_size: int, seed: int) -> None:
        self._indices = indices
        self._max_batch_size = max_batch_size
        self._seed = seed
        # Reseeding a generator is many times faster than constructing one in each step.
        self._augmentation_random = np.random.RandomState(0)
        self.steps_per_epoch = len(compute_batch_sizes(len(indices), max_batch_size))

    def draw_batches(self, epoch: int, skipped_image_count: int = 0) -> list[Array]:
        """Return the indices of each batch that follows the first images of `epoch`."""
        random = create_random_stream(self._seed, RandomPurpose.SHUFFLE, epoch)
        remaining_indices = random.permutation(self._indices)[skipped_image_count:]
        batch_sizes = compute_batch_sizes(len(remaining_indices), self._max_batch_size)
        return np.split(remaining_indices, np.cumsum(batch_sizes))[:-1]

    def draw_augmentation(self, epoch: int, step: int, image_count: int) -> Array:
        """Return the (`image_count`, 3) draws of `reference.inputs.augment_images`."""
        self._augmentation_random.seed([self._seed, RandomPurpose.AUGMENT, epoch, step])
        return self._augmentation_random.randint(0, _AUGMENTATION_BOUNDS, (image_count, 3))

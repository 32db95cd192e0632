"""Dropout masks that depend on neither the chunk size nor the thread count."""

from collections.abc import Sequence

import numpy as np

from densenet_cli.common.arrays import Array

# Each 64-bit random word yields four 16-bit draws.
DRAWS_PER_WORD = 4
DRAW_RANGE = 1 << 16


class Dropout:
    """Each sample draws its masks, layer after layer, from a generator of its own."""

    def __init__(self, rate: float) -> None:
        self.rate = rate
        self._generators: list[np.random.PCG64] = []

    def seed_generators(self, key: Sequence[int], sample_count: int) -> None:
        """Start a batch. Each sample's seed is `key` followed by its index in the batch."""
        self._generators = [np.random.PCG64([*key, index]) for index in range(sample_count)]

    def draw_mask(self, samples: range, keep_mask: Array) -> None:
        """Fill `keep_mask`, (C, H, N, W), for the N samples with the indices `samples`."""
        channel_count, height, _, width = keep_mask.shape
        draw_count = channel_count * height * width
        word_count = -(-draw_count // DRAWS_PER_WORD)
        words = np.array([self._generators[index].random_raw(word_count) for index in samples])
        is_kept = words.view(np.uint16)[:, :draw_count] >= int(self.rate * DRAW_RANGE)
        keep_mask[...] = np.moveaxis(is_kept.reshape(-1, channel_count, height, width), 0, 2)

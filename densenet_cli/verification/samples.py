"""Keep a bounded selection of a streamed comparison's samples, for the diagnosis."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array

# Explaining a layer requires a few times as many pixels as it has weights for one output.
FAILING_PIXEL_COUNT = 8192
PASSING_PIXEL_COUNT = 4096


class Samples(NamedTuple):
    """NHWC samples of both arrays."""

    actual: Array
    expected: Array
    is_failing: Array  # (N, groups)

    def take(self, indices: Array) -> "Samples":
        return Samples(*(array[indices] for array in self))


class SampleCollector:
    """Keeps each group's first failing samples, and the first samples that pass in it."""

    def __init__(self, pixel_count: int, group_count: int) -> None:
        #: Both by `is_failing`.
        self._limits = {
            True: -(-FAILING_PIXEL_COUNT // pixel_count),
            False: -(-PASSING_PIXEL_COUNT // pixel_count),
        }
        self._counts = {key: np.zeros(group_count, np.int64) for key in self._limits}
        self._chunks: list[Samples] = []
        self._sample_count = 0

    def add_chunk(self, chunk: Samples, failing_groups: Iterable[int]) -> None:
        """Add the next chunk. `failing_groups` are those to be explained, as far as is known."""
        group_indices = list(failing_groups)
        # The first samples are passing ones for any group that fails only in a later chunk.
        is_kept = self._sample_count + np.arange(len(chunk.actual)) < self._limits[False]
        self._sample_count += len(chunk.actual)
        for is_failing, limit in self._limits.items():
            is_member = chunk.is_failing == is_failing
            counts = self._counts[is_failing]
            ranks = counts[group_indices] + np.cumsum(is_member[:, group_indices], axis=0)
            is_kept |= (is_member[:, group_indices] & (ranks <= limit)).any(axis=1)
            counts += is_member.sum(axis=0)
        if is_kept.any():
            self._chunks.append(chunk if is_kept.all() else chunk.take(is_kept))

    def select_samples(self, group_index: int) -> Samples:
        """Return the kept samples that fail in a group, followed by those that pass in it."""
        parts = []
        for is_failing, remaining_count in self._limits.items():
            for chunk in self._chunks:
                indices = np.flatnonzero(chunk.is_failing[:, group_index] == is_failing)
                parts.append(chunk.take(indices[:remaining_count]))
                remaining_count -= len(parts[-1].actual)
        return Samples(*map(np.concatenate, zip(*parts, strict=True)))

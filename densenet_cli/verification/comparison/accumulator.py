"""Reduce the per-value errors of one chunk of samples to `ErrorStatistics`."""

from collections.abc import Sequence

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.verification.comparison.drift import Drift
from densenet_cli.verification.comparison.error_statistics import (
    PLANE_AXES,
    ErrorStatistics,
    Mismatch,
    WorstValue,
)
from densenet_cli.verification.comparison.groups import ChannelGroups
from densenet_cli.verification.comparison.precision import Precision, select_coarsest
from densenet_cli.verification.comparison.value_errors import (
    BoundedErrors,
    GroupValues,
    count_unchecked_values,
    reduce_pixels_max,
    zero_non_finite,
)


def _find_common_value(values: Array) -> str | None:
    masks = {"zero": values == 0, "NaN": np.isnan(values), "infinite": np.isinf(values)}
    return next((name for name, mask in masks.items() if mask.all()), None)


def _is_overflow(group: GroupValues, mismatch_mask: Array, precision: Precision) -> bool:
    """Return whether each mismatch, or an operand of it, is beyond the range of `precision`."""
    if (np.abs(group.actual[mismatch_mask]) < precision.overflow_threshold).all():
        return False
    is_affected = np.abs(zero_non_finite(group.expected)) >= precision.overflow_threshold
    is_affected &= np.sign(group.actual) != -np.sign(group.expected)
    if group.find_operand_overflow:
        is_affected |= group.find_operand_overflow(precision)
    return bool(is_affected[mismatch_mask].all())


class ChunkAccumulator:
    """A criterion adds the groups of one chunk, in ascending order.

    `candidates` lists, from the finest, the precisions that may become `finest_precision`.
    """

    def __init__(
        self,
        groups: ChannelGroups,
        sample_indices: range,
        precision: Precision,
        candidates: Sequence[Precision],
        *,
        keep_all_mismatches: bool,
    ) -> None:
        self.groups = groups
        self.is_integer_valued = False
        #: (N, C): the largest error ratio of each sample and channel.
        self.error_ratios = np.zeros((len(sample_indices), groups.channel_count))
        self._first_sample_index = sample_indices.start
        self._precision = precision
        self._candidates = list(candidates)
        self._keep_all_mismatches = keep_all_mismatches
        self._max_errors = np.zeros(groups.channel_count)
        self._mismatch_counts = np.zeros(groups.channel_count, np.int64)
        self._unchecked_counts = np.zeros(groups.channel_count, np.int64)
        self._mismatches: dict[int, Mismatch] = {}
        self._worst_passing: tuple[float, GroupValues, BoundedErrors] | None = None

    def add_passing_channels(
        self, error_ratios: Array, max_errors: Array, finest_precision: Precision
    ) -> None:
        """Record channels that are known to pass. `add_group` then overwrites the others."""
        self.error_ratios = error_ratios
        self._max_errors = max_errors
        self._candidates = [
            candidate
            for candidate in self._candidates
            if select_coarsest(candidate, finest_precision) == candidate
        ]

    def discard_candidates(self) -> None:
        """Report no finest precision, because the criterion does not depend on one."""
        self._candidates = []

    def add_group(self, group: GroupValues, magnitudes: Array | None = None) -> None:
        """`magnitudes` is passed to `count_unchecked_values`."""
        channels = self.groups.get_channels(group.group_index)
        errors = group.bound_errors(self._precision)
        self.error_ratios[:, channels] = reduce_pixels_max(errors.error_ratio)
        self._max_errors[channels] = errors.error.reshape(len(errors.error), -1).max(axis=1)
        self._unchecked_counts[channels] = count_unchecked_values(
            group.expected, errors, magnitudes
        )
        max_ratio = float(self.error_ratios[:, channels].max())
        if max_ratio > 1:
            mismatch_mask = errors.error_ratio > 1
            self._mismatch_counts[channels] = mismatch_mask.sum(axis=(1, 2, 3))
            if self._keep_all_mismatches or not self._mismatches:
                mismatch = self._create_mismatch(group, errors, mismatch_mask)
                self._mismatches[group.group_index] = mismatch
        elif not self._worst_passing or max_ratio > self._worst_passing[0]:
            self._worst_passing = max_ratio, group, errors
        while self._candidates and not self._passes_in(self._candidates[0], group, max_ratio):
            del self._candidates[0]

    def _passes_in(self, precision: Precision, group: GroupValues, max_ratio: float) -> bool:
        """`max_ratio` is the group's largest error ratio in the comparison's own precision."""
        is_float16 = precision.name == "float16"
        if is_float16 and np.abs(zero_non_finite(group.actual)).max() > precision.max_value:
            return False
        if precision != self._precision:
            max_ratio = group.bound_errors(precision).error_ratio.max()
        return max_ratio <= 1

    def _find_worst_value(self, group: GroupValues, errors: BoundedErrors) -> WorstValue:
        ratios = errors.error_ratio
        # Values that fail as a whole share one ratio, so the error breaks ties.
        flat_index = np.where(ratios == ratios.max(), errors.error, -1).argmax()
        index = channel, row, sample, column = tuple(
            map(int, np.unravel_index(flat_index, ratios.shape))
        )
        first_channel = self.groups.get_channels(group.group_index).start
        return WorstValue(
            float(ratios[index]),
            group.group_index,
            (self._first_sample_index + sample, row, column, first_channel + channel),
            float(group.actual[index]),
            float(group.expected[index]),
            ratios[:, :, sample].max(axis=0),
        )

    def _create_mismatch(
        self, group: GroupValues, errors: BoundedErrors, mismatch_mask: Array
    ) -> Mismatch:
        offsets = {
            "samples": self._first_sample_index,
            "channels": self.groups.get_channels(group.group_index).start,
        }
        indices = {}
        for name, axis in PLANE_AXES.items():
            has_mismatch = mismatch_mask.any(axis=tuple({0, 1, 2, 3} - {axis}))
            indices[name] = set((np.flatnonzero(has_mismatch) + offsets.get(name, 0)).tolist())
        values = group.actual[mismatch_mask]
        return Mismatch(
            len(values),
            indices,
            _find_common_value(values),
            mismatch_mask.any(axis=(0, 2)),
            self._find_worst_value(group, errors),
            _is_overflow(group, mismatch_mask, self._precision),
        )

    def create_statistics(self, drift: Drift, drift_ratios: Array) -> ErrorStatistics:
        if self._mismatches:
            worst = self._mismatches[min(self._mismatches)].worst
        else:
            assert self._worst_passing is not None
            worst = self._find_worst_value(*self._worst_passing[1:])
        return ErrorStatistics(
            drift=drift.differences.reduce_samples(),
            has_drifted=drift_ratios.max(axis=0) > 1,
            max_errors=self._max_errors,
            channel_ratios=self.error_ratios.max(axis=0),
            sample_ratios=self.error_ratios.max(axis=1).tolist(),
            mismatch_counts=self._mismatch_counts,
            unchecked_counts=self._unchecked_counts,
            finest_precision=self._candidates[0] if self._candidates else None,
            is_integer_valued=self.is_integer_valued,
            mismatches=self._mismatches,
            worst=worst,
        )

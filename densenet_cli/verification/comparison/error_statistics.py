"""The statistics of a comparison. Those of consecutive chunks of samples merge into one."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.verification.comparison.differences import Differences
from densenet_cli.verification.comparison.precision import Precision, select_coarsest

#: The axis of planes for each name, in NHWC order.
PLANE_AXES = {"samples": 2, "rows": 1, "columns": 3, "channels": 0}


class WorstValue(NamedTuple):
    """The value with the largest error ratio in a group."""

    error_ratio: float
    group_index: int
    nhwc_index: tuple[int, ...]
    actual: float
    expected: float
    pixel_ratios: Array  # (H, W): the largest error ratios in the value's sample and group.


def select_worst(first: WorstValue, second: WorstValue) -> WorstValue:
    return second if second.error_ratio > first.error_ratio else first


@dataclass
class Mismatch:
    """The values of one group that fail the criterion."""

    value_count: int
    indices: dict[str, set[int]]  # For each name in PLANE_AXES, the indices with a failing value.
    common_value: str | None  # "zero", "NaN" or "infinite", if all failing values are that.
    pixel_mask: Array  # (H, W)
    worst: WorstValue
    is_overflow: bool  # Whether overflow explains every failing value.

    def merge(self, other: "Mismatch") -> None:
        self.value_count += other.value_count
        for name, indices in other.indices.items():
            self.indices[name] |= indices
        if self.common_value != other.common_value:
            self.common_value = None
        self.pixel_mask |= other.pixel_mask
        self.worst = select_worst(self.worst, other.worst)
        self.is_overflow &= other.is_overflow


@dataclass
class ErrorStatistics:
    """An error ratio is an error divided by its bound. Arrays are indexed by channel."""

    drift: Differences
    has_drifted: Array  # Whether the drift may exceed the end-to-end bound.
    max_errors: Array  # From the values that the criterion expects.
    channel_ratios: Array
    sample_ratios: list[float]
    mismatch_counts: Array
    unchecked_counts: Array
    finest_precision: Precision | None  # The finest in which all values pass.
    is_integer_valued: bool  # Whether the criterion required integers to be equal.
    #: By ascending group index. Without isolation, errors propagate, so it has only the first.
    mismatches: dict[int, Mismatch]
    #: In the first group with a mismatch or, if there is none, in any group.
    worst: WorstValue

    def merge(self, other: "ErrorStatistics", *, keep_all_mismatches: bool) -> None:
        """Add the statistics of the next chunk."""
        with np.errstate(all="ignore"):
            self.drift = self.drift.merge(other.drift)
        self.has_drifted |= other.has_drifted
        self.max_errors = np.maximum(self.max_errors, other.max_errors)
        self.channel_ratios = np.maximum(self.channel_ratios, other.channel_ratios)
        self.sample_ratios += other.sample_ratios
        self.mismatch_counts += other.mismatch_counts
        self.unchecked_counts += other.unchecked_counts
        if self.finest_precision and other.finest_precision:
            self.finest_precision = select_coarsest(self.finest_precision, other.finest_precision)
        else:
            self.finest_precision = None
        self.is_integer_valued &= other.is_integer_valued
        for group_index, mismatch in other.mismatches.items():
            if group_index in self.mismatches:
                self.mismatches[group_index].merge(mismatch)
            else:
                self.mismatches[group_index] = mismatch
        group_indices = sorted(self.mismatches)[: None if keep_all_mismatches else 1]
        self.mismatches = {index: self.mismatches[index] for index in group_indices}
        if group_indices:
            self.worst = self.mismatches[group_indices[0]].worst
        else:
            self.worst = select_worst(self.worst, other.worst)

"""Accumulate statistics of channel groups, one chunk at a time."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from densenet_cli.common.arrays import Array, split_range
from densenet_cli.model.block_shape import BlockShape

# A float64 chunk of this size stays in the CPU's cache through several passes.
CHUNK_VALUE_COUNT = 1 << 18


def compute_layer_offsets(shape: BlockShape) -> Array:
    """Return the first channel of the block's input, and then of each layer's output."""
    layer_indices = range(-1, shape.layer_count)
    return np.array([shape.get_output_slice(index).start for index in layer_indices])


@dataclass
class Statistics:
    """Each array has one entry for each group. The last four cover only the finite values."""

    finite_count: Array
    nonpositive_count: Array
    nan_count: Array
    infinite_count: Array
    minimum: Array
    maximum: Array
    mean: Array
    squared_deviation_sum: Array

    @classmethod
    def create_empty(cls, group_count: int) -> "Statistics":
        return cls(
            finite_count=np.zeros(group_count, np.int64),
            nonpositive_count=np.zeros(group_count, np.int64),
            nan_count=np.zeros(group_count, np.int64),
            infinite_count=np.zeros(group_count, np.int64),
            minimum=np.full(group_count, np.inf),
            maximum=np.full(group_count, -np.inf),
            mean=np.zeros(group_count),
            squared_deviation_sum=np.zeros(group_count),
        )

    @np.errstate(all="ignore")
    def merge(self, other: "Statistics") -> None:
        """Include the values of `other`, with the pairwise update of mean and variance."""
        mean_difference = other.mean - self.mean
        other_fraction = other.finite_count / np.maximum(self.finite_count + other.finite_count, 1)
        mean_update = mean_difference * other_fraction
        self.squared_deviation_sum += (
            other.squared_deviation_sum + mean_update * self.finite_count * mean_difference
        )
        self.mean += mean_update
        self.minimum = np.minimum(self.minimum, other.minimum)
        self.maximum = np.maximum(self.maximum, other.maximum)
        self.finite_count += other.finite_count
        self.nonpositive_count += other.nonpositive_count
        self.nan_count += other.nan_count
        self.infinite_count += other.infinite_count

    def serialize_groups(self) -> Iterator[dict[str, float | None]]:
        """Yield each group's JSON fields. A statistic of no values is None."""
        std = np.sqrt(self.squared_deviation_sum / np.maximum(self.finite_count, 1))
        columns = {"min": self.minimum, "max": self.maximum, "mean": self.mean, "std": std}
        for index, finite_count in enumerate(self.finite_count.tolist()):
            nan_count = int(self.nan_count[index])
            infinite_count = int(self.infinite_count[index])
            value_count = finite_count + nan_count + infinite_count
            fields = {
                name: float(values[index]) if finite_count else None
                for name, values in columns.items()
            }
            nonpositive_count = int(self.nonpositive_count[index])
            fields["zeroed"] = nonpositive_count / value_count if value_count else None
            fields["nan"] = nan_count
            fields["inf"] = infinite_count
            yield fields


def compute_statistics(x: Array, group_offsets: Array) -> Statistics:
    """Return the statistics of `x` (..., C). Each group of channels starts at its offset."""
    channel_count = x.shape[-1]
    rows = x.reshape(-1, channel_count)
    statistics = Statistics.create_empty(len(group_offsets))
    with np.errstate(all="ignore"):
        for row_range in split_range(len(rows), max(1, CHUNK_VALUE_COUNT // channel_count)):
            chunk = rows[row_range.start : row_range.stop].astype(np.float64)
            statistics.merge(_compute_chunk_statistics(chunk, group_offsets))
    return statistics


def _compute_chunk_statistics(x: Array, group_offsets: Array) -> Statistics:
    """Return the statistics of the float64 matrix `x` (pixels, C), which is overwritten."""

    def reduce_groups(operation: np.ufunc, values: Array, dtype: type | None = None) -> Array:
        return np.asarray(operation.reduceat(operation.reduce(values, 0, dtype), group_offsets))

    group_widths = np.diff(group_offsets, append=x.shape[1])
    nonpositive_count = reduce_groups(np.add, x <= 0, np.int32)
    sums = reduce_groups(np.add, x)
    is_all_finite = np.isfinite(sums).all()
    if is_all_finite:
        nan_count = infinite_count = np.zeros(len(group_offsets), np.int64)
    else:
        nan_count = reduce_groups(np.add, np.isnan(x), np.int32)
        infinite_count = reduce_groups(np.add, np.isinf(x), np.int32)
        x[np.isinf(x)] = np.nan
        sums = reduce_groups(np.add, np.nan_to_num(x))
    finite_count = group_widths * len(x) - nan_count - infinite_count
    # fmin and fmax ignore NaN, so a group without finite values gets the initial value.
    minimum = np.fmin(reduce_groups(np.fmin, x), np.inf)
    maximum = np.fmax(reduce_groups(np.fmax, x), -np.inf)
    mean = sums / np.maximum(finite_count, 1)
    x -= np.repeat(mean, group_widths)
    if not is_all_finite:
        x[np.isnan(x)] = 0
    return Statistics(
        finite_count=finite_count,
        nonpositive_count=nonpositive_count,
        nan_count=nan_count,
        infinite_count=infinite_count,
        minimum=minimum,
        maximum=maximum,
        mean=mean,
        squared_deviation_sum=reduce_groups(np.add, np.square(x, out=x)),
    )

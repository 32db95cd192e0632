"""Describe in one phrase what the mismatching values of a layer have in common."""

import math
from collections.abc import Iterable, Sequence
from itertools import groupby, pairwise

from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import Size, get_same_padding
from densenet_cli.io.npy import Shape
from densenet_cli.verification.comparison.error_statistics import Mismatch

# A longer list of indices and ranges is summarized.
MAX_LISTED_RANGES = 8
# An axis is named only if random mismatches would be confined to as few indices less often.
SIGNIFICANCE_LEVEL = 1e-3
# An axis whose mismatches cover more of its indices is named only if no other axis is.
MAX_INFORMATIVE_FRACTION = 0.75
# A region counts as filled, or as covered, if more than this fraction of its values mismatch.
FILLED_FRACTION = 0.9
COVERED_FRACTION = 0.25


def join_with_and(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def format_indices(noun: str, indices: Iterable[int]) -> str:
    """Return a phrase such as "columns 7, 8, 15 and 16". `noun` is singular."""
    ordered = sorted(indices)
    steps = {later - earlier for earlier, later in pairwise(ordered)}
    if len(ordered) > MAX_LISTED_RANGES and len(steps) == 1 and steps != {1}:
        return f"{noun}s {ordered[0]}, {ordered[1]}, {ordered[2]}, … {ordered[-1]}"
    parts: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        consecutive = [index for _, index in pairs]
        if len(consecutive) > 2:
            parts.append(f"{consecutive[0]}–{consecutive[-1]}")
        else:
            parts.extend(map(str, consecutive))
    if len(parts) > MAX_LISTED_RANGES:
        return f"{len(ordered):,} {noun}s from {ordered[0]} to {ordered[-1]}"
    return f"{noun}s {join_with_and(parts)}" if len(ordered) > 1 else f"{noun} {parts[0]}"


def _is_significant(index_count: int, axis_length: int, mismatch_count: int) -> bool:
    """Return whether chance would rarely confine the mismatches to `index_count` indices."""
    if index_count == axis_length:
        return False
    log_subset_count = (
        math.lgamma(axis_length + 1)
        - math.lgamma(index_count + 1)
        - math.lgamma(axis_length - index_count + 1)
    )
    log_probability = log_subset_count + mismatch_count * math.log(index_count / axis_length)
    return index_count == 1 or log_probability < math.log(SIGNIFICANCE_LEVEL)


def is_confined_to_border(pixel_mask: Array, kernel_size: Size) -> bool:
    """Return whether all pixels of the (H, W) mask read the padding, and not by chance."""
    (top, bottom), (left, right) = map(get_same_padding, kernel_size)
    height, width = pixel_mask.shape
    interior = pixel_mask[top : height - bottom, left : width - right]
    probability = (1 - interior.size / pixel_mask.size) ** int(pixel_mask.sum())
    return not interior.any() and probability < SIGNIFICANCE_LEVEL / 10


def _select_axes(mismatch: Mismatch, lengths: dict[str, int]) -> dict[str, set[int]]:
    """Return the indices along the axes that are worth naming."""
    significant = {
        name: indices
        for name, indices in mismatch.indices.items()
        if _is_significant(len(indices), lengths[name], mismatch.value_count)
    }
    informative = {
        name: indices
        for name, indices in significant.items()
        if len(indices) <= MAX_INFORMATIVE_FRACTION * lengths[name]
    }
    return informative or significant


def describe_mismatch(mismatch: Mismatch, shape: Shape, kernel_size: Size) -> str:
    """Return the value of the JSON key `location`. `shape` is the layer's, in NHWC order."""
    lengths = dict(zip(mismatch.indices, shape, strict=True))
    axes = _select_axes(mismatch, lengths)
    spatial_axes = [name for name in axes if name in ("rows", "columns")]
    parts = [format_indices(name[:-1], indices) for name, indices in axes.items()]
    if not spatial_axes and is_confined_to_border(mismatch.pixel_mask, kernel_size):
        parts.append("the border")
    region = ", ".join(parts)
    edges = [f"the last {name[:-1]}" for name in spatial_axes if axes[name] == {lengths[name] - 1}]
    edge_remark = f" ({join_with_and(edges)})" if edges else ""
    region_size = math.prod(
        len(axes[name]) if name in axes else length for name, length in lengths.items()
    )
    fraction = mismatch.value_count / region_size
    if mismatch.common_value and fraction > FILLED_FRACTION:
        verb = "are all" if any(len(indices) > 1 for indices in axes.values()) else "is"
        return f"{region or 'every value'} {verb} {mismatch.common_value}{edge_remark}"
    value_remark = f", where they are {mismatch.common_value}" if mismatch.common_value else ""
    if region:
        return f"{region} only{edge_remark}{value_remark}"
    extent = "all over" if fraction > COVERED_FRACTION else "scattered over"
    return f"{extent} the layer{value_remark}"

"""Hypotheses about the position at which each tap, or spatial element, of a kernel is applied."""

from collections.abc import Iterator

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import Size
from densenet_cli.verification.comparison.location import join_with_and
from densenet_cli.verification.diagnosis.cause import Cause
from densenet_cli.verification.diagnosis.hypothesis import Hypothesis
from densenet_cli.verification.diagnosis.layer_sample import LayerSample
from densenet_cli.verification.diagnosis.least_squares import (
    MAX_UNKNOWN_COUNT,
    choose_pixel_count,
    fit_components,
    select_pixels,
)


def _describe_tap_counts(mixing: Array) -> Cause:
    """Describe taps that are applied at their own position, but not exactly once."""
    counts = {(i, j): mixing[i + 1, j + 1, i, j] for i, j in np.ndindex(mixing.shape[2:])}
    taps = [f"[{i}, {j}]" for (i, j), count in counts.items() if count != 1]
    subject = f"taps {join_with_and(taps)} are" if len(taps) > 1 else f"tap {taps[0]} is"
    if max(counts.values()) <= 1:
        return Cause("ignored_taps", f"{subject} ignored")
    return Cause("repeated_taps", f"{subject} counted more than once")


def _describe_shift(shift: Size) -> str:
    """Return a phrase such as "the taps are shifted one row up" for a (row, column) `shift`."""
    axes = [("row", "down", "up"), ("column", "to the right", "to the left")]
    phrases = []
    for offset, (unit, forward, backward) in zip(shift, axes, strict=True):
        if offset:
            distance = f"one {unit}" if abs(offset) == 1 else f"{abs(offset)} {unit}s"
            phrases.append(f"{distance} {forward if offset > 0 else backward}")
    return f"the taps are shifted {join_with_and(phrases)}"


def _describe_mixing(mixing: Array) -> Cause:
    """`mixing[y, x, i, j]` is how often tap (i, j) is applied at position (y − 1, x − 1)."""
    kh, kw = mixing.shape[2:]
    placements = [((i, j), (y - 1, x - 1)) for y, x, i, j in np.argwhere(mixing).tolist()]
    moved = {tap: position for tap, position in placements if tap != position}
    if not moved:
        return _describe_tap_counts(mixing)
    shifts = {(y - i, x - j) for (i, j), (y, x) in placements}
    if len(shifts) == 1:
        description = _describe_shift(shifts.pop())
        if len(placements) == kh * kw:
            description += ", as when the padding is on the wrong side"
        return Cause("shifted_taps", description)
    cyclic_shifts = {
        ((rows + 1) % max(kh, 3) - 1, (columns + 1) % max(kw, 3) - 1) for rows, columns in shifts
    }
    if len(cyclic_shifts) == 1 and cyclic_shifts != {(0, 0)}:
        return Cause("shifted_taps", _describe_shift(cyclic_shifts.pop()))
    tap, position = next(iter(moved.items()))
    return Cause(
        "reordered_taps",
        f"{len(moved)} of the taps are misplaced: {list(tap)} is applied at {list(position)}",
    )


def generate_tap_hypotheses(sample: LayerSample) -> Iterator[Hypothesis]:
    """Fit each tap's coefficient at each position of a window one pixel larger on every side."""
    kh, kw, channel_count, k = sample.kernel.shape
    unknown_count = (kh + 2) * (kw + 2) * kh * kw
    if unknown_count > MAX_UNKNOWN_COUNT:
        return
    pixels = select_pixels(sample, choose_pixel_count(sample, unknown_count), margin=1)
    # The products are (pixel, position, tap, k).
    products = np.tensordot(pixels.windows, sample.kernel.reshape(-1, channel_count, k), (2, 1))
    change = np.rint(fit_components(np.moveaxis(products, 3, 1), pixels))
    identity = np.eye(kh * kw).reshape(kh, kw, kh, kw)
    mixing = np.pad(identity, [(1, 1), (1, 1), (0, 0), (0, 0)])
    mixing += change.reshape(mixing.shape)
    if change.any() and mixing.min() >= 0 and mixing.any():
        steps = sample.replace_step(-1, kernel=np.tensordot(mixing, sample.kernel))
        yield Hypothesis(_describe_mixing(mixing), steps)

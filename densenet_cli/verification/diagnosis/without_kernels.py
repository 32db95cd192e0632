"""Causes that the actual and the expected output show without the block's kernels."""

from collections.abc import Callable, Iterator

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.verification.comparison.location import is_confined_to_border
from densenet_cli.verification.diagnosis.cause import (
    MIN_VALUES_PER_PARAMETER,
    RECTIFIED_OUTPUT,
    Cause,
)

_ASSUMED_KERNEL_SIZE = (3, 3)


def _generate_layout_corrections(output: Array) -> Iterator[tuple[str, Array]]:
    """Yield a description of each layout error, and the NHWC `output` with that error undone."""
    batch_size, height, width, channel_count = output.shape
    as_nchw = output.reshape(batch_size, channel_count, height, width)
    yield "are NCHW", as_nchw.transpose(0, 2, 3, 1)
    yield "are NHWC", output.transpose(0, 3, 1, 2).reshape(output.shape)
    as_nwhc = output.reshape(batch_size, width, height, channel_count)
    yield "have rows and columns swapped", as_nwhc.swapaxes(1, 2)


def _generate_candidates(
    suspect: Array, trusted: Array, channels: slice, block_shape: BlockShape | None
) -> Iterator[tuple[Cause, Array, Array]]:
    """Yield each cause with two arrays that match if it turned `trusted` into `suspect`."""
    trusted = trusted[..., channels]
    if channels.start == 0:
        if block_shape and block_shape.layer_count:
            description = "the new channels are placed before the input, not after it"
            yield Cause("new_channels_first", description), suspect[..., -block_shape.c0 :], trusted
        for layout, corrected in _generate_layout_corrections(suspect):
            description = f"the values {layout}, which is not the layout expected"
            yield Cause("other_layout", description), corrected[..., channels], trusted
    if np.count_nonzero(trusted < 0) >= MIN_VALUES_PER_PARAMETER:
        yield RECTIFIED_OUTPUT, suspect[..., channels], np.maximum(trusted, 0)


def _is_along_border(mismatch_mask: Array) -> bool:
    """Return whether the (H, W) mask covers most of two or more edges, and no interior pixel."""
    edges = mismatch_mask[0], mismatch_mask[-1], mismatch_mask[:, 0], mismatch_mask[:, -1]
    covered_edge_count = sum(edge.mean() > 0.5 for edge in edges)
    return covered_edge_count > 1 and is_confined_to_border(mismatch_mask, _ASSUMED_KERNEL_SIZE)


@np.errstate(all="ignore")
def diagnose_without_kernels(
    actual: Array,
    expected: Array,
    channels: slice,
    block_shape: BlockShape | None,
    matches: Callable[[Array, Array], bool],
    border_mask: Array | None,
) -> Cause | None:
    """Return the cause of the mismatch in `channels` of two NHWC arrays, or None.

    Either array may contain the error, unless `expected` is only the block's input.
    `matches(actual, expected)` is the comparison's criterion. `border_mask` (H, W) marks the
    pixels with a mismatch, and is None if the padding cannot be the cause.
    """
    pairs = [(actual, expected)]
    if actual.shape == expected.shape:
        pairs.append((expected, actual))
    for suspect, trusted in pairs:
        for cause, observed, predicted in _generate_candidates(
            suspect, trusted, channels, block_shape
        ):
            if observed.size >= MIN_VALUES_PER_PARAMETER and matches(observed, predicted):
                return cause
    if border_mask is not None and _is_along_border(border_mask):
        return Cause(
            "border_only", "the errors lie all along the border, so check the zero padding"
        )
    return None

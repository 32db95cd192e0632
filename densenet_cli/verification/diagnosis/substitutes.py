"""Hypotheses that substitute a known kernel. They need no fit, so they work on few pixels."""

import math
from collections.abc import Iterator
from itertools import chain

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import Block
from densenet_cli.verification.diagnosis.cause import Cause
from densenet_cli.verification.diagnosis.hypothesis import Hypothesis
from densenet_cli.verification.diagnosis.layer_sample import LayerSample
from densenet_cli.verification.diagnosis.wording import format_subject, restrict_to_conv

# The kernels of the first layer, the last layer and those within this distance are tried.
MAX_LAYER_DISTANCE = 32
VECTOR_WIDTHS = (2, 4, 8, 16, 32, 64)
KERNEL_LAYOUTS = ("OIHW", "OHWI", "IOHW", "HWOI", "IHWO")
_FLIP_AXES = {"flipped": (0, 1), "flipped top to bottom": (0,), "flipped left to right": (1,)}


def _generate_misread_kernels(kernel: Array) -> Iterator[tuple[Cause, Array]]:
    for flip, axes in _FLIP_AXES.items():
        cause = Cause("flipped_kernel", f"the kernel is {flip}, but the block cross-correlates")
        yield cause, np.flip(kernel, axes)
    if kernel.shape[0] == kernel.shape[1]:
        description = "the kernel is transposed: its rows and columns are swapped"
        yield Cause("transposed_kernel", description), kernel.swapaxes(0, 1)
    for layout in KERNEL_LAYOUTS:
        axis_order = ["HWIO".index(axis) for axis in layout]
        in_layout = kernel.transpose(axis_order)
        yield Cause("kernel_layout", f"{layout} was read as HWIO"), in_layout.reshape(kernel.shape)
        read_as_layout = kernel.reshape(in_layout.shape).transpose(np.argsort(axis_order).tolist())
        yield Cause("kernel_layout", f"HWIO was read as {layout}"), read_as_layout


def _generate_other_layer_kernels(
    block: Block, layer_index: int, conv_index: int
) -> Iterator[tuple[Cause, Array]]:
    """Yield other layers' kernels, truncated or zero-filled by channel and in flat memory."""
    shape = block.layers[layer_index][conv_index].kernel.shape
    layer_count = block.shape.layer_count
    nearby_indices = range(
        max(0, layer_index - MAX_LAYER_DISTANCE), min(layer_count, layer_index + MAX_LAYER_DISTANCE)
    )
    for other_index in sorted({0, layer_count - 1, *nearby_indices} - {layer_index}):
        other_kernel = block.layers[other_index][conv_index].kernel
        cause = Cause("other_layers_kernel", f"this is layer {other_index}'s kernel")
        by_channel = np.zeros(shape)
        by_channel[:, :, : other_kernel.shape[2]] = other_kernel[:, :, : shape[2]]
        yield cause, by_channel
        flat = np.zeros(math.prod(shape))
        flat[: other_kernel.size] = other_kernel.flat[: flat.size]
        yield cause, flat.reshape(shape)


def _find_active_channels(sample: LayerSample) -> list[int]:
    """Return the input channels whose activations are large enough to affect the output."""
    peaks = sample.steps[0].compute_padded_input(sample.x).max(axis=(0, 1, 2))
    active_mask = peaks > sample.relative_bound.max() * np.median(peaks)
    return list(map(int, np.flatnonzero(active_mask)))


def _generate_truncated_kernels(
    sample: LayerSample, block_shape: BlockShape
) -> Iterator[tuple[Cause, Array]]:
    """Yield the first kernel without the input channels that a wrong loop limit often skips.

    Each range is narrowed to start and end at active channels, because the output cannot show
    whether an inactive one is skipped.
    """
    kernel = sample.steps[0].kernel
    channel_count = kernel.shape[2]
    active_channels = _find_active_channels(sample)
    remainders = {channel_count % width for width in VECTOR_WIDTHS}
    tail_lengths = {*remainders, *VECTOR_WIDTHS, 1, block_shape.k, channel_count - block_shape.c0}
    tails = [range(channel_count - length, channel_count) for length in sorted(tail_lengths)]
    heads = [range(block_shape.c0), range(channel_count - block_shape.k)]
    for candidate in tails + heads:
        skipped = [channel for channel in active_channels if channel in candidate]
        if skipped and len(candidate) < channel_count:
            channels = range(skipped[0], skipped[-1] + 1)
            truncated = kernel.copy()
            truncated[:, :, channels.start : channels.stop] = 0
            subject = format_subject("input channel", channels)
            yield Cause("ignored_inputs", f"{subject} ignored"), truncated


def generate_substitute_hypotheses(
    sample: LayerSample, block: Block, layer_index: int
) -> Iterator[Hypothesis]:
    for conv_index, step in enumerate(sample.steps):
        for cause, kernel in chain(
            _generate_misread_kernels(step.kernel),
            _generate_other_layer_kernels(block, layer_index, conv_index),
        ):
            if len(sample.steps) > 1:
                cause = restrict_to_conv(cause, conv_index)
            yield Hypothesis(cause, sample.replace_step(conv_index, kernel=kernel))
    for cause, kernel in _generate_truncated_kernels(sample, block.shape):
        yield Hypothesis(cause, sample.replace_step(0, kernel=kernel))

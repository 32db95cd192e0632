"""The partition of an output's channels into the groups that a comparison reports on."""

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.model.block_shape import BlockShape


class ChannelGroups:
    """With a block's shape, the groups are its input and its layers. Otherwise each channel is one.

    A group's index counts from 0. Its layer index is −1 for a block's input.
    """

    def __init__(self, block_shape: BlockShape | None, channel_count: int) -> None:
        self.block_shape = block_shape
        if block_shape:
            self.starts = np.r_[0, block_shape.c0 : channel_count : block_shape.k]
        else:
            self.starts = np.arange(channel_count)
        self.widths = np.diff(self.starts, append=channel_count)
        self.channel_count = channel_count

    @property
    def noun(self) -> str:
        """What reports call one group."""
        return "layer" if self.block_shape else "channel"

    def get_channels(self, group_index: int) -> slice:
        start = int(self.starts[group_index])
        return slice(start, start + int(self.widths[group_index]))

    def get_layer_index(self, group_index: int) -> int:
        return group_index - 1 if self.block_shape else group_index

    def describe_group(self, group_index: int) -> str:
        layer_index = self.get_layer_index(group_index)
        return "the input channels" if layer_index < 0 else f"{self.noun} {layer_index}"

    def reduce_max(self, values: Array) -> Array:
        """Return each group's maximum of `values`, whose last axis is the channels."""
        return np.maximum.reduceat(values, self.starts, axis=-1)

    def reduce_sum(self, values: Array) -> Array:
        """Return each group's sum of `values`, whose last axis is the channels."""
        return np.add.reduceat(values, self.starts, axis=-1)

    def expand_to_channels(self, values: Array) -> Array:
        """Repeat `values`, whose last axis is the groups, for each of a group's channels."""
        return np.repeat(values, self.widths, axis=-1)

"""Detect whether dense layers append or prepend their new channels, and convert to appending.

Every BN that reads a feature map records the same running statistics for it. So each BN in a block
repeats the statistics of the BN before it: in its first channels if layers append, and in its last
channels if they prepend.
"""

from collections.abc import Iterator
from dataclasses import replace
from enum import Enum, auto
from itertools import pairwise

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.errors import DenseNetError
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import BatchNorm, Conv
from densenet_cli.model.network_weights import Network
from densenet_cli.model.stages import ConvPosition

#: An order is detected if its distance is below this fraction of the other order's distance.
MAX_DISTANCE_RATIO = 0.01


class ChannelOrder(Enum):
    APPEND = auto()
    PREPEND = auto()


def stack_statistics(conv: Conv) -> Array:
    """Return the running mean and variance of `conv`'s BN as a (2, C) array."""
    assert conv.norm is not None
    return np.array([conv.norm.running_mean, conv.norm.running_var], np.float64)


@np.errstate(all="ignore")
def detect_channel_order(earlier: Array, later: Array) -> ChannelOrder | None:
    """Return where the (2, C) statistics `later` repeat `earlier`, or None if they do not."""
    channel_count = earlier.shape[1]
    append_distance = np.abs(later[:, :channel_count] - earlier).sum(axis=1)
    prepend_distance = np.abs(later[:, -channel_count:] - earlier).sum(axis=1)
    if (append_distance < MAX_DISTANCE_RATIO * prepend_distance).all():
        return ChannelOrder.APPEND
    if (prepend_distance < MAX_DISTANCE_RATIO * append_distance).all():
        return ChannelOrder.PREPEND
    return None


def iterate_consecutive_readers(network: Network) -> Iterator[tuple[ConvPosition, ConvPosition]]:
    """Yield each dense layer's first position with the next one that reads the same features."""
    for block_index in range(len(network.shape.blocks)):
        yield from pairwise(network.shape.list_feature_readers(block_index))


def detect_reader_order(
    network: Network, earlier: ConvPosition, later: ConvPosition
) -> ChannelOrder | None:
    """Apply `detect_channel_order` to the BNs at two positions."""
    return detect_channel_order(
        stack_statistics(network.convs[earlier]), stack_statistics(network.convs[later])
    )


def _permute_inputs(conv: Conv, block: BlockShape) -> Conv:
    """Reorder `conv`'s input channels from newest layer first to oldest first."""
    new_channel_count = conv.kernel.shape[2] - block.c0
    block_input_indices = np.arange(new_channel_count, new_channel_count + block.c0)
    layer_indices = np.arange(new_channel_count).reshape(-1, block.k)[::-1]
    permutation = np.concatenate([block_input_indices, layer_indices.ravel()])
    norm = conv.norm and BatchNorm(*(array[permutation] for array in conv.norm))
    return Conv(conv.kernel[:, :, permutation], norm)


def convert_to_append_order(network: Network, default_order: ChannelOrder) -> Network:
    """Return an equivalent network whose layers append their new channels.

    `default_order` applies only if the running statistics show no order.
    """
    positions_by_order = {
        order: earlier
        for earlier, later in iterate_consecutive_readers(network)
        if (order := detect_reader_order(network, earlier, later))
    }
    if len(positions_by_order) > 1:
        appending = positions_by_order[ChannelOrder.APPEND]
        prepending = positions_by_order[ChannelOrder.PREPEND]
        raise DenseNetError(
            f"its running statistics show that block {appending.block + 1} layer {appending.layer} "
            f"appends its new channels, but block {prepending.block + 1} layer {prepending.layer} "
            "prepends them."
        )
    if next(iter(positions_by_order), default_order) is ChannelOrder.APPEND:
        return network
    permuted_convs = {
        position: _permute_inputs(network.convs[position], block)
        for block_index, block in enumerate(network.shape.blocks)
        for position in network.shape.list_feature_readers(block_index)
    }
    return replace(network, convs=network.convs | permuted_convs)

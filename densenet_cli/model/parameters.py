"""A network whose arrays are views of two flat vectors, which an optimizer updates as a whole."""

import math
from typing import Self

import numpy as np

from densenet_cli.common.arrays import Array, DType
from densenet_cli.model.block_weights import DEFAULT_EPS, BatchNorm, Conv
from densenet_cli.model.network_weights import Network
from densenet_cli.model.stages import NetworkShape


class _ViewAllocator:
    """Allocates consecutive views of the flat vector `buffer`."""

    def __init__(self, buffer: Array) -> None:
        self._buffer = buffer
        self._offset = 0

    def allocate_view(self, *shape: int) -> Array:
        start = self._offset
        self._offset += math.prod(shape)
        return self._buffer[start : self._offset].reshape(shape)


class Parameters:
    """Zero-initialized storage for a network of `shape`.

    `trainable` holds the kernels, the BN weights and biases, and the classifier's bias.
    `running_statistics` holds the BN means and variances. `network` consists of views of both.
    Each HWIO kernel is laid out in memory as (kh, kw, out_channels, in_channels).
    """

    def __init__(self, shape: NetworkShape, dtype: DType, eps: float = DEFAULT_EPS) -> None:
        layout = [
            (position, conv, shape.count_norm_channels(position))
            for position, conv in shape.conv_shapes.items()
        ]
        norm_value_count = 2 * sum(norm_channels for _, _, norm_channels in layout)
        weight_count = sum(conv.weight_count for _, conv, _ in layout)
        self.trainable = np.zeros(weight_count + norm_value_count + shape.class_count, dtype)
        self.running_statistics = np.zeros(norm_value_count, dtype)

        trainable = _ViewAllocator(self.trainable)
        statistics = _ViewAllocator(self.running_statistics)
        convs = {}
        for position, conv, norm_channels in layout:
            kernel = trainable.allocate_view(*conv.kernel_size, conv.out_channels, conv.in_channels)
            norm = None
            if norm_channels:
                norm = BatchNorm(
                    *trainable.allocate_view(2, norm_channels),
                    *statistics.allocate_view(2, norm_channels),
                )
            convs[position] = Conv(kernel.swapaxes(2, 3), norm)
        self.network = Network(shape, convs, trainable.allocate_view(shape.class_count), eps)

    @classmethod
    def from_network(cls, network: Network, dtype: DType) -> Self:
        """Copy the arrays of `network`, converted to `dtype`."""
        parameters = cls(network.shape, dtype, network.eps)
        parameters.network.bias[:] = network.bias
        for position, source in network.convs.items():
            target = parameters.network.convs[position]
            target.kernel[...] = source.kernel
            for view, values in zip(target.norm or (), source.norm or (), strict=True):
                view[:] = values
        return parameters

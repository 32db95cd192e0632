"""What the recorders of the forward and the backward pass share."""

import math
from typing import Any

import torch

from densenet_cli.backends.cuda.launches import BufferPool, Launch
from densenet_cli.backends.cuda.layers import Layer, PoolLayer, StemLayer
from densenet_cli.backends.cuda.weights import DeviceWeights

# The widest store is 16 bytes: 8 values of half precision.
MAX_VECTOR_VALUES = 8


class Recorder:
    """Turns layers into launches, and requests their scratch memory from `buffers`."""

    def __init__(
        self, buffers: BufferPool, weights: DeviceWeights, dropout_seed: torch.Tensor | None
    ) -> None:
        self._buffers = buffers
        self._device = buffers.device
        self._weights = weights
        self._dropout_seed = dropout_seed
        self._launches: list[Launch] = []

    def _add_launch(self, kernel: Any, grid: tuple[int, ...], /, **arguments: Any) -> None:
        self._launches.append(Launch(kernel, grid, arguments))

    def _get_dropout_arguments(self, layer: Layer) -> dict[str, Any]:
        """Return the arguments from which both passes derive the same dropout mask."""
        seed = self._dropout_seed if layer.dropout else None
        return {"seed": seed, "layer_id": layer.index, "DROPOUT": layer.dropout}


def get_output_alignment(layer: Layer) -> int:
    """Return a power of two that divides the layer's channel offset and its channel count."""
    return math.gcd(layer.out_offset, layer.out_channels, MAX_VECTOR_VALUES)


def get_stem_geometry(layer: StemLayer, window_channels: int) -> dict[str, int]:
    """Return the constants that describe the stem's windows, in both passes."""
    operation = layer.operation
    padded_size = layer.padded_size
    return {
        "HEIGHT": operation.conv_output_size[0],
        "WIDTH": operation.conv_output_size[1],
        "PADDED_HEIGHT": padded_size[0],
        "PADDED_WIDTH": padded_size[1],
        "KERNEL_HEIGHT": operation.conv.kernel_size[0],
        "KERNEL_WIDTH": operation.conv.kernel_size[1],
        "WINDOW_STEP": operation.stride,
        "WINDOW_CHANNELS": window_channels,
    }


def get_pool_geometry(layer: PoolLayer) -> dict[str, int]:
    """Return the constants that describe a pool's windows, in both passes."""
    return {
        "HEIGHT": layer.source.size[0],
        "WIDTH": layer.source.size[1],
        "OUT_HEIGHT": layer.target.size[0],
        "OUT_WIDTH": layer.target.size[1],
        "WINDOW_HEIGHT": layer.window[0],
        "WINDOW_WIDTH": layer.window[1],
        "ROW_STEP": layer.step[0],
        "COLUMN_STEP": layer.step[1],
        "IS_MAX": layer.is_max,
    }

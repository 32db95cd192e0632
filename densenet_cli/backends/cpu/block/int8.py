"""The int8 block on BLAS. Its sums are integers, which float64 adds exactly in any order."""

import numpy as np

from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.cpu.kernels.planes import Convolver, view_as_nhwc
from densenet_cli.backends.cpu.runtime.blas import limit_blas_threads
from densenet_cli.backends.cpu.runtime.tuning import INT8_CHUNK_VALUES
from densenet_cli.backends.protocols import BlockJob
from densenet_cli.common.arrays import Array
from densenet_cli.model.block_weights import Block
from densenet_cli.reference.int8 import cast_to_int8, requantize


class Int8Block:
    def __init__(self, block: Block, thread_count: int) -> None:
        self._block = block
        self._thread_count = thread_count
        self._convolve = Convolver()

    def plan_job(self, grid: Grid) -> BlockJob:
        sample_value_count = grid.height * grid.width * self._block.shape.out_channels
        chunk_size = max(1, INT8_CHUNK_VALUES // sample_value_count)
        chunk_count = -(-grid.image_count // chunk_size)
        return BlockJob(chunk_size, min(self._thread_count, chunk_count), self._compute_chunk)

    @limit_blas_threads()
    def _compute_chunk(self, x: Array, out: Array) -> None:
        shape = self._block.shape
        image_count, height, width, channel_count = out.shape
        planes = np.empty((channel_count, height, image_count, width))
        activations = view_as_nhwc(planes)
        x = cast_to_int8(x, "the input")
        out[..., : shape.c0] = x
        activations[..., : shape.c0] = np.maximum(x, 0)
        for layer_index, requantization in enumerate(self._block.requantization or ()):
            channels = shape.get_output_slice(layer_index)
            kernel = self._block.layers[layer_index][0].kernel
            sums = view_as_nhwc(self._convolve(planes[: channels.start], kernel))
            features = requantize(sums.astype(np.int64), requantization)
            out[..., channels] = features
            activations[..., channels] = np.maximum(features, 0)

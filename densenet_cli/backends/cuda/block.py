"""Run one dense block on the GPU."""

import threading
from functools import lru_cache

import numpy as np
import torch

from densenet_cli.backends.cuda.device import Device, view_as_tensor
from densenet_cli.backends.cuda.forward import ForwardRecorder
from densenet_cli.backends.cuda.launches import CACHED_SEQUENCE_COUNT, BufferPool, LaunchSequence
from densenet_cli.backends.cuda.layers import LayerBuilder
from densenet_cli.backends.cuda.weights import DeviceWeights, pad_channels
from densenet_cli.backends.protocols import BlockJob
from densenet_cli.common.arrays import Array, DType, cast_array, compute_chunk_size
from densenet_cli.errors import DenseNetError
from densenet_cli.model.block_weights import Block
from densenet_cli.model.lowering import lower_block
from densenet_cli.model.stages import list_layer_positions

# A chunk's features take about this much device memory, and as much on the host.
CHUNK_BYTES = 128 << 20


class CudaBlockExecutor:
    """The `BlockExecutor` protocol. Features are stored in the result's type."""

    def __init__(self, device: Device, block: Block) -> None:
        self._device = device
        self._shape = block.shape
        positions = list_layer_positions(block.shape, 0)
        convs = {
            position: conv
            for layer_positions, layer in zip(positions, block.layers, strict=True)
            for position, conv in zip(layer_positions, layer, strict=True)
        }
        with device.activate():
            self._weights = DeviceWeights(device, convs, np.empty(0), block.eps)
        self._lock = threading.Lock()
        #: Maps a batch's (N, H, W) and type to its launches and its output.
        self.get_sequence = lru_cache(CACHED_SEQUENCE_COUNT)(self._record_sequence)

    def plan_job(self, input_shape: tuple[int, ...], dtype: DType) -> BlockJob:
        if dtype == np.float64:
            raise DenseNetError(
                f"the result would be float64, but {self._device.name} computes in at most "
                "float32.",
                "Add --dtype float32, or convert the input and the kernels to float32.",
            )
        image_count, height, width, _ = input_shape
        image_bytes = height * width * pad_channels(self._shape.out_channels) * dtype.itemsize
        chunk_size = compute_chunk_size(image_count, CHUNK_BYTES // image_bytes)
        return BlockJob(chunk_size, 1, self._compute_chunk)

    def compute_on_device(self, x: torch.Tensor) -> torch.Tensor:
        """Map NHWC `x` to the output, as a view of a buffer that the next call overwrites."""
        sequence, features = self.get_sequence(tuple(x.shape[:3]), x.dtype)
        features[..., : self._shape.c0].copy_(x)
        sequence.run()
        return features

    def _compute_chunk(self, x: Array, out: Array) -> None:
        with self._lock, self._device.activate():
            features = self.compute_on_device(self._device.upload_array(cast_array(x, out.dtype)))
            if out.flags.c_contiguous and out.flags.aligned:
                view_as_tensor(out).copy_(features)
            else:
                contiguous = np.empty(out.shape, out.dtype)
                view_as_tensor(contiguous).copy_(features)
                out[...] = contiguous

    def _record_sequence(
        self, grid: tuple[int, ...], dtype: torch.dtype
    ) -> tuple[LaunchSequence, torch.Tensor]:
        batch_size, height, width = grid
        block = lower_block(self._shape, 0, (height, width))
        buffers = BufferPool(self._device)
        builder = LayerBuilder(buffers, self._weights.layout, batch_size)
        features = builder.create_feature_map(
            block.name, block.input_size, block.out_channels, dtype=dtype
        )
        builder.add_block(block, features)
        recorder = ForwardRecorder(buffers, self._weights)
        sequence = LaunchSequence(self._device, recorder.record_layers(builder.layers))
        return sequence, features.view_as_nhwc()

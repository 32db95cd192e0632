"""Run a network in inference mode on the GPU."""

import math
import threading
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch

from densenet_cli.backends.cuda.device import Device, view_as_tensor
from densenet_cli.backends.cuda.forward import ForwardRecorder, ImageInput
from densenet_cli.backends.cuda.launches import CACHED_SEQUENCE_COUNT, BufferPool, LaunchSequence
from densenet_cli.backends.cuda.layers import LayerBuilder
from densenet_cli.backends.cuda.weights import DeviceWeights
from densenet_cli.common.arrays import Array, split_range
from densenet_cli.common.shapes import Size
from densenet_cli.model.lowering import lower_network
from densenet_cli.model.stages import NetworkShape
from densenet_cli.reference.inputs import Normalization, normalize_images

# A batch has about this many pixels in its first block, unless its features would be larger than
# BATCH_VALUES.
BATCH_PIXELS = 1 << 18
BATCH_VALUES = 1 << 28
MAX_BATCH_SIZE = 1024


class _InferencePlan(NamedTuple):
    sequence: LaunchSequence
    images: torch.Tensor
    outputs: dict[str, torch.Tensor]


def upload_pixel_table(device: Device, normalization: Normalization | None) -> torch.Tensor | None:
    """Return the normalized value of each uint8 pixel value in each channel, as (256, C)."""
    if normalization is None:
        return None
    pixels = np.arange(256, dtype=np.uint8)[:, None].repeat(len(normalization.mean), axis=1)
    return device.upload_array(normalize_images(pixels, normalization))


class CudaNetworkExecutor:
    """The `NetworkExecutor` protocol. Its results are float32, whatever the images' type."""

    def __init__(
        self,
        device: Device,
        shape: NetworkShape,
        weights: DeviceWeights,
        pixel_table: torch.Tensor | None,
    ) -> None:
        self._device = device
        self._lower_network = lru_cache(partial(lower_network, shape))
        self._weights = weights
        self._pixel_table = pixel_table
        self._lock = threading.Lock()
        self._get_sequence = lru_cache(CACHED_SEQUENCE_COUNT)(self._record_sequence)
        # All batch sizes of one image size share their feature maps.
        self._get_buffers = lru_cache(1)(lambda image_size: BufferPool(device))

    def choose_batch_size(self, image_size: Size) -> int:
        network = self._lower_network(image_size)
        value_count = sum(
            math.prod(operation.output_size) * operation.out_channels
            for operation in network.operations
        )
        pixel_count = math.prod(network.stem.output_size)
        return max(1, min(BATCH_PIXELS // pixel_count, BATCH_VALUES // value_count, MAX_BATCH_SIZE))

    def compute_outputs(self, images: Array, names: Sequence[str]) -> dict[str, Array]:
        image_count, height, width, _ = images.shape
        if images.dtype != np.uint8:
            images = images.astype(np.float32, copy=False)
        shapes = self._lower_network((height, width)).output_shapes
        results = {name: np.empty((image_count, *shapes[name]), np.float32) for name in names}
        with self._lock, self._device.activate():
            for batch in split_range(image_count, self.choose_batch_size((height, width))):
                rows = slice(batch.start, batch.stop)
                outputs = self.compute_on_device(view_as_tensor(images[rows]))
                for name, result in results.items():
                    target = torch.from_numpy(result[rows])
                    target.copy_(outputs[name].reshape(target.shape).float())
        return results

    def compute_on_device(self, images: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return all named NHWC outputs, as views of buffers that the next call overwrites."""
        inference = self._get_sequence(tuple(images.shape), images.dtype)
        inference.images.copy_(images)
        inference.sequence.run()
        return inference.outputs

    def _record_sequence(self, shape: tuple[int, ...], dtype: torch.dtype) -> _InferencePlan:
        batch_size, height, width, _ = shape
        images = self._device.allocate_zeros(*shape, dtype=dtype)
        buffers = self._get_buffers((height, width))
        builder = LayerBuilder(buffers, self._weights.layout, batch_size)
        builder.add_network(self._lower_network((height, width)))
        image_input = ImageInput(images, self._pixel_table if dtype == torch.uint8 else None)
        recorder = ForwardRecorder(buffers, self._weights, image_input=image_input)
        sequence = LaunchSequence(self._device, recorder.record_layers(builder.layers))
        outputs = {name: features.view_as_nhwc() for name, features in builder.outputs.items()}
        return _InferencePlan(sequence, images, outputs)

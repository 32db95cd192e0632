"""Send each step's inputs to the GPU, in one asynchronous copy to a fixed address."""

import math
from collections import deque

import numpy as np
import torch

from densenet_cli.backends.cuda.device import Device, get_torch_dtype
from densenet_cli.backends.protocols import BatchSpec, LossConfig, SampleStore, TrainingData
from densenet_cli.common.arrays import DType, split_range
from densenet_cli.reference.inputs import AUGMENTATION_PADDING

# Images stay on the device if they take at most this fraction of its free memory.
MAX_RESIDENT_FRACTION = 0.25
UPLOAD_CHUNK_BYTES = 64 << 20
# The host runs ahead of the GPU by at most this many steps, and this much staging memory.
MAX_QUEUED_STEPS = 32
MAX_QUEUED_BYTES = 256 << 20


def upload_resident_images(device: Device, images: SampleStore) -> torch.Tensor | None:
    """Return all `images` on the device, or None if they are too large to keep there."""
    image_bytes = math.prod(images.shape[1:]) * images.dtype.itemsize
    if images.shape[0] * image_bytes > MAX_RESIDENT_FRACTION * device.get_free_bytes():
        return None
    resident = device.allocate_zeros(*images.shape, dtype=get_torch_dtype(images.dtype))
    for chunk in split_range(images.shape[0], max(1, UPLOAD_CHUNK_BYTES // image_bytes)):
        indices = np.arange(chunk.start, chunk.stop)
        resident[chunk.start : chunk.stop] = device.upload_array(images[indices])
    return resident


class BatchFeed:
    """The device record that a step of `batch_size` images reads.

    It carries the batch's images too, unless `resident_images` holds them all.
    """

    def __init__(
        self,
        device: Device,
        data: TrainingData,
        loss: LossConfig,
        resident_images: torch.Tensor | None,
        batch_size: int,
        *,
        has_dropout: bool,
    ) -> None:
        self._device = device
        self._data = data
        self._loss = loss
        self._has_dropout = has_dropout
        self._carries_images = resident_images is None
        fields: dict[str, tuple[DType, tuple[int, ...]]] = {
            "learning_rate": (np.dtype(np.float32), (1,)),
            "loss_factor": (np.dtype(np.float32), (1,)),
            "dropout_seed": (np.dtype(np.int64), (1,)),
            "draws": (np.dtype(np.int32), (batch_size, 4)),
            "labels": (np.dtype(np.int32), (batch_size, *data.labels.shape[1:])),
        }
        if self._carries_images:
            fields["images"] = (data.images.dtype, (batch_size, *data.images.shape[1:]))
        offsets = [0]
        for field in fields.values():
            offsets.append(offsets[-1] + -(-np.dtype(field).itemsize // 16) * 16)
        self._record_dtype = np.dtype(
            {
                "names": list(fields),
                "formats": list(fields.values()),
                "offsets": offsets[:-1],
                "itemsize": offsets[-1],
            }
        )
        self._record = device.allocate_zeros(offsets[-1], dtype=torch.uint8)
        #: Each field of the record, as a flat tensor.
        self.tensors = {
            name: self._record[start:stop].view(get_torch_dtype(dtype))
            for (name, (dtype, _)), start, stop in zip(
                fields.items(), offsets, offsets[1:], strict=False
            )
        }
        if resident_images is not None:
            self.tensors["images"] = resident_images
        self._max_queued_count = min(MAX_QUEUED_STEPS, max(2, MAX_QUEUED_BYTES // offsets[-1]))
        self._queued_copies: deque[torch.cuda.Event] = deque()

    def send_batch(self, batch: BatchSpec) -> None:
        """Enqueue the copy of `batch`'s record, after any step that reads the previous one."""
        if len(self._queued_copies) >= self._max_queued_count:
            self._queued_copies.popleft().synchronize()
        staging = self._device.allocate_staging_bytes(len(self._record))
        self._fill_record(staging.numpy().view(self._record_dtype)[0], batch)
        self._record.copy_(staging, non_blocking=True)
        if not self._device.is_interpreted:
            self._queued_copies.append(torch.cuda.current_stream().record_event())

    def _fill_record(self, record: np.void, batch: BatchSpec) -> None:
        labels = self._data.labels[batch.indices]
        class_weights = self._loss.class_weights
        divisor = labels.size
        if self._loss.normalize_weights and class_weights is not None and labels.ndim == 1:
            divisor = class_weights[labels].sum()
        record["labels"] = labels
        record["loss_factor"] = 1 / divisor
        record["learning_rate"] = batch.learning_rate
        if self._has_dropout:
            seed = np.random.SeedSequence(batch.dropout_key).generate_state(1, np.uint64)
            record["dropout_seed"] = seed.view(np.int64)
        draws = record["draws"]
        if self._carries_images:
            record["images"] = self._data.images[batch.indices]
            draws[:, 0] = np.arange(len(draws))
        else:
            draws[:, 0] = batch.indices
        draws[:, 1:] = 0
        if batch.augmentation is not None:
            draws[:, 1] = batch.augmentation[:, 0]
            draws[:, 2:] = batch.augmentation[:, 1:] - AUGMENTATION_PADDING

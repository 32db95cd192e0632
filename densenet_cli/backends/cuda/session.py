"""Train a network on the GPU. A step is one copy and one CUDA graph."""

from dataclasses import replace

import numpy as np
import torch
from triton import cdiv

from densenet_cli.backends.cuda import tuning
from densenet_cli.backends.cuda.backward import BackwardRecorder
from densenet_cli.backends.cuda.batches import BatchFeed, upload_resident_images
from densenet_cli.backends.cuda.device import Device, download_tensor
from densenet_cli.backends.cuda.forward import ForwardRecorder, ImageInput
from densenet_cli.backends.cuda.kernels.loss import compute_loss, reduce_loss
from densenet_cli.backends.cuda.kernels.optimizer import apply_sgd_step
from densenet_cli.backends.cuda.launches import BufferPool, Launch, LaunchSequence
from densenet_cli.backends.cuda.layers import FeatureMap, LayerBuilder
from densenet_cli.backends.cuda.network import CudaNetworkExecutor, upload_pixel_table
from densenet_cli.backends.cuda.weights import DeviceWeights
from densenet_cli.backends.protocols import (
    BatchSpec,
    NetworkExecutor,
    StepConfig,
    StepTotals,
    TrainingData,
    TrainingState,
)
from densenet_cli.common.arrays import Array
from densenet_cli.model.lowering import LOGITS, lower_network
from densenet_cli.model.network_weights import Network
from densenet_cli.reference.optimizer import MOMENTUM


class CudaTrainingSession:
    """The `TrainingSession` protocol. The whole state, with the totals, stays on the device."""

    def __init__(
        self, device: Device, state: TrainingState, config: StepConfig, data: TrainingData
    ) -> None:
        network = state.network
        self._device = device
        self._network = network
        self._config = config
        self._data = data
        self._lowered = lower_network(network.shape, (data.images.shape[1], data.images.shape[2]))
        self._buffers = BufferPool(device)
        self._steps: dict[int, tuple[BatchFeed, LaunchSequence]] = {}
        class_weights = config.loss.class_weights
        if class_weights is None:
            class_weights = np.ones(network.shape.class_count)
        with device.activate():
            self._weights = DeviceWeights(device, network.convs, network.bias, network.eps)
            layout = self._weights.layout
            velocity, _ = layout.pack_weights(state.velocity.convs, state.velocity.bias)
            self._velocity = device.upload_array(velocity)
            self._gradient = device.allocate_zeros(layout.value_count)
            self._totals = device.upload_array(np.array(state.totals, np.float64))
            self._class_weights = device.upload_array(class_weights.astype(np.float32))
            self._pixel_table = upload_pixel_table(device, data.normalization)
            self._resident_images = upload_resident_images(device, data.images)
        self._executor = CudaNetworkExecutor(
            device, network.shape, self._weights, self._pixel_table
        )

    def run_step(self, batch: BatchSpec) -> None:
        with self._device.activate():
            feed, sequence = self.prepare_step(len(batch.indices))
            feed.send_batch(batch)
            sequence.run()

    def read_totals(self) -> StepTotals:
        return StepTotals(*self._totals.tolist())

    def reset_totals(self) -> None:
        self._totals.zero_()

    def export_state(self) -> TrainingState:
        weights = self._weights
        statistics = np.stack(
            [download_tensor(weights.running_mean), download_tensor(weights.running_variance)]
        )
        return TrainingState(
            self._unpack_network(weights.master, statistics),
            self._unpack_network(self._velocity, np.zeros_like(statistics)),
            self.read_totals(),
        )

    def create_executor(self) -> NetworkExecutor:
        with self._device.activate():
            self._weights.fold_running_statistics()
        return self._executor

    def prepare_step(self, batch_size: int) -> tuple[BatchFeed, LaunchSequence]:
        """Return the feed and the sequence for `batch_size`. All batch sizes share buffers."""
        if batch_size not in self._steps:
            if batch_size > max(self._steps, default=0):
                # Wait for the enqueued steps, and release their smaller buffers.
                self.read_totals()
                self._steps.clear()
                self._buffers = BufferPool(self._device)
            self._steps[batch_size] = self._record_step(batch_size)
        return self._steps[batch_size]

    def _unpack_network(self, trainable: torch.Tensor, statistics: Array) -> Network:
        layout = self._weights.layout
        values = download_tensor(trainable)
        convs = layout.view_convs(values, statistics)
        return replace(self._network, convs=convs, bias=values[layout.bias_span])

    def _record_step(self, batch_size: int) -> tuple[BatchFeed, LaunchSequence]:
        dropout = float(self._config.dropout)
        feed = BatchFeed(
            self._device,
            self._data,
            self._config.loss,
            self._resident_images,
            batch_size,
            has_dropout=dropout > 0,
        )
        builder = LayerBuilder(
            self._buffers, self._weights.layout, batch_size, is_training=True, dropout=dropout
        )
        builder.add_network(self._lowered)
        pixel_table = self._pixel_table if self._data.images.dtype == np.uint8 else None
        image_input = ImageInput(feed.tensors["images"], pixel_table, feed.tensors["draws"])
        seed = feed.tensors["dropout_seed"]
        forward = ForwardRecorder(
            self._buffers, self._weights, image_input=image_input, dropout_seed=seed
        )
        backward = BackwardRecorder(self._buffers, self._weights, self._gradient, seed)
        launches = [
            *forward.record_layers(builder.layers),
            *self._record_loss(builder.outputs[LOGITS], feed),
            *backward.record_layers(builder.layers),
            self._record_update(feed),
        ]
        return feed, LaunchSequence(self._device, launches)

    def _record_loss(self, logits: FeatureMap, feed: BatchFeed) -> list[Launch]:
        class_count = logits.channel_count
        shared_arguments = {
            "logit_gradient": logits.gradient,
            "sample_results": self._buffers.request("sample results", 2 * logits.batch_size),
            "stride": logits.stride,
            "CLASS_COUNT": class_count,
            "IS_MULTI_LABEL": self._data.labels.ndim == 2,
        }
        row_size, warp_count = tuning.choose_loss_tiles(class_count)
        loss_arguments = {
            "logits": logits.values,
            "labels": feed.tensors["labels"],
            "class_weights": self._class_weights,
            "loss_factor": feed.tensors["loss_factor"],
            "TILE_CLASSES": row_size,
            "num_warps": warp_count,
        }
        tile_rows, tile_classes = tuning.LOSS_REDUCTION_TILE
        reduction_arguments = {
            "bias_gradient": self._gradient[self._weights.layout.bias_span],
            "totals": self._totals,
            "sample_count": logits.batch_size,
            "TILE_ROWS": tile_rows,
            "TILE_CLASSES": tile_classes,
        }
        reduction_grid = (cdiv(class_count, tile_classes),)
        return [
            Launch(compute_loss, (logits.batch_size,), shared_arguments | loss_arguments),
            Launch(reduce_loss, reduction_grid, shared_arguments | reduction_arguments),
        ]

    def _record_update(self, feed: BatchFeed) -> Launch:
        weights = self._weights
        value_count = weights.layout.value_count
        arguments = {
            "master": weights.master,
            "rounded": None if weights.rounded is weights.master else weights.rounded,
            "gradient": self._gradient,
            "velocity": self._velocity,
            "learning_rate": feed.tensors["learning_rate"],
            "weight_decay": float(self._config.weight_decay),
            "value_count": value_count,
            "MOMENTUM": MOMENTUM,
            "TILE_VALUES": tuning.ELEMENTWISE_TILE_VALUES,
        }
        grid = (cdiv(value_count, tuning.ELEMENTWISE_TILE_VALUES),)
        return Launch(apply_sgd_step, grid, arguments)

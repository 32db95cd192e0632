"""Turn lowered operations into layers, each of which is one fused kernel and its feature maps."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from densenet_cli.backends.cuda.launches import Buffer, BufferPool
from densenet_cli.backends.cuda.weights import WeightLayout, pad_channels
from densenet_cli.common.shapes import Size
from densenet_cli.errors import DenseNetError
from densenet_cli.model.lowering import (
    EMBEDDING,
    BlockOperation,
    ClassifierOperation,
    LoweredNetwork,
    StemOperation,
    TransitionOperation,
)
from densenet_cli.model.stages import ConvPosition

# Pixel indices are 32-bit, with room for padding. Offsets into memory are 64-bit.
MAX_PIXEL_COUNT = 1 << 30


def _get_stem_padding(stem: StemOperation) -> int:
    return stem.conv.kernel_size[0] // 2


def _get_padded_image_size(stem: StemOperation) -> Size:
    padding = _get_stem_padding(stem)
    return stem.input_size[0] + 2 * padding, stem.input_size[1] + 2 * padding


class BatchStatistics(NamedTuple):
    """Each channel's batch statistics and gradient correction; see `kernels/batch_norm.py`."""

    mean: Buffer
    variance: Buffer
    intercept: Buffer
    slope: Buffer


@dataclass(frozen=True)
class FeatureMap:
    """A (pixels, stride) matrix. Training adds its gradient and, if a BN reads it, statistics."""

    batch_size: int
    size: Size
    channel_count: int
    values: Buffer
    gradient: Buffer | None
    statistics: BatchStatistics | None

    @property
    def pixel_count(self) -> int:
        return self.batch_size * self.size[0] * self.size[1]

    @property
    def stride(self) -> int:
        return pad_channels(self.channel_count)

    def view_as_nhwc(self) -> torch.Tensor:
        values = self.values.get_tensor()[: self.pixel_count * self.stride]
        return values.view(self.batch_size, *self.size, self.stride)[..., : self.channel_count]


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A kernel that writes `out_channels` channels of `target`, starting at `out_offset`."""

    index: int
    target: FeatureMap
    out_channels: int
    out_offset: int = 0
    dropout: float = 0.0

    @property
    def is_training(self) -> bool:
        return self.target.gradient is not None


@dataclass(frozen=True, kw_only=True)
class StemLayer(Layer):
    operation: StemOperation
    padded_images: Buffer

    @property
    def padding(self) -> int:
        return _get_stem_padding(self.operation)

    @property
    def padded_size(self) -> Size:
        return _get_padded_image_size(self.operation)


@dataclass(frozen=True, kw_only=True)
class ReadingLayer(Layer):
    """A layer that reads the first `in_channels` of `source` through the BN at `norm`, if any."""

    source: FeatureMap
    in_channels: int
    norm: ConvPosition | None


@dataclass(frozen=True, kw_only=True)
class ConvLayer(ReadingLayer):
    """`out_norm` is a BN that, with its ReLU, is applied before the output is stored."""

    position: ConvPosition
    has_relu: bool
    has_bias: bool = False
    out_norm: ConvPosition | None = None


@dataclass(frozen=True, kw_only=True)
class PoolLayer(ReadingLayer):
    window: Size
    step: Size
    is_max: bool = False
    max_taps: Buffer | None = None


@dataclass
class LayerBuilder:
    """Appends to `layers`, and names the feature maps that callers read in `outputs`."""

    buffers: BufferPool
    layout: WeightLayout
    batch_size: int
    is_training: bool = False
    dropout: float = 0.0
    layers: list[Layer] = field(default_factory=list)
    outputs: dict[str, FeatureMap] = field(default_factory=dict)

    def create_feature_map(
        self,
        key: Hashable,
        size: Size,
        channel_count: int,
        *,
        is_normalized: bool = True,
        is_block: bool = False,
        dtype: torch.dtype | None = None,
    ) -> FeatureMap:
        """Return a map whose values are shared with those of the same `key`.

        `is_normalized` says that a BN reads it, and `is_block` that it is a dense block's output.
        """
        pixel_count = self.batch_size * size[0] * size[1]
        if pixel_count > MAX_PIXEL_COUNT:
            raise DenseNetError(
                f"a batch of {self.batch_size}×{size[0]}×{size[1]} pixels exceeds the GPU "
                f"backend's limit of {MAX_PIXEL_COUNT:,}.",
                "Use a smaller --batch-size.",
            )
        dtype = dtype or self.buffers.device.operand_dtype
        stride = pad_channels(channel_count)
        values = self.buffers.request(("values", key), pixel_count * stride, dtype)
        gradient = statistics = None
        if self.is_training:
            # Only one block's gradient and one other map's are live at any time.
            gradient = self.buffers.request(("gradient", is_block), pixel_count * stride, dtype)
        if self.is_training and is_normalized:
            statistics = BatchStatistics(
                *(self.buffers.request((name, key), stride) for name in BatchStatistics._fields)
            )
        return FeatureMap(self.batch_size, size, channel_count, values, gradient, statistics)

    def add_network(self, network: LoweredNetwork) -> None:
        for block, _ in network.segments:
            self.outputs[block.name] = self.create_feature_map(
                block.name, block.input_size, block.out_channels, is_block=True
            )
        feature_maps = list(self.outputs.values())
        self._add_stem(network.stem, feature_maps[0])
        for (block, exit_operation), features in zip(network.segments, feature_maps, strict=True):
            self.add_block(block, features)
            if isinstance(exit_operation, TransitionOperation):
                self._add_transition(exit_operation, features, feature_maps[block.index + 1])
            else:
                self._add_classifier(exit_operation, features)

    def add_block(self, block: BlockOperation, features: FeatureMap) -> None:
        """Add the layers that fill `features` from its first C0 channels."""
        for layer_index, (*bottleneck_positions, position) in enumerate(block.layer_positions):
            source = features
            is_activated = False
            for bottleneck_position in bottleneck_positions:
                # Inference needs no earlier bottleneck, and applies the second BN only once.
                key = bottleneck_position if self.is_training else (block.name, "bottleneck")
                source = self.create_feature_map(
                    key, block.input_size, block.shape.bottleneck_channels
                )
                is_activated = not self.is_training and position in self.layout.norm_spans
                out_norm = position if is_activated else None
                self._add_conv(bottleneck_position, features, source, out_norm=out_norm)
            out_offset = block.shape.count_input_channels(layer_index)
            self._add_conv(position, source, features, out_offset, is_activated=is_activated)

    def _add_conv(
        self,
        position: ConvPosition,
        source: FeatureMap,
        target: FeatureMap,
        out_offset: int = 0,
        *,
        is_activated: bool = False,
        is_classifier: bool = False,
        out_norm: ConvPosition | None = None,
    ) -> None:
        """Add a convolution. `is_activated` says that `source` is already past BN and ReLU."""
        shape = self.layout.kernels[position].shape
        has_norm = not is_activated and position in self.layout.norm_spans
        layer = ConvLayer(
            index=len(self.layers),
            position=position,
            source=source,
            in_channels=shape.in_channels,
            norm=position if has_norm else None,
            has_relu=not is_activated,
            target=target,
            out_offset=out_offset,
            out_channels=shape.out_channels,
            out_norm=out_norm,
            has_bias=is_classifier,
            dropout=0.0 if is_classifier else self.dropout,
        )
        self.layers.append(layer)

    def _add_pool(
        self,
        norm: ConvPosition | None,
        source: FeatureMap,
        target: FeatureMap,
        window: Size,
        *,
        is_max: bool = False,
    ) -> None:
        max_taps = None
        if is_max and self.is_training:
            tap_count = target.pixel_count * source.stride
            max_taps = self.buffers.request("max taps", tap_count, torch.int8)
        layer = PoolLayer(
            index=len(self.layers),
            source=source,
            in_channels=source.channel_count,
            norm=norm,
            target=target,
            out_channels=source.channel_count,
            window=window,
            step=(2, 2) if is_max else window,
            is_max=is_max,
            max_taps=max_taps,
        )
        self.layers.append(layer)

    def _add_stem(self, stem: StemOperation, features: FeatureMap) -> None:
        height, width = _get_padded_image_size(stem)
        channel_count = self.layout.kernels[stem.position].window_channels
        padded_images = self.buffers.request(
            "padded images",
            self.batch_size * height * width * channel_count,
            self.buffers.device.operand_dtype,
        )
        target = features
        if stem.has_norm:
            target = self.create_feature_map(stem.name, stem.conv_output_size, stem.out_channels)
        layer = StemLayer(
            index=len(self.layers),
            operation=stem,
            padded_images=padded_images,
            target=target,
            out_channels=stem.out_channels,
        )
        self.layers.append(layer)
        if stem.has_norm:
            window = (3, 3) if stem.has_max_pool else (1, 1)
            self._add_pool(stem.position, target, features, window, is_max=stem.has_max_pool)

    def _add_transition(
        self, transition: TransitionOperation, source: FeatureMap, target: FeatureMap
    ) -> None:
        """Pool first, for a quarter of the work, unless dropout separates the two steps."""
        if self.dropout:
            convolved = self.create_feature_map(
                transition.name, source.size, transition.out_channels, is_normalized=False
            )
            self._add_conv(transition.position, source, convolved)
            self._add_pool(None, convolved, target, (2, 2))
        else:
            pooled = self.create_feature_map(
                transition.name, target.size, transition.in_channels, is_normalized=False
            )
            self._add_pool(transition.position, source, pooled, (2, 2))
            self._add_conv(transition.position, pooled, target, is_activated=True)

    def _add_classifier(self, classifier: ClassifierOperation, source: FeatureMap) -> None:
        embedding = self.outputs[EMBEDDING] = self.create_feature_map(
            EMBEDDING, (1, 1), classifier.in_channels, is_normalized=False
        )
        logits = self.outputs[classifier.name] = self.create_feature_map(
            classifier.name,
            (1, 1),
            classifier.out_channels,
            is_normalized=False,
            dtype=torch.float32,
        )
        self._add_pool(classifier.position, source, embedding, source.size)
        if classifier.out_channels:
            self._add_conv(
                classifier.position, embedding, logits, is_activated=True, is_classifier=True
            )

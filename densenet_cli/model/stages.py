"""A network's shape: a stem, dense blocks with transitions between them, and a head.

A shape is independent of the image size. `lowering.lower_network` turns it into operations.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

from densenet_cli.common.shapes import ConvShape, Size, check_sample_size
from densenet_cli.errors import DenseNetError
from densenet_cli.model.block_shape import BlockShape

IMAGENET_CLASS_COUNT = 1000
_FLOAT32_BYTES = 4


class StemConfig(NamedTuple):
    """A square convolution, optionally BN and ReLU, and optionally a 3×3 max pool of stride 2."""

    kernel_size: int
    stride: int
    has_norm: bool
    has_max_pool: bool
    default_image_size: Size


STEM_CONFIGS = {
    "cifar": StemConfig(3, 1, has_norm=False, has_max_pool=False, default_image_size=(32, 32)),
    "cifar with BN": StemConfig(
        3, 1, has_norm=True, has_max_pool=False, default_image_size=(32, 32)
    ),
    "imagenet": StemConfig(7, 2, has_norm=True, has_max_pool=True, default_image_size=(224, 224)),
}


class ConvPosition(NamedTuple):
    """Identifies a convolution and its BN in a network.

    `block` and `layer` count from 0, and a transition has the index of the block before it. `conv`
    is 2 for the second convolution of a bottleneck layer, and otherwise 1.
    """

    part: Literal["stem", "layer", "transition", "head"]
    block: int = 0
    layer: int = 0
    conv: int = 1


def list_layer_positions(
    block: BlockShape, block_index: int
) -> tuple[tuple[ConvPosition, ...], ...]:
    """Return, for each dense layer of `block`, the positions of its convolutions."""
    conv_numbers = (1, 2) if block.bottleneck_channels else (1,)
    return tuple(
        tuple(ConvPosition("layer", block_index, layer, number) for number in conv_numbers)
        for layer in range(block.layer_count)
    )


@dataclass(frozen=True)
class NetworkShape:
    stem: str  # A key of STEM_CONFIGS.
    in_channels: int
    blocks: tuple[BlockShape, ...]
    class_count: int

    @property
    def stem_config(self) -> StemConfig:
        return STEM_CONFIGS[self.stem]

    @property
    def default_image_size(self) -> Size:
        return self.stem_config.default_image_size

    @cached_property
    def conv_shapes(self) -> dict[ConvPosition, ConvShape]:
        """Every convolution, in execution order. The classifier counts as a 1×1 convolution."""
        stem_kernel_size = (self.stem_config.kernel_size, self.stem_config.kernel_size)
        stem = ConvShape(stem_kernel_size, self.in_channels, self.blocks[0].c0, False)
        conv_shapes = {ConvPosition("stem"): stem}
        for block_index, block in enumerate(self.blocks):
            for layer_index, positions in enumerate(
                list_layer_positions(self.blocks[block_index], block_index)
            ):
                conv_shapes.update(zip(positions, block.get_conv_shapes(layer_index), strict=True))
            position = self._get_exit_position(block_index)
            is_head = position.part == "head"
            out_channels = self.class_count if is_head else self.blocks[block_index + 1].c0
            conv_shapes[position] = ConvShape((1, 1), block.out_channels, out_channels, True)
        return conv_shapes

    @property
    def parameter_count(self) -> int:
        return sum(map(self.count_parameters, self.conv_shapes))

    @property
    def name(self) -> str:
        """The name in the paper's notation, such as DenseNet-121 or DenseNet-BC-100-12."""
        depth = len(self.conv_shapes)
        if self.stem == "imagenet":
            return f"DenseNet-{depth}"
        first_block = self.blocks[0]
        variant = "B" if first_block.bottleneck_channels else ""
        if len(self.blocks) > 1 and self.blocks[1].c0 < first_block.out_channels:
            variant += "C"
        family = f"DenseNet-{variant}" if variant else "DenseNet"
        return f"{family}-{depth}-{first_block.k}"

    def _get_exit_position(self, block_index: int) -> ConvPosition:
        """Return the position of the transition or the head that follows a block."""
        if block_index + 1 < len(self.blocks):
            return ConvPosition("transition", block_index)
        return ConvPosition("head")

    def list_feature_readers(self, block_index: int) -> list[ConvPosition]:
        """Return the positions that read a block's features: each layer's first, then the exit."""
        first_positions = [
            positions[0]
            for positions in list_layer_positions(self.blocks[block_index], block_index)
        ]
        return [*first_positions, self._get_exit_position(block_index)]

    def count_norm_channels(self, position: ConvPosition) -> int:
        """Return the width of the BN at `position`, or 0 for a stem without BN."""
        conv = self.conv_shapes[position]
        if position.part != "stem":
            return conv.in_channels
        return conv.out_channels if self.stem_config.has_norm else 0

    def count_parameters(self, position: ConvPosition) -> int:
        """Count the kernel, the BN's weight and bias, and any classifier bias at `position`."""
        kernel_count = self.conv_shapes[position].weight_count
        bias_count = self.class_count if position.part == "head" else 0
        return kernel_count + 2 * self.count_norm_channels(position) + bias_count

    def compute_block_stride(self, block_index: int) -> int:
        """Return the image pixels per feature pixel in a block. -1 is the last block."""
        stem = self.stem_config
        stem_stride = 2 * stem.stride if stem.has_max_pool else stem.stride
        transition_count = block_index % len(self.blocks)
        return stem_stride << transition_count

    def compute_output_sizes(self, image_size: Size, *, check_memory: bool = True) -> list[Size]:
        """Return the output size of the stem, and then of each block and of what follows it.

        With `check_memory`, each output for one image must be within the memory limit.
        """
        # The stem pads, so it rounds sizes up. Transitions round down.
        stem_stride = self.compute_block_stride(0)
        height, width = (math.ceil(side / stem_stride) for side in image_size)
        outputs = [((height, width), self.blocks[0].c0)]
        for block_index, block in enumerate(self.blocks):
            size = (height >> block_index, width >> block_index)
            if min(size) < 1:
                min_side = self.compute_block_stride(-1) - stem_stride + 1
                raise DenseNetError(
                    f"a {image_size[0]}×{image_size[1]} image is too small for "
                    f"{len(self.blocks)} blocks.",
                    f"The poolings need at least {min_side}×{min_side}.",
                )
            if block_index > 0:
                outputs.append((size, block.c0))
            outputs.append((size, block.out_channels))
        outputs.append(((1, 1), self.class_count))
        if check_memory:
            for size, channel_count in outputs:
                check_sample_size(size, channel_count, _FLOAT32_BYTES)
        return [size for size, _ in outputs]

"""Lower a network's shape to typed operations, with every feature map's size resolved.

The reference, the backends, ONNX export and `extract` all consume this list. An operation names
its weights by `ConvPosition`, the key of `Network.convs`. Its `name` is the name of its output,
in files and in `NetworkExecutor.compute_outputs`.
"""

from dataclasses import dataclass

from densenet_cli.common.shapes import ConvShape, Size
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.stages import ConvPosition, NetworkShape, list_layer_positions

LOGITS = "logits"
#: The (N, features) input of the classifier.
EMBEDDING = "embedding"


@dataclass(frozen=True)
class StemOperation:
    """A convolution padded by half its kernel; optionally BN and ReLU; optionally a max pool.

    The max pool is 3×3 with stride 2 and padding 1, and only follows BN and ReLU.
    """

    name: str
    position: ConvPosition
    conv: ConvShape
    stride: int
    has_norm: bool
    has_max_pool: bool
    input_size: Size
    conv_output_size: Size
    output_size: Size

    @property
    def out_channels(self) -> int:
        return self.conv.out_channels


@dataclass(frozen=True)
class BlockOperation:
    """A dense block. `layer_positions[l]` lists layer l's convolutions in execution order."""

    name: str
    index: int
    shape: BlockShape
    layer_positions: tuple[tuple[ConvPosition, ...], ...]
    input_size: Size

    @property
    def output_size(self) -> Size:
        return self.input_size

    @property
    def out_channels(self) -> int:
        return self.shape.out_channels


@dataclass(frozen=True)
class TransitionOperation:
    """BN, ReLU, a 1×1 convolution and a 2×2 average pool, which drops an odd row or column."""

    name: str
    position: ConvPosition
    in_channels: int
    out_channels: int
    input_size: Size
    output_size: Size


@dataclass(frozen=True)
class ClassifierOperation:
    """BN, ReLU, a global average pool and a linear layer with one output for each class."""

    name: str
    position: ConvPosition
    in_channels: int
    out_channels: int
    input_size: Size
    output_size: Size = (1, 1)


#: The operation that reads a block's output.
ExitOperation = TransitionOperation | ClassifierOperation
Operation = StemOperation | BlockOperation | ExitOperation


@dataclass(frozen=True)
class LoweredNetwork:
    """The stem, and each block paired with the operation that reads its output."""

    stem: StemOperation
    segments: tuple[tuple[BlockOperation, ExitOperation], ...]

    @property
    def operations(self) -> list[Operation]:
        """All operations, in execution order."""
        return [self.stem, *(operation for segment in self.segments for operation in segment)]

    @property
    def output_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape, for one image, of each output that a `NetworkExecutor` can return."""
        shapes: dict[str, tuple[int, ...]] = {
            block.name: (*block.output_size, block.out_channels) for block, _ in self.segments
        }
        _, classifier = self.segments[-1]
        return shapes | {LOGITS: (classifier.out_channels,), EMBEDDING: (classifier.in_channels,)}


def _lower_stem(shape: NetworkShape, image_size: Size, output_size: Size) -> StemOperation:
    config = shape.stem_config
    stride = config.stride
    kernel_size = (config.kernel_size, config.kernel_size)
    return StemOperation(
        name="stem",
        position=ConvPosition("stem"),
        conv=ConvShape(kernel_size, shape.in_channels, shape.blocks[0].c0, False),
        stride=stride,
        has_norm=config.has_norm,
        has_max_pool=config.has_max_pool,
        input_size=image_size,
        conv_output_size=(-(-image_size[0] // stride), -(-image_size[1] // stride)),
        output_size=output_size,
    )


def lower_block(block: BlockShape, index: int, size: Size) -> BlockOperation:
    """Return the operation of a network's block number `index`, on feature maps of `size`."""
    layer_positions = list_layer_positions(block, index)
    return BlockOperation(f"block{index + 1}", index, block, layer_positions, size)


def _lower_exit(shape: NetworkShape, block: BlockOperation) -> ExitOperation:
    size = block.output_size
    if block.index + 1 == len(shape.blocks):
        position = ConvPosition("head")
        return ClassifierOperation(LOGITS, position, block.out_channels, shape.class_count, size)
    return TransitionOperation(
        name=f"transition{block.index + 1}",
        position=ConvPosition("transition", block.index),
        in_channels=block.out_channels,
        out_channels=shape.blocks[block.index + 1].c0,
        input_size=size,
        output_size=(size[0] // 2, size[1] // 2),
    )


def lower_network(
    shape: NetworkShape, image_size: Size, *, check_memory: bool = True
) -> LoweredNetwork:
    """Return the operations of `shape` on images of `image_size`.

    Raise `DenseNetError` if the image is too small for the poolings or, with `check_memory`, if
    one sample's features exceed the memory limit.
    """
    size = shape.compute_output_sizes(image_size, check_memory=check_memory)[0]
    stem = _lower_stem(shape, image_size, size)
    segments = []
    for index, block_shape in enumerate(shape.blocks):
        block = lower_block(block_shape, index, size)
        exit_operation = _lower_exit(shape, block)
        segments.append((block, exit_operation))
        size = exit_operation.output_size
    return LoweredNetwork(stem, tuple(segments))

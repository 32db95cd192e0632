"""The shape of a dense block, and its channel, parameter and MAC counts."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from densenet_cli.common.shapes import ConvShape, Size, check_layer_count

#: The paper's bottleneck width, as a multiple of the growth rate.
BOTTLENECK_FACTOR = 4


@dataclass(frozen=True)
class BlockShape:
    """A dense block with `c0` input channels, in which each layer appends `k` channels."""

    c0: int
    k: int
    layer_count: int
    kernel_size: Size = (3, 3)
    has_batch_norm: bool = False
    #: The output channels of each layer's 1×1 convolution, or 0 without a bottleneck.
    bottleneck_channels: int = 0

    def __post_init__(self) -> None:
        check_layer_count(self.layer_count)

    def count_input_channels(self, layer_index: int) -> int:
        return self.c0 + layer_index * self.k

    def get_output_slice(self, layer_index: int) -> slice:
        """Return the channels that a layer appends. `layer_index` −1 gives the block's input."""
        return slice(
            self.count_input_channels(layer_index) if layer_index >= 0 else 0,
            self.count_input_channels(layer_index + 1),
        )

    @property
    def out_channels(self) -> int:
        return self.count_input_channels(self.layer_count)

    def get_conv_shapes(self, layer_index: int) -> tuple[ConvShape, ...]:
        channels = self.count_input_channels(layer_index)
        if not self.bottleneck_channels:
            return (ConvShape(self.kernel_size, channels, self.k, self.has_batch_norm),)
        return (
            ConvShape((1, 1), channels, self.bottleneck_channels, self.has_batch_norm),
            ConvShape(self.kernel_size, self.bottleneck_channels, self.k, self.has_batch_norm),
        )

    def iterate_conv_shapes(self) -> Iterator[ConvShape]:
        for layer_index in range(self.layer_count):
            yield from self.get_conv_shapes(layer_index)

    @property
    def parameter_count(self) -> int:
        return sum(conv.parameter_count for conv in self.iterate_conv_shapes())

    @cached_property
    def weight_count(self) -> int:
        """The number of weights in all kernels, which equals the MACs per pixel."""
        return sum(conv.weight_count for conv in self.iterate_conv_shapes())

    def count_live_channels(self, layer_index: int) -> int:
        """Count the channels in memory while a layer runs: its input, bottleneck and output."""
        return self.count_input_channels(layer_index + 1) + self.bottleneck_channels

    def count_line_buffer_channels(self, layer_index: int) -> int:
        """Count the values per image column that a streaming layer buffers: kh − 1 input rows."""
        return (self.kernel_size[0] - 1) * self.get_conv_shapes(layer_index)[-1].in_channels

"""Size limits and the shape of a convolution. This module does not import NumPy."""

from typing import Literal, NamedTuple

from densenet_cli.errors import DenseNetError

#: (height, width)
Size = tuple[int, int]
Layout = Literal["nhwc", "nchw"]

ITEM_BYTES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2, "int8": 1}

MAX_LAYERS = 10_000
MAX_SAMPLE_BYTES = 2 << 30
MAX_WEIGHTS = 1 << 30
MAX_DIMENSION = 1 << 31


def check_sample_size(size: Size, channels: int, itemsize: int) -> None:
    """Refuse a feature map of which a single sample exceeds `MAX_SAMPLE_BYTES`."""
    sample_bytes = size[0] * size[1] * channels * itemsize
    if sample_bytes > MAX_SAMPLE_BYTES:
        raise DenseNetError(
            f"one sample of {size[0]}×{size[1]}×{channels} takes {sample_bytes / 2**30:,.1f} "
            f"GiB, which exceeds the limit of {MAX_SAMPLE_BYTES >> 30} GiB.",
            "Use a smaller image or fewer channels.",
        )


def check_layer_count(layer_count: int) -> None:
    if not 0 <= layer_count <= MAX_LAYERS:
        raise DenseNetError(f"{layer_count:,} layers are outside the limit of 0 to {MAX_LAYERS:,}.")


def check_weight_count(weight_count: int) -> None:
    if weight_count > MAX_WEIGHTS:
        raise DenseNetError(
            f"{weight_count:,} weights exceed the limit of {MAX_WEIGHTS:,}.",
            "Use fewer layers or a smaller growth rate.",
        )


def get_same_padding(kernel_length: int) -> Size:
    """Return the zero padding (before, after) with which a convolution keeps an axis's length."""
    return (kernel_length - 1) // 2, kernel_length // 2


class ConvShape(NamedTuple):
    """A convolution without bias, and the batch normalization before it if there is one."""

    kernel_size: Size
    in_channels: int
    out_channels: int
    has_batch_norm: bool

    @property
    def hwio(self) -> tuple[int, int, int, int]:
        return (*self.kernel_size, self.in_channels, self.out_channels)

    @property
    def weight_count(self) -> int:
        """The number of kernel weights, which equals the MACs per output pixel."""
        return self.kernel_size[0] * self.kernel_size[1] * self.in_channels * self.out_channels

    @property
    def parameter_count(self) -> int:
        """The number of kernel weights, plus batch normalization's scales and shifts."""
        return self.weight_count + (2 * self.in_channels if self.has_batch_norm else 0)

"""The weights of a dense block, and the validation of a list of kernels."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from densenet_cli.common.arrays import Array, DType, as_real_array, cast_array, get_result_dtype
from densenet_cli.common.shapes import ConvShape, check_layer_count
from densenet_cli.errors import DenseNetError
from densenet_cli.model.block_shape import BlockShape

DEFAULT_EPS = 1e-5


class BatchNorm(NamedTuple):
    """The parameters of batch normalization (BN), named as in PyTorch and in stored files."""

    weight: Array
    bias: Array
    running_mean: Array
    running_var: Array

    def compute_scale_shift(self, eps: float) -> tuple[Array, Array]:
        """Return the float64 (scale, shift) for which BN is `x * scale + shift`."""
        scale = self.weight / np.sqrt(self.running_var.astype(np.float64) + eps)
        return scale, self.bias - self.running_mean * scale


class Conv(NamedTuple):
    """BN (if any), ReLU, then a convolution with an HWIO kernel."""

    kernel: Array
    norm: BatchNorm | None = None

    @property
    def shape(self) -> ConvShape:
        height, width, in_channels, out_channels = self.kernel.shape
        return ConvShape((height, width), in_channels, out_channels, self.norm is not None)


#: One convolution, or a bottleneck's two.
Layer = tuple[Conv, ...]


class Requantization(NamedTuple):
    """The int32 multiplier and right shift that scale each output channel's sums to int8."""

    multiplier: Array
    shift: Array

    @property
    def scale(self) -> Array:
        return np.asarray(np.ldexp(self.multiplier.astype(np.float64), -self.shift))


@dataclass(frozen=True)
class Block:
    """A dense block's weights."""

    shape: BlockShape
    layers: tuple[Layer, ...]
    eps: float = DEFAULT_EPS
    #: One entry per layer in an int8 block, and None in a floating-point block.
    requantization: tuple[Requantization, ...] | None = None

    @property
    def dtype(self) -> DType:
        """int8, or the narrowest of float32 and float64 that represents all weights."""
        if self.requantization is not None:
            return np.dtype(np.int8)
        convs = [conv for layer in self.layers for conv in layer]
        dtypes = {array.dtype for conv in convs for array in (conv.kernel, *(conv.norm or ()))}
        return get_result_dtype(*dtypes)

    def get_output_dtype(self, input_dtype: DType) -> DType:
        if self.requantization is not None:
            return self.dtype
        return get_result_dtype(input_dtype, self.dtype)

    def take_layers(self, layer_count: int) -> "Block":
        """Return the block of the first `layer_count` layers."""
        return Block(
            replace(self.shape, layer_count=layer_count),
            self.layers[:layer_count],
            self.eps,
            self.requantization and self.requantization[:layer_count],
        )

    def map_arrays(self, function: Callable[[Array], Array]) -> "Block":
        """Return the block with `function` applied to each kernel and BN parameter."""

        def map_conv(conv: Conv) -> Conv:
            return Conv(function(conv.kernel), conv.norm and BatchNorm(*map(function, conv.norm)))

        return replace(self, layers=tuple(tuple(map(map_conv, layer)) for layer in self.layers))

    def astype(self, dtype: DType) -> "Block":
        return self.map_arrays(lambda array: cast_array(array, dtype))


def build_plain_block(kernels: Iterable[ArrayLike] | Mapping[str, ArrayLike]) -> Block:
    """Build a block without BN from HWIO `kernels` in layer order. Errors use a mapping's keys."""
    if not isinstance(kernels, Mapping):
        kernels = {f"kernel {index}": kernel for index, kernel in enumerate(kernels)}
    check_layer_count(len(kernels))
    arrays = {name: as_real_array(kernel, name, "kh, kw, C, k") for name, kernel in kernels.items()}
    if not arrays:
        raise DenseNetError("the kernel list is empty.", "A block needs at least one kernel.")
    first_name, first_kernel = next(iter(arrays.items()))
    height, width, c0, k = first_kernel.shape
    if first_kernel.size == 0:
        raise DenseNetError(f"{first_name} has shape {first_kernel.shape}, with no weights in it.")
    shape = BlockShape(c0, k, len(arrays), (height, width))
    hint = f"`densenet shapes --c0 {c0} --k {k} --layers {len(arrays)}` lists the shapes that fit."
    for layer_index, (name, kernel) in enumerate(arrays.items()):
        if kernel.shape[:2] != shape.kernel_size or kernel.shape[3] != k:
            raise DenseNetError(
                f"{name} has shape {kernel.shape}, but {first_name} is {height}×{width} with "
                f"growth rate {k}, and a block's kernels share both.",
                hint,
            )
        expected_channels = shape.count_input_channels(layer_index)
        if kernel.shape[2] != expected_channels:
            message = (
                f"{name} takes {kernel.shape[2]} input channels, but layer {layer_index} receives "
                f"{expected_channels} ({c0} + {layer_index} × {k})."
            )
            if kernel.shape[2] > expected_channels:
                message += " A layer may be missing."
            raise DenseNetError(message, hint)
    return Block(shape, tuple((Conv(kernel),) for kernel in arrays.values()))

"""Weights on the device, as flat vectors in the kernels' padded layout."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch

from densenet_cli.backends.cuda.device import Device
from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import ConvShape
from densenet_cli.model.block_weights import BatchNorm, Conv
from densenet_cli.model.stages import ConvPosition
from densenet_cli.reference.block import are_convs_finite

# Channel counts are padded to this multiple, so that every row allows 16-byte accesses.
CHANNEL_MULTIPLE = 16
# The pixels of a window are padded less, because all taps add up to a product's inner dimension.
WINDOW_CHANNEL_MULTIPLE = 4

Convs = Mapping[ConvPosition, Conv]


def pad_channels(channel_count: int, multiple: int = CHANNEL_MULTIPLE) -> int:
    return -(-channel_count // multiple) * multiple


class KernelLayout(NamedTuple):
    """A kernel's (taps · window_channels, row_length) matrix within the trainable vector.

    The stem's windows are of its input. All other windows are of the output's gradient, so those
    kernels are stored flipped.
    """

    shape: ConvShape
    is_stem: bool
    start: int

    @property
    def window_channels(self) -> int:
        if self.is_stem:
            return pad_channels(self.shape.in_channels, WINDOW_CHANNEL_MULTIPLE)
        if self.shape.kernel_size == (1, 1):
            return pad_channels(self.shape.out_channels)
        return pad_channels(self.shape.out_channels, WINDOW_CHANNEL_MULTIPLE)

    @property
    def row_count(self) -> int:
        return self.shape.kernel_size[0] * self.shape.kernel_size[1] * self.window_channels

    @property
    def row_length(self) -> int:
        return pad_channels(self.shape.out_channels if self.is_stem else self.shape.in_channels)

    @property
    def value_count(self) -> int:
        return self.row_count * self.row_length

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.value_count)

    def view_as_hwio(self, trainable: Array) -> Array:
        shape = self.shape
        taps = trainable[self.span].reshape(
            *shape.kernel_size, self.window_channels, self.row_length
        )
        if self.is_stem:
            return taps[:, :, : shape.in_channels, : shape.out_channels]
        return taps[::-1, ::-1, : shape.out_channels, : shape.in_channels].swapaxes(2, 3)


class WeightLayout:
    """The positions of weights in a trainable vector and a (2, norm_width) statistics matrix.

    The trainable vector holds all kernels, all BN weights, all BN biases and the classifier's
    bias, in that order. Padding is zero, and its gradient is too.
    """

    def __init__(self, convs: Convs, bias_count: int) -> None:
        self.kernels: dict[ConvPosition, KernelLayout] = {}
        #: Each BN's channels within the vectors of width `norm_width`.
        self.norm_spans: dict[ConvPosition, slice] = {}
        self.norm_width = 0
        kernel_end = 0
        for position, conv in convs.items():
            self.kernels[position] = KernelLayout(conv.shape, position.part == "stem", kernel_end)
            kernel_end = self.kernels[position].span.stop
            if conv.norm:
                channel_count = len(conv.norm.weight)
                self.norm_spans[position] = slice(self.norm_width, self.norm_width + channel_count)
                self.norm_width += pad_channels(channel_count)
        self.gamma_span = slice(kernel_end, kernel_end + self.norm_width)
        self.beta_span = slice(self.gamma_span.stop, self.gamma_span.stop + self.norm_width)
        self.bias_span = slice(self.beta_span.stop, self.beta_span.stop + bias_count)
        self.value_count = pad_channels(self.bias_span.stop)

    def view_convs(self, trainable: Array, statistics: Array) -> dict[ConvPosition, Conv]:
        """Return the convolutions as writable views of the two host arrays."""
        norm_rows = (trainable[self.gamma_span], trainable[self.beta_span], *statistics)
        convs = {}
        for position, kernel in self.kernels.items():
            span = self.norm_spans.get(position)
            norm = BatchNorm(*(row[span] for row in norm_rows)) if span else None
            convs[position] = Conv(kernel.view_as_hwio(trainable), norm)
        return convs

    def view_gamma_beta(
        self, trainable: torch.Tensor, position: ConvPosition
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the weight and the bias of the BN at `position`, within `trainable`."""
        span = self.norm_spans[position]
        return trainable[self.gamma_span][span], trainable[self.beta_span][span]

    def pack_weights(self, convs: Convs, bias: Array) -> tuple[Array, Array]:
        """Return the float32 trainable vector and the running means and variances."""
        trainable = np.zeros(self.value_count, np.float32)
        statistics = np.zeros((2, self.norm_width), np.float32)
        statistics[1] = 1  # Padding then has the scale 0 even if eps is 0.
        trainable[self.bias_span] = bias
        for position, target in self.view_convs(trainable, statistics).items():
            source = convs[position]
            target.kernel[...] = source.kernel
            for target_row, values in zip(target.norm or (), source.norm or (), strict=True):
                target_row[:] = values
        return trainable, statistics


class DeviceWeights:
    """A block's or a network's weights, with the scale and shift that each BN amounts to."""

    @np.errstate(all="ignore")
    def __init__(self, device: Device, convs: Convs, bias: Array, eps: float) -> None:
        self.layout = WeightLayout(convs, len(bias))
        self.eps = eps
        self.is_finite = are_convs_finite(convs.values(), eps)
        trainable, statistics = self.layout.pack_weights(convs, bias)
        #: The float32 master copy of the trainable vector.
        self.master = device.upload_array(trainable)
        #: The kernels' operands. In float32 and TF32, this is `master` itself.
        self.rounded = self.master.to(device.operand_dtype)
        self.running_mean, self.running_variance = device.upload_array(statistics)
        self.scale, self.shift = device.allocate_zeros(2, self.layout.norm_width)
        self.fold_running_statistics()

    def fold_running_statistics(self) -> None:
        """Set `scale` and `shift` for inference. A training step overwrites them."""
        inverse_std = torch.rsqrt(self.running_variance.double() + self.eps)
        scale = self.master[self.layout.gamma_span] * inverse_std
        self.scale.copy_(scale)
        self.shift.copy_(self.master[self.layout.beta_span] - self.running_mean * scale)

    def get_kernel(self, position: ConvPosition) -> torch.Tensor:
        return self.rounded[self.layout.kernels[position].span]

    def get_scale_shift(self, position: ConvPosition | None) -> dict[str, torch.Tensor | None]:
        """Return the kernel arguments `scale` and `shift` of the BN at `position`, if any."""
        if position is None:
            return {"scale": None, "shift": None}
        span = self.layout.norm_spans[position]
        return {"scale": self.scale[span], "shift": self.shift[span]}

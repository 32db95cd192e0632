"""Record the launches of a forward pass."""

import math
from typing import NamedTuple

import torch
from triton import cdiv

from densenet_cli.backends.cuda import tuning
from densenet_cli.backends.cuda.kernels.batch_norm import compute_scale_shift
from densenet_cli.backends.cuda.kernels.convolution import MAX_SHIFTED_TAPS, convolve
from densenet_cli.backends.cuda.kernels.pooling import pool
from densenet_cli.backends.cuda.kernels.stem import convolve_windows, prepare_images
from densenet_cli.backends.cuda.launches import Buffer, BufferPool, Launch
from densenet_cli.backends.cuda.layers import (
    ConvLayer,
    Layer,
    PoolLayer,
    ReadingLayer,
    StemLayer,
)
from densenet_cli.backends.cuda.recorder import (
    Recorder,
    get_output_alignment,
    get_pool_geometry,
    get_stem_geometry,
)
from densenet_cli.backends.cuda.weights import DeviceWeights, KernelLayout, pad_channels


class ImageInput(NamedTuple):
    """The arguments of `prepare_images` that select and normalize a batch."""

    images: torch.Tensor
    pixel_table: torch.Tensor | None
    draws: torch.Tensor | None = None


class _TileMoments(NamedTuple):
    """The statistics that a layer stored for each of its tiles, for the next layer to merge."""

    buffer: Buffer
    tile_step: int
    stride: int
    first_channel: int


def _needs_mask(layer: ConvLayer, kernel: KernelLayout) -> bool:
    """Return whether some of the activations that `layer` computes must be replaced by zeros."""
    if layer.norm and kernel.shape.kernel_size != (1, 1):
        return True  # BN's shift would make the zero padding nonzero.
    # Later channels may hold NaN from an earlier batch, which a zero weight does not remove. In
    # training, any NaN ends the run.
    return layer.has_relu and not layer.is_training and layer.in_channels < kernel.row_length


class ForwardRecorder(Recorder):
    """Records inference or, for feature maps with statistics, a training step's forward pass."""

    def __init__(
        self,
        buffers: BufferPool,
        weights: DeviceWeights,
        *,
        image_input: ImageInput | None = None,
        dropout_seed: torch.Tensor | None = None,
    ) -> None:
        super().__init__(buffers, weights, dropout_seed)
        self._image_input = image_input
        self._moments: _TileMoments | None = None

    def record_layers(self, layers: list[Layer]) -> list[Launch]:
        for layer in layers:
            if isinstance(layer, ReadingLayer) and layer.source.statistics:
                self._record_scale_shift(layer)
            match layer:
                case StemLayer():
                    self._record_image_preparation(layer)
                    self._record_stem(layer)
                case ConvLayer():
                    self._record_conv(layer)
                case PoolLayer():
                    self._record_pool(layer)
        return self._launches

    def _request_moments(self, layer: Layer, tile_step: int) -> Buffer | None:
        """Return the buffer for `layer`'s tile statistics, or None if no BN needs them."""
        if layer.target.statistics is None:
            return None
        stride = pad_channels(layer.out_channels)
        tile_count = cdiv(layer.target.pixel_count, tile_step)
        buffer = self._buffers.request("moments", tile_count * 2 * stride)
        self._moments = _TileMoments(buffer, tile_step, stride, layer.out_offset)
        return buffer

    def _record_scale_shift(self, layer: ReadingLayer) -> None:
        statistics = layer.source.statistics
        assert statistics and self._moments and layer.norm
        gamma, beta = self._weights.layout.view_gamma_beta(self._weights.master, layer.norm)
        self._add_launch(
            compute_scale_shift,
            (cdiv(layer.in_channels, tuning.REDUCTION_CHANNELS),),
            moments=self._moments.buffer,
            mean=statistics.mean,
            variance=statistics.variance,
            gamma=gamma,
            beta=beta,
            **self._weights.get_scale_shift(layer.norm),
            pixel_count=layer.source.pixel_count,
            tile_step=self._moments.tile_step,
            moment_stride=self._moments.stride,
            first_new_channel=self._moments.first_channel,
            channel_count=layer.in_channels,
            eps=float(self._weights.eps),
            TILE_ROWS=tuning.REDUCTION_ROWS,
            TILE_CHANNELS=tuning.REDUCTION_CHANNELS,
        )

    def _record_image_preparation(self, layer: StemLayer) -> None:
        assert self._image_input is not None
        operation = layer.operation
        height, width = operation.input_size
        pixel_count = layer.target.batch_size * height * width
        padded_channels = self._weights.layout.kernels[operation.position].window_channels
        tile_pixels, tile_channels = tuning.choose_elementwise_tiles(padded_channels)
        self._add_launch(
            prepare_images,
            (cdiv(pixel_count, tile_pixels), cdiv(padded_channels, tile_channels)),
            **self._image_input._asdict(),
            padded=layer.padded_images,
            pixel_count=pixel_count,
            HEIGHT=height,
            WIDTH=width,
            CHANNELS=operation.conv.in_channels,
            PADDING=layer.padding,
            PADDED_CHANNELS=padded_channels,
            TILE_PIXELS=tile_pixels,
            TILE_CHANNELS=tile_channels,
        )

    def _record_stem(self, layer: StemLayer) -> None:
        position = layer.operation.position
        kernel = self._weights.layout.kernels[position]
        target = layer.target
        tile_pixels, tile_columns, tile_outputs = tuning.choose_stem_tiles(layer.out_channels)
        self._add_launch(
            convolve_windows,
            (cdiv(target.pixel_count, tile_pixels), cdiv(kernel.row_length, tile_outputs)),
            windows=layer.padded_images,
            weight=self._weights.get_kernel(position),
            out=target.values,
            moments=self._request_moments(layer, tile_pixels),
            pixel_count=target.pixel_count,
            out_stride=target.stride,
            padded_out_count=kernel.row_length,
            **get_stem_geometry(layer, kernel.window_channels),
            DOT_PRECISION=self._device.dot_precision,
            TILE_PIXELS=tile_pixels,
            TILE_COLUMNS=tile_columns,
            TILE_OUTPUTS=tile_outputs,
        )

    def _record_conv(self, layer: ConvLayer) -> None:
        weights = self._weights
        kernel = weights.layout.kernels[layer.position]
        kernel_height, kernel_width = kernel.shape.kernel_size
        height, width = layer.source.size
        pixel_count = layer.source.pixel_count
        # Shifting skips the padding, but the reference multiplies infinite and NaN weights with it.
        can_shift = kernel_width <= MAX_SHIFTED_TAPS.value and weights.is_finite
        shifted_taps = kernel_width if can_shift else 1
        tiles = tuning.choose_forward_tiles(self._device, pixel_count, kernel.shape, shifted_taps)
        # A tile of whole image rows needs no pixel of its neighbors.
        overlap = 0 if tiles.pixels % width == 0 else shifted_taps - 1
        tile_step = tiles.pixels - overlap
        out_norm = weights.get_scale_shift(layer.out_norm)
        bias = weights.master[weights.layout.bias_span]
        self._add_launch(
            convolve,
            (cdiv(pixel_count, tile_step) * cdiv(layer.out_channels, tiles.outputs),),
            x=layer.source.values,
            **weights.get_scale_shift(layer.norm),
            weight=weights.get_kernel(layer.position),
            out=layer.target.values,
            out_scale=out_norm["scale"],
            out_shift=bias if layer.has_bias else out_norm["shift"],
            moments=self._request_moments(layer, tile_step),
            **self._get_dropout_arguments(layer),
            pixel_count=pixel_count,
            HEIGHT=height,
            WIDTH=width,
            X_STRIDE=layer.source.stride,
            channel_count=layer.in_channels if _needs_mask(layer, kernel) else None,
            padded_channel_count=kernel.row_length,
            OUT_STRIDE=layer.target.stride,
            out_offset=layer.out_offset,
            OUT_COUNT=layer.out_channels,
            PADDED_OUT_COUNT=kernel.window_channels,
            MOMENT_STRIDE=pad_channels(layer.out_channels),
            TILE_STEP=tile_step,
            HALO=overlap // 2,
            KERNEL_HEIGHT=kernel_height,
            KERNEL_WIDTH=kernel_width,
            SHIFTED_TAPS=shifted_taps,
            HAS_RELU=layer.has_relu,
            OUT_ALIGNMENT=get_output_alignment(layer),
            DOT_PRECISION=self._device.dot_precision,
            TILE_PIXELS=tiles.pixels,
            TILE_CHANNELS=tiles.channels,
            TILE_OUTPUTS=tiles.outputs,
            STAGES=tiles.stages,
            num_warps=tiles.warps,
        )

    def _record_pool(self, layer: PoolLayer) -> None:
        source = layer.source
        target = layer.target
        tile_pixels, tile_channels = tuning.choose_elementwise_tiles(source.stride)
        tap_count = math.prod(layer.window)
        if target.size == (1, 1):
            tile_pixels = tuning.GLOBAL_POOL_TILE_PIXELS
        self._add_launch(
            pool,
            (cdiv(target.pixel_count, tile_pixels), cdiv(source.stride, tile_channels)),
            x=source.values,
            **self._weights.get_scale_shift(layer.norm),
            out=target.values,
            max_taps=layer.max_taps,
            moments=self._request_moments(layer, tile_pixels),
            out_pixel_count=target.pixel_count,
            x_stride=source.stride,
            out_stride=target.stride,
            padded_channel_count=source.stride,
            **get_pool_geometry(layer),
            UNROLL=min(tap_count, tuning.MAX_UNROLLED_POOL_TAPS),
            TILE_PIXELS=tile_pixels,
            TILE_CHANNELS=tile_channels,
        )

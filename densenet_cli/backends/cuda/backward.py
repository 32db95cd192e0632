"""Record the launches of a backward pass.

Each layer takes three: one completes its output's gradient, one computes partial sums and its
input's gradient, and one reduces those sums.
"""

from typing import Any

import torch
from triton import cdiv

from densenet_cli.backends.cuda import tuning
from densenet_cli.backends.cuda.kernels.batch_norm import complete_gradient, reduce_gradients
from densenet_cli.backends.cuda.kernels.convolution_backward import convolve_backward
from densenet_cli.backends.cuda.kernels.pooling import pool_backward
from densenet_cli.backends.cuda.launches import Buffer, BufferPool, Launch
from densenet_cli.backends.cuda.layers import ConvLayer, Layer, PoolLayer, ReadingLayer, StemLayer
from densenet_cli.backends.cuda.recorder import (
    Recorder,
    get_output_alignment,
    get_pool_geometry,
    get_stem_geometry,
)
from densenet_cli.backends.cuda.weights import DeviceWeights, KernelLayout, pad_channels
from densenet_cli.common.shapes import Size
from densenet_cli.reference.optimizer import BN_MOMENTUM

_NORM_POINTERS = (
    "norm_sums",
    "gamma_gradient",
    "beta_gradient",
    "running_mean",
    "running_variance",
    "scale",
    "mean",
    "variance",
    "intercept",
    "slope",
)


def _get_padded_geometry(size: Size, kernel_size: Size) -> dict[str, int]:
    """Return the constants of a feature map of `size`, zero-padded for `kernel_size`."""
    # Without padding the size is irrelevant, and one compiled kernel serves all blocks.
    height, width = (1, 1) if kernel_size == (1, 1) else size
    return {
        "HEIGHT": height,
        "WIDTH": width,
        "PADDED_HEIGHT": height + kernel_size[0] - 1,
        "PADDED_WIDTH": width + kernel_size[1] - 1,
    }


def _is_tile_offset_constant(geometry: dict[str, Any], tile_pixels: int) -> bool:
    """Return whether every tile's windows are at the same offsets from its first window."""
    if geometry["PADDED_HEIGHT"] * geometry["PADDED_WIDTH"] == 1:
        return True
    width: int = geometry["WIDTH"]
    height: int = geometry["HEIGHT"]
    return tile_pixels % width == 0 and height * width % tile_pixels == 0


def _get_accumulate_flag(layer: ReadingLayer) -> int:
    """Return 1 if a later layer has already written the gradient of `layer`'s input, else 0."""
    return int(layer.in_channels < layer.source.channel_count)


class BackwardRecorder(Recorder):
    """The launches fill `gradient`, which has the trainable vector's layout."""

    def __init__(
        self,
        buffers: BufferPool,
        weights: DeviceWeights,
        gradient: torch.Tensor,
        dropout_seed: torch.Tensor,
    ) -> None:
        super().__init__(buffers, weights, dropout_seed)
        self._gradient = gradient

    def record_layers(self, layers: list[Layer]) -> list[Launch]:
        for layer in reversed(layers):
            match layer:
                case StemLayer():
                    self._record_stem(layer)
                case ConvLayer():
                    self._record_conv(layer)
                case PoolLayer():
                    self._record_pool(layer)
        return self._launches

    def _record_completion(self, layer: Layer, stride: int, kernel_size: Size = (1, 1)) -> Buffer:
        """Return the buffer that receives `layer`'s output gradient, padded for `kernel_size`."""
        target = layer.target
        padded_area = (target.size[0] + kernel_size[0] - 1) * (target.size[1] + kernel_size[1] - 1)
        # A zero border must survive, so only maps of one geometry share a padded buffer.
        key = None if kernel_size == (1, 1) else (target.size, kernel_size, stride)
        out = self._buffers.request(
            ("output gradient", key),
            target.batch_size * padded_area * stride,
            self._device.operand_dtype,
        )
        statistics = target.statistics
        tile_pixels, tile_channels = tuning.choose_elementwise_tiles(stride)
        self._add_launch(
            complete_gradient,
            (cdiv(target.pixel_count, tile_pixels), cdiv(stride, tile_channels)),
            gradient=target.gradient,
            x=target.values,
            mean=statistics.mean if statistics else None,
            intercept=statistics.intercept if statistics else None,
            slope=statistics.slope if statistics else None,
            **self._get_dropout_arguments(layer),
            out=out,
            pixel_count=target.pixel_count,
            x_stride=target.stride,
            first_channel=layer.out_offset,
            CHANNEL_COUNT=layer.out_channels,
            ALIGNMENT=get_output_alignment(layer),
            **_get_padded_geometry(target.size, kernel_size),
            OUT_CHANNELS=stride,
            TILE_PIXELS=tile_pixels,
            TILE_CHANNELS=tile_channels,
        )
        return out

    def _get_norm_arguments(self, layer: ReadingLayer | None, split_count: int) -> dict[str, Any]:
        """Return the arguments with which a backward kernel recomputes and sums `layer`'s BN."""
        if layer is None or layer.norm is None:
            return dict.fromkeys(("scale", "shift", "mean", "norm_sums"))
        assert layer.source.statistics is not None
        sum_count = split_count * 2 * pad_channels(layer.in_channels)
        return {
            **self._weights.get_scale_shift(layer.norm),
            "mean": layer.source.statistics.mean,
            "norm_sums": self._buffers.request("norm sums", sum_count),
        }

    def _record_products(
        self, layer: ConvLayer | None, kernel: KernelLayout, pixel_count: int, **arguments: Any
    ) -> None:
        """Record `convolve_backward` and its reduction. `layer` is None for the stem."""
        tiles = tuning.choose_backward_tiles(self._device, pixel_count)
        chunk_columns, chunk_count = tuning.choose_window_chunks(
            kernel.row_count, tiles.max_pass_columns
        )
        program_count = tiles.programs_per_multiprocessor * self._device.multiprocessor_count
        channel_tile_count = cdiv(kernel.row_length, tiles.channels)
        split_count = tuning.choose_split_count(
            cdiv(pixel_count, tiles.pixels), program_count // channel_tile_count
        )
        self._add_launch(
            convolve_backward,
            (channel_tile_count, split_count),
            **arguments,
            **self._get_norm_arguments(layer, split_count),
            weight_sums=self._buffers.request("weight sums", split_count * kernel.value_count),
            pixel_count=pixel_count,
            padded_channel_count=kernel.row_length,
            DOT_PRECISION=self._device.dot_precision,
            TILE_PIXELS=tiles.pixels,
            TILE_CHANNELS=tiles.channels,
            CHUNK_COLUMNS=chunk_columns,
            CHUNK_COUNT=chunk_count,
            LOADS_BY_PRODUCT=tiles.loads_by_product,
            HAS_ALIGNED_TILES=pixel_count % tiles.pixels == 0
            and _is_tile_offset_constant(arguments, tiles.pixels),
            STAGES=tiles.stages,
            num_warps=tiles.warps,
        )
        self._record_reduction(layer, kernel, split_count)

    def _record_stem(self, layer: StemLayer) -> None:
        kernel = self._weights.layout.kernels[layer.operation.position]
        self._record_products(
            None,
            kernel,
            layer.target.pixel_count,
            x=self._record_completion(layer, kernel.row_length),
            X_STRIDE=kernel.row_length,
            windows=layer.padded_images,
            weight=None,
            x_gradient=None,
            accumulate=0,
            **get_stem_geometry(layer, kernel.window_channels),
        )

    def _record_conv(self, layer: ConvLayer) -> None:
        kernel = self._weights.layout.kernels[layer.position]
        kernel_size = kernel.shape.kernel_size
        self._record_products(
            layer,
            kernel,
            layer.source.pixel_count,
            x=layer.source.values,
            X_STRIDE=layer.source.stride,
            windows=self._record_completion(layer, kernel.window_channels, kernel_size),
            weight=self._weights.get_kernel(layer.position),
            x_gradient=layer.source.gradient,
            accumulate=_get_accumulate_flag(layer),
            **_get_padded_geometry(layer.source.size, kernel_size),
            KERNEL_HEIGHT=kernel_size[0],
            KERNEL_WIDTH=kernel_size[1],
            WINDOW_STEP=1,
            WINDOW_CHANNELS=kernel.window_channels,
        )

    def _record_pool(self, layer: PoolLayer) -> None:
        source = layer.source
        out_gradient = self._record_completion(layer, source.stride)
        tile_pixels, tile_channels = tuning.choose_elementwise_tiles(source.stride)
        channel_tile_count = cdiv(source.stride, tile_channels)
        program_count = tuning.POOL_PROGRAMS_PER_MULTIPROCESSOR * self._device.multiprocessor_count
        split_count = tuning.choose_split_count(
            cdiv(source.pixel_count, tile_pixels), program_count // channel_tile_count
        )
        self._add_launch(
            pool_backward,
            (channel_tile_count, split_count),
            x=source.values,
            **self._get_norm_arguments(layer, split_count),
            out_gradient=out_gradient,
            max_taps=layer.max_taps,
            x_gradient=source.gradient,
            pixel_count=source.pixel_count,
            x_stride=source.stride,
            padded_channel_count=source.stride,
            **get_pool_geometry(layer),
            TILE_PIXELS=tile_pixels,
            TILE_CHANNELS=tile_channels,
        )
        if layer.norm:
            self._record_reduction(layer, None, split_count)

    def _get_norm_reduction_arguments(self, layer: ReadingLayer | None) -> dict[str, Any]:
        if layer is None or layer.norm is None:
            counts = {"pixel_count": 0, "channel_count": 0, "padded_channel_count": 0}
            return dict.fromkeys(_NORM_POINTERS) | counts | {"accumulate": 0}
        assert layer.source.statistics is not None
        weights = self._weights
        span = weights.layout.norm_spans[layer.norm]
        gamma_gradient, beta_gradient = weights.layout.view_gamma_beta(self._gradient, layer.norm)
        return {
            "norm_sums": self._buffers.get_buffer("norm sums"),
            "gamma_gradient": gamma_gradient,
            "beta_gradient": beta_gradient,
            "running_mean": weights.running_mean[span],
            "running_variance": weights.running_variance[span],
            "scale": weights.scale[span],
            **layer.source.statistics._asdict(),
            "pixel_count": layer.source.pixel_count,
            "channel_count": layer.in_channels,
            "padded_channel_count": pad_channels(layer.in_channels),
            "accumulate": _get_accumulate_flag(layer),
        }

    def _record_reduction(
        self, layer: ReadingLayer | None, kernel: KernelLayout | None, split_count: int
    ) -> None:
        norm_arguments = self._get_norm_reduction_arguments(layer)
        weight_count = kernel.value_count if kernel else 0
        tile_rows, tile_weights = tuning.choose_reduction_tiles(split_count)
        norm_program_count = cdiv(norm_arguments["channel_count"], tuning.REDUCTION_CHANNELS)
        self._add_launch(
            reduce_gradients,
            (norm_program_count + cdiv(weight_count, tile_weights),),
            weight_sums=self._buffers.get_buffer("weight sums") if kernel else None,
            weight_gradient=self._gradient[kernel.span] if kernel else None,
            **norm_arguments,
            split_count=split_count,
            weight_count=weight_count,
            eps=float(self._weights.eps),
            BN_MOMENTUM=BN_MOMENTUM,
            TILE_ROWS=tuning.REDUCTION_ROWS,
            TILE_CHANNELS=tuning.REDUCTION_CHANNELS,
            TILE_WEIGHT_ROWS=tile_rows,
            TILE_WEIGHTS=tile_weights,
        )

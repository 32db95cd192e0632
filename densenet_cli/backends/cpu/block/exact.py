"""Compute the reference's bytes in chunks and bands that fit the cache.

Every sum is certified or recomputed in the reference's order, so the partition changes no byte.
"""

from functools import partial

import numpy as np

from densenet_cli.backends.cpu.kernels.certified import (
    compute_error_factors,
    compute_squared_norms,
    convolve_certified,
)
from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.cpu.kernels.planes import Convolver, convert_to_planes, view_as_nhwc
from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.backends.cpu.runtime.blas import map_with_serial_blas
from densenet_cli.backends.cpu.runtime.memory import compute_pitch
from densenet_cli.backends.protocols import BlockJob
from densenet_cli.common.arrays import Array, DType, cast_array, compute_chunk_size, split_range
from densenet_cli.model.block_weights import Block
from densenet_cli.reference.block import apply_bn_relu, compute_dense_layer

# An upper bound on the sum of the squares that underflow. Only BN produces values that small.
UNDERFLOW_MARGIN = 1e-290


class ExactBlock:
    @np.errstate(all="ignore")
    def __init__(self, block: Block, thread_count: int) -> None:
        self._block = block
        self._thread_count = thread_count
        self._convolve = Convolver()
        self._error_factors = [
            [compute_error_factors(conv.kernel) for conv in layer] for layer in block.layers
        ]

    def plan_job(self, grid: Grid) -> BlockJob:
        """Give each thread whole chunks, and let the remaining threads share a chunk's bands."""
        shape = self._block.shape
        is_parallel = shape.weight_count * grid.pixel_count > tuning.MIN_PARALLEL_MACS
        thread_count = self._thread_count if is_parallel else 1
        kh, kw = shape.kernel_size
        image_area = grid.height * grid.width
        padded_area = (grid.height + kh - 1) * (grid.width + kw - 1)
        max_chunk_size = min(
            tuning.EXACT_CHUNK_VALUES // max(shape.k * image_area, padded_area),
            tuning.EXACT_FEATURE_VALUES // (shape.out_channels * image_area),
        )
        chunk_size = compute_chunk_size(grid.image_count, max_chunk_size, thread_count)
        worker_count = min(thread_count, -(-grid.image_count // chunk_size))
        band_thread_count = thread_count // worker_count
        return BlockJob(chunk_size, worker_count, partial(self._compute_chunk, band_thread_count))

    def _split_into_bands(self, grid: Grid) -> list[range]:
        shape = self._block.shape
        halo_row_count = shape.kernel_size[0] - 1
        max_band_height = max(
            2 * tuning.EXACT_CHUNK_VALUES // (shape.k * grid.row_length),
            tuning.BAND_ROWS * halo_row_count,
        )
        return split_range(grid.height, compute_chunk_size(grid.height, max_band_height))

    @np.errstate(all="ignore")
    def _compute_chunk(self, thread_count: int, x: Array, out: Array) -> None:
        shape = self._block.shape
        grid = Grid(*x.shape[:3])
        bands = self._split_into_bands(grid)
        pitch = compute_pitch(grid.pixel_count, np.dtype(np.float64))
        # Without BN, the features are stored after the ReLU, and each layer adds to their norms.
        features = grid.unflatten(np.empty((shape.out_channels, pitch))[:, : grid.pixel_count])
        squared_norms = np.zeros_like(features[:1])

        @np.errstate(all="ignore")
        def compute_band(layer_index: int, rows: range) -> None:
            """Compute `rows` together with their halo rows, whose results are discarded."""
            channels = shape.get_output_slice(layer_index)
            band, input_rows = grid.get_band(rows, shape.kernel_size[0])
            with_halo = slice(input_rows.start, input_rows.stop)
            result = self._compute_layer(
                layer_index,
                features[: channels.start, with_halo],
                squared_norms[:, with_halo],
                out.dtype,
            )
            result = result[:, band.halo_above : band.halo_above + band.height]
            features[channels, rows.start : rows.stop] = result
            out[:, rows.start : rows.stop, :, channels] = view_as_nhwc(result)

        x = cast_array(x, out.dtype)
        out[..., : shape.c0] = x
        view_as_nhwc(features[: shape.c0])[...] = x
        for layer_index in range(shape.layer_count):
            if not shape.has_batch_norm:
                newest = features[shape.get_output_slice(layer_index - 1)]
                squared_norms += compute_squared_norms(np.maximum(newest, 0, out=newest))
            map_with_serial_blas(
                partial(compute_band, layer_index), bands, min(thread_count, len(bands))
            )

    def _compute_layer(
        self, layer_index: int, x: Array, squared_norms: Array, dtype: DType
    ) -> Array:
        """Map the planes `x` to the layer's k new planes, rounded to `dtype`."""
        layer = self._block.layers[layer_index]
        if dtype == np.float64:  # No rounding step hides the order of summation.
            return convert_to_planes(compute_dense_layer(view_as_nhwc(x), layer, self._block.eps))
        for conv, error_factors in zip(layer, self._error_factors[layer_index], strict=True):
            if conv.norm is not None:
                x = convert_to_planes(apply_bn_relu(view_as_nhwc(x), conv.norm, self._block.eps))
                squared_norms = compute_squared_norms(x) + UNDERFLOW_MARGIN
            x = convolve_certified(
                self._convolve, x, squared_norms, conv.kernel, error_factors, dtype
            )
        return x

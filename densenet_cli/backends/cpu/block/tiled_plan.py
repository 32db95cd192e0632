"""The plan that takes a chunk of images through a plain block by Winograd convolution.

Each feature passes through ReLU and the input transform once, for all later layers.
"""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from densenet_cli.backends.cpu.block import guard
from densenet_cli.backends.cpu.block.costs import Schedule, group_layers
from densenet_cli.backends.cpu.kernels.gemm import plan_matmul
from densenet_cli.backends.cpu.kernels.winograd import (
    PATCH_AREA,
    TileTransformer,
    Tiling,
    transform_kernel,
)
from densenet_cli.backends.cpu.runtime.memory import Scratch, Workspace
from densenet_cli.backends.cpu.runtime.plan import CallerArrays, ParallelPlan, ThreadPlan
from densenet_cli.backends.cpu.runtime.tuning import SIMD_WIDTH, TRANSFORM_VALUES
from densenet_cli.common.arrays import Array, DType, compute_chunk_size
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import Block


class _Scratch(Workspace):
    staging: Scratch  # Channels-last values between the caller's arrays and the features.
    group_maxima: Scratch
    pixel_maxima: Scratch
    sums: Scratch


class LayerProduct(NamedTuple):
    """The matrix product that one layer applies to transformed features."""

    weights: Array  # (36, output channels, input channels)
    input_channels: slice


def prepare_products(block: Block, dtype: DType, is_grouped: bool) -> list[LayerProduct]:
    """Return each layer's product.

    The first layer of a group reads the features from before the group once, for all its layers.
    It stores each later layer's partial sums where that layer's transformed features will be. The
    later layer reads only the group's own features and, through an identity, its partial sums.
    """
    shape = block.shape
    identity = np.broadcast_to(np.eye(shape.k, dtype=dtype), (PATCH_AREA, shape.k, shape.k))
    products = []
    for group in group_layers(shape, is_grouped):
        shared_count = shape.count_input_channels(group.start)
        kernels = [transform_kernel(block.layers[index][0].kernel, dtype) for index in group]
        weights = np.concatenate([kernel[..., :shared_count] for kernel in kernels], axis=1)
        products.append(LayerProduct(weights, slice(0, shared_count)))
        for kernel in kernels[1:]:
            weights = np.concatenate([kernel[..., shared_count:], identity], axis=2)
            input_channels = slice(shared_count, shared_count + weights.shape[2])
            products.append(LayerProduct(weights, input_channels))
    return products


class Band(NamedTuple):
    """The rows `rows` of each image in a chunk, and the thread that computes them."""

    thread: ThreadPlan
    rows: slice
    tiling: Tiling
    features: Array  # (tile pixels, C, tiles), before ReLU
    transformed: Array  # (36, C, tiles)

    def get_staging_buffer(self, channel_count: int) -> Array:
        """Return scratch memory of shape (tile pixels, tiles, `channel_count`)."""
        pixel_count, _, tile_count = self.features.shape
        scratch = self.thread.get_workspace(_Scratch).staging
        matrix = scratch.get_matrix(pixel_count * tile_count, channel_count)
        return matrix.reshape(pixel_count, tile_count, channel_count)


class TiledPlan(ParallelPlan):
    def __init__(
        self,
        shape: BlockShape,
        products: list[LayerProduct],
        limits: guard.Limits,
        tiling: Tiling,
        schedule: Schedule,
    ) -> None:
        super().__init__(products[0].weights.dtype, schedule.band_thread_count)
        self._shape = shape
        self._limits = limits
        self._caller = CallerArrays()
        self._get_transformer: Callable[[ThreadPlan, Tiling, int], TileTransformer] = cache(
            TileTransformer
        )
        self._input_maxima = self.allocator.allocate_zeros(
            tiling.image_count, tiling.height, tiling.width
        )
        self._bands = [
            self._create_band(thread, tiling, range(start, tiling.height)[: schedule.band_height])
            for thread, start in self.distribute_items(
                range(0, tiling.height, schedule.band_height)
            )
        ]
        self._band_maxima = self.allocator.allocate_zeros(len(self._bands), 1)

        for band in self._bands:
            self._plan_load(band)
            self._plan_input_maxima(band)
        self._load_program = self.take_program()
        for layer_index, product in enumerate(products):
            if layer_index > 0:
                self.add_barrier()
            for band_index, band in enumerate(self._bands):
                self._plan_transform(band_index, shape.get_output_slice(layer_index - 1))
                self._plan_product(band, product, shape.get_output_slice(layer_index))
        for band, maximum in zip(self._bands, self._band_maxima, strict=True):
            band.thread.add_step(np.maximum.reduce, band.features.reshape(1, -1), 1, None, maximum)
            self._plan_store(band)
        self._compute_program = self.take_program()

    def run(self, x: Array, out: Array) -> Array:
        """Fill `out`, and return a mask of the samples that pass the accuracy guard."""
        limits = self._limits
        with self._caller.bind_arrays(x, out):
            self._load_program()
            window_floor = guard.compute_window_floor(self._input_maxima, limits)
            safe_mask = np.ones(len(x), bool)
            if not guard.is_chunk_safe(window_floor, self._input_maxima.max(), limits):
                safe_mask = guard.find_safe_samples(np.maximum(self._input_maxima[None], 0), limits)
            if safe_mask.any():
                self._compute_program()
                if not guard.is_chunk_safe(window_floor, self._band_maxima.max(), limits):
                    safe_mask &= guard.find_safe_samples(self._compute_layer_maxima(), limits)
        return safe_mask

    def _compute_layer_maxima(self) -> Array:
        """Return (layers, N, H, W): each pixel's largest activation in each layer's input."""
        shape = self._shape
        maxima = np.empty((1 + shape.layer_count, *self._input_maxima.shape), self.allocator.dtype)
        np.maximum(self._input_maxima, 0, out=maxima[0])
        output_maxima = maxima[1:].transpose(1, 2, 3, 0)
        for band in self._bands:
            layer_outputs = band.features[:, shape.c0 :].reshape(
                band.tiling.tile_pixel_count, shape.layer_count, shape.k, -1
            )
            tiled_maxima = layer_outputs.max(axis=2).swapaxes(1, 2)
            pairs = band.tiling.pair_views(tiled_maxima, output_maxima[:, band.rows])
            for tile_view, image_view in pairs:
                np.copyto(image_view, tile_view)
        for previous, current in pairwise(maxima[:-1]):
            np.maximum(previous, current, out=current)
        return maxima[:-1]

    def _create_band(self, thread: ThreadPlan, tiling: Tiling, rows: range) -> Band:
        tiling = tiling._replace(height=len(rows))
        channels_and_tiles = (self._shape.out_channels, tiling.tile_count)
        return Band(
            thread=thread,
            rows=slice(rows.start, rows.stop),
            tiling=tiling,
            features=self.allocator.allocate_zeros(tiling.tile_pixel_count, *channels_and_tiles),
            transformed=self.allocator.allocate_zeros(PATCH_AREA, *channels_and_tiles),
        )

    def _plan_load(self, band: Band) -> None:
        c0 = self._shape.c0
        staging = band.get_staging_buffer(c0)
        if band.tiling.has_partial_tiles:
            band.thread.add_step(staging.fill, 0)
        band.thread.add_step(_load_tiles, self._caller, band.rows, band.tiling, staging)
        band.thread.add_step(np.copyto, band.features[:, :c0], staging.swapaxes(1, 2))

    def _plan_input_maxima(self, band: Band) -> None:
        """Reduce across groups of channels first, because NumPy reduces short rows slowly."""
        thread = band.thread
        c0 = self._shape.c0
        pixel_count, _, tile_count = band.features.shape
        group_size = min(c0, SIMD_WIDTH)
        workspace = thread.get_workspace(_Scratch)
        group_maxima = workspace.group_maxima.get_array(pixel_count, group_size * tile_count)
        pixel_maxima = workspace.pixel_maxima.get_array(pixel_count, tile_count)
        full_groups = band.features[:, : c0 - c0 % group_size].reshape(
            pixel_count, -1, group_size * tile_count
        )
        thread.add_step(np.maximum.reduce, full_groups, 1, None, group_maxima)
        if c0 % group_size:
            last_group = band.features[:, c0 - group_size : c0].reshape(pixel_count, -1)
            thread.add_step(np.maximum, group_maxima, last_group, out=group_maxima)
        by_channel = group_maxima.reshape(pixel_count, group_size, tile_count)
        thread.add_step(np.maximum.reduce, by_channel, 1, None, pixel_maxima)
        pairs = band.tiling.pair_views(pixel_maxima, self._input_maxima[:, band.rows])
        for tile_view, image_view in pairs:
            thread.add_step(np.copyto, image_view, tile_view)

    def _plan_transform(self, band_index: int, channels: slice) -> None:
        """Transform a band's `channels`, in groups that fit the cache."""
        band = self._bands[band_index]
        is_last_band = band_index + 1 == len(self._bands)
        max_group_size = TRANSFORM_VALUES // band.tiling.tile_count
        group_size = compute_chunk_size(channels.stop - channels.start, max_group_size)
        for start in range(channels.start, channels.stop, group_size):
            group = slice(start, min(start + group_size, channels.stop))
            transformer = self._get_transformer(band.thread, band.tiling, group.stop - start)
            transformer.plan_forward(
                band.features[:, group],
                band.transformed[:, group],
                above=None if band_index == 0 else self._bands[band_index - 1].features[:, group],
                below=None if is_last_band else self._bands[band_index + 1].features[:, group],
            )

    def _plan_product(self, band: Band, product: LayerProduct, output_channels: slice) -> None:
        k = self._shape.k
        out = band.features[:, output_channels]
        if product.input_channels.start == 0:  # The first layer of a group.
            sums = band.transformed[:, output_channels.start :][:, : product.weights.shape[1]]
        else:
            sums = band.thread.get_workspace(_Scratch).sums.get_array(PATCH_AREA, *out.shape[1:])
        plan_matmul(band.thread, product.weights, band.transformed[:, product.input_channels], sums)
        self._get_transformer(band.thread, band.tiling, k).plan_inverse(sums[:, :k], out)

    def _plan_store(self, band: Band) -> None:
        """Transpose by products with the identity, each on one SIMD vector of channels."""
        new_features = band.features[:, self._shape.c0 :]
        pixel_count, channel_count, tile_count = new_features.shape
        staging = band.get_staging_buffer(channel_count)
        group_size = min(channel_count, SIMD_WIDTH)
        identity = np.eye(group_size, dtype=new_features.dtype)
        channel_slices = [slice(channel_count - channel_count % group_size)]
        if channel_count % group_size:  # The last group overlaps the one before it.
            channel_slices.append(slice(-group_size, None))
        for channels in channel_slices:
            source = new_features[:, channels].reshape(pixel_count, -1, group_size, tile_count)
            target = staging[..., channels].reshape(pixel_count, tile_count, -1, group_size)
            band.thread.add_step(np.matmul, source.swapaxes(2, 3), identity, target.swapaxes(1, 2))
        band.thread.add_step(_store_tiles, self._caller, band.rows, band.tiling, staging)


def _load_tiles(caller: CallerArrays, rows: slice, tiling: Tiling, staging: Array) -> None:
    for tile_view, image_view in tiling.pair_views(staging, caller.x[:, rows]):
        np.copyto(tile_view, image_view)


def _store_tiles(caller: CallerArrays, rows: slice, tiling: Tiling, staging: Array) -> None:
    for tile_view, image_view in tiling.pair_views(staging, caller.copy_input_rows(rows)):
        np.copyto(image_view, tile_view)

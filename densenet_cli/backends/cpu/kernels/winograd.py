"""Winograd's F(4×4, 3×3) and F(2×2, 5×5): 36 multiplications for a tile instead of 144 or 100.

    tile of outputs = Aᵀ · [Σ over channels of (G · kernel · Gᵀ) ⊙ (Bᵀ · patch · B)] · A

A patch is a tile's 6×6 inputs: the tile and its halo. Features are stored as (tile pixels, C,
tiles), with a pixel's index within its tile first. A halo is then a flat, shifted copy of other
rows of that array, and each transform is one matrix product.
"""

from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np

from densenet_cli.backends.cpu.kernels.gemm import plan_matmul
from densenet_cli.backends.cpu.runtime.memory import Scratch, Workspace, compute_pitch
from densenet_cli.backends.cpu.runtime.plan import ThreadPlan
from densenet_cli.common.arrays import Array, DType

PATCH_SIZE = 6
PATCH_AREA = PATCH_SIZE**2
#: The side length of a tile, by kernel size.
TILE_SIZES = {(3, 3): 4, (5, 5): 2}
# Of the usual choices, these points (and infinity) give the smallest rounding error.
INTERPOLATION_POINTS = np.array([0, 2 / 3, -2 / 3, 3 / 2, -3 / 2])


def get_halo_size(tile_size: int) -> int:
    """Return the number of pixels that a patch extends beyond its tile on each side."""
    return (PATCH_SIZE - tile_size) // 2


class Transforms(NamedTuple):
    kernel: Array  # G, always float64
    data: Array  # Bᵀ
    inverse: Array  # Aᵀ


def _build_evaluation_matrix(term_count: int) -> Array:
    """Return the matrix that evaluates a polynomial's `term_count` coefficients at all points."""
    finite_rows = np.vander(INTERPOLATION_POINTS, term_count, increasing=True)
    return np.vstack([finite_rows, np.eye(term_count)[-1]])


@cache
def build_transforms(tile_size: int, dtype: DType) -> Transforms:
    """Return the one-dimensional transforms: (6, kernel size), (6, 6) and (`tile_size`, 6)."""
    data = np.linalg.inv(_build_evaluation_matrix(PATCH_SIZE)).T
    data[np.abs(data) < 1e-12] = 0
    row_scales = np.abs(data).max(axis=1, keepdims=True)
    return Transforms(
        kernel=_build_evaluation_matrix(PATCH_SIZE + 1 - tile_size) * row_scales,
        data=np.ascontiguousarray(data / row_scales, dtype),
        inverse=np.ascontiguousarray(_build_evaluation_matrix(tile_size).T, dtype),
    )


@cache
def build_tile_transforms(tile_size: int, dtype: DType) -> Transforms:
    """Return two-dimensional `kernel` and `inverse` transforms, and a one-dimensional `data`.

    The columns of `data` are reordered to take the tile's own rows first, and then its halo.
    """
    kernel, data, inverse = build_transforms(tile_size, np.dtype(np.float64))
    halo_size = get_halo_size(tile_size)
    before, interior, after = np.split(data, [halo_size, halo_size + tile_size], axis=1)
    return Transforms(
        kernel=np.kron(kernel, kernel),
        data=np.ascontiguousarray(np.hstack([interior, before, after]), dtype),
        inverse=np.kron(inverse, inverse).astype(dtype),
    )


def transform_kernel(kernel: Array, dtype: DType) -> Array:
    """Transform (kh, kw, C, k) to (36, k, C) in float64, and round once to `dtype`."""
    kh, kw, channel_count, k = kernel.shape
    taps = kernel.swapaxes(2, 3).astype(np.float64, order="C").reshape(kh * kw, -1)
    transform = build_tile_transforms(TILE_SIZES[kh, kw], dtype).kernel
    return np.asarray((transform @ taps).astype(dtype).reshape(PATCH_AREA, k, channel_count))


class _TileRun(NamedTuple):
    """Consecutive tiles along one axis that each have `length` pixels inside the image."""

    tiles: slice
    length: int
    pixels: slice


def _split_axis(pixel_count: int, tile_size: int) -> list[_TileRun]:
    """Return the run of an axis's full tiles and that of its partial tile, if they exist."""
    full_count, remainder = divmod(pixel_count, tile_size)
    boundary = full_count * tile_size
    runs = []
    if full_count:
        runs.append(_TileRun(slice(full_count), tile_size, slice(boundary)))
    if remainder:
        runs.append(_TileRun(slice(full_count, None), remainder, slice(boundary, None)))
    return runs


class Tiling(NamedTuple):
    """Images, or a band of them, divided into tiles. The last row and column may be partial."""

    image_count: int
    height: int
    width: int
    tile_size: int

    @property
    def tile_pixel_count(self) -> int:
        return self.tile_size**2

    @property
    def row_count(self) -> int:
        return -(-self.height // self.tile_size)

    @property
    def column_count(self) -> int:
        return -(-self.width // self.tile_size)

    @property
    def tile_count(self) -> int:
        return self.image_count * self.row_count * self.column_count

    @property
    def has_partial_tiles(self) -> bool:
        return bool(self.height % self.tile_size or self.width % self.tile_size)

    def pair_views(self, tiled: Array, images: Array) -> list[tuple[Array, Array]]:
        """Pair the views of `tiled` (tile pixels, tiles, ...) and `images` (N, H, W, ...)."""
        size = self.tile_size
        tiles = tiled.reshape(
            size, size, self.image_count, self.row_count, self.column_count, *images.shape[3:]
        )
        # (image, tile row, row in the tile, tile column, column in the tile, ...)
        tiles = tiles.transpose(2, 3, 0, 4, 1, *range(5, tiles.ndim))
        pairs = []
        for rows, columns in product(_split_axis(self.height, size), _split_axis(self.width, size)):
            tile_view = tiles[:, rows.tiles, : rows.length, columns.tiles, : columns.length]
            image_view = images[:, rows.pixels, columns.pixels].reshape(tile_view.shape)
            pairs.append((tile_view, image_view))
        return pairs


class _Scratch(Workspace):
    patches: Scratch
    half_transformed: Scratch  # Transformed along the vertical axis only.


class TileTransformer:
    """Plans the transforms of `channel_count` channels, on one thread's scratch buffers."""

    def __init__(self, thread: ThreadPlan, tiling: Tiling, channel_count: int) -> None:
        self._thread = thread
        self._tiling = tiling
        self._channel_count = channel_count
        self._row_length = channel_count * tiling.tile_count
        self._bits_dtype = np.dtype(f"i{thread.dtype.itemsize}")
        self._transforms = build_tile_transforms(tiling.tile_size, thread.dtype)
        workspace = thread.get_workspace(_Scratch)
        self._patches, self._vertical_halo_operands = self._create_halo_views(
            workspace.patches, tiling.tile_size, tiling.column_count, tiling.row_count
        )
        self._half_transformed, self._horizontal_halo_operands = self._create_halo_views(
            workspace.half_transformed, PATCH_SIZE, 1, tiling.column_count
        )
        self._interior_mask: Array | None = None

    def _create_halo_views(
        self, scratch: Scratch, other_axis_length: int, tile_stride: int, axis_tile_count: int
    ) -> tuple[Array, tuple[Array, Array, Array]]:
        """Return a buffer (6, `other_axis_length`, channels · tiles), and operands for its halo.

        The buffer's first `tile_size` entries hold each tile's own pixels along one axis. A bitwise
        AND of the operands fills the others from the tiles `tile_stride` before and after, or with
        zeros at an image's edge. Unlike a product with 0, it passes no NaN between images.
        """
        tile_size = self._tiling.tile_size
        halo_size = get_halo_size(tile_size)
        entry_length = other_axis_length * self._row_length
        # The shifted views extend into the end of each row, and into one extra row in front.
        pitch = compute_pitch(entry_length + tile_stride, self._thread.dtype)
        buffer = scratch.get_array(1 + PATCH_SIZE, pitch)
        entries = buffer[1:, :entry_length].reshape(PATCH_SIZE, other_axis_length, self._row_length)
        tile_indices = np.arange(self._tiling.tile_count) // tile_stride % axis_tile_count
        has_neighbor = [tile_indices > 0, tile_indices < axis_tile_count - 1]
        mask = -np.tile(has_neighbor, self._channel_count).astype(self._bits_dtype)
        previous_offset = (1 + tile_size - halo_size) * pitch - tile_stride
        next_offset = pitch + tile_stride
        shape = (2, halo_size, other_axis_length, self._row_length)
        strides = ((next_offset - previous_offset) * buffer.itemsize, *entries.strides)
        source = np.ndarray(
            shape, self._bits_dtype, buffer, previous_offset * buffer.itemsize, strides
        )
        target = entries[tile_size:].reshape(shape).view(self._bits_dtype)
        return entries, (source, mask[:, None, None], target)

    def plan_forward(self, x: Array, out: Array, above: Array | None, below: Array | None) -> None:
        """Apply ReLU to `x` (tile pixels, C, tiles), and transform it into `out` (36, C, tiles).

        `above` and `below` are the features of the neighboring bands, in the layout of `x`.
        """
        thread = self._thread
        tiling = self._tiling
        tile_size = tiling.tile_size
        column_count = tiling.column_count
        halo_size = get_halo_size(tile_size)
        thread.add_relu(x.reshape(tile_size, tile_size, -1), self._patches[:tile_size])
        thread.add_step(np.bitwise_and, *self._vertical_halo_operands)
        halo_shape = (halo_size, tile_size, self._channel_count, tiling.image_count, -1)
        top_halo, bottom_halo = self._patches[tile_size:].reshape(2, *halo_shape)
        if above is not None:
            last_rows = above[-halo_size * tile_size :].reshape(halo_shape)
            thread.add_relu(last_rows[..., -column_count:], top_halo[..., :column_count])
        if below is not None:
            first_rows = below[: halo_size * tile_size].reshape(halo_shape)
            thread.add_relu(first_rows[..., :column_count], bottom_halo[..., -column_count:])
        transform = self._transforms.data
        half_transformed = self._half_transformed
        plan_matmul(thread, transform, self._patches.swapaxes(0, 1), half_transformed[:tile_size])
        thread.add_step(np.bitwise_and, *self._horizontal_halo_operands)
        out = out.reshape(PATCH_SIZE, PATCH_SIZE, self._row_length)
        plan_matmul(thread, transform, half_transformed.swapaxes(0, 1), out)

    def plan_inverse(self, sums: Array, out: Array) -> None:
        """Transform `sums` (36, C, tiles) into `out` (tile pixels, C, tiles).

        The pixels of partial tiles that are outside the image become zero, which is the padding.
        """
        out = out.reshape(len(out), -1)
        plan_matmul(self._thread, self._transforms.inverse, sums.reshape(PATCH_AREA, -1), out)
        if self._tiling.has_partial_tiles:
            bits = out.view(self._bits_dtype)
            self._thread.add_step(np.bitwise_and, bits, self._get_interior_mask(), bits)

    def _get_interior_mask(self) -> Array:
        """Return (tile pixels, channels · tiles), with all bits set for pixels in the image."""
        if self._interior_mask is None:
            tiling = self._tiling
            mask = np.zeros((tiling.tile_pixel_count, tiling.tile_count), self._bits_dtype)
            images = np.empty((tiling.image_count, tiling.height, tiling.width), bool)
            for tile_view, _ in tiling.pair_views(mask, images):
                tile_view.fill(-1)
            self._interior_mask = np.tile(mask, self._channel_count)
        return self._interior_mask

"""Tile sizes. They depend only on the shape and the GPU, so that no timing can change a sum."""

from bisect import bisect
from typing import NamedTuple

from triton import cdiv, next_power_of_2

from densenet_cli.backends.cuda.device import Device
from densenet_cli.common.shapes import ConvShape

# The values in one tile of the kernels that have no matrix product.
ELEMENTWISE_TILE_VALUES = 2048
# The rows and channels of partial sums that one program of a second stage reads at a time.
REDUCTION_ROWS = 256
REDUCTION_CHANNELS = 4
POOL_PROGRAMS_PER_MULTIPROCESSOR = 4
# A global pool has few outputs and long sums, so it needs small tiles.
GLOBAL_POOL_TILE_PIXELS = 2
MAX_UNROLLED_POOL_TAPS = 16
# The samples and classes of the logits' gradient that one program sums at a time.
LOSS_REDUCTION_TILE = (64, 16)
# Under this size, a feature map's tiles cannot fill the GPU.
TINY_PIXEL_COUNT = 1024


class ForwardTiles(NamedTuple):
    pixels: int
    channels: int
    outputs: int
    warps: int
    stages: int


class BackwardTiles(NamedTuple):
    pixels: int
    channels: int
    #: The window columns whose weight gradients stay in registers during one pass.
    max_pass_columns: int
    programs_per_multiprocessor: int
    warps: int
    stages: int
    loads_by_product: bool


# Each list below has one entry for feature maps under each of these pixel counts, and a last one
# for larger maps. The entries were chosen from the compiler's register and shared-memory reports,
# not from timings. `python -m benchmarks.gpu.tune_tiles` times the alternatives.
PIXEL_COUNT_LIMITS = (8192, 32768)
BFLOAT16_FORWARD_TILES = [(64, 64, 64, 4, 3), (64, 64, 128, 4, 3), (128, 64, 128, 8, 3)]
BFLOAT16_BACKWARD_TILES = [(64, 64, 160, 2, 4, 2, True)] * 3
FLOAT32_FORWARD_TILES = [(64, 32, 32, 4, 3), (64, 32, 32, 4, 3), (128, 32, 32, 4, 3)]
FLOAT32_BACKWARD_TILES = (32, 64, 64, 2, 4, 2, False)


def fit_tile(count: int, max_size: int, min_size: int = 16) -> int:
    """Return the smallest power of two that holds `count`, within the two limits."""
    return max(min_size, min(max_size, int(next_power_of_2(count))))


def choose_elementwise_tiles(channel_count: int) -> tuple[int, int]:
    """Return a tile's pixels and channels."""
    tile_channels = fit_tile(channel_count, 64, 4)
    return ELEMENTWISE_TILE_VALUES // tile_channels, tile_channels


def choose_stem_tiles(out_channels: int) -> tuple[int, int, int]:
    """Return a tile's pixels, window columns and outputs."""
    return 128, 32, fit_tile(out_channels, 64)


def choose_loss_tiles(class_count: int) -> tuple[int, int]:
    """Return the size of a tile that holds one sample's logits, and its number of warps."""
    tile_classes = max(16, int(next_power_of_2(class_count)))
    return tile_classes, fit_tile(tile_classes // 256, 16, 1)


def get_size_index(pixel_count: int) -> int:
    """Return the entry of the tile lists that serves a feature map of `pixel_count` pixels."""
    return bisect(PIXEL_COUNT_LIMITS, pixel_count)


def choose_forward_tiles(
    device: Device, pixel_count: int, shape: ConvShape, shifted_taps: int
) -> ForwardTiles:
    if pixel_count < TINY_PIXEL_COUNT:
        # The time is that of one program, so it takes few outputs and 256 bytes of each pixel.
        channels = fit_tile(shape.in_channels, 256 // device.operand_dtype.itemsize)
        return ForwardTiles(pixels=64, channels=channels, outputs=16, warps=4, stages=4)
    table = FLOAT32_FORWARD_TILES
    if device.compute_precision == "bfloat16":
        table = BFLOAT16_FORWARD_TILES
    tiles = ForwardTiles(*table[get_size_index(pixel_count)])
    # Shifted taps make the product four times as wide.
    max_outputs = tiles.outputs if shifted_taps == 1 else min(tiles.outputs, 32)
    outputs = fit_tile(shape.out_channels, max_outputs)
    channels = fit_tile(shape.in_channels, tiles.channels)
    return tiles._replace(channels=channels, outputs=outputs)


def choose_backward_tiles(device: Device, pixel_count: int) -> BackwardTiles:
    if device.compute_precision != "bfloat16":
        return BackwardTiles(*FLOAT32_BACKWARD_TILES)
    return BackwardTiles(*BFLOAT16_BACKWARD_TILES[get_size_index(pixel_count)])


def choose_window_chunks(column_count: int, max_pass_columns: int) -> tuple[int, int]:
    """Return the columns in one chunk of a backward window, and the chunks in one pass."""
    pass_columns = cdiv(column_count, cdiv(column_count, max_pass_columns))
    chunk_count = cdiv(pass_columns, 32)
    chunk_columns = fit_tile(pass_columns, 32)
    # Fewer and wider products are faster.
    while chunk_count % 2 == 0 and chunk_columns < 128:
        chunk_count //= 2
        chunk_columns *= 2
    return chunk_columns, int(chunk_count)


def choose_split_count(tile_count: int, max_split_count: int) -> int:
    """Return the fewest splits of `tile_count` tiles that finish as soon as `max_split_count`."""
    return int(cdiv(tile_count, cdiv(tile_count, max(max_split_count, 1))))


def choose_reduction_tiles(split_count: int) -> tuple[int, int]:
    """Return the splits and the weights that one program of `reduce_gradients` reads at a time."""
    return (128, 32) if split_count > 32 else (16, 256)

"""The first convolution, which reads windows of zero-padded images in place.

Its weights are a (window columns, padded outputs) matrix. Their gradient is `convolve_backward`'s
∂W, with the output gradient passed as x.
"""

import triton
import triton.language as tl

from densenet_cli.backends.cuda.kernels.common import (
    compute_window_offsets,
    compute_window_origins,
    round_values,
    store_tile_moments,
    wait_for_previous_kernel,
)


@triton.jit(do_not_specialize=["pixel_count"])
def prepare_images(
    images: tl.tensor,
    draws: tl.tensor,
    pixel_table: tl.tensor,
    padded: tl.tensor,
    pixel_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    PADDING: tl.constexpr,
    PADDED_CHANNELS: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    OVERLAP_LAUNCHES: tl.constexpr,
) -> None:
    """Select, augment and normalize NHWC `images` into the interior of `padded`.

    A row of `draws` is (image index, mirror, row offset, column offset); None copies the images
    in order. `pixel_table` (256, CHANNELS) normalizes uint8 pixels, and is None for floats.
    """
    pixel = tl.program_id(0) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    pixel_mask = pixel < pixel_count
    image = pixel // (HEIGHT * WIDTH)
    row = pixel // WIDTH % HEIGHT
    column = pixel % WIDTH
    read_mask = pixel_mask
    wait_for_previous_kernel(OVERLAP_LAUNCHES)
    if draws is not None:
        draw = draws + image * 4
        image = tl.load(draw, pixel_mask, 0)
        row += tl.load(draw + 2, pixel_mask, 0)
        column += tl.load(draw + 3, pixel_mask, 0)
        read_mask &= (row >= 0) & (row < HEIGHT) & (column >= 0) & (column < WIDTH)
        column = tl.where(tl.load(draw + 1, pixel_mask, 0) != 0, WIDTH - 1 - column, column)
    source_pixel = (image.to(tl.int64) * HEIGHT + row) * WIDTH + column
    tile_mask = read_mask[:, None] & (channel < CHANNELS)
    values = tl.load(images + source_pixel[:, None] * CHANNELS + channel, tile_mask, 0)
    if pixel_table is not None:
        values = tl.load(pixel_table + values.to(tl.int32) * CHANNELS + channel, tile_mask, 0.0)
    PADDED_WIDTH: tl.constexpr = WIDTH + 2 * PADDING
    origin = compute_window_origins(pixel, HEIGHT, WIDTH, HEIGHT + 2 * PADDING, PADDED_WIDTH, 1)
    target_pixel = origin + PADDING * (PADDED_WIDTH + 1)
    tl.store(
        padded + target_pixel[:, None] * PADDED_CHANNELS + channel,
        values,
        pixel_mask[:, None] & (channel < PADDED_CHANNELS),
    )


@triton.jit(do_not_specialize=["pixel_count"])
def convolve_windows(
    windows: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    moments: tl.tensor,
    pixel_count: tl.tensor,
    out_stride: tl.tensor,
    padded_out_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_HEIGHT: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    KERNEL_HEIGHT: tl.constexpr,
    KERNEL_WIDTH: tl.constexpr,
    WINDOW_STEP: tl.constexpr,
    WINDOW_CHANNELS: tl.constexpr,
    DOT_PRECISION: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    OVERLAP_LAUNCHES: tl.constexpr,
) -> None:
    """Convolve the padded images `windows` into the first channels of `out` (HEIGHT × WIDTH)."""
    COLUMN_COUNT: tl.constexpr = KERNEL_HEIGHT * KERNEL_WIDTH * WINDOW_CHANNELS
    tile_index = tl.program_id(0)
    pixel = tile_index * TILE_PIXELS + tl.arange(0, TILE_PIXELS)
    output = tl.program_id(1) * TILE_OUTPUTS + tl.arange(0, TILE_OUTPUTS)
    pixel_mask = pixel < pixel_count
    output_mask = output < padded_out_count
    origins = compute_window_origins(pixel, HEIGHT, WIDTH, PADDED_HEIGHT, PADDED_WIDTH, WINDOW_STEP)
    wait_for_previous_kernel(OVERLAP_LAUNCHES)
    result = tl.zeros((TILE_PIXELS, TILE_OUTPUTS), tl.float32)
    for first_column in range(0, COLUMN_COUNT, TILE_COLUMNS):
        column = first_column + tl.arange(0, TILE_COLUMNS)
        column_mask = column < COLUMN_COUNT
        offsets = compute_window_offsets(column, PADDED_WIDTH, KERNEL_WIDTH, WINDOW_CHANNELS)
        window = tl.load(
            windows + origins[:, None] * WINDOW_CHANNELS + offsets[None, :],
            pixel_mask[:, None] & column_mask[None, :],
            0.0,
        )
        taps = tl.load(
            weight + column[:, None] * padded_out_count + output[None, :],
            column_mask[:, None] & output_mask[None, :],
            0.0,
        )
        result = tl.dot(window, taps, result, DOT_PRECISION)
    rounded = round_values(result, out.dtype.element_ty)
    target = out + pixel.to(tl.int64)[:, None] * out_stride + output[None, :]
    tl.store(target, rounded, pixel_mask[:, None] & output_mask[None, :])
    if moments is not None:
        written_count = tl.minimum(TILE_PIXELS, pixel_count - tile_index * TILE_PIXELS)
        store_tile_moments(
            moments, padded_out_count, tile_index, rounded, pixel_mask, written_count, output
        )

"""Optional BN and ReLU, then an average or max pool, with the backward pass.

An average pool's windows do not overlap. A max pool's windows may, and it always follows a ReLU.
"""

import triton
import triton.language as tl

from densenet_cli.backends.cuda.kernels.common import (
    apply_relu,
    store_norm_sums,
    store_tile_moments,
    wait_for_previous_kernel,
)


@triton.jit(do_not_specialize=["out_pixel_count"])
def pool(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    max_taps: tl.tensor,
    moments: tl.tensor,
    out_pixel_count: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    padded_channel_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_HEIGHT: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    WINDOW_HEIGHT: tl.constexpr,
    WINDOW_WIDTH: tl.constexpr,
    ROW_STEP: tl.constexpr,
    COLUMN_STEP: tl.constexpr,
    IS_MAX: tl.constexpr,
    UNROLL: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    OVERLAP_LAUNCHES: tl.constexpr,
) -> None:
    """Pool `x` into the first channels of `out`. `max_taps` records each maximum's tap."""
    PADDING: tl.constexpr = WINDOW_HEIGHT // 2 if IS_MAX else 0
    TAP_COUNT: tl.constexpr = WINDOW_HEIGHT * WINDOW_WIDTH
    tile_index = tl.program_id(0)
    pixel = tile_index * TILE_PIXELS + tl.arange(0, TILE_PIXELS)
    channel = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    pixel_mask = pixel < out_pixel_count
    channel_mask = (channel < padded_channel_count)[None, :]
    top = pixel // OUT_WIDTH % OUT_HEIGHT * ROW_STEP - PADDING
    left = pixel % OUT_WIDTH * COLUMN_STEP - PADDING
    corner = ((pixel // (OUT_HEIGHT * OUT_WIDTH)).to(tl.int64) * HEIGHT + top) * WIDTH + left
    wait_for_previous_kernel(OVERLAP_LAUNCHES)
    if scale is not None:
        channel_scale = tl.load(scale + channel[None, :], channel_mask, 0.0)
        channel_shift = tl.load(shift + channel[None, :], channel_mask, 0.0)

    result = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    max_tap = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.int32)
    for tap in tl.range(TAP_COUNT, loop_unroll_factor=UNROLL):
        i = tap // WINDOW_WIDTH
        j = tap % WINDOW_WIDTH
        read_mask = pixel_mask
        if IS_MAX:
            read_mask &= (top + i >= 0) & (top + i < HEIGHT) & (left + j >= 0) & (left + j < WIDTH)
        source = x + (corner + (i * WIDTH + j))[:, None] * x_stride + channel[None, :]
        values = tl.load(source, read_mask[:, None] & channel_mask, 0.0).to(tl.float32)
        if scale is not None:
            values = apply_relu(values * channel_scale + channel_shift, tl.float32)
        if IS_MAX:
            is_larger = read_mask[:, None] & ((values > result) | (values != values))
            result = tl.where(is_larger, values, result)
            max_tap = tl.where(is_larger, tap, max_tap)
        else:
            result += values
    if not IS_MAX:
        result *= 1.0 / TAP_COUNT

    rounded = result.to(out.dtype.element_ty)
    tile_mask = pixel_mask[:, None] & channel_mask
    out_pixel = pixel.to(tl.int64)[:, None]
    tl.store(out + out_pixel * out_stride + channel[None, :], rounded, tile_mask)
    if max_taps is not None:
        tl.store(max_taps + out_pixel * padded_channel_count + channel[None, :], max_tap, tile_mask)
    if moments is not None:
        written_count = tl.minimum(TILE_PIXELS, out_pixel_count - tile_index * TILE_PIXELS)
        store_tile_moments(
            moments, padded_channel_count, tile_index, rounded, pixel_mask, written_count, channel
        )


@triton.jit(do_not_specialize=["pixel_count"])
def pool_backward(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    mean: tl.tensor,
    out_gradient: tl.tensor,
    max_taps: tl.tensor,
    x_gradient: tl.tensor,
    norm_sums: tl.tensor,
    pixel_count: tl.tensor,
    x_stride: tl.tensor,
    padded_channel_count: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    OUT_HEIGHT: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    WINDOW_HEIGHT: tl.constexpr,
    WINDOW_WIDTH: tl.constexpr,
    ROW_STEP: tl.constexpr,
    COLUMN_STEP: tl.constexpr,
    IS_MAX: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    OVERLAP_LAUNCHES: tl.constexpr,
) -> None:
    """Overwrite `x_gradient`, and store BN's two sums. The grid is (channel tiles, splits)."""
    PADDING: tl.constexpr = WINDOW_HEIGHT // 2 if IS_MAX else 0
    # The number of windows, along each axis, that can contain one pixel.
    OVERLAP: tl.constexpr = (WINDOW_HEIGHT + ROW_STEP - 1) // ROW_STEP
    channel = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    channel_mask = (channel < padded_channel_count)[None, :]
    split_index = tl.program_id(1)
    wait_for_previous_kernel(OVERLAP_LAUNCHES)
    if scale is not None:
        channel_scale = tl.load(scale + channel[None, :], channel_mask, 0.0)
        channel_shift = tl.load(shift + channel[None, :], channel_mask, 0.0)
        channel_mean = tl.load(mean + channel[None, :], channel_mask, 0.0)
    gradient_sum = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
    centered_sum = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)

    for start in range(split_index * TILE_PIXELS, pixel_count, tl.num_programs(1) * TILE_PIXELS):
        pixel = start + tl.arange(0, TILE_PIXELS)[:, None]
        tile_mask = (pixel < pixel_count) & channel_mask
        image = (pixel // (HEIGHT * WIDTH)).to(tl.int64)
        row = pixel // WIDTH % HEIGHT + PADDING
        column = pixel % WIDTH + PADDING
        g = tl.zeros((TILE_PIXELS, TILE_CHANNELS), tl.float32)
        for candidate in tl.static_range(OVERLAP * OVERLAP):
            out_row = row // ROW_STEP - candidate // OVERLAP
            out_column = column // COLUMN_STEP - candidate % OVERLAP
            i = row - out_row * ROW_STEP
            j = column - out_column * COLUMN_STEP
            is_covered = (out_row >= 0) & (out_row < OUT_HEIGHT) & (i < WINDOW_HEIGHT)
            is_covered &= (out_column >= 0) & (out_column < OUT_WIDTH) & (j < WINDOW_WIDTH)
            out_pixel = (image * OUT_HEIGHT + out_row) * OUT_WIDTH + out_column
            offsets = out_pixel * padded_channel_count + channel[None, :]
            upstream = tl.load(out_gradient + offsets, tile_mask & is_covered, 0.0).to(tl.float32)
            if IS_MAX:
                max_tap = tl.load(max_taps + offsets, tile_mask & is_covered, 0)
                g += tl.where(max_tap == i * WINDOW_WIDTH + j, upstream, 0.0)
            else:
                g += upstream * (1.0 / (WINDOW_HEIGHT * WINDOW_WIDTH))
        x_offsets = pixel.to(tl.int64) * x_stride + channel[None, :]
        if scale is not None:
            values = tl.load(x + x_offsets, tile_mask, 0.0).to(tl.float32)
            g = tl.where(values * channel_scale + channel_shift > 0, g, 0.0)
            gradient_sum += g
            centered_sum += g * (values - channel_mean)
            g *= channel_scale
        tl.store(x_gradient + x_offsets, g, tile_mask)
    if scale is not None:
        store_norm_sums(
            norm_sums,
            split_index,
            channel,
            padded_channel_count,
            tl.sum(gradient_sum, 0),
            tl.sum(centered_sum, 0),
        )

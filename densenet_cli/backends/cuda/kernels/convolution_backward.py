"""The backward pass of BN, ReLU and a convolution, in one kernel.

With a = relu(scale · x + shift), and U[q] the window of the zero-padded ∂y around pixel q:

    ∂W = Σ a[q]ᵀ · U[q]          g[q] = (U[q] @ Wᵀ) · (a[q] > 0)          ∂x[q] += scale · g[q]

`batch_norm.py` adds the part of ∂x that flows through the batch statistics.
"""

import triton
import triton.language as tl

from densenet_cli.backends.cuda.kernels.common import (
    apply_relu,
    compute_window_offsets,
    compute_window_origins,
    store_norm_sums,
    wait_for_previous_kernel,
)


@triton.jit(do_not_specialize=["pixel_count", "accumulate"])
def convolve_backward(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    mean: tl.tensor,
    weight: tl.tensor,
    windows: tl.tensor,
    x_gradient: tl.tensor,
    weight_sums: tl.tensor,
    norm_sums: tl.tensor,
    pixel_count: tl.tensor,
    padded_channel_count: tl.tensor,
    accumulate: tl.tensor,
    X_STRIDE: tl.constexpr,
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
    TILE_CHANNELS: tl.constexpr,
    CHUNK_COLUMNS: tl.constexpr,
    CHUNK_COUNT: tl.constexpr,
    LOADS_BY_PRODUCT: tl.constexpr,
    HAS_ALIGNED_TILES: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP_LAUNCHES: tl.constexpr,
) -> None:
    """Compute ∂W, ∂x and BN's two sums in one pass over `x` and `x_gradient`.

    The grid is (channel tiles, splits), and each split stores its own partial sums. Tiles are
    (channels, pixels), so that activations stay in registers as the left operand of ∂W. A pass
    covers `CHUNK_COUNT` chunks of the window's columns; a wider window takes several passes.
    Without `scale` the input has no BN or ReLU, and without `x_gradient` only ∂W is computed.

    `LOADS_BY_PRODUCT` multiplies bfloat16 tiles by an identity matrix. That is exact for finite
    values, and lets the tensor cores transpose and widen them, so that the loads are pipelined.
    `HAS_ALIGNED_TILES` says that all tiles are full, with their windows at the same offsets.
    """
    OPERAND_TYPE: tl.constexpr = windows.dtype.element_ty
    COLUMN_COUNT: tl.constexpr = KERNEL_HEIGHT * KERNEL_WIDTH * WINDOW_CHANNELS
    PASS_COLUMNS: tl.constexpr = CHUNK_COLUMNS * CHUNK_COUNT
    channel = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
    channel_mask = channel < padded_channel_count
    split_index = tl.program_id(1)
    lane = tl.arange(0, TILE_PIXELS)
    tile_offsets = lane[None, :] * X_STRIDE + channel[:, None]
    wait_for_previous_kernel(OVERLAP_LAUNCHES)
    if scale is not None:
        channel_scale = tl.load(scale + channel, channel_mask, 0.0)[:, None]
        channel_shift = tl.load(shift + channel, channel_mask, 0.0)[:, None]
        channel_mean = tl.load(mean + channel, channel_mask, 0.0)[:, None]
    if LOADS_BY_PRODUCT:
        identity = (channel[:, None] == channel[None, :]).to(OPERAND_TYPE)
    gradient_sum = tl.zeros((TILE_CHANNELS,), tl.float32)
    centered_sum = tl.zeros((TILE_CHANNELS,), tl.float32)

    for first_column in range(0, COLUMN_COUNT, PASS_COLUMNS):
        columns = ()
        weights = ()
        for chunk in tl.static_range(CHUNK_COUNT):
            column = first_column + chunk * CHUNK_COLUMNS + tl.arange(0, CHUNK_COLUMNS)
            columns += (column,)  # type: ignore[assignment]
            if x_gradient is not None:
                weight_offsets = column[None, :] * padded_channel_count + channel[:, None]
                weight_mask = channel_mask[:, None] & (column < COLUMN_COUNT)[None, :]
                weights += (tl.load(weight + weight_offsets, weight_mask, 0.0),)  # type: ignore[assignment]
        sums = (tl.zeros((TILE_CHANNELS, CHUNK_COLUMNS), tl.float32),) * CHUNK_COUNT
        accumulated_channel_count = tl.where(
            (accumulate > 0) | (first_column > 0), padded_channel_count, 0
        )

        first_tile = split_index * TILE_PIXELS
        pixel_step = tl.num_programs(1) * TILE_PIXELS
        for start in tl.range(first_tile, pixel_count, pixel_step, num_stages=STAGES):
            pixel = start + lane
            if HAS_ALIGNED_TILES:
                pixel_mask = tl.full((TILE_PIXELS,), True, tl.int1)
                origins = (
                    compute_window_origins(
                        tl.cast(start, tl.int32),
                        HEIGHT,
                        WIDTH,
                        PADDED_HEIGHT,
                        PADDED_WIDTH,
                        WINDOW_STEP,
                    )
                    + (lane // WIDTH * PADDED_WIDTH + lane % WIDTH) * WINDOW_STEP
                )
            else:
                pixel_mask = pixel < pixel_count
                origins = compute_window_origins(
                    pixel, HEIGHT, WIDTH, PADDED_HEIGHT, PADDED_WIDTH, WINDOW_STEP
                )
            tile_mask = channel_mask[:, None] & pixel_mask[None, :]
            tile_start = tl.cast(start, tl.int64) * X_STRIDE
            values = tl.load(x + tile_start + tile_offsets, tile_mask, 0.0)
            if scale is not None:
                if LOADS_BY_PRODUCT:
                    wide_values = tl.dot(identity, values)
                else:
                    wide_values = values.to(tl.float32)
                y = wide_values * channel_scale + channel_shift
                activated = apply_relu(y, OPERAND_TYPE)
            else:
                activated = values.to(OPERAND_TYPE)
            g = tl.zeros((TILE_CHANNELS, TILE_PIXELS), tl.float32)
            updated_sums = ()
            for chunk in tl.static_range(CHUNK_COUNT):
                offsets = compute_window_offsets(
                    columns[chunk], PADDED_WIDTH, KERNEL_WIDTH, WINDOW_CHANNELS
                )
                window = tl.load(
                    windows + origins[:, None] * WINDOW_CHANNELS + offsets[None, :],
                    pixel_mask[:, None] & (columns[chunk] < COLUMN_COUNT)[None, :],
                    0.0,
                )
                if x_gradient is not None:
                    g = tl.dot(weights[chunk], tl.trans(window), g, DOT_PRECISION)
                updated_sums += (tl.dot(activated, window, sums[chunk], DOT_PRECISION),)  # type: ignore[assignment]
            sums = updated_sums
            if scale is not None:
                g = tl.where(y > 0, g, 0.0)
                gradient_sum += tl.sum(g, 1)
                centered_sum += tl.sum(g * (wide_values - channel_mean), 1)
                g *= channel_scale
            if x_gradient is not None:
                target = x_gradient + tile_start + tile_offsets
                gradient_mask = (channel < accumulated_channel_count)[:, None] & pixel_mask[None, :]
                previous = tl.load(target, gradient_mask, 0.0)
                if LOADS_BY_PRODUCT:
                    g = tl.dot(identity, previous, g)
                else:
                    g += previous.to(tl.float32)
                tl.store(target, g, tile_mask)

        split_sums = weight_sums + split_index.to(tl.int64) * COLUMN_COUNT * padded_channel_count
        for chunk in tl.static_range(CHUNK_COUNT):
            tl.store(
                split_sums + (columns[chunk][None, :] * padded_channel_count + channel[:, None]),
                sums[chunk],
                channel_mask[:, None] & (columns[chunk] < COLUMN_COUNT)[None, :],
            )
        if COLUMN_COUNT > PASS_COLUMNS:
            tl.debug_barrier()  # The next pass reads the gradients that this one stored.
    if scale is not None:
        store_norm_sums(
            norm_sums, split_index, channel, padded_channel_count, gradient_sum, centered_sum
        )

"""BN in training: the second stage of each reduction, and the deferred part of its gradient.

Every layer that reads a channel sees the same batch mean μ and variance σ², over m pixels. Let g
be the gradient at the output of one reader's BN, and a = γ / √(σ² + eps) its scale. Then

    ∂β = Σg          ∂γ = Σg·(x − μ) / √(σ² + eps)
    ∂x = Σ_readers a·g − intercept − slope·(x − μ)
    intercept = Σ_readers a·Σg / m          slope = Σ_readers a·Σg·(x − μ) / (m·(σ² + eps))

Each reader adds a·g to the channel's gradient and its two scalars to `intercept` and `slope`. The
layer that wrote the channel applies the correction once, for all readers.
"""

import triton
import triton.language as tl

from densenet_cli.backends.cuda.kernels.common import (
    apply_dropout,
    compute_window_origins,
    sum_splits,
    wait_for_previous_kernel,
)


@triton.jit(do_not_specialize=["pixel_count", "tile_step", "first_new_channel", "channel_count"])
def compute_scale_shift(
    moments: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    gamma: tl.tensor,
    beta: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    pixel_count: tl.tensor,
    tile_step: tl.tensor,
    moment_stride: tl.tensor,
    first_new_channel: tl.tensor,
    channel_count: tl.tensor,
    eps: tl.tensor,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    OVERLAP_LAUNCHES: tl.constexpr,
) -> None:
    """Merge the newest channels' tile `moments`, and write one reader's `scale` and `shift`."""
    first_channel = tl.program_id(0) * TILE_CHANNELS
    channel = first_channel + tl.arange(0, TILE_CHANNELS)
    channel_mask = channel < channel_count
    new_channel_mask = channel_mask & (channel >= first_new_channel)
    inverse_count = 1.0 / pixel_count.to(tl.float64)
    tile_count = tl.cdiv(pixel_count, tile_step)
    wait_for_previous_kernel(OVERLAP_LAUNCHES)
    channel_gamma = tl.load(gamma + channel, channel_mask, 0.0)
    channel_beta = tl.load(beta + channel, channel_mask, 0.0)
    channel_mean = tl.load(mean + channel, channel < first_new_channel, 0.0)
    channel_variance = tl.load(variance + channel, channel < first_new_channel, 0.0)
    if first_channel + TILE_CHANNELS > first_new_channel:
        # float64 keeps E[x²] − E[x]² accurate when the mean is much larger than the deviation.
        sums = tl.zeros((TILE_ROWS, TILE_CHANNELS), tl.float64)
        squares = tl.zeros((TILE_ROWS, TILE_CHANNELS), tl.float64)
        for start in range(0, tile_count, TILE_ROWS):
            tile = start + tl.arange(0, TILE_ROWS)[:, None]
            moment_mask = (tile < tile_count) & new_channel_mask[None, :]
            row = moments + tile.to(tl.int64) * 2 * moment_stride + (channel - first_new_channel)
            tile_mean = tl.load(row, moment_mask, 0.0).to(tl.float64)
            deviations = tl.load(row + moment_stride, moment_mask, 0.0).to(tl.float64)
            tile_sum = tile_mean * tl.minimum(tile_step, pixel_count - tile * tile_step)
            sums += tile_sum
            squares += deviations + tile_sum * tile_mean
        new_mean = tl.sum(sums, 0) * inverse_count
        new_variance = (tl.sum(squares, 0) * inverse_count - new_mean * new_mean).to(tl.float32)
        channel_mean = tl.where(new_channel_mask, new_mean.to(tl.float32), channel_mean)
        new_variance = tl.where(new_variance < 0, 0.0, new_variance)
        channel_variance = tl.where(new_channel_mask, new_variance, channel_variance)
        tl.store(mean + channel, channel_mean, new_channel_mask)
        tl.store(variance + channel, channel_variance, new_channel_mask)
    channel_scale = channel_gamma * tl.rsqrt(channel_variance + eps)
    tl.store(scale + channel, channel_scale, channel_mask)
    tl.store(shift + channel, channel_beta - channel_mean * channel_scale, channel_mask)


@triton.jit(do_not_specialize=["split_count", "pixel_count", "channel_count", "accumulate"])
def reduce_gradients(
    weight_sums: tl.tensor,
    weight_gradient: tl.tensor,
    norm_sums: tl.tensor,
    gamma_gradient: tl.tensor,
    beta_gradient: tl.tensor,
    running_mean: tl.tensor,
    running_variance: tl.tensor,
    scale: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    intercept: tl.tensor,
    slope: tl.tensor,
    split_count: tl.tensor,
    weight_count: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
    padded_channel_count: tl.tensor,
    accumulate: tl.tensor,
    eps: tl.tensor,
    BN_MOMENTUM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_WEIGHT_ROWS: tl.constexpr,
    TILE_WEIGHTS: tl.constexpr,
    OVERLAP_LAUNCHES: tl.constexpr,
) -> None:
    """Sum one layer's partial gradients, and update its running statistics and the correction.

    The first programs handle BN's channels, and the others the weights, to save a launch. Either
    `weight_sums` or `norm_sums` may be None.
    """
    norm_program_count = tl.cdiv(channel_count, TILE_CHANNELS)
    wait_for_previous_kernel(OVERLAP_LAUNCHES)
    if tl.program_id(0) >= norm_program_count:
        if weight_sums is not None:
            first_index = (tl.program_id(0) - norm_program_count) * TILE_WEIGHTS
            index = first_index + tl.arange(0, TILE_WEIGHTS)
            weight_mask = index < weight_count
            total = sum_splits(
                weight_sums, split_count, weight_count, index, weight_mask, TILE_WEIGHT_ROWS
            )
            tl.store(weight_gradient + index, total, weight_mask)
    elif norm_sums is not None:
        channel = tl.program_id(0) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
        channel_mask = channel < channel_count
        channel_scale = tl.load(scale + channel, channel_mask, 0.0)
        channel_mean = tl.load(mean + channel, channel_mask, 0.0)
        channel_variance = tl.load(variance + channel, channel_mask, 0.0)
        accumulated_mask = channel < tl.where(accumulate > 0, channel_count, 0)
        old_intercept = tl.load(intercept + channel, accumulated_mask, 0.0)
        old_slope = tl.load(slope + channel, accumulated_mask, 0.0)
        old_mean = tl.load(running_mean + channel, channel_mask, 0.0)
        old_variance = tl.load(running_variance + channel, channel_mask, 0.0)
        # Both sums are read in one pass, interleaved as (channel, which sum).
        pair = tl.arange(0, 2 * TILE_CHANNELS)
        pair_channel = tl.program_id(0) * TILE_CHANNELS + pair // 2
        pair_sums = sum_splits(
            norm_sums,
            split_count,
            2 * padded_channel_count,
            pair % 2 * padded_channel_count + pair_channel,
            pair_channel < channel_count,
            TILE_ROWS,
        )
        gradient_sum, centered_sum = tl.split(tl.reshape(pair_sums, (TILE_CHANNELS, 2)))
        inverse_std = tl.rsqrt(channel_variance + eps)
        normalized_sum = centered_sum * inverse_std
        factor = channel_scale / pixel_count
        unbiased = channel_variance * (pixel_count / tl.maximum(pixel_count - 1, 1))
        new_mean = old_mean + BN_MOMENTUM * (channel_mean - old_mean)
        new_variance = old_variance + BN_MOMENTUM * (unbiased - old_variance)
        tl.store(beta_gradient + channel, gradient_sum, channel_mask)
        tl.store(gamma_gradient + channel, normalized_sum, channel_mask)
        tl.store(intercept + channel, old_intercept + factor * gradient_sum, channel_mask)
        tl.store(slope + channel, old_slope + factor * normalized_sum * inverse_std, channel_mask)
        tl.store(running_mean + channel, new_mean, channel_mask)
        tl.store(running_variance + channel, new_variance, channel_mask)


@triton.jit(do_not_specialize=["pixel_count", "first_channel", "layer_id"])
def complete_gradient(
    gradient: tl.tensor,
    x: tl.tensor,
    mean: tl.tensor,
    intercept: tl.tensor,
    slope: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    pixel_count: tl.tensor,
    x_stride: tl.tensor,
    first_channel: tl.tensor,
    layer_id: tl.tensor,
    CHANNEL_COUNT: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_HEIGHT: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    OUT_CHANNELS: tl.constexpr,
    DROPOUT: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    OVERLAP_LAUNCHES: tl.constexpr,
) -> None:
    """Apply BN's correction and dropout to one layer's output gradient, and store it compactly.

    `out` is (N, PADDED_HEIGHT, PADDED_WIDTH, OUT_CHANNELS), and its border stays zero. `mean` is
    None for channels that no BN reads.
    """
    pixel = tl.program_id(0) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[:, None]
    output = tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)[None, :]
    channel = first_channel // ALIGNMENT * ALIGNMENT + output
    output_mask = output < CHANNEL_COUNT
    tile_mask = (pixel < pixel_count) & output_mask
    offsets = pixel.to(tl.int64) * x_stride + channel
    wait_for_previous_kernel(OVERLAP_LAUNCHES)
    g = tl.load(gradient + offsets, tile_mask, 0.0).to(tl.float32)
    if mean is not None:
        values = tl.load(x + offsets, tile_mask, 0.0).to(tl.float32)
        centered = values - tl.load(mean + channel, output_mask, 0.0)
        g -= tl.load(intercept + channel, output_mask, 0.0)
        g -= tl.load(slope + channel, output_mask, 0.0) * centered
    if DROPOUT > 0:
        element_index = pixel.to(tl.int64) * CHANNEL_COUNT + output
        g = apply_dropout(g, element_index, seed, layer_id, DROPOUT)
    TOP: tl.constexpr = (PADDED_HEIGHT - HEIGHT + 1) // 2
    LEFT: tl.constexpr = (PADDED_WIDTH - WIDTH + 1) // 2
    origin = compute_window_origins(pixel, HEIGHT, WIDTH, PADDED_HEIGHT, PADDED_WIDTH, 1)
    target = out + (origin + (TOP * PADDED_WIDTH + LEFT)) * OUT_CHANNELS + output
    tl.store(target, g, (pixel < pixel_count) & (output < OUT_CHANNELS))

"""Device functions that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_previous_kernel(OVERLAP_LAUNCHES: tl.constexpr) -> None:
    """Wait for the previous kernel's results, then let the next kernel start its launch."""
    if OVERLAP_LAUNCHES:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def apply_relu(y: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Return the float32 `y`, rectified and rounded to `DTYPE`. NaN is preserved."""
    if DTYPE.is_bf16():
        # One instruction rectifies, rounds and packs two values.
        rectified = tl.inline_asm_elementwise(
            "cvt.rn.relu.bf16x2.f32 $0, $2, $1;", "=r,r,r", [y], tl.bfloat16, True, 2
        )
    else:
        rectified = tl.maximum(y, 0.0, propagate_nan=tl.PropagateNan.ALL).to(DTYPE)
    return rectified


@triton.jit
def apply_masked_relu(
    y: tl.tensor, row_mask: tl.tensor, column_mask: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """Like `apply_relu`, but with zeros outside `row_mask` and `column_mask`."""
    if DTYPE.is_bf16():
        # Both masks are applied to a packed pair in one instruction.
        rectified = tl.inline_asm_elementwise(
            "{ .reg .b32 t; cvt.rn.relu.bf16x2.f32 t, $2, $1; lop3.b32 $0, t, $3, $4, 0x80; }",
            "=r,r,r,r,r",
            [y, -row_mask.to(tl.int16)[:, None], -column_mask.to(tl.int16)[None, :]],
            tl.bfloat16,
            True,
            2,
        )
    else:
        rectified = apply_relu(tl.where(row_mask[:, None] & column_mask[None, :], y, 0.0), DTYPE)
    return rectified


@triton.jit
def round_values(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round the float32 `values` to `DTYPE`."""
    if DTYPE.is_bf16():
        # The compiler's own conversion of single values is four times slower.
        rounded = tl.inline_asm_elementwise(
            "cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [values], tl.bfloat16, True, 2
        )
    else:
        rounded = values.to(DTYPE)
    return rounded


@triton.jit
def apply_dropout(
    values: tl.tensor,
    element_index: tl.tensor,
    seed: tl.tensor,
    layer_id: tl.tensor,
    RATE: tl.constexpr,
) -> tl.tensor:
    """Zero or scale `values`. The mask depends only on `*seed`, `layer_id` and `element_index`."""
    is_kept = tl.rand(tl.load(seed) + layer_id, element_index) >= RATE
    return tl.where(is_kept, values * (1.0 / (1.0 - RATE)), 0.0)


@triton.jit
def compute_window_origins(
    pixel: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_HEIGHT: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """Map each pixel of a HEIGHT × WIDTH map to its window's first pixel in a padded map."""
    index = pixel.to(tl.uint32)
    row = index // WIDTH
    image = row // HEIGHT
    padded_row = image * PADDED_HEIGHT + (row - image * HEIGHT) * STEP
    return (padded_row * PADDED_WIDTH + (index - row * WIDTH) * STEP).to(tl.int64)


@triton.jit
def compute_window_offsets(
    column: tl.tensor,
    PADDED_WIDTH: tl.constexpr,
    KERNEL_WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """Map each (i, j, channel) `column` of a window to its offset in a padded map."""
    return column + column // (KERNEL_WIDTH * CHANNELS) * ((PADDED_WIDTH - KERNEL_WIDTH) * CHANNELS)


@triton.jit
def store_tile_moments(
    moments: tl.tensor,
    moment_stride: tl.tensor,
    tile_index: tl.tensor,
    values: tl.tensor,
    pixel_mask: tl.tensor,
    valid_pixel_count: tl.tensor,
    channel: tl.tensor,
) -> None:
    """Store a tile's mean and its sum of squared deviations in `moments` (tiles, 2, stride)."""
    pixel_weight = pixel_mask.to(tl.float32)[:, None]
    mean = tl.sum(values.to(tl.float32) * pixel_weight, 0) * (1.0 / valid_pixel_count)
    deviations = (values.to(tl.float32) - mean[None, :]) * pixel_weight
    row = moments + tile_index.to(tl.int64) * 2 * moment_stride + channel
    tl.store(row, mean, channel < moment_stride)
    tl.store(row + moment_stride, tl.sum(deviations * deviations, 0), channel < moment_stride)


@triton.jit
def store_norm_sums(
    norm_sums: tl.tensor,
    split_index: tl.tensor,
    channel: tl.tensor,
    padded_channel_count: tl.tensor,
    gradient_sum: tl.tensor,
    centered_sum: tl.tensor,
) -> None:
    """Store a program's Σg and Σg·(x − μ) in `norm_sums` (splits, 2, padded channels)."""
    row = norm_sums + split_index * 2 * padded_channel_count + channel
    tl.store(row, gradient_sum, channel < padded_channel_count)
    tl.store(row + padded_channel_count, centered_sum, channel < padded_channel_count)


@triton.jit
def sum_splits(
    partial_sums: tl.tensor,
    split_count: tl.tensor,
    split_stride: tl.tensor,
    index: tl.tensor,
    index_mask: tl.tensor,
    TILE_ROWS: tl.constexpr,
) -> tl.tensor:
    """Sum the elements `index` of `partial_sums` (split_count, split_stride) over its splits."""
    total = tl.zeros((TILE_ROWS, index.shape[0]), tl.float32)
    for start in range(0, split_count, TILE_ROWS):
        split = start + tl.arange(0, TILE_ROWS)[:, None]
        offsets = split.to(tl.int64) * split_stride + index[None, :]
        total += tl.load(partial_sums + offsets, (split < split_count) & index_mask[None, :], 0.0)
    return tl.sum(total, 0)

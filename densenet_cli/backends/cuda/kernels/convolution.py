"""BN, ReLU and a convolution in one kernel.

With a = relu(scale · x + shift) and the padding offsets left out:

    Tⱼ[q] = Σᵢ a[q + i · width] @ W[i, j]          y[p] = Σⱼ Tⱼ[p + j]

A tile of a is loaded once for each kernel row, not once for each tap, and the partial results Tⱼ
are shifted inside the program. Activations are never stored.
"""

import triton
import triton.language as tl

from densenet_cli.backends.cuda.kernels.common import (
    apply_dropout,
    apply_masked_relu,
    apply_relu,
    round_values,
    store_tile_moments,
    wait_for_previous_kernel,
)

#: The taps of a kernel row that one product can hold.
MAX_SHIFTED_TAPS = tl.constexpr(4)


@triton.jit
def finish_product(sums: tl.tensor, OPERAND_TYPE: tl.constexpr) -> tl.tensor:
    """Return `sums` unchanged, but make the loop wait for them.

    Otherwise Triton overlaps the product with the next tile's activations, which occupy the same
    registers, and the assembler then waits after every single tensor-core instruction.
    """
    if OPERAND_TYPE.is_bf16():
        sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [sums], tl.float32, False, 1)
    return sums


@triton.jit
def add_shifted_taps(
    sums: tl.tensor, column: tl.tensor, WIDTH: tl.constexpr, TAP_COUNT: tl.constexpr
) -> tl.tensor:
    """Return y[p] = Σⱼ Tⱼ[p + j] from `sums` (pixels, 4 tap slots · outputs).

    `column` is each pixel's unsigned column in its image.
    """
    PIXEL_COUNT: tl.constexpr = sums.shape[0]
    LEFT: tl.constexpr = (TAP_COUNT - 1) // 2
    slots = tl.reshape(sums, (PIXEL_COUNT, 2, 2, sums.shape[1] // MAX_SHIFTED_TAPS))
    even_taps, odd_taps = tl.split(tl.permute(slots, (0, 3, 1, 2)))
    tap0, tap2 = tl.split(even_taps)
    tap1, tap3 = tl.split(odd_taps)
    taps = (tap0, tap1, tap2, tap3)
    result = taps[LEFT]
    for tap in tl.static_range(TAP_COUNT):
        if tap != LEFT:
            source = ((tl.arange(0, PIXEL_COUNT) + (tap - LEFT)) & (PIXEL_COUNT - 1))[:, None]
            shifted = tl.gather(taps[tap], tl.broadcast_to(source, result.shape), 0)
            result += tl.where((column + tap - LEFT < WIDTH)[:, None], shifted, 0.0)
    return result


@triton.jit(
    do_not_specialize=[
        "pixel_count",
        "channel_count",
        "out_offset",
        "layer_id",
    ]
)
def convolve(
    x: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    out_scale: tl.tensor,
    out_shift: tl.tensor,
    moments: tl.tensor,
    seed: tl.tensor,
    pixel_count: tl.tensor,
    channel_count: tl.tensor,
    padded_channel_count: tl.tensor,
    out_offset: tl.tensor,
    layer_id: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    OUT_COUNT: tl.constexpr,
    PADDED_OUT_COUNT: tl.constexpr,
    MOMENT_STRIDE: tl.constexpr,
    TILE_STEP: tl.constexpr,
    HALO: tl.constexpr,
    KERNEL_HEIGHT: tl.constexpr,
    KERNEL_WIDTH: tl.constexpr,
    SHIFTED_TAPS: tl.constexpr,
    HAS_RELU: tl.constexpr,
    OUT_ALIGNMENT: tl.constexpr,
    DROPOUT: tl.constexpr,
    DOT_PRECISION: tl.constexpr,
    TILE_PIXELS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_OUTPUTS: tl.constexpr,
    STAGES: tl.constexpr,
    OVERLAP_LAUNCHES: tl.constexpr,
) -> None:
    """Write `OUT_COUNT` channels of `out` from `out_offset`, from the first channels of `x`.

    `scale` and `shift` are the input's BN, or None. `out_shift` alone is a bias; with `out_scale`
    it is the next layer's BN, which is followed by ReLU. `SHIFTED_TAPS` is `KERNEL_WIDTH`, or 1
    to load the input again for each tap. A tile writes `TILE_STEP` pixels and reads `HALO` more
    before them. With `channel_count`, the activations of the padding and of later channels are
    set to zero; None skips that.
    """
    OPERAND_TYPE: tl.constexpr = weight.dtype.element_ty
    TOP: tl.constexpr = (KERNEL_HEIGHT - 1) // 2
    LEFT: tl.constexpr = (KERNEL_WIDTH - 1) // 2
    SLOT_COUNT: tl.constexpr = 1 if SHIFTED_TAPS == 1 else MAX_SHIFTED_TAPS
    LOADS_PER_ROW: tl.constexpr = KERNEL_WIDTH // SHIFTED_TAPS
    LOADS_PER_CHUNK: tl.constexpr = KERNEL_HEIGHT * LOADS_PER_ROW
    # Rounding down to a known divisor changes no value, and lets the compiler vectorize stores.
    out_offset = out_offset // OUT_ALIGNMENT * OUT_ALIGNMENT

    out_tile_count = tl.cdiv(OUT_COUNT, TILE_OUTPUTS)
    tile_index = tl.program_id(0) // out_tile_count
    first_output = tl.program_id(0) % out_tile_count * TILE_OUTPUTS
    output = first_output + tl.arange(0, TILE_OUTPUTS)
    output_mask = output < OUT_COUNT
    # The product's columns are (tap slot, output). Kernels are stored flipped.
    slot = tl.arange(0, SLOT_COUNT * TILE_OUTPUTS) // TILE_OUTPUTS
    slot_output = first_output + tl.arange(0, SLOT_COUNT * TILE_OUTPUTS) % TILE_OUTPUTS
    last_weight_row = (KERNEL_HEIGHT * KERNEL_WIDTH - 1 - slot) * PADDED_OUT_COUNT + slot_output
    weight_row_mask = (slot < SHIFTED_TAPS) & (slot_output < OUT_COUNT)
    lane = tl.arange(0, TILE_PIXELS)
    first_pixel = tile_index * TILE_STEP - HALO
    pixel = first_pixel + lane
    pixel_mask = (pixel >= 0) & (pixel < pixel_count)
    # Unsigned coordinates wrap below 0, so one comparison checks both bounds.
    row = tl.where(pixel_mask, pixel.to(tl.uint32) // WIDTH % HEIGHT, HEIGHT + KERNEL_HEIGHT)
    column = pixel.to(tl.uint32) % WIDTH
    wait_for_previous_kernel(OVERLAP_LAUNCHES)

    sums = tl.zeros((TILE_PIXELS, SLOT_COUNT * TILE_OUTPUTS), tl.float32)
    step_count = tl.cdiv(padded_channel_count, TILE_CHANNELS) * LOADS_PER_CHUNK
    for step in tl.range(step_count, num_stages=STAGES):
        channel = step // LOADS_PER_CHUNK * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS)
        channel_mask = channel < padded_channel_count
        i = step % LOADS_PER_CHUNK // LOADS_PER_ROW
        j = step % LOADS_PER_ROW
        read_mask = pixel_mask
        source_pixel = first_pixel
        if KERNEL_HEIGHT > 1:
            read_mask = row + tl.cast(i - TOP, tl.uint32) < HEIGHT
            source_pixel += (i - TOP) * WIDTH
        if LOADS_PER_ROW > 1:
            read_mask &= column + tl.cast(j - LEFT, tl.uint32) < WIDTH
            source_pixel += j - LEFT
        source = x + source_pixel.to(tl.int64) * X_STRIDE
        values = tl.load(
            source + (lane[:, None] * X_STRIDE + channel[None, :]),
            read_mask[:, None] & channel_mask[None, :],
            0.0,
        )
        if HAS_RELU:
            y = values.to(tl.float32)
            if scale is not None:
                y *= tl.load(scale + channel, channel_mask, 0.0)[None, :]
                y += tl.load(shift + channel, channel_mask, 0.0)[None, :]
            if channel_count is not None:
                activated = apply_masked_relu(y, read_mask, channel < channel_count, OPERAND_TYPE)
            else:
                activated = apply_relu(y, OPERAND_TYPE)
        else:
            activated = values.to(OPERAND_TYPE)
        weight_row = last_weight_row - (i * KERNEL_WIDTH + j) * PADDED_OUT_COUNT
        taps = tl.load(
            weight + (weight_row[None, :] * padded_channel_count + channel[:, None]),
            channel_mask[:, None] & weight_row_mask[None, :],
            0.0,
        )
        sums = finish_product(tl.dot(activated, taps, sums, DOT_PRECISION), OPERAND_TYPE)

    result = sums if SHIFTED_TAPS == 1 else add_shifted_taps(sums, column, WIDTH, SHIFTED_TAPS)
    if out_scale is not None:
        result *= tl.load(out_scale + output, output_mask, 0.0)[None, :]
    if out_shift is not None:
        result += tl.load(out_shift + output, output_mask, 0.0)[None, :]
    if DROPOUT > 0:
        element_index = pixel.to(tl.int64)[:, None] * OUT_COUNT + output[None, :]
        result = apply_dropout(result, element_index, seed, layer_id, DROPOUT)
    if out_scale is not None:
        rounded = apply_relu(result, out.dtype.element_ty)
    else:
        rounded = round_values(result, out.dtype.element_ty)
    write_mask = pixel_mask & (lane >= HALO) & (lane < HALO + TILE_STEP)
    target = out + (first_pixel.to(tl.int64) * OUT_STRIDE + out_offset)
    tl.store(
        target + (lane[:, None] * OUT_STRIDE + output[None, :]),
        rounded,
        write_mask[:, None] & output_mask[None, :],
    )
    if moments is not None:
        written_count = tl.minimum(TILE_STEP, pixel_count - tile_index * TILE_STEP)
        store_tile_moments(
            moments, MOMENT_STRIDE, tile_index, rounded, write_mask, written_count, output
        )

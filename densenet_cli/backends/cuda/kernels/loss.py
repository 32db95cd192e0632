"""The loss of `protocols.LossConfig`, its gradient and the step's totals."""

import triton
import triton.language as tl

from densenet_cli.backends.cuda.kernels.common import sum_splits, wait_for_previous_kernel


@triton.jit
def compute_loss(
    logits: tl.tensor,
    labels: tl.tensor,
    class_weights: tl.tensor,
    loss_factor: tl.tensor,
    logit_gradient: tl.tensor,
    sample_results: tl.tensor,
    stride: tl.tensor,
    CLASS_COUNT: tl.constexpr,
    IS_MULTI_LABEL: tl.constexpr,
    TILE_CLASSES: tl.constexpr,
    OVERLAP_LAUNCHES: tl.constexpr,
) -> None:
    """Write one sample's gradient, and its (loss, correct count) into `sample_results` (N, 2).

    `*loss_factor` is the reciprocal of the batch loss's divisor.
    """
    sample = tl.program_id(0).to(tl.int64)
    index = tl.arange(0, TILE_CLASSES)
    class_mask = index < CLASS_COUNT
    wait_for_previous_kernel(OVERLAP_LAUNCHES)
    values = tl.load(logits + sample * stride + index, class_mask, 0.0)
    if IS_MULTI_LABEL:
        label = tl.load(labels + sample * CLASS_COUNT + index, class_mask, -1)
        weight = tl.where(label > 0, tl.load(class_weights + index, class_mask, 0.0), 1.0)
        weight = tl.where(label >= 0, weight, 0.0) * tl.load(loss_factor)
        sign = tl.where(label > 0, 1.0, -1.0)
        margin = sign * values
        losses = tl.maximum(-margin, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(margin)))
        loss = tl.sum(weight * losses)
        gradient = -sign * weight * tl.sigmoid(-margin)
        correct_count = tl.sum(((label >= 0) & ((values > 0) == (label > 0))).to(tl.float32))
    else:
        label = tl.load(labels + sample)
        weight = tl.load(class_weights + label) * tl.load(loss_factor)
        values = tl.where(class_mask, values, -float("inf"))
        shifted = values - tl.max(values)
        exponentials = tl.exp(shifted)
        total = tl.sum(exponentials)
        loss = weight * (tl.log(total) - tl.sum(tl.where(index == label, shifted, 0.0)))
        gradient = weight * (exponentials / total - (index == label).to(tl.float32))
        correct_count = (tl.argmax(values, 0) == label).to(tl.float32)
    tl.store(logit_gradient + sample * stride + index, gradient, class_mask)
    tl.store(sample_results + 2 * sample, loss)
    tl.store(sample_results + 2 * sample + 1, correct_count)


@triton.jit(do_not_specialize=["sample_count"])
def reduce_loss(
    logit_gradient: tl.tensor,
    sample_results: tl.tensor,
    bias_gradient: tl.tensor,
    totals: tl.tensor,
    sample_count: tl.tensor,
    stride: tl.tensor,
    CLASS_COUNT: tl.constexpr,
    IS_MULTI_LABEL: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_CLASSES: tl.constexpr,
    OVERLAP_LAUNCHES: tl.constexpr,
) -> None:
    """Write the bias's gradient, and add the batch to the float64 `totals` (`StepTotals`)."""
    index = tl.program_id(0) * TILE_CLASSES + tl.arange(0, TILE_CLASSES)
    class_mask = index < CLASS_COUNT
    wait_for_previous_kernel(OVERLAP_LAUNCHES)
    gradient = sum_splits(logit_gradient, sample_count, stride, index, class_mask, TILE_ROWS)
    tl.store(bias_gradient + index, gradient, class_mask)
    if tl.program_id(0) == 0:
        field = tl.arange(0, 2)
        previous = tl.load(totals + field)
        sums = sum_splits(sample_results, sample_count, 2, field, field < 2, TILE_ROWS)
        wide_sums = sums.to(tl.float64)
        CORRECT_DIVISOR: tl.constexpr = CLASS_COUNT if IS_MULTI_LABEL else 1
        increments = tl.where(field == 0, wide_sums * sample_count, wide_sums / CORRECT_DIVISOR)
        tl.store(totals + field, previous + increments)

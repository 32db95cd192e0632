"""The update of `reference.optimizer`, on flat vectors."""

import triton
import triton.language as tl

from densenet_cli.backends.cuda.kernels.common import wait_for_previous_kernel


@triton.jit
def apply_sgd_step(
    master: tl.tensor,
    rounded: tl.tensor,
    gradient: tl.tensor,
    velocity: tl.tensor,
    learning_rate: tl.tensor,
    weight_decay: tl.tensor,
    value_count: tl.tensor,
    MOMENTUM: tl.constexpr,
    TILE_VALUES: tl.constexpr,
    OVERLAP_LAUNCHES: tl.constexpr,
) -> None:
    """Take a Nesterov step on the float32 `master` weights, and refresh their `rounded` copy."""
    index = tl.program_id(0).to(tl.int64) * TILE_VALUES + tl.arange(0, TILE_VALUES)
    tile_mask = index < value_count
    wait_for_previous_kernel(OVERLAP_LAUNCHES)
    weights = tl.load(master + index, tile_mask, 0.0)
    step = tl.load(gradient + index, tile_mask, 0.0) + weight_decay * weights
    new_velocity = MOMENTUM * tl.load(velocity + index, tile_mask, 0.0) + step
    weights -= tl.load(learning_rate) * (step + MOMENTUM * new_velocity)
    tl.store(velocity + index, new_velocity, tile_mask)
    tl.store(master + index, weights, tile_mask)
    if rounded is not None:
        tl.store(rounded + index, weights, tile_mask)

"""Select the implementation that runs a block: int8, exact or fast."""

from functools import partial
from typing import TYPE_CHECKING

from densenet_cli.backends.cpu.block.exact import ExactBlock
from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.protocols import BlockJob, BlockMode
from densenet_cli.common.arrays import DType
from densenet_cli.common.threads import cache_with_lock
from densenet_cli.model.block_weights import Block
from densenet_cli.reference.block import has_finite_weights

if TYPE_CHECKING:
    from densenet_cli.backends.cpu.block.fast_block import FastBlock


def _create_fast_block(block: Block, mode: BlockMode, thread_count: int) -> "FastBlock | None":
    """Return None if only the exact path gives the reference's NaNs.

    The fast paths skip the products with padding, which are NaN for a non-finite weight.
    """
    # A small `densenet run` is exact, and does not need to import the fast paths.
    from densenet_cli.backends.cpu.block.fast_block import FastBlock

    if not has_finite_weights(block):
        return None
    return FastBlock(block, thread_count, direct_if_small=mode == "accurate")


class CpuBlockExecutor:
    """A `BlockExecutor` that prepares each implementation on its first use."""

    def __init__(self, block: Block, mode: BlockMode, thread_count: int) -> None:
        self._block = block
        self._mode = mode
        self._thread_count = thread_count
        self._get_exact_block = cache_with_lock(partial(ExactBlock, block, thread_count))
        self._get_fast_block = cache_with_lock(
            partial(_create_fast_block, block, mode, thread_count)
        )

    def plan_job(self, input_shape: tuple[int, ...], dtype: DType) -> BlockJob:
        grid = Grid(*input_shape[:3])
        if self._block.requantization:
            from densenet_cli.backends.cpu.block.int8 import Int8Block

            return Int8Block(self._block, self._thread_count).plan_job(grid)
        is_blas_dtype = dtype.itemsize >= 4
        if self._mode != "exact" and is_blas_dtype and (fast_block := self._get_fast_block()):
            return fast_block.plan_job(grid, dtype)
        return self._get_exact_block().plan_job(grid)

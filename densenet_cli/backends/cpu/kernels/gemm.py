"""Matrix products, split into panels where that lets BLAS skip packing its operands."""

from functools import cache

import numpy as np

from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.backends.cpu.runtime.blas import get_blas_libraries
from densenet_cli.backends.cpu.runtime.plan import ThreadPlan
from densenet_cli.common.arrays import Array


@cache
def has_small_gemm_kernel() -> bool:
    """Return whether BLAS multiplies small matrices without packing them."""
    architectures = [getattr(library, "architecture", "") for library in get_blas_libraries()]
    return any(name in tuning.SMALL_GEMM_ARCHITECTURES for name in architectures)


def view_panels(matrix: Array, panel_count: int, panel_width: int) -> Array:
    """View the leading columns of (..., rows, columns) as (..., panel_count, rows, panel_width)."""
    leading_columns = matrix[..., : panel_count * panel_width]
    return leading_columns.reshape(*matrix.shape[:-1], panel_count, panel_width).swapaxes(-2, -3)


def plan_matmul(thread: ThreadPlan, weights: Array, x: Array, out: Array) -> None:
    """Plan `out` = `weights` @ `x`, as (..., M, K) @ (..., K, N) with a small M and a large N."""
    macs_per_column = weights.shape[-2] * weights.shape[-1]
    column_count = x.shape[-1]
    alignment = tuning.PANEL_BYTES // x.itemsize
    panel_width = tuning.SMALL_GEMM_MAX_MACS // macs_per_column // alignment * alignment
    is_small = macs_per_column * column_count <= tuning.SMALL_GEMM_MAX_MACS
    if is_small or not panel_width or not has_small_gemm_kernel():
        thread.add_step(np.matmul, weights, x, out)
        return
    panel_count, remainder = divmod(column_count, panel_width)
    thread.add_step(
        np.matmul,
        weights[..., None, :, :],
        view_panels(x, panel_count, panel_width),
        view_panels(out, panel_count, panel_width),
    )
    if remainder:
        thread.add_step(np.matmul, weights, x[..., -remainder:], out[..., -remainder:])

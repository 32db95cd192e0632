"""Products are split into panels only for some BLAS kernels, so these tests force both ways."""

import numpy as np
import pytest

from densenet_cli.backends.cpu.kernels import gemm
from densenet_cli.backends.cpu.runtime.memory import Allocator
from densenet_cli.backends.cpu.runtime.plan import ThreadPlan, run_steps
from densenet_cli.backends.cpu.training.products import plan_matmul_transposed
from tests.support import create_normal_array


@pytest.fixture(params=[False, True])
def use_panels(request, monkeypatch):
    monkeypatch.setattr(gemm, "has_small_gemm_kernel", lambda: request.param)
    return request.param


def run_planned_steps(plan_function, *arrays):
    """Plan and run `plan_function`, and return the number of its steps."""
    thread = ThreadPlan(Allocator(np.dtype(float)))
    plan_function(thread, *arrays)
    run_steps(thread.steps)
    return len(thread.steps)


@pytest.mark.parametrize("batch_shape", [(), (3,)])
@pytest.mark.parametrize(
    ("column_count", "panel_step_count"), [(333, 1), (640, 1), (641, 2), (1000, 2)]
)
def test_matmul_matches_numpy(use_panels, batch_shape, column_count, panel_step_count):
    weights = create_normal_array(*batch_shape, 30, 100, dtype=float)
    x = create_normal_array(*batch_shape, 100, column_count + 5, dtype=float)[..., 5:]
    out = np.full((*batch_shape, 30, column_count + 3), np.nan)[..., :column_count]
    step_count = run_planned_steps(gemm.plan_matmul, weights, x, out)
    assert step_count == (panel_step_count if use_panels else 1)
    np.testing.assert_allclose(out, weights @ x, atol=1e-11)


@pytest.mark.parametrize(
    ("a_row_count", "b_row_count", "panel_step_count"),
    [(108, 25, 2), (108, 33, 3), (48, 48, 2), (7, 9, 1)],
)
def test_transposed_matmul_matches_numpy(use_panels, a_row_count, b_row_count, panel_step_count):
    a = create_normal_array(a_row_count, 2048, dtype=float)
    b = create_normal_array(b_row_count, 2048, dtype=float, seed=1)
    out = np.full((a_row_count, b_row_count), np.nan)
    step_count = run_planned_steps(plan_matmul_transposed, a, b, out)
    assert step_count == (panel_step_count if use_panels else 1)
    np.testing.assert_allclose(out, a @ b.T, atol=1e-10)

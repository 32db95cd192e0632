"""Conformance of `Backend.compile_block`."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from densenet_cli.errors import DenseNetError
from densenet_cli.reference.block import compute_dense_block
from tests.backends.conformance.cases import (
    BlockCase,
    ConformanceSuite,
    assert_close,
    assert_same_nonfinite_values,
    format_case,
)

FLOAT32 = np.dtype(np.float32)
PLAIN = BlockCase()
BOTTLENECK = BlockCase(has_batch_norm=True, bottleneck_channels=7)
STANDARD_CASES = (
    PLAIN,
    BOTTLENECK,
    BlockCase(has_batch_norm=True),
    BlockCase(c0=1, k=1, layer_count=3),
    BlockCase(c0=8, k=4),
    BlockCase(k=11, c0=13, has_batch_norm=True),
    BlockCase(image_count=1, height=1, width=1),
    BlockCase(image_count=3, height=1, width=7, has_batch_norm=True),
    BlockCase(height=7, width=1),
    BlockCase(kernel_size=(1, 1)),
    BlockCase(kernel_size=(2, 2)),
    BlockCase(kernel_size=(5, 5)),
    BlockCase(kernel_size=(1, 4)),
    BlockCase(kernel_size=(4, 3), has_batch_norm=True, bottleneck_channels=12),
    BlockCase(kernel_size=(7, 2), height=2, width=3),
)


def run_block(executor, block, x, out=None, dtype=FLOAT32):
    """Run the job that `executor` plans for `x`, with its own chunk size and worker count."""
    if out is None:
        out = np.full((*x.shape[:3], block.shape.out_channels), 1e30, dtype)
    job = executor.plan_job(x.shape, out.dtype)
    chunks = [slice(start, start + job.chunk_size) for start in range(0, len(x), job.chunk_size)]
    with ThreadPoolExecutor(job.worker_count) as pool:
        list(pool.map(lambda chunk: job.compute_chunk(x[chunk], out[chunk]), chunks))
    return out


class BlockConformance(ConformanceSuite):
    def list_cases(self):
        return [*STANDARD_CASES, *self.spec.block_cases]

    def assert_matches_reference(self, actual, block, x):
        c0 = block.shape.c0
        np.testing.assert_array_equal(actual[..., :c0], x, err_msg="the copied input")
        expected = compute_dense_block(x, block)
        assert_close(actual[..., c0:], expected[..., c0:], self.spec.block_tolerance)

    def test_output_matches_reference(self, backend, case):
        block = case.create_block()
        x = case.create_input()
        x.flags.writeable = False
        self.assert_matches_reference(run_block(backend.compile_block(block), block, x), block, x)

    def test_accurate_mode_matches_reference(self, backend):
        block = PLAIN.create_block()
        x = PLAIN.create_input()
        actual = run_block(backend.compile_block(block, "accurate"), block, x)
        self.assert_matches_reference(actual, block, x)

    @pytest.mark.parametrize("block_case", [PLAIN, BOTTLENECK], ids=format_case)
    def test_exact_mode_gives_reference_bytes_or_is_refused(self, backend, block_case):
        block = block_case.create_block()
        x = block_case.create_input()
        if self.spec.supports_exact:
            actual = run_block(backend.compile_block(block, "exact"), block, x)
            assert actual.tobytes() == compute_dense_block(x, block, FLOAT32).tobytes()
        else:
            with pytest.raises(DenseNetError):
                run_block(backend.compile_block(block, "exact"), block, x)

    @pytest.mark.parametrize("input_dtype", ["f4", ">f4", "f2", "i1"])
    def test_arrays_may_have_any_strides_and_input_type(self, backend, input_dtype):
        block = PLAIN.create_block()
        x = np.asfortranarray(3 * PLAIN.create_input(), input_dtype)[::-1]
        buffer = np.full((*x.shape[:3], 2 * block.shape.out_channels), np.nan, FLOAT32)
        out = buffer[:, ::-1, :, ::2]
        run_block(backend.compile_block(block), block, x, out)
        self.assert_matches_reference(out, block, x)
        assert np.isnan(buffer[..., 1::2]).all(), "values between those of out were overwritten"

    @pytest.mark.parametrize("block_case", [PLAIN, BOTTLENECK], ids=format_case)
    def test_earlier_calls_leave_no_state(self, backend, block_case):
        block = block_case.create_block()
        executor = backend.compile_block(block)
        larger = replace(block_case, image_count=3, height=7, width=8).create_input()
        x = block_case.create_input()
        run_block(executor, block, larger * np.nan)
        run_block(executor, block, x * np.nan)
        self.assert_matches_reference(run_block(executor, block, x), block, x)

    @pytest.mark.parametrize("value", [np.nan, np.inf])
    def test_sample_does_not_affect_other_samples(self, backend, value):
        block_case = BlockCase(image_count=3)
        block = block_case.create_block()
        executor = backend.compile_block(block)
        x = block_case.create_input()
        expected = run_block(executor, block, x)
        x[1] = value
        np.testing.assert_array_equal(run_block(executor, block, x)[::2], expected[::2])

    @pytest.mark.parametrize("block_case", [PLAIN, BOTTLENECK], ids=format_case)
    def test_nan_input_reaches_only_its_windows(self, backend, block_case):
        block = block_case.create_block()
        x = block_case.create_input()
        x[0, 0, -1, 0] = np.nan
        actual = run_block(backend.compile_block(block), block, x)
        assert_same_nonfinite_values(actual, compute_dense_block(x, block))

    @pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
    @pytest.mark.parametrize("block_case", [PLAIN, BOTTLENECK], ids=format_case)
    def test_nonfinite_weight_is_multiplied_with_padding(self, backend, block_case, value):
        block = block_case.create_block()
        block.layers[-1][-1].kernel[0, 0, 0, 1] = value
        x = block_case.create_input()
        actual = run_block(backend.compile_block(block), block, x)
        assert_same_nonfinite_values(actual, compute_dense_block(x, block))

    def test_concurrent_calls_match_reference(self, backend):
        block = PLAIN.create_block()
        executor = backend.compile_block(block)
        inputs = [scale * PLAIN.create_input() for scale in range(1, 5)]
        with ThreadPoolExecutor(2) as pool:
            outputs = list(pool.map(lambda x: run_block(executor, block, x), inputs))
        for x, actual in zip(inputs, outputs, strict=True):
            self.assert_matches_reference(actual, block, x)

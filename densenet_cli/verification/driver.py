"""The one comparison driver: it applies a criterion to chunks of samples, on several threads.

`compare`, `run --expect` and the stage dumps differ only in where their chunks come from.
"""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from densenet_cli.api.dense_block import DenseBlock
from densenet_cli.backends.convolution import map_with_serial_blas
from densenet_cli.common.arrays import Array
from densenet_cli.common.progress import ProgressCallback
from densenet_cli.common.threads import resolve_thread_count
from densenet_cli.io.npy import Shape
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import Block
from densenet_cli.verification.comparison.accumulator import ChunkAccumulator
from densenet_cli.verification.comparison.bounds import ErrorModel
from densenet_cli.verification.comparison.criteria import (
    Criterion,
    EndToEndCriterion,
    IscloseCriterion,
    LayerwiseCriterion,
)
from densenet_cli.verification.comparison.error_statistics import ErrorStatistics, Mismatch
from densenet_cli.verification.comparison.groups import ChannelGroups
from densenet_cli.verification.comparison.precision import INT8, PRECISIONS
from densenet_cli.verification.diagnosis.cause import Cause
from densenet_cli.verification.result import ComparisonResult
from densenet_cli.verification.samples import SampleCollector, Samples

# A chunk's size does not depend on the thread count, so neither does the result. An isolating
# criterion keeps several float64 copies of its chunk, which should stay in the cache.
LAYERWISE_CHUNK_PIXEL_COUNT = 2048
END_TO_END_CHUNK_VALUE_COUNT = 1 << 20

#: The actual and the expected NHWC values of some consecutive samples.
ChunkPair = tuple[Array, Array]


class _CheckedChunk(NamedTuple):
    samples: Samples
    statistics: ErrorStatistics
    drift_ratios: Array  # (N,): each sample's largest drift over its end-to-end bound.


class Comparison:
    """Compares a batch of the NHWC `shape` with the expected one, by `criterion`.

    Call `add_chunks` until all samples are added, and then `explain_mismatches` if `result` is to
    name causes. With `block`, the expected chunks may be the block's input. `block_shape` groups
    the channels into layers if the kernels are unknown.
    """

    def __init__(
        self,
        shape: Shape,
        criterion: Criterion,
        *,
        block: Block | None = None,
        block_shape: BlockShape | None = None,
        thread_count: int | None = None,
        progress: ProgressCallback | None = None,
    ) -> None:
        self._shape = shape
        self._criterion = criterion
        self._block = block
        self._groups = ChannelGroups(block.shape if block else block_shape, shape[3])
        self._thread_count = resolve_thread_count(thread_count)
        self._progress = progress
        self._pixel_count = max(1, shape[1] * shape[2])
        self._sample_count = 0
        self._max_drift_ratio = 1.0
        self.samples = SampleCollector(self._pixel_count, len(self._groups.starts))
        #: The expected sample with the most drift, if that exceeds the end-to-end bound.
        self.most_drifted_expected: Array | None = None
        self.result = ComparisonResult((shape, shape), criterion, self._groups)

    @property
    def chunk_size(self) -> int:
        """The number of samples that each chunk but the last should have."""
        pixel_count = LAYERWISE_CHUNK_PIXEL_COUNT
        if not self._criterion.isolates_layers:
            pixel_count = END_TO_END_CHUNK_VALUE_COUNT // max(1, self._shape[3])
        return max(1, pixel_count // self._pixel_count)

    def add_chunks(self, chunks: Iterable[ChunkPair]) -> None:
        """Check the next chunks in parallel."""
        if math.prod(self._shape) == 0:
            return

        def number_chunks(first_index: int) -> Iterator[tuple[range, ChunkPair]]:
            for chunk in chunks:
                yield range(first_index, first_index + len(chunk[0])), chunk
                first_index += len(chunk[0])

        chunk_count = -(-(self._shape[0] - self._sample_count) // self.chunk_size)
        map_with_serial_blas(
            self._check_chunk,
            number_chunks(self._sample_count),
            max(1, min(self._thread_count, chunk_count)),
            self._merge_chunk,
        )

    def add_arrays(self, actual: Array, expected: Array) -> None:
        """Split the next NHWC samples into chunks, and check those."""
        size = self.chunk_size
        self.add_chunks(
            (actual[start : start + size], expected[start : start + size])
            for start in range(0, len(actual), size)
        )

    @cached_property
    def _float64_block(self) -> DenseBlock:
        assert self._block is not None
        return DenseBlock(self._block.astype(np.dtype(np.float64)), threads=1)

    @np.errstate(all="ignore")  # Even widening a signaling NaN warns.
    def _check_chunk(self, numbered_chunk: tuple[range, ChunkPair]) -> _CheckedChunk:
        sample_indices, (actual, expected) = numbered_chunk
        criterion = self._criterion
        if expected.shape != actual.shape and not criterion.isolates_layers:
            expected = self._float64_block(expected)
        candidates = [INT8] if criterion.precision == INT8 else list(PRECISIONS.values())
        if self.result.statistics and not self.result.statistics.finest_precision:
            candidates = []
        accumulator = ChunkAccumulator(
            self._groups,
            sample_indices,
            criterion.precision,
            candidates,
            keep_all_mismatches=criterion.isolates_layers,
        )
        drift = criterion.check_chunk(actual, expected, accumulator)
        drift_ratios = drift.compute_error_ratios(criterion.precision)
        return _CheckedChunk(
            Samples(actual, expected, self._groups.reduce_max(accumulator.error_ratios) > 1),
            accumulator.create_statistics(drift, drift_ratios),
            drift_ratios.max(axis=1),
        )

    def _merge_chunk(self, chunk: _CheckedChunk) -> None:
        if self.result.statistics is None:
            self.result.statistics = chunk.statistics
        else:
            self.result.statistics.merge(
                chunk.statistics, keep_all_mismatches=self._criterion.isolates_layers
            )
        self.samples.add_chunk(chunk.samples, self.result.statistics.mismatches)
        if chunk.drift_ratios.max() > self._max_drift_ratio:
            self._max_drift_ratio = chunk.drift_ratios.max()
            self.most_drifted_expected = chunk.samples.expected[[chunk.drift_ratios.argmax()]]
        self._sample_count += len(chunk.drift_ratios)
        if self._progress:
            self._progress("Comparing", self._sample_count, self._shape[0])

    def explain_mismatches(self) -> None:
        """Search for the cause of each mismatch, and add those found to `result.causes`."""
        statistics = self.result.statistics
        if not statistics or not statistics.mismatches:
            return
        mismatches = list(statistics.mismatches.items())
        has_all_layers = len(mismatches) >= len(self._groups.starts) - 1
        if has_all_layers and statistics.finest_precision:
            # Unless the first layer has another cause, a coarser precision explains all of them.
            self._find_causes(mismatches[:1])
            mismatches = mismatches[1:] if self.result.causes else []
        self._find_causes(mismatches)

    def _find_causes(self, mismatches: list[tuple[int, Mismatch]]) -> None:
        """Diagnose pairs of a group index and its mismatch, in parallel."""
        if not mismatches:
            return
        worker_count = min(self._thread_count, len(mismatches))

        def find_cause(index: int) -> tuple[int, Cause | None]:
            return index, self._find_cause(*mismatches[index], self._thread_count // worker_count)

        def record_cause(indexed_cause: tuple[int, Cause | None]) -> None:
            index, cause = indexed_cause
            if cause:
                self.result.causes[mismatches[index][0]] = cause
            if self._progress:
                self._progress("Diagnosing", index + 1, len(mismatches))

        map_with_serial_blas(find_cause, range(len(mismatches)), worker_count, record_cause)

    def _passes_end_to_end(self, actual: Array, expected: Array) -> bool:
        criterion = self._criterion
        if not isinstance(criterion, IscloseCriterion):
            criterion = EndToEndCriterion(criterion.precision)
        comparison = Comparison(actual.shape, criterion, thread_count=1)
        comparison.add_arrays(actual, expected)
        return comparison.result.match

    @np.errstate(all="ignore")
    def _find_cause(self, group_index: int, mismatch: Mismatch, thread_count: int) -> Cause | None:
        # The search is slow to import, and a match does not need it.
        from densenet_cli.verification.diagnosis.search import diagnose_layer
        from densenet_cli.verification.diagnosis.without_kernels import diagnose_without_kernels

        criterion = self._criterion
        precision = criterion.precision
        if mismatch.is_overflow:
            description = f"{precision.name} overflows, as values exceed {precision.max_value:.5g}"
            return Cause("overflow", description)
        samples = self.samples.select_samples(group_index)
        layer_index = self._groups.get_layer_index(group_index)
        if self._block is None or layer_index < 0:
            may_be_padding = layer_index >= 0 and mismatch.common_value is None
            return diagnose_without_kernels(
                samples.actual,
                samples.expected,
                self._groups.get_channels(group_index),
                self._groups.block_shape,
                self._passes_end_to_end,
                mismatch.pixel_mask if may_be_padding else None,
            )
        if isinstance(criterion, LayerwiseCriterion):
            error_model, suspects = criterion.error_model, [samples.actual]
        else:  # End to end, either array may contain the error.
            error_model, suspects = ErrorModel(self._block), [samples.actual, samples.expected]
        causes = (
            diagnose_layer(
                error_model,
                layer_index,
                suspect,
                precision,
                is_failing=samples.is_failing[:, group_index],
                thread_count=thread_count,
            )
            for suspect in suspects
        )
        return next(filter(None, causes), None)


def compare_arrays(
    actual: Array,
    expected: Array,
    criterion: Criterion,
    *,
    block: Block | None = None,
    explain: bool = True,
    thread_count: int | None = None,
    progress: ProgressCallback | None = None,
) -> ComparisonResult:
    """Compare two NHWC arrays in memory. With `block`, `expected` may be the block's input."""
    channel_count = block.shape.out_channels if block else expected.shape[3]
    is_input = block is not None and expected.shape[3] == block.shape.c0
    expected_shape = (*expected.shape[:3], channel_count) if is_input else expected.shape
    if actual.shape != expected_shape or actual.shape[3] != channel_count:
        return ComparisonResult((actual.shape, (*expected.shape[:3], channel_count)), criterion)
    comparison = Comparison(
        actual.shape, criterion, block=block, thread_count=thread_count, progress=progress
    )
    comparison.add_arrays(actual, expected)
    if explain:
        comparison.explain_mismatches()
    return comparison.result

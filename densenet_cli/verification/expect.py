"""`densenet run --expect`: compare a file with a block's output while that is being computed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.common.threads import resolve_thread_count
from densenet_cli.data.block_files.features import FeatureBatch, reorder_to_layout
from densenet_cli.inference.run import BlockRun, OutputConsumer
from densenet_cli.io.streams import PathLike
from densenet_cli.verification.actual import OutputSpec, open_actual
from densenet_cli.verification.comparison.criteria import create_criterion, select_precision
from densenet_cli.verification.comparison.options import ComparisonOptions
from densenet_cli.verification.driver import ChunkPair, Comparison
from densenet_cli.verification.result import ComparisonResult

# The output is buffered until each thread has this many chunks to check.
CHUNKS_PER_THREAD = 4


class _OutputBuffer:
    """Regroups the backend's chunks into the comparison's, and pairs them with the file's."""

    def __init__(self, comparison: Comparison, file: FeatureBatch, thread_count: int) -> None:
        self._comparison = comparison
        self._file_chunks = file.iter_chunks(comparison.chunk_size)
        self._remaining_count = file.shape[0]
        self._capacity = CHUNKS_PER_THREAD * thread_count * comparison.chunk_size
        self._outputs: list[Array] = []
        self._buffered_count = 0

    def add_output(self, output: Array) -> None:
        self._outputs.append(output)
        self._buffered_count += len(output)
        is_complete = self._buffered_count == self._remaining_count
        if not is_complete and self._buffered_count < self._capacity:
            return
        buffered = output if len(self._outputs) == 1 else np.concatenate(self._outputs)
        self._buffered_count = 0 if is_complete else len(buffered) % self._comparison.chunk_size
        ready_count = len(buffered) - self._buffered_count
        self._outputs = [buffered[ready_count:].copy()] if self._buffered_count else []
        self._remaining_count -= ready_count
        self._comparison.add_chunks(self._pair_chunks(buffered[:ready_count]))
        if is_complete:
            next(self._file_chunks, None)  # Reading to the end checks the file's CRC.

    def _pair_chunks(self, outputs: Array) -> Iterator[ChunkPair]:
        """The computed layers are correct, so an isolating criterion checks the file's."""
        chunk_size = self._comparison.chunk_size
        for start in range(0, len(outputs), chunk_size):
            output = outputs[start : start + chunk_size]
            file_chunk = next(self._file_chunks)[..., : output.shape[3]]
            if self._comparison.result.criterion.isolates_layers:
                yield file_chunk, output
            else:
                yield output, file_chunk


@contextmanager
def open_output_comparison(
    run: BlockRun, path: PathLike, options: ComparisonOptions, thread_count: int | None = None
) -> Iterator[tuple[ComparisonResult, OutputConsumer]]:
    """Yield a result, and the consumer of `run`'s output that fills it in.

    The result is complete when the context exits. The file at `path` may also hold layers that
    `run` leaves out.
    """
    layout = run.batch.layout
    spec = OutputSpec(
        run.output_shape, run.dtype, layout, run.block.shape, has_selection_flags=False
    )
    full_shape = (*run.shape[:3], run.full_block_channels or run.shape[3])
    full_spec = spec._replace(shape=reorder_to_layout(full_shape, layout))
    with open_actual(path, None, spec) as file:
        precision = select_precision(options, run.block, file.dtype, run.dtype)
        criterion = create_criterion(options, precision, run.block)
        shapes = run.output_shape, file.array.shape
        if not spec.accepts_shape(shapes[1]) and not full_spec.accepts_shape(shapes[1]):
            result = ComparisonResult(shapes, criterion, shape_hint=spec.explain_shape(shapes[1]))
            yield result, lambda output: lambda: None
            return
        comparison = Comparison(run.shape, criterion, block=run.block, thread_count=thread_count)
        comparison.result.shapes = shapes
        comparison.result.layout = comparison.result.kernel_layout = layout
        buffer = _OutputBuffer(comparison, file, resolve_thread_count(thread_count))
        yield comparison.result, lambda output: partial(buffer.add_output, output)
    comparison.explain_mismatches()

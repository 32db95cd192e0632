"""Stream a batch through a block, to an .npy file and to other consumers of the output."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from densenet_cli.api.dense_block import plan_block_job
from densenet_cli.backends.convolution import map_with_serial_blas
from densenet_cli.backends.protocols import Backend, BlockMode
from densenet_cli.common.arrays import Array, DType, get_dtype
from densenet_cli.common.progress import ProgressCallback
from densenet_cli.common.shapes import Layout, check_sample_size
from densenet_cli.data.block_files.features import FeatureBatch, reorder_to_layout
from densenet_cli.data.block_files.pairs import open_input_and_block
from densenet_cli.errors import DenseNetError, add_error_context
from densenet_cli.inference.statistics import Statistics, compute_layer_offsets, compute_statistics
from densenet_cli.io.npy import Shape, encode_array_data, encode_npy_header
from densenet_cli.io.streams import File, PathLike, get_display_name
from densenet_cli.model.block_weights import Block

#: Processes an NHWC chunk of the output on a worker thread, and may keep the chunk. The callbacks
#: that it returns are called one at a time, in the order of the chunks.
OutputConsumer = Callable[[Array], Callable[[], object]]

# Within these limits, a float32 run on the CPU is exact by default, which costs a few hundredths
# of a second. Users rely on those bytes, so the limits may grow but must never shrink.
MAX_EXACT_MACS = 250_000_000
MAX_EXACT_VALUES = 1_000_000
MAX_EXACT_LAYERS = 100


@dataclass
class BlockRun:
    """A block with its input. `dtype` is the type of the output.

    `stream_output` accumulates into `statistics`, if present. If `block` is the first layers of a
    deeper block, `full_block_channels` is the number of output channels of that block.
    """

    batch: FeatureBatch
    block: Block
    dtype: DType
    statistics: Statistics | None = None
    full_block_channels: int | None = None

    @property
    def shape(self) -> Shape:
        """The output's shape as NHWC."""
        return (*self.batch.shape[:3], self.block.shape.out_channels)

    @property
    def output_shape(self) -> Shape:
        """The output's shape in the layout of the input."""
        return reorder_to_layout(self.shape, self.batch.layout)

    def select_mode(self, device: str, *, require_exact: bool) -> BlockMode:
        """Return "exact" if the output on `device` is to have the reference's bytes."""
        if device != "cpu":
            if require_exact or self.block.requantization is not None:
                cause = "--exact" if require_exact else "an int8 block"
                raise DenseNetError(
                    f"{cause} runs only on the CPU, but --device is {device}.", "Omit --device."
                )
            return "accurate"
        shape = self.block.shape
        is_small = (
            shape.weight_count * math.prod(self.shape[:3]) <= MAX_EXACT_MACS
            and math.prod(self.shape) <= MAX_EXACT_VALUES
            and shape.layer_count <= MAX_EXACT_LAYERS
        )
        # The CPU has only exact implementations of half precision and int8.
        if require_exact or self.dtype.itemsize < 4 or (self.dtype == np.float32 and is_small):
            return "exact"
        return "accurate"

    def stream_output(
        self,
        backend: Backend,
        mode: BlockMode,
        file: File | None,
        consumers: Sequence[OutputConsumer],
        progress: ProgressCallback,
    ) -> None:
        """Compute the output in chunks, pass each to `consumers`, and write it to `file`."""
        executor = backend.compile_block(self.block, mode)
        job = plan_block_job(executor, self.block.shape, self.batch.shape, self.dtype)
        layer_offsets = compute_layer_offsets(self.block.shape)
        file_axes = reorder_to_layout((0, 1, 2, 3), self.batch.layout)
        completed_count = 0

        def report_progress(sample_count: int) -> None:
            nonlocal completed_count
            completed_count += sample_count
            progress("Running", completed_count, self.shape[0])

        def process_chunk(x: Array) -> list[Callable[[], object]]:
            output = np.empty((len(x), *self.shape[1:]), self.dtype)
            job.compute_chunk(x, output)
            callbacks = [consume(output) for consume in consumers]
            if file is not None:
                data = encode_array_data(output.transpose(file_axes))
                callbacks.append(partial(file.write, data))
            if self.statistics is not None:
                chunk_statistics = compute_statistics(output, layer_offsets)
                callbacks.append(partial(self.statistics.merge, chunk_statistics))
            return [*callbacks, partial(report_progress, len(x))]

        def run_callbacks(callbacks: list[Callable[[], object]]) -> None:
            for callback in callbacks:
                callback()

        if file is not None:
            file.write(encode_npy_header(self.output_shape, self.dtype))
        chunks = self.batch.iter_chunks(job.chunk_size)
        map_with_serial_blas(process_chunk, chunks, job.worker_count, run_callbacks)


def _select_dtype(block: Block, input_dtype: DType, dtype_name: str | None) -> DType:
    dtype = get_dtype(dtype_name) if dtype_name else block.get_output_dtype(input_dtype)
    is_int8_block = block.requantization is not None
    if is_int8_block != (dtype == np.int8):
        block_type = "an int8 block" if is_int8_block else "a float block"
        raise DenseNetError(f"contains {block_type}, which --dtype {dtype} cannot run.")
    return dtype


@contextmanager
def open_block_run(
    input_path: PathLike,
    kernel_path: PathLike | None,
    *,
    key: str | None = None,
    layout: Layout = "nhwc",
    layer_count: int | None = None,
    dtype_name: str | None = None,
    collect_statistics: bool = False,
) -> Iterator[BlockRun]:
    """Open an input and the first `layer_count` layers of its block, or by default all."""
    with open_input_and_block(input_path, kernel_path, key, layout) as (batch, full_block):
        block = full_block
        with add_error_context(get_display_name(kernel_path or input_path)):
            if layer_count is not None:
                if layer_count > full_block.shape.layer_count:
                    raise DenseNetError(
                        f"contains {full_block.shape.layer_count} layers, but --layers is "
                        f"{layer_count}."
                    )
                block = full_block.take_layers(layer_count)
            dtype = _select_dtype(block, batch.dtype, dtype_name)
        with add_error_context(batch.array.path):
            image_size = (batch.shape[1], batch.shape[2])
            check_sample_size(image_size, block.shape.out_channels, dtype.itemsize)
        group_count = block.shape.layer_count + 1
        statistics = Statistics.create_empty(group_count) if collect_statistics else None
        yield BlockRun(batch, block.astype(dtype), dtype, statistics, full_block.shape.out_channels)

"""`densenet compare`: compare an output file with the expected output, or with a block's input."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from densenet_cli.common.arrays import get_result_dtype
from densenet_cli.common.progress import ProgressCallback
from densenet_cli.data.block_files.features import FeatureBatch, reorder_to_layout
from densenet_cli.data.block_files.outputs import (
    BlockOptions,
    load_optional_block,
    open_block_output,
    resolve_output_block,
)
from densenet_cli.errors import DenseNetError
from densenet_cli.io.streams import PathLike, check_single_stdin
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import Block
from densenet_cli.verification.actual import OutputSelection, OutputSpec, open_actual
from densenet_cli.verification.comparison.criteria import (
    LayerwiseCriterion,
    create_criterion,
    select_precision,
)
from densenet_cli.verification.comparison.options import ComparisonOptions
from densenet_cli.verification.comparison.precision import INT8, get_precision, select_coarsest
from densenet_cli.verification.driver import ChunkPair, Comparison, compare_arrays
from densenet_cli.verification.golden.directory import (
    EXPECTED_FILE,
    KERNELS_FILE,
    open_golden_directory,
)
from densenet_cli.verification.result import ComparisonResult


def _create_output_spec(
    expected: FeatureBatch,
    block_options: BlockOptions,
    block: Block | None,
    selection: OutputSelection,
) -> OutputSpec:
    """Return what the actual file should hold. `expected` may be the block's input."""
    block_shape: BlockShape | None
    channel_count = expected.shape[3]
    if block and channel_count == block.shape.c0:
        block_shape = block.shape
        channel_count = block_shape.out_channels
        if selection.layer_index:
            raise DenseNetError(
                f"--layer {selection.layer_index} requires the outputs of the layers before it, "
                "but EXPECTED is the block's input.",
                "Pass the expected output or a golden directory.",
            )
    else:
        block_shape = resolve_output_block(expected, block_options, block)[0]
    if channels := selection.get_channels(block_shape):
        channel_count = channels.stop - channels.start
    layout = selection.layout or block_options.layout
    nhwc_shape = (*expected.shape[:3], channel_count)
    if (nhwc_shape, layout) == (expected.shape, block_options.layout):
        return OutputSpec(expected.array.shape, expected.dtype, layout, block_shape)
    return OutputSpec(reorder_to_layout(nhwc_shape, layout), expected.dtype, layout, block_shape)


def _read_chunks(
    actual: FeatureBatch, expected: FeatureBatch, channel_count: int, chunk_size: int
) -> Iterator[ChunkPair]:
    """Yield the first `channel_count` channels. Leading ones that `actual` lacks are copied."""
    missing_count = channel_count - actual.shape[3]
    chunks = zip(actual.iter_chunks(chunk_size), expected.iter_chunks(chunk_size), strict=True)
    for actual_chunk, expected_chunk in chunks:
        if missing_count:
            dtype = get_result_dtype(actual.dtype, expected.dtype)
            parts = expected_chunk[..., :missing_count], actual_chunk
            actual_chunk = np.concatenate([part.astype(dtype) for part in parts], axis=3)
        yield actual_chunk, expected_chunk[..., :channel_count]


def _validate_expected(
    comparison: Comparison, expected: FeatureBatch, block: Block, kernel_path: str | None
) -> None:
    """Raise unless the kernels produce the expected samples that differ most from the actual."""
    criterion, statistics = comparison.result.criterion, comparison.result.statistics
    if statistics is None or not isinstance(criterion, LayerwiseCriterion):
        return
    suspects = []
    if statistics.mismatches:
        suspects.append(comparison.samples.select_samples(min(statistics.mismatches)).expected[:1])
    if comparison.most_drifted_expected is not None:
        suspects.append(comparison.most_drifted_expected)
    precision = criterion.precision
    if precision != INT8:
        precision = select_coarsest(precision, get_precision(expected.dtype))
    for sample in suspects:
        result = compare_arrays(
            sample,
            sample[..., : block.shape.c0],
            replace(criterion, precision=precision),
            block=block,
            explain=False,
        )
        assert result.statistics is not None
        group_index, mismatch = next(iter(result.statistics.mismatches.items()), (0, None))
        if mismatch is None or mismatch.is_overflow:
            continue
        hint = "Check that the files belong together, and that the order is ACTUAL EXPECTED."
        if finest := result.statistics.finest_precision:
            hint = f"It is correct in {finest.name}: add --precision {finest.name}."
        raise DenseNetError(
            f"was not produced by the kernels in {kernel_path}: its layer {group_index - 1} "
            f"differs from what they give in {precision.name}.",
            hint,
            expected.array.path,
        )


def compare_files(
    actual_path: PathLike,
    expected_path: str,
    block_options: BlockOptions,
    selection: OutputSelection,
    options: ComparisonOptions,
    thread_count: int | None,
    progress: ProgressCallback,
) -> ComparisonResult:
    """Compare two files. `expected_path` may be a golden directory or, with kernels, the input."""
    if directory := open_golden_directory(expected_path):
        kernel_path = block_options.kernels or directory.get_file_path(KERNELS_FILE)
        block_options = block_options._replace(kernels=kernel_path, layout=directory.layout)
        expected_path = directory.get_file_path(EXPECTED_FILE)
    check_single_stdin(actual_path, expected_path, block_options.kernels)
    with open_block_output(expected_path, block_options.key, block_options.layout) as expected:
        block = load_optional_block(expected, block_options)
        spec = _create_output_spec(expected, block_options, block, selection)
        block_shape = spec.block_shape
        if block_shape and (channels := selection.get_channels(block_shape)):
            layer_count = (channels.stop - block_shape.c0) // block_shape.k
            block_shape = replace(block_shape, layer_count=layer_count)
        with open_actual(actual_path, block_options.key, spec) as actual:
            precision = select_precision(options, block, actual.dtype, expected.dtype)
            if block and block_shape:
                block = block.take_layers(block_shape.layer_count)
            criterion = create_criterion(options, precision, block)
            shapes = actual.array.shape, spec.shape
            if not spec.accepts_shape(actual.array.shape):
                return ComparisonResult(shapes, criterion, shape_hint=spec.explain_shape(shapes[0]))
            channel_count = block_shape.out_channels if block_shape else actual.shape[3]
            comparison = Comparison(
                (*actual.shape[:3], channel_count),
                criterion,
                block=block,
                block_shape=block_shape,
                thread_count=thread_count,
                progress=progress,
            )
            comparison.add_chunks(
                _read_chunks(actual, expected, channel_count, comparison.chunk_size)
            )
        if block and expected.shape[3] > block.shape.c0:
            _validate_expected(comparison, expected, block, block_options.kernels)
    comparison.explain_mismatches()
    return replace(
        comparison.result,
        shapes=shapes,
        layout=actual.layout,
        kernel_layout=block_options.layout,
        selected_layer=selection.layer_index,
    )

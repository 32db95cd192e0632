"""Compare the dumped outputs of a network's stages, each computed from the dump before it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from densenet_cli.api.dense_block import DenseBlock
from densenet_cli.checkpoints.loading import read_model
from densenet_cli.common.arrays import Array
from densenet_cli.common.progress import ProgressCallback
from densenet_cli.common.shapes import Layout
from densenet_cli.data.block_files.features import FeatureBatch
from densenet_cli.data.block_files.outputs import open_block_output
from densenet_cli.errors import DenseNetError, format_list
from densenet_cli.io.npy import LazyArray, describe_arrays, open_arrays
from densenet_cli.io.streams import get_display_name
from densenet_cli.model.block_weights import Block, build_plain_block
from densenet_cli.model.lowering import (
    BlockOperation,
    Operation,
    TransitionOperation,
    lower_network,
)
from densenet_cli.model.network_weights import Network
from densenet_cli.reference.network import compute_operation, compute_pooled_features
from densenet_cli.verification.comparison.bounds import ErrorModel
from densenet_cli.verification.comparison.criteria import create_criterion, select_precision
from densenet_cli.verification.comparison.options import ComparisonOptions
from densenet_cli.verification.comparison.precision import Precision
from densenet_cli.verification.driver import compare_arrays
from densenet_cli.verification.golden.directory import (
    INPUT_FILE,
    MODEL_FILE,
    STAGES_FILE,
    GoldenDirectory,
)
from densenet_cli.verification.result import ComparisonResult

# If the stage before was not dumped, its rounding errors are unknown, so the end-to-end tolerance
# grows by this factor.
DRIFT_TOLERANCE_FACTOR = 8


class StageResult(NamedTuple):
    operation: Operation
    result: ComparisonResult


def _load_batch(batch: FeatureBatch) -> Array:
    return np.concatenate(list(batch.iter_chunks(batch.shape[0])))


def _resolve_layout(dump: LazyArray, golden: FeatureBatch, layout: Layout | None) -> FeatureBatch:
    """Without `layout`, choose by shape: a runtime may use NCHW inside and NHWC outside."""
    layouts: list[Layout] = [layout] if layout else [golden.layout, "nhwc", "nchw"]
    batches = [FeatureBatch(dump, candidate) for candidate in layouts]
    return next((batch for batch in batches if batch.shape == golden.shape), batches[0])


def _validate_keys(dumps: Mapping[str, LazyArray], stage_names: list[str], path: str) -> None:
    """Raise for an unknown key, because a misspelled stage would otherwise go unchecked."""
    unknown = {key: dump for key, dump in dumps.items() if key not in (*stage_names, "input")}
    if unknown or not dumps.keys() & stage_names:
        raise DenseNetError(
            f"holds {describe_arrays(unknown or dumps)}, which is not the output of a stage.",
            f"Save an .npz file with any of the keys {format_list(stage_names, len(stage_names))}.",
            get_display_name(path),
        )


@dataclass
class _StageComparer:
    network: Network
    options: ComparisonOptions
    thread_count: int | None
    progress: ProgressCallback

    def compute_output(self, operation: Operation, x: Array) -> Array:
        if isinstance(operation, BlockOperation):
            block = DenseBlock(self.network.get_block(operation.index), threads=self.thread_count)
            return block(x.astype(np.float64))
        return compute_operation(self.network, operation, x)

    def compare_output(
        self, actual: Array, expected: Array, precision: Precision, block: Block | None = None
    ) -> ComparisonResult:
        """Compare end to end or, with `block` and its input as `expected`, layer by layer."""
        options = self.options._replace(isolate=block is not None)
        return compare_arrays(
            actual,
            expected,
            create_criterion(options, precision, block),
            block=block,
            explain=block is not None,
            thread_count=self.thread_count,
            progress=self.progress,
        )

    def compare_isolated(
        self,
        operation: Operation,
        actual: Array,
        x: Array,
        precision: Precision,
        *,
        is_dumped: bool,
    ) -> ComparisonResult:
        """Compare `actual` with the stage's output for `x`, which `is_dumped` or is computed."""
        input_precision = precision if is_dumped else _allow_drift(precision)
        if not isinstance(operation, BlockOperation):
            result = self.compare_output(actual, self.compute_output(operation, x), input_precision)
            if isinstance(operation, TransitionOperation) and not result.match:
                self._explain_transition(operation, result, actual, x)
            return result
        block = self.network.get_block(operation.index)
        if not is_dumped:
            result = self.compare_output(actual[..., : block.shape.c0], x, input_precision)
            if not result.match:
                return result
            x = actual[..., : block.shape.c0]
        return self.compare_output(actual, x, precision, block)

    @np.errstate(all="ignore")
    def _explain_transition(
        self, operation: TransitionOperation, result: ComparisonResult, actual: Array, x: Array
    ) -> None:
        """Search for wrong weights. After its pooling, a transition is a plain 1×1 layer."""
        from densenet_cli.verification.diagnosis.search import diagnose_layer  # Slow to import.

        assert result.statistics is not None
        ratios = np.array(result.statistics.sample_ratios)
        indices = np.unique([ratios.argmax(), ratios.argmin()])
        indices = indices[np.argsort(-ratios[indices])]
        features = compute_pooled_features(self.network, operation, x[indices])
        block = build_plain_block([self.network.convs[operation.position].kernel])
        cause = diagnose_layer(
            ErrorModel(block),
            0,
            np.concatenate([features, actual[indices].astype(np.float64)], axis=3),
            result.criterion.precision,
            is_failing=ratios[indices] > 1,
            thread_count=self.thread_count,
        )
        if cause and cause.code == "wrong_weights":
            result.causes[min(result.statistics.mismatches)] = cause


def _allow_drift(precision: Precision) -> Precision:
    tolerance = DRIFT_TOLERANCE_FACTOR * precision.end_to_end_tolerance
    return precision._replace(end_to_end_tolerance=tolerance)


def compare_dumps(
    path: str,
    directory: GoldenDirectory,
    layout: Layout | None,
    options: ComparisonOptions,
    thread_count: int | None,
    progress: ProgressCallback,
) -> Iterator[StageResult]:
    """Yield a result for each stage in the .npz file at `path`, up to one of a wrong shape."""
    should_isolate = options.should_isolate(has_kernels=True)
    network = read_model(directory.get_file_path(MODEL_FILE)).network
    comparer = _StageComparer(network, options, thread_count, progress)
    with open_block_output(directory.get_file_path(INPUT_FILE), None, directory.layout) as batch:
        x = _load_batch(batch)
    operations = lower_network(network.shape, (x.shape[1], x.shape[2])).operations
    with open_arrays(path) as dumps, open_arrays(directory.get_file_path(STAGES_FILE)) as golden:
        _validate_keys(dumps, list(golden), path)
        while operations[-1].name not in dumps:
            operations.pop()
        is_dumped = True
        for operation in operations:
            if operation.name not in dumps:
                if should_isolate:
                    x = comparer.compute_output(operation, x)
                is_dumped = False
                continue
            expected = FeatureBatch(golden[operation.name], directory.layout)
            dump = _resolve_layout(dumps[operation.name], expected, layout)
            shapes = dump.array.shape, expected.array.shape
            precision = select_precision(options, None, dump.dtype, expected.dtype)
            if dump.shape != expected.shape:
                criterion = create_criterion(options._replace(isolate=False), precision, None)
                yield StageResult(operation, ComparisonResult(shapes, criterion))
                return
            actual = _load_batch(dump)
            if should_isolate:
                result = comparer.compare_isolated(
                    operation, actual, x, precision, is_dumped=is_dumped
                )
            else:
                result = comparer.compare_output(
                    actual, _load_batch(expected), _allow_drift(precision)
                )
            yield StageResult(operation, replace(result, shapes=shapes, layout=dump.layout))
            x = actual
            is_dumped = True

"""Write a block's golden files: its input, its kernels and its exact output, in each format."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from densenet_cli.backends.selection import create_backend
from densenet_cli.common.arrays import Array
from densenet_cli.common.progress import ProgressCallback
from densenet_cli.common.shapes import Layout
from densenet_cli.data.block_files.features import FeatureBatch, transpose_to_layout
from densenet_cli.data.block_files.kernels import serialize_block, transpose_kernel_to_layout
from densenet_cli.data.block_files.named_arrays import (
    REQUANTIZATION_SUFFIXES,
    serialize_named_arrays,
)
from densenet_cli.inference.run import BlockRun
from densenet_cli.io.npy import LazyArray, Shape, list_arrays, wrap_array, write_npz
from densenet_cli.io.raw import write_hex, write_raw
from densenet_cli.io.streams import PathLike
from densenet_cli.model.block_weights import Block
from densenet_cli.verification.golden.directory import EXPECTED_FILE, INPUT_FILE, KERNELS_FILE
from densenet_cli.verification.golden.header import write_header
from densenet_cli.verification.golden.manifest import (
    MANIFEST_FILE,
    ArrayGroups,
    serialize_manifest,
)
from densenet_cli.verification.golden.transaction import StagedDirectory, open_transaction
from densenet_cli.verification.vectors.coverage import WeightCoverage

HEADER_FILE = "golden.h"
# The file extension and the writer of each headerless format.
_HEADERLESS_FORMATS = {"raw": ("bin", write_raw), "hex": ("hex", write_hex)}


class GoldenOptions(NamedTuple):
    """`formats` may contain "raw", "c" and "hex". NumPy's files are always written.

    `force` permits replacing files that densenet did not write.
    """

    output_directory: PathLike
    formats: Sequence[str]
    layout: Layout
    force: bool
    thread_count: int | None
    progress: ProgressCallback


class BlockSummary(NamedTuple):
    """`coverage` is the fraction of the block's weights that affect a sum."""

    run: BlockRun
    coverage: float


class GoldenResult(NamedTuple):
    """What was written. `block_summaries` is keyed by subdirectory, or by "" for a single block.

    `file_sizes` describes the output directory itself. `leftover_paths` are the remains of an
    earlier output that could not safely be removed.
    """

    output_directory: PathLike
    block_summaries: Mapping[str, BlockSummary]
    file_sizes: Mapping[str, int]
    leftover_paths: Sequence[str]

    @property
    def is_network(self) -> bool:
        return "" not in self.block_summaries


def stage_formats_and_manifest(
    directory: StagedDirectory,
    groups: ArrayGroups,
    macros: Mapping[str, float],
    description: Mapping[str, object],
    options: GoldenOptions,
) -> None:
    """Complete `directory`, whose NumPy files are staged, with `options.formats` and a manifest."""
    for format_name, (extension, write) in _HEADERLESS_FORMATS.items():
        if format_name in options.formats:
            for group_name, arrays in groups.items():
                directory.write_file(f"{group_name}.{extension}", partial(write, arrays=arrays))
    if "c" in options.formats:
        macros = {**macros, "nchw": int(options.layout == "nchw")}
        dtype = groups["input"][0].dtype
        directory.write_file(HEADER_FILE, lambda file: write_header(file, groups, macros, dtype))
    manifest = serialize_manifest(options.layout, description, groups, directory.entries)
    directory.write_file(MANIFEST_FILE, lambda file: file.write(manifest))


def _group_weights(block: Block, layout: Layout) -> ArrayGroups:
    """Return the group "kernels", with any BN arrays, and for int8 the group "requant"."""
    groups: dict[str, list[LazyArray]] = {}
    for key, array in serialize_named_arrays(block).items():
        if array.ndim == 0:
            continue
        if array.ndim == 4:
            array = transpose_kernel_to_layout(array, layout)
        group_name = "requant" if key.endswith(REQUANTIZATION_SUFFIXES) else "kernels"
        groups.setdefault(group_name, []).append(wrap_array("", key, array))
    return groups


def _serialize_dimensions(input_shape: Shape, block: Block) -> dict[str, float]:
    """Return the manifest's `block` field, which also provides the header's macros."""
    shape = block.shape
    dimensions: dict[str, float] = {
        "n": input_shape[0],
        "h": input_shape[1],
        "w": input_shape[2],
        "c0": shape.c0,
        "k": shape.k,
        "layers": shape.layer_count,
        "c_out": shape.out_channels,
        "kh": shape.kernel_size[0],
        "kw": shape.kernel_size[1],
        "bn": int(shape.has_batch_norm),
        "bottleneck": shape.bottleneck_channels,
    }
    if shape.has_batch_norm:
        dimensions["eps"] = block.eps
    return dimensions


def _iter_npy_values(path: Path, value_count: int) -> Iterator[Array]:
    with open(path, "rb") as file:
        yield from list_arrays(file, str(path))["array"].iter_values(value_count)


def stage_block(
    directory: StagedDirectory, nhwc_input: LazyArray, block: Block, options: GoldenOptions
) -> tuple[BlockSummary, FeatureBatch]:
    """Stage all files of `block`. The returned output is readable until the transaction commits."""
    x = transpose_to_layout(nhwc_input, options.layout)
    kernels = [
        wrap_array("", key, array) for key, array in serialize_block(block, options.layout).items()
    ]
    directory.write_file(INPUT_FILE, lambda file: write_npz(file, [x]))
    directory.write_file(KERNELS_FILE, lambda file: write_npz(file, kernels))

    run = BlockRun(FeatureBatch(x, options.layout), block, x.dtype)
    backend = create_backend(thread_count=options.thread_count)
    coverage = WeightCoverage(block)
    expected_path = directory.write_file(
        EXPECTED_FILE,
        lambda file: run.stream_output(
            backend, "exact", file, [coverage.consume_output], options.progress
        ),
    )
    expected = replace(
        x,
        key="expected",
        shape=run.output_shape,
        iter_values=partial(_iter_npy_values, expected_path),
    )

    groups = {"input": [x], **_group_weights(block, options.layout), "expected": [expected]}
    dimensions = _serialize_dimensions(nhwc_input.shape, block)
    stage_formats_and_manifest(directory, groups, dimensions, {"block": dimensions}, options)
    return BlockSummary(run, coverage.fraction), FeatureBatch(expected, options.layout)


def write_golden_block(nhwc_input: LazyArray, block: Block, options: GoldenOptions) -> GoldenResult:
    """Write the golden directory of `block` on `nhwc_input`."""
    with open_transaction(options.output_directory, force=options.force) as transaction:
        summary, _ = stage_block(transaction.root, nhwc_input, block, options)
        leftover_paths = transaction.commit()
    file_sizes = transaction.root.file_sizes
    return GoldenResult(options.output_directory, {"": summary}, file_sizes, leftover_paths)

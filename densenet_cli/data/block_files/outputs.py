"""Open a block's output, and determine which channels belong to which layer."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import NamedTuple

from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import Layout
from densenet_cli.data.block_files.features import FeatureBatch, select_feature_array, to_nhwc_shape
from densenet_cli.data.block_files.pairs import load_block, read_with_layout_hint
from densenet_cli.errors import DenseNetError, add_error_context
from densenet_cli.io.npy import LazyArray, open_arrays
from densenet_cli.io.streams import PathLike, get_display_name
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import Block


class BlockOptions(NamedTuple):
    """The user's description of an output's block: a kernel file, or `c0` with `k`, or neither."""

    kernels: str | None
    c0: int | None
    k: int | None
    layout: Layout
    key: str | None


def load_optional_block(features: FeatureBatch, options: BlockOptions) -> Block | None:
    """Validate `options`, and load the kernel file if they name one."""
    if (options.c0 is None) != (options.k is None):
        present, absent = ("--k", "--c0") if options.c0 is None else ("--c0", "--k")
        raise DenseNetError(
            f"{present} is given without {absent}.",
            "Describe the block by --kernels, or by --c0 with --k.",
        )
    if not options.kernels:
        return None
    if options.c0 is not None:
        raise DenseNetError(
            f"--c0 and --k are given, but {options.kernels} already defines the block.",
            "Describe the block by --kernels, or by --c0 with --k.",
        )
    return load_block(options.kernels, features.layout, features.shape)


def resolve_output_block(
    output: FeatureBatch, options: BlockOptions, block: Block | None
) -> tuple[BlockShape | None, Block | None]:
    """Return the shape and the weights of the layers in `output`, as far as they are known.

    `output` may contain only the first layers of `block`.
    """
    c0 = block.shape.c0 if block else options.c0
    k = block.shape.k if block else options.k
    if c0 is None or k is None:
        return None, None

    def count_layers(layout: Layout) -> int:
        channel_count = to_nhwc_shape(output.array.shape, layout)[3]
        layer_count, remainder = divmod(channel_count - c0, k)
        if remainder or layer_count < 0 or (block and layer_count > block.shape.layer_count):
            limit = f" for L up to {block.shape.layer_count}" if block else ""
            raise DenseNetError(
                f"has {channel_count} channels, which is not {c0} + L × {k}{limit}.",
                "Check that this block produced the file.",
                output.array.path,
            )
        return layer_count

    layer_count = read_with_layout_hint(count_layers, output.layout)
    if block is None:
        return BlockShape(c0, k, layer_count), None
    truncated_block = block.take_layers(layer_count)
    return truncated_block.shape, truncated_block


def select_output_array(arrays: Mapping[str, LazyArray], key: str | None) -> LazyArray:
    """Return the array to compare, of any rank. `key` applies only if there are several."""
    return select_feature_array(arrays, key if len(arrays) > 1 else None, any_rank=True)


@contextmanager
def open_block_output(path: PathLike, key: str | None, layout: Layout) -> Iterator[FeatureBatch]:
    with open_arrays(path) as arrays:
        with add_error_context(get_display_name(path)):
            batch = FeatureBatch(select_output_array(arrays, key), layout)
        yield batch


def read_output_sample(
    path: PathLike, sample_index: int, options: BlockOptions
) -> tuple[Array, BlockShape]:
    """Return one (H, W, C) sample of the block output in `path`, and the block's shape."""
    with open_block_output(path, options.key, options.layout) as output:
        shape, _ = resolve_output_block(output, options, load_optional_block(output, options))
        if shape is None:
            raise DenseNetError(
                "its layer boundaries are unknown.", "Add --kernels, or --c0 with --k.", path
            )
        for chunk in islice(output.iter_chunks(1), sample_index, None):
            return chunk[0], shape
        raise DenseNetError(
            f"contains {output.shape[0]} samples, counted from 0, but --sample is {sample_index}.",
            subject=path,
        )

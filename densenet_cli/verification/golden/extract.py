"""Write golden files for one block of a trained network, or for all of its stages."""

import math
from collections.abc import Sequence

import numpy as np

from densenet_cli.api.dense_block import DenseBlock
from densenet_cli.api.model import Model
from densenet_cli.backends.convolution import limit_blas_threads
from densenet_cli.checkpoints.serialization import serialize_model
from densenet_cli.common.arrays import Array, DType, cast_array, get_dtype
from densenet_cli.data.block_files.features import to_nhwc_shape, transpose_to_layout
from densenet_cli.data.block_files.named_arrays import serialize_named_arrays
from densenet_cli.errors import DenseNetError
from densenet_cli.inference.predict import load_first_image
from densenet_cli.io.npy import LazyArray, wrap_array, write_npz
from densenet_cli.model.block_weights import Block
from densenet_cli.model.lowering import (
    BlockOperation,
    ClassifierOperation,
    Operation,
    lower_network,
)
from densenet_cli.model.network_weights import Network
from densenet_cli.reference.network import compute_operation
from densenet_cli.verification.comparison.precision import get_precision
from densenet_cli.verification.golden.directory import INPUT_FILE, MODEL_FILE, STAGES_FILE
from densenet_cli.verification.golden.generate import (
    GoldenOptions,
    GoldenResult,
    stage_block,
    stage_formats_and_manifest,
    write_golden_block,
)
from densenet_cli.verification.golden.transaction import open_transaction
from densenet_cli.verification.vectors.floats import generate_input_values

_NOISE_SEED = 0


def load_network_input(model: Model, image_paths: Sequence[str], *, is_normalized: bool) -> Array:
    """Return the normalized NHWC batch of `image_paths`, or one image of noise if it is empty."""
    preprocessor = model.preprocessor
    if image_paths:
        images = [load_first_image(model, path, is_normalized) for path in image_paths]
        x = np.stack([preprocessor.normalize_pixels(image) for image in images])
    else:
        shape = (1, *preprocessor.image_size, preprocessor.channel_count)
        size = math.prod(shape)
        (noise,) = generate_input_values(_NOISE_SEED, size, np.dtype(np.float32), None, size)
        x = noise.reshape(shape)
    return x.astype(model.network.get_block(0).get_output_dtype(x.dtype))


def _list_operations(network: Network, x: Array) -> list[Operation]:
    """Return the operations on `x`, without the head if the network has no classifier."""
    operations = lower_network(network.shape, (x.shape[1], x.shape[2])).operations
    return [operation for operation in operations if operation.out_channels]


def _cast_block(block: Block, dtype: DType) -> Block:
    """Round `block` to `dtype`, unless a finite weight would overflow."""
    max_value = get_precision(dtype).max_value
    for key, array in serialize_named_arrays(block).items():
        magnitude = float(np.abs(array[np.isfinite(array)]).max(initial=0))
        if magnitude > max_value:
            raise DenseNetError(
                f"{key} has a magnitude of {magnitude:.4g}, but {dtype} ends at {max_value:.5g}.",
                "Use a wider --dtype.",
            )
    return block.astype(dtype)


@limit_blas_threads()
def extract_block(
    model: Model, block_number: int, x: Array, dtype_name: str | None, options: GoldenOptions
) -> GoldenResult:
    """Write block `block_number`, counted from 1, with the input that it receives from `x`."""
    network = model.network
    block_count = len(network.shape.blocks)
    if not 1 <= block_number <= block_count:
        raise DenseNetError(
            f"--block is {block_number}, but the model has blocks 1 to {block_count}."
        )
    dtype = get_dtype(dtype_name) if dtype_name else x.dtype
    block = _cast_block(network.get_block(block_number - 1), dtype)
    for operation in _list_operations(network, x):
        if not isinstance(operation, BlockOperation):
            x = compute_operation(network, operation, x).astype(x.dtype)
        elif operation.index + 1 < block_number:
            x = DenseBlock(network.get_block(operation.index), threads=options.thread_count)(x)
        else:
            break
    return write_golden_block(wrap_array("", "input", cast_array(x, dtype)), block, options)


@limit_blas_threads()
def extract_network(
    model: Model, x: Array, dtype_name: str | None, options: GoldenOptions
) -> GoldenResult:
    """Write every stage's output for `x`. Each stage reads the previous one's rounded output."""
    network = model.network
    dtype = get_dtype(dtype_name) if dtype_name else x.dtype
    x = cast_array(x, dtype)
    network_input = transpose_to_layout(wrap_array("", "input", x), options.layout)
    stage_outputs: list[LazyArray] = []
    block_summaries = {}
    with open_transaction(options.output_directory, force=options.force) as transaction:
        root = transaction.root
        root.write_file(INPUT_FILE, lambda file: write_npz(file, [network_input]))
        for operation in _list_operations(network, x):
            if isinstance(operation, BlockOperation):
                block = _cast_block(network.get_block(operation.index), dtype)
                directory = transaction.add_subdirectory(operation.name)
                summary, output = stage_block(directory, wrap_array("", "input", x), block, options)
                block_summaries[operation.name] = summary
                x = np.concatenate(list(output.iter_chunks(len(x))))
            else:
                x = cast_array(compute_operation(network, operation, x), dtype)
            if isinstance(operation, ClassifierOperation):
                stage_outputs.append(wrap_array("", operation.name, x[:, 0, 0]))
            else:
                features = wrap_array("", operation.name, x)
                stage_outputs.append(transpose_to_layout(features, options.layout))
        root.write_file(STAGES_FILE, lambda file: write_npz(file, stage_outputs))
        model_data = serialize_model(network, model.preprocessing)
        root.write_file(MODEL_FILE, lambda file: file.write(model_data))

        arrays = [network_input, *stage_outputs]
        macros = {
            f"{array.key}_{axis}": length
            for array in arrays
            for axis, length in zip("nhwc", to_nhwc_shape(array.shape, options.layout), strict=True)
        }
        groups = {array.key: [array] for array in arrays}
        description = {"stages": [array.key for array in stage_outputs]}
        stage_formats_and_manifest(root, groups, macros, description, options)
        leftover_paths = transaction.commit()
    return GoldenResult(options.output_directory, block_summaries, root.file_sizes, leftover_paths)

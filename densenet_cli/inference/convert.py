"""Convert a model or a block to another file format."""

from pathlib import Path
from typing import Any

from densenet_cli.api.model import Model, load_model
from densenet_cli.checkpoints.onnx_export import export_block, export_network
from densenet_cli.checkpoints.serialization import write_model
from densenet_cli.common.shapes import Layout
from densenet_cli.data.block_files.pairs import load_block
from densenet_cli.errors import DenseNetError, add_error_context
from densenet_cli.io.npy import is_array_file
from densenet_cli.io.streams import (
    PathLike,
    check_output_is_not_input,
    check_suffix,
    open_input_file,
)
from densenet_cli.model.block_weights import Block


def load_weights(source: PathLike, layout: Layout, **model_options: Any) -> Block | Model:
    """Load a kernel file as a block, or anything else by `load_model` with `model_options`."""
    if Path(source).is_file():
        with open_input_file(source) as file, add_error_context(source):
            if is_array_file(file):
                return load_block(source, layout)
    return load_model(source, **model_options)


def convert_weights(
    source: PathLike, output: PathLike, layout: Layout, **model_options: Any
) -> Block | Model:
    """Write `source` in the format that `output`'s suffix names, and return what was written."""
    suffix = check_suffix(output, (".safetensors", ".onnx"))
    weights = load_weights(source, layout, **model_options)
    if isinstance(weights, Block):
        check_output_is_not_input(output, [source])
        if suffix != ".onnx":
            raise DenseNetError(
                f"is a kernel file, which converts to .onnx only, not to {suffix}.", subject=source
            )
        export_block(output, weights, layout)
        return weights
    check_output_is_not_input(output, weights.source_files)
    weights.check_classifier()
    if suffix == ".onnx":
        export_network(output, weights.network, weights.preprocessing, layout)
    else:
        write_model(output, weights.network, weights.preprocessing, weights.training_record)
    return weights

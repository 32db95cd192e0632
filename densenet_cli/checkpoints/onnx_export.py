"""Export a block or a network as an ONNX graph whose batch size, height and width are dynamic."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from densenet_cli import __version__
from densenet_cli.checkpoints.serialization import METADATA_KEY, build_model_metadata
from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import Layout, get_same_padding
from densenet_cli.common.ufuncs import flush_subnormals
from densenet_cli.data.block_files.features import reorder_to_layout
from densenet_cli.data.preprocessing import Preprocessing
from densenet_cli.errors import DenseNetError, import_optional_module
from densenet_cli.io.streams import PathLike, open_output_file
from densenet_cli.model.block_weights import BatchNorm, Block
from densenet_cli.model.lowering import (
    LOGITS,
    BlockOperation,
    ClassifierOperation,
    Operation,
    StemOperation,
    TransitionOperation,
    lower_network,
)
from densenet_cli.model.network_weights import Network

OPSET_VERSION = 17
IR_VERSION = 8
# A protocol buffer holds less than 2 GiB.
MAX_ONNX_WEIGHTS = 500_000_000
_INPUT_NAME = "input"

_Dimensions = list[str | int]


class _GraphBuilder:
    """Appends nodes to a graph. Each `add_*` method returns the name of its output.

    Values are float32, because ONNX Runtime has no float64 convolution. They are NCHW between the
    input and the output, which have `layout`.
    """

    def __init__(self, parameter_count: int, eps: float, layout: Layout) -> None:
        if parameter_count > MAX_ONNX_WEIGHTS:
            raise DenseNetError(
                f"{parameter_count:,} weights exceed ONNX's limit of {MAX_ONNX_WEIGHTS:,}."
            )
        self._onnx = import_optional_module("onnx", "onnx")
        self._eps = eps
        self._layout = layout
        self._model = self._onnx.helper.make_model(
            self._onnx.GraphProto(name="densenet"),
            opset_imports=[self._onnx.helper.make_opsetid("", OPSET_VERSION)],
            ir_version=IR_VERSION,
            producer_name="densenet",
            producer_version=__version__,
        )

    def _add_initializer(self, values: Array) -> str:
        initializers = self._model.graph.initializer
        name = f"weights{len(initializers)}"
        array = flush_subnormals(np.array(values, np.float32, order="C"))
        initializers.append(self._onnx.numpy_helper.from_array(array, name))
        return name

    def add_node(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        """Append a node. Each of `inputs` is a value's name or a constant."""
        nodes = self._model.graph.node
        input_names = [
            value if isinstance(value, str) else self._add_initializer(value) for value in inputs
        ]
        output_name = f"{operator.lower()}{len(nodes)}"
        nodes.append(
            self._onnx.helper.make_node(operator, input_names, [output_name], **attributes)
        )
        return output_name

    def rename_last_output(self, name: str) -> str:
        self._model.graph.node[-1].output[0] = name
        return name

    def add_input(self) -> str:
        if self._layout == "nchw":
            return _INPUT_NAME
        return self.add_node("Transpose", _INPUT_NAME, perm=[0, 3, 1, 2])

    def add_conv(self, x: str, kernel: Array, stride: int = 1) -> str:
        kernel_size = kernel.shape[:2]
        (top, bottom), (left, right) = map(get_same_padding, kernel_size)
        return self.add_node(
            "Conv",
            x,
            kernel.transpose(3, 2, 0, 1),
            kernel_shape=kernel_size,
            pads=[top, left, bottom, right],
            strides=[stride, stride],
        )

    def add_norm_relu(self, x: str, norm: BatchNorm | None) -> str:
        if norm is not None:
            x = self.add_node("BatchNormalization", x, *norm, epsilon=self._eps)
        return self.add_node("Relu", x)

    def add_block(self, x: str, block: Block) -> str:
        for layer in block.layers:
            new_features = x
            for conv in layer:
                activations = self.add_norm_relu(new_features, conv.norm)
                new_features = self.add_conv(activations, conv.kernel)
            x = self.add_node("Concat", x, new_features, axis=1)
        return x

    def add_operation(self, x: str, operation: Operation, network: Network) -> str:
        match operation:
            case StemOperation():
                x = self.add_conv(x, network.stem.kernel, operation.stride)
                if operation.has_norm:
                    x = self.add_norm_relu(x, network.stem.norm)
                if operation.has_max_pool:
                    self.add_node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
            case BlockOperation():
                self.add_block(x, network.get_block(operation.index))
            case TransitionOperation():
                conv = network.convs[operation.position]
                x = self.add_conv(self.add_norm_relu(x, conv.norm), conv.kernel)
                self.add_node("AveragePool", x, kernel_shape=[2, 2], strides=[2, 2])
            case ClassifierOperation():
                x = self.add_node("GlobalAveragePool", self.add_norm_relu(x, network.head.norm))
                x = self.add_node("Flatten", x)
                self.add_node("Gemm", x, network.head.kernel[0, 0], network.bias)
        return self.rename_last_output(operation.name)

    def get_feature_dimensions(self, channel_count: int) -> _Dimensions:
        nhwc: _Dimensions = ["batch", "height", "width", channel_count]
        return [nhwc[axis] for axis in reorder_to_layout((0, 1, 2, 3), self._layout)]

    def write_model(
        self,
        path: PathLike,
        in_channels: int,
        output_name: str,
        output_dimensions: _Dimensions,
        metadata: Mapping[str, str],
    ) -> None:
        """Declare the graph's input and its output, which is the last node's, and write it."""
        helper = self._onnx.helper
        graph = self._model.graph
        dtype = self._onnx.TensorProto.FLOAT
        self.rename_last_output(output_name)
        input_dimensions = self.get_feature_dimensions(in_channels)
        graph.input.append(helper.make_tensor_value_info(_INPUT_NAME, dtype, input_dimensions))
        graph.output.append(helper.make_tensor_value_info(output_name, dtype, output_dimensions))
        helper.set_model_props(self._model, metadata)
        with open_output_file(path) as file:
            file.write(self._model.SerializeToString())


def export_block(path: PathLike, block: Block, layout: Layout) -> None:
    if block.requantization:
        raise DenseNetError(
            "an int8 block cannot be converted to ONNX.",
            "ONNX's quantized convolution rounds differently, so its results would not match.",
        )
    builder = _GraphBuilder(block.shape.parameter_count, block.eps, layout)
    x = builder.add_block(builder.add_input(), block)
    if layout == "nhwc":
        builder.add_node("Transpose", x, perm=[0, 2, 3, 1])
    output_dimensions = builder.get_feature_dimensions(block.shape.out_channels)
    builder.write_model(path, block.shape.c0, "output", output_dimensions, {})


def export_network(
    path: PathLike, network: Network, preprocessing: Preprocessing, layout: Layout
) -> None:
    shape = network.shape
    builder = _GraphBuilder(shape.parameter_count, network.eps, layout)
    # The graph records no sizes, so any image size that survives the poolings will do.
    side = shape.compute_block_stride(-1)
    x = builder.add_input()
    for operation in lower_network(shape, (side, side), check_memory=False).operations:
        x = builder.add_operation(x, operation, network)
    metadata = {METADATA_KEY: json.dumps(build_model_metadata(network, preprocessing))}
    builder.write_model(path, shape.in_channels, LOGITS, ["batch", shape.class_count], metadata)

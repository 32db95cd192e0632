"""Assemble a `Network` from a checkpoint's tensors."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from densenet_cli.checkpoints.channel_order import ChannelOrder, convert_to_append_order
from densenet_cli.checkpoints.checkpoint import Checkpoint
from densenet_cli.checkpoints.grammar import Assignment
from densenet_cli.checkpoints.network_selection import (
    Head,
    Tensors,
    check_all_tensors_used,
    filter_by_key,
    find_common_prefix,
    find_head,
    get_tensor,
    select_network,
)
from densenet_cli.common.shapes import check_layer_count, check_weight_count
from densenet_cli.errors import DenseNetError
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import BatchNorm, Conv
from densenet_cli.model.network_weights import Network
from densenet_cli.model.stages import STEM_CONFIGS, ConvPosition, NetworkShape

#: These paths identify kuangliu's implementation, which prepends new channels. They decide the
#: order only in an untrained network, whose running statistics show none.
_PREPENDING_PATHS = {"dense1.0.bn1", "bn", "linear"}


class AssembledNetwork(NamedTuple):
    network: Network  # It has 0 classes if there is a `classifier_error`.
    key_prefix: str  # Common to all its keys in the checkpoint.
    #: The module path of each convolution, and of the classifier if there is one.
    kernel_paths: dict[ConvPosition, str]
    norm_paths: dict[ConvPosition, str]
    classifier_error: DenseNetError | None

    @property
    def module_paths(self) -> list[str]:
        return [*self.kernel_paths.values(), *self.norm_paths.values()]


def _find_stem_name(kernel_size: tuple[int, ...], *, has_norm: bool) -> str:
    for name, stem in STEM_CONFIGS.items():
        if kernel_size == (stem.kernel_size, stem.kernel_size) and has_norm == stem.has_norm:
            return name
    raise DenseNetError(
        f"its first convolution is {kernel_size[0]}×{kernel_size[1]}, "
        f"{'with' if has_norm else 'without'} BN, but a stem is 3×3, or 7×7 with BN."
    )


def _infer_shape(assignment: Assignment, class_count: int) -> NetworkShape:
    kernel_shapes = {
        position: module.shape for position, module in assignment if not module.is_norm
    }
    stem_shape = kernel_shapes[ConvPosition("stem")]
    has_stem_norm = any(
        position.part == "stem" and module.is_norm for position, module in assignment
    )
    stem_name = _find_stem_name(stem_shape[2:], has_norm=has_stem_norm)
    last_positions = {
        position.block: position for position in kernel_shapes if position.part == "layer"
    }
    blocks = []
    for block_index, last_position in last_positions.items():
        k, input_count, kh, kw = kernel_shapes[last_position]
        blocks.append(
            BlockShape(
                c0=kernel_shapes[ConvPosition("layer", block_index)][1],
                k=k,
                layer_count=last_position.layer + 1,
                kernel_size=(kh, kw),
                has_batch_norm=True,
                bottleneck_channels=input_count if last_position.conv == 2 else 0,
            )
        )
    check_layer_count(sum(block.layer_count for block in blocks))
    shape = NetworkShape(stem_name, stem_shape[1], tuple(blocks), class_count)
    check_weight_count(shape.parameter_count)
    return shape


def _collect_convs(
    tensors: Tensors,
    shape: NetworkShape,
    kernel_paths: Mapping[ConvPosition, str],
    norm_paths: Mapping[ConvPosition, str],
) -> dict[ConvPosition, Conv]:
    convs = {}
    for position, conv in shape.conv_shapes.items():
        oihw = (conv.out_channels, conv.in_channels, *conv.kernel_size)
        if position in kernel_paths:
            stored_shape = oihw[:2] if position.part == "head" else oihw
            kernel = get_tensor(tensors, f"{kernel_paths[position]}.weight", stored_shape)
        else:
            kernel = np.empty(oihw, np.float32)  # A classifier with 0 outputs.
        norm = None
        if position in norm_paths:
            keys = (f"{norm_paths[position]}.{name}" for name in BatchNorm._fields)
            norm_shape = (shape.count_norm_channels(position),)
            norm = BatchNorm(*(get_tensor(tensors, key, norm_shape) for key in keys))
        convs[position] = Conv(kernel.reshape(oihw).transpose(2, 3, 1, 0), norm)
    return convs


def _build_network(
    tensors: Tensors, assignment: Assignment, head: Head, key_prefix: str, eps: float
) -> AssembledNetwork:
    kernel_paths = {position: module.path for position, module in assignment if not module.is_norm}
    norm_paths = {position: module.path for position, module in assignment if module.is_norm}
    bias = np.empty(0, np.float32)
    if head.error is None:
        (classifier_path,) = head.paths
        kernel_paths[ConvPosition("head")] = classifier_path
        class_count = len(tensors[f"{classifier_path}.weight"])
        bias = get_tensor(tensors, f"{classifier_path}.bias", (class_count,))
    shape = _infer_shape(assignment, len(bias))
    network = Network(shape, _collect_convs(tensors, shape, kernel_paths, norm_paths), bias, eps)
    return AssembledNetwork(network, key_prefix, kernel_paths, norm_paths, head.error)


def assemble_network(checkpoint: Checkpoint, key: str | None = None) -> AssembledNetwork:
    """Assemble the DenseNet in `checkpoint`, or the one under the module `key`."""
    assignment, tensors = select_network(
        filter_by_key(checkpoint.tensors, key), use_file_order=checkpoint.preserves_key_order
    )
    head = find_head(tensors, assignment)
    body_paths = {module.path for _, module in assignment}
    key_prefix = find_common_prefix(body_paths if head.error else [*body_paths, *head.paths])
    check_all_tensors_used(tensors, body_paths, head.paths, key_prefix)
    assembled = _build_network(tensors, assignment, head, key_prefix, checkpoint.eps)
    if checkpoint.is_native_format:
        return assembled
    relative_paths = {path.removeprefix(key_prefix) for path in assembled.module_paths}
    is_prepending = relative_paths >= _PREPENDING_PATHS
    default_order = ChannelOrder.PREPEND if is_prepending else ChannelOrder.APPEND
    return assembled._replace(network=convert_to_append_order(assembled.network, default_order))

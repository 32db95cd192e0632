"""The parameters, multiply-accumulates (MACs) and memory of each stage of a network.

The counts follow the paper's definition, whatever a backend does: a transition convolves and then
pools, and BN and ReLU are fused into the next operation.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from densenet_cli.common.shapes import Size
from densenet_cli.model.lowering import (
    BlockOperation,
    ClassifierOperation,
    ExitOperation,
    StemOperation,
    lower_network,
)
from densenet_cli.model.stages import NetworkShape


class StageCost(NamedTuple):
    """The cost of one stage, or of one dense layer, for one image."""

    name: str
    output_shape: tuple[int, int, int]  # HWC.
    parameter_count: int
    mac_count: int
    peak_value_count: int  # The most feature values that are live at once.


def _count_peak_values(tensor_sizes: Sequence[int]) -> int:
    """Return the largest sum of one step's input and output in a chain of tensors."""
    return max(map(sum, pairwise(tensor_sizes)))


def _compute_stem_cost(shape: NetworkShape, stem: StemOperation) -> StageCost:
    conv_pixel_count = math.prod(stem.conv_output_size)
    tensor_sizes = [
        math.prod(stem.input_size) * stem.conv.in_channels,
        conv_pixel_count * stem.out_channels,
    ]
    if stem.has_max_pool:
        tensor_sizes.append(math.prod(stem.output_size) * stem.out_channels)
    return StageCost(
        "stem",
        (*stem.output_size, stem.out_channels),
        shape.count_parameters(stem.position),
        conv_pixel_count * stem.conv.weight_count,
        _count_peak_values(tensor_sizes),
    )


def _compute_block_costs(block: BlockOperation, *, per_layer: bool) -> list[StageCost]:
    name = f"block {block.index + 1}"
    pixel_count = math.prod(block.input_size)
    layer_costs = []
    for layer_index in range(block.shape.layer_count):
        convs = block.shape.get_conv_shapes(layer_index)
        layer_costs.append(
            StageCost(
                f"{name} layer {layer_index}",
                (*block.output_size, block.shape.count_input_channels(layer_index + 1)),
                sum(conv.parameter_count for conv in convs),
                pixel_count * sum(conv.weight_count for conv in convs),
                pixel_count * block.shape.count_live_channels(layer_index),
            )
        )
    if per_layer:
        return layer_costs
    # The last layer has the block's output shape and its peak.
    block_cost = layer_costs[-1]._replace(
        name=name,
        parameter_count=block.shape.parameter_count,
        mac_count=pixel_count * block.shape.weight_count,
    )
    return [block_cost]


def _compute_exit_cost(shape: NetworkShape, operation: ExitOperation) -> StageCost:
    pixel_count = math.prod(operation.input_size)
    weight_count = operation.in_channels * operation.out_channels
    if isinstance(operation, ClassifierOperation):
        name = "classifier"
        mac_count = weight_count
        intermediate_size = operation.in_channels
    else:
        name = f"transition {operation.position.block + 1}"
        mac_count = pixel_count * weight_count
        intermediate_size = pixel_count * operation.out_channels
    output_shape = (*operation.output_size, operation.out_channels)
    tensor_sizes = [pixel_count * operation.in_channels, intermediate_size, math.prod(output_shape)]
    parameter_count = shape.count_parameters(operation.position)
    return StageCost(
        name, output_shape, parameter_count, mac_count, _count_peak_values(tensor_sizes)
    )


def compute_costs(
    shape: NetworkShape, image_size: Size, *, per_layer: bool = False
) -> Iterator[StageCost]:
    """Yield each stage's cost in execution order. `per_layer` splits blocks into their layers."""
    lowered = lower_network(shape, image_size, check_memory=False)
    yield _compute_stem_cost(shape, lowered.stem)
    for block, exit_operation in lowered.segments:
        yield from _compute_block_costs(block, per_layer=per_layer)
        yield _compute_exit_cost(shape, exit_operation)

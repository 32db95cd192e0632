"""The feature-reuse map of a network's weights, and the class activation map of an image."""

from typing import NamedTuple

import numpy as np

from densenet_cli.api.model import Model
from densenet_cli.common.arrays import Array
from densenet_cli.data.labels import normalize_name
from densenet_cli.errors import DenseNetError, format_list
from densenet_cli.inference.predict import load_first_image
from densenet_cli.inference.statistics import compute_layer_offsets
from densenet_cli.io.streams import PathLike
from densenet_cli.model.block_weights import Block, Conv
from densenet_cli.model.lowering import LOGITS, TransitionOperation, lower_network
from densenet_cli.reference.block import apply_bn_relu


class ReuseMap(NamedTuple):
    #: The result of `compute_reuse_matrix`.
    matrix: Array
    #: What the last column is, "transition" or "classifier", or None if it is a layer.
    exit_name: str | None


class ActivationMap(NamedTuple):
    #: The (H, W, C) input, as uint8 or as floats from 0 to 1.
    pixels: Array
    #: Each position's contribution to the logit, at the last block's resolution.
    values: Array
    #: The number of input pixels between two positions of `values`.
    stride: int
    class_index: int
    label: str
    probability: float


def compute_reuse_matrix(
    block: Block, exit_conv: Conv | None = None, *, scaled: bool = False
) -> Array:
    """Return the mean absolute weight from each source (row) to each target (column).

    The sources are the block's input and its layers. The targets are the layers, then `exit_conv`.
    A source that follows its target gives NaN. `scaled` multiplies each weight by its BN scale.
    """
    targets = [layer[0] for layer in block.layers]
    if exit_conv:
        targets.append(exit_conv)
    layer_offsets = compute_layer_offsets(block.shape)
    matrix = np.full((len(targets), len(targets)), np.nan)
    for target_index, conv in enumerate(targets):
        channel_weights = np.abs(conv.kernel, dtype=np.float64).mean(axis=(0, 1, 3))
        if scaled and conv.norm:
            channel_weights *= np.abs(conv.norm.weight)
        source_offsets = layer_offsets[: target_index + 1]
        channel_counts = np.diff(source_offsets, append=len(channel_weights))
        weight_sums = np.add.reduceat(channel_weights, source_offsets)
        matrix[: target_index + 1, target_index] = weight_sums / channel_counts
    return matrix


def compute_reuse_maps(weights: Block | Model, scaled: bool) -> list[ReuseMap]:
    """Return one map for each block of `weights`."""
    if isinstance(weights, Block):
        return [ReuseMap(compute_reuse_matrix(weights, scaled=scaled), None)]
    network = weights.network
    reuse_maps = []
    for operation, exit_operation in lower_network(
        network.shape, weights.preprocessor.image_size
    ).segments:
        block = network.get_block(operation.index)
        if not exit_operation.out_channels:  # The model has no classifier.
            reuse_maps += compute_reuse_maps(block, scaled)
            continue
        matrix = compute_reuse_matrix(block, network.convs[exit_operation.position], scaled=scaled)
        is_transition = isinstance(exit_operation, TransitionOperation)
        reuse_maps.append(ReuseMap(matrix, "transition" if is_transition else "classifier"))
    return reuse_maps


def _find_class(model: Model, class_name: str) -> int:
    """Look `class_name` up as an alias, then as a comma-separated part of one, then as an index."""
    class_count = model.network.shape.class_count
    output_aliases = (model.class_names or [])[-class_count:]
    output_synonyms = [",".join(aliases).split(",") for aliases in output_aliases]
    for output_names in (output_aliases, output_synonyms):
        matches = [
            output_index
            for output_index, names in enumerate(output_names)
            if normalize_name(class_name) in map(normalize_name, names)
        ]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise DenseNetError(
                f"{class_name} names the classes {format_list(matches)}.",
                "Give --class as an index.",
            )
    if class_name.isdecimal() and int(class_name) < class_count:
        return int(class_name)
    hint = f"The choices are 0 to {class_count - 1}. --labels FILE names them."
    if output_aliases:
        labels = format_list((aliases[-1] for aliases in output_aliases), 20)
        hint = f"The choices are 0 to {class_count - 1}, or {labels}."
    raise DenseNetError(f"the model has no class {class_name}.", hint)


def compute_activation_map(
    model: Model, image_path: PathLike, class_name: str | None, normalized: bool
) -> ActivationMap:
    """Return the map of `class_name` or, if that is None, of the most probable class."""
    model.check_classifier()
    requested_index = None if class_name is None else _find_class(model, class_name)
    network = model.network
    pixels = load_first_image(model, image_path, normalized)
    last_block, _ = lower_network(network.shape, pixels.shape[:2]).segments[-1]
    outputs = model.compute_outputs(pixels[None], [last_block.name, LOGITS])
    (probabilities,), (ranking,) = model.rank_outputs(outputs[LOGITS])
    class_index = int(ranking[0]) if requested_index is None else requested_index
    if not model.trained_mask[class_index]:
        raise DenseNetError(f"the model's output {class_index} was never trained.")
    # The map applies the classifier to each position, so its mean plus the bias is the logit.
    features = apply_bn_relu(outputs[last_block.name][0], network.head.norm, network.eps)
    values = features @ network.head.kernel[0, 0, :, class_index]
    if pixels.dtype != np.uint8:
        pixels = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    return ActivationMap(
        pixels,
        values,
        stride=network.shape.compute_block_stride(-1),
        class_index=class_index,
        label=model.label(class_index) if model.class_names else f"class {class_index}",
        probability=float(probabilities[class_index]),
    )

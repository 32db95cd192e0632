"""The file format of BN, bottleneck and int8 blocks: arrays with keys like layer0.conv1.weight."""

import re
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from densenet_cli.common.arrays import Array, check_real_dtype, is_integer_valued
from densenet_cli.errors import DenseNetError, check_format_version
from densenet_cli.io.npy import LazyArray, Shape
from densenet_cli.model.block_shape import BlockShape
from densenet_cli.model.block_weights import BatchNorm, Block, Conv, Requantization
from densenet_cli.reference.int8 import cast_to_int8, validate_int8_shape

FORMAT_VERSION = 1
LAYER_KEY = re.compile(r"layer(?P<layer>\d{1,9})\.(?P<module>conv|norm)(?P<number>[12])\.\w+")
REQUANTIZATION_SUFFIXES = (".multiplier", ".shift")

ArrayMap = Mapping[str, LazyArray]


def has_named_arrays(arrays: ArrayMap) -> bool:
    """Return whether `arrays` use this format. A plain kernel list may have similar keys."""
    modules = {match["module"] for match in map(LAYER_KEY.fullmatch, arrays) if match}
    has_marker = any(key == "format_version" or key.endswith(".multiplier") for key in arrays)
    return "norm" in modules or (bool(modules) and has_marker)


def serialize_named_arrays(block: Block) -> dict[str, Array]:
    """Return the arrays of `block` by key, in the order of the raw files. Kernels are HWIO."""
    arrays: dict[str, Array] = {"format_version": np.array(FORMAT_VERSION, np.int64)}
    if block.requantization is None:
        arrays["eps"] = np.array(block.eps)
    for layer_index, layer in enumerate(block.layers):
        for conv_number, conv in enumerate(layer, 1):
            if conv.norm is not None:
                prefix = f"layer{layer_index}.norm{conv_number}"
                arrays[f"{prefix}.weight"] = conv.norm.weight
                arrays[f"{prefix}.bias"] = conv.norm.bias
                arrays[f"{prefix}.running_mean"] = conv.norm.running_mean
                arrays[f"{prefix}.running_var"] = conv.norm.running_var
            arrays[f"layer{layer_index}.conv{conv_number}.weight"] = conv.kernel
        if block.requantization is not None:
            requantization = block.requantization[layer_index]
            arrays[f"layer{layer_index}.conv1.multiplier"] = requantization.multiplier
            arrays[f"layer{layer_index}.conv1.shift"] = requantization.shift
    return arrays


def _get_array(arrays: ArrayMap, key: str, rank: int) -> LazyArray:
    if key not in arrays:
        raise DenseNetError(f"{key} is missing.", "docs/formats.md lists a block's arrays.")
    array = arrays[key]
    check_real_dtype(array.dtype, key)
    if len(array.shape) != rank or not array.size:
        raise DenseNetError(f"{key} has shape {array.shape}, but must have {rank} non-empty axes.")
    return array


def _load_array(arrays: ArrayMap, key: str, expected_shape: Shape) -> Array:
    array = _get_array(arrays, key, len(expected_shape))
    if array.shape != expected_shape:
        raise DenseNetError(
            f"{key} has shape {array.shape}, but its layer requires {expected_shape}."
        )
    return array.load()


def _infer_block_shape(arrays: ArrayMap) -> BlockShape:
    matches = [match for match in map(LAYER_KEY.fullmatch, arrays) if match]
    has_bottleneck = any(match["number"] == "2" for match in matches)
    has_batch_norm = has_bottleneck or any(match["module"] == "norm" for match in matches)
    first_hwio = _get_array(arrays, "layer0.conv1.weight", 4).shape
    last_hwio = _get_array(arrays, "layer0.conv2.weight", 4).shape if has_bottleneck else first_hwio
    return BlockShape(
        c0=first_hwio[2],
        k=last_hwio[3],
        layer_count=1 + max(int(match["layer"]) for match in matches),
        kernel_size=(last_hwio[0], last_hwio[1]),
        has_batch_norm=has_batch_norm,
        bottleneck_channels=first_hwio[3] if has_bottleneck else 0,
    )


def _load_batch_norm(arrays: ArrayMap, prefix: str, channel_count: int) -> BatchNorm:
    shape = (channel_count,)
    return BatchNorm(
        weight=_load_array(arrays, f"{prefix}.weight", shape),
        bias=_load_array(arrays, f"{prefix}.bias", shape),
        running_mean=_load_array(arrays, f"{prefix}.running_mean", shape),
        running_var=_load_array(arrays, f"{prefix}.running_var", shape),
    )


def _load_layer(arrays: ArrayMap, shape: BlockShape, layer_index: int) -> tuple[Conv, ...]:
    convs = []
    for conv_number, conv_shape in enumerate(shape.get_conv_shapes(layer_index), 1):
        kernel_key = f"layer{layer_index}.conv{conv_number}.weight"
        kernel = _load_array(arrays, kernel_key, conv_shape.hwio)
        norm = None
        if conv_shape.has_batch_norm:
            norm_prefix = f"layer{layer_index}.norm{conv_number}"
            norm = _load_batch_norm(arrays, norm_prefix, conv_shape.in_channels)
        convs.append(Conv(kernel, norm))
    return tuple(convs)


def _load_int32(arrays: ArrayMap, key: str, length: int, valid_range: range) -> Array:
    values = _load_array(arrays, key, (length,))
    min_value = valid_range[0]
    max_value = valid_range[-1]
    # float64 represents both limits exactly, which a narrower type may not.
    wide_values = values.astype(np.float64)
    is_in_range = ((wide_values >= min_value) & (wide_values <= max_value)).all()
    if not is_in_range or not is_integer_valued(values):
        raise DenseNetError(
            f"{key} must contain integers from {min_value:,} to {max_value:,}, but its values "
            f"range from {values.min()} to {values.max()}.",
            "docs/golden.md defines the int8 arithmetic, and maps other libraries' shifts to it.",
        )
    return values.astype(np.int32)


def _load_requantization(arrays: ArrayMap, layer_index: int, k: int) -> Requantization:
    prefix = f"layer{layer_index}.conv1"
    return Requantization(
        multiplier=_load_int32(arrays, f"{prefix}.multiplier", k, range(2**30, 2**31)),
        shift=_load_int32(arrays, f"{prefix}.shift", k, range(1, 63)),
    )


def deserialize_named_arrays(arrays: ArrayMap) -> Block:
    """Load the block that `serialize_named_arrays` stored. Other arrays are not examined."""
    check_format_version(_load_array(arrays, "format_version", ()).item(), FORMAT_VERSION)
    shape = _infer_block_shape(arrays)
    layer_indices = range(shape.layer_count)
    block = Block(shape, tuple(_load_layer(arrays, shape, index) for index in layer_indices))
    if any(LAYER_KEY.fullmatch(key) and key.endswith(REQUANTIZATION_SUFFIXES) for key in arrays):
        validate_int8_shape(shape)
        requantization = tuple(
            _load_requantization(arrays, index, shape.k) for index in layer_indices
        )
        int8_block = block.map_arrays(lambda kernel: cast_to_int8(kernel, "a kernel"))
        return replace(int8_block, requantization=requantization)
    if shape.has_batch_norm:
        return replace(block, eps=float(_load_array(arrays, "eps", ())))
    return block

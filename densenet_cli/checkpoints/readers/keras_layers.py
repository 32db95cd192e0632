"""Describe a Keras model's layers from its configuration, or check them from its HDF5 groups."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from densenet_cli.checkpoints.checkpoint import COMPLETE_GRAPH, LayerDescription
from densenet_cli.common.shapes import Size
from densenet_cli.errors import DenseNetError

#: For each layer type, a pattern for its class and activation names, without underscores.
_CLASS_PATTERNS = {
    "conv": "Conv2D",
    "norm": "BatchNormalization",
    "linear": "Dense",
    "relu": "relu",
    "max pool": "MaxPooling2D",
    "average pool": "AveragePooling2D",
    "global pool": "GlobalAveragePooling2D",
    "sigmoid": "sigmoid",
    "softmax": "(log)?softmax",
    "padding": "ZeroPadding2D",
    "activation": "Activation",
    # Dropout, noise and augmentation are active only in training.
    "identity": r"Input(Layer)?|Concatenate|Flatten|Identity|linear|\w*Dropout\w*|GaussianNoise"
    r"|Random(?!Crop)\w+|Functional|Sequential|Model",
}
#: For each layer type, a pattern for the names that keras.applications gives to such layers.
_APPLICATION_NAME_PATTERNS = {
    "relu": r"(?!.*leaky).*relu",
    "max pool": "pool1",
    "average pool": r"pool\d(_pool)?",
    "global pool": "avg_pool",
    "identity": r".*_concat|densenet\d*",
}
_GLOBAL_MAX_POOL_NAMES = r"max_pool|global_max_pooling2d(_\d+)?"
_POOL_TYPES = ("max pool", "average pool", "global pool")
_PYTORCH_SETTING_NAMES = {
    "strides": "stride",
    "dilation_rate": "dilation",
    "pool_size": "kernel_size",
    "epsilon": "eps",
}

_LayerConfig = dict[str, Any]


class WeightCounts(NamedTuple):
    """The numbers of layers with weights, which determine the numbers of the other layers."""

    norm_count: int  # Without the BNs of a custom head.
    transition_count: int
    dense_count: int


def _get_layer_type(class_name: str) -> str | None:
    """Look up `class_name` in either spelling: MaxPooling2D or max_pooling2d."""
    compact_name = class_name.replace("_", "")
    for layer_type, pattern in _CLASS_PATTERNS.items():
        if re.fullmatch(pattern, compact_name, re.IGNORECASE):
            return layer_type
    return None


def _iterate_strings(value: Any) -> Iterator[str]:
    """Yield every string in a JSON value."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def _flatten_layers(model: _LayerConfig) -> Iterator[_LayerConfig]:
    """Yield the layers of `model` and of its nested models, and check how they are connected.

    Each layer must read its predecessor. A concatenation must put before that the input of its
    dense layer, which is a tensor that a BN reads.
    """
    layers = model["config"] if isinstance(model["config"], list) else model["config"]["layers"]
    names = [layer.get("name", layer["config"].get("name")) for layer in layers]
    name_set = set(names)
    norm_inputs: set[str] = set()
    for previous_name, name, layer in zip([None, *names], names, layers, strict=False):
        if "layers" in layer["config"]:
            yield from _flatten_layers(layer)
        else:
            yield layer
        inputs = [text for text in _iterate_strings(layer.get("inbound_nodes")) if text in name_set]
        layer_type = _get_layer_type(layer["class_name"])
        if not inputs or layer_type is None:
            continue
        if layer_type == "norm":
            norm_inputs.update(inputs)
        if layer["class_name"] == "Concatenate":
            is_valid = inputs[0] in norm_inputs and inputs[1:] == [previous_name]
            expected = f"its dense layer's input, from before the BN, and {previous_name}"
        else:
            is_valid = inputs == [previous_name]
            expected = f"only {previous_name}"
        if not is_valid:
            raise DenseNetError(
                f"{name} reads {' and '.join(inputs)}, but in a DenseNet it reads {expected}."
            )


def _parse_input_size(config: _LayerConfig) -> Size | None:
    """Return the fixed (height, width) in an input layer's `config`, if there is one."""
    shape = config.get("batch_shape") or config.get("batch_input_shape")
    if not shape:
        return None
    is_channels_first = shape[1] in (1, 3)
    sides = shape[2:] if is_channels_first else shape[1:3]
    return (sides[0], sides[1]) if len(sides) == 2 and all(sides) else None


def describe_config(model: _LayerConfig) -> tuple[list[LayerDescription], Size | None]:
    """Return the layers of `model` in execution order, and its input size if that is fixed."""
    layers = []
    input_size = None
    pending_padding = None
    for layer in _flatten_layers(model):
        config = layer["config"]
        class_name = layer["class_name"]
        path = config.get("name", class_name)
        layer_type = _get_layer_type(class_name)
        input_size = input_size or _parse_input_size(config)
        if layer_type == "padding":
            is_symmetric = all(len(set(sides)) == 1 for sides in config["padding"])
            if is_symmetric and pending_padding is None:
                # It becomes the next layer's padding.
                pending_padding = [sides[0] for sides in config["padding"]]
                continue
            layer_type = None
        settings = {_PYTORCH_SETTING_NAMES.get(key, key): value for key, value in config.items()}
        if settings.get("padding") == "valid":
            settings["padding"] = pending_padding or 0
            pending_padding = None
        if pending_padding is not None:
            raise DenseNetError(
                f"{path} reads a zero padding of {pending_padding}, which a DenseNet lacks there."
            )
        if layer_type != "activation":
            layers.append(LayerDescription(path, class_name, layer_type, settings, COMPLETE_GRAPH))
        if activation := config.get("activation"):
            name = str(activation)
            layers.append(LayerDescription(path, name, _get_layer_type(name), {}, COMPLETE_GRAPH))
    return layers, input_size


def _classify_group(name: str, *, has_classifier: bool) -> str:
    """Return the type of the layer without weights whose HDF5 group is called `name`."""
    layer_type = _get_layer_type(re.sub(r"_\d+$", "", name))
    if layer_type:
        return layer_type
    for layer_type, pattern in _APPLICATION_NAME_PATTERNS.items():
        if re.fullmatch(pattern, name):
            return layer_type
    if not has_classifier and re.fullmatch(_GLOBAL_MAX_POOL_NAMES, name):
        return "global pool"
    raise DenseNetError(
        f"has a layer {name}, which densenet does not compute.",
        "If it is a standard layer with a custom name, save the whole model with model.save.",
    )


def _check_count(layer_type: str, count: int, expected_count: int, *, allow_more: bool) -> None:
    if count == expected_count or (allow_more and count > expected_count):
        return
    hint = "A file of the whole model, from model.save, would show which layer differs."
    if layer_type == "activation" and count == expected_count - 1:
        hint += " Before August 2018, keras.applications omitted the ReLU after the last BN."
    raise DenseNetError(
        f"has {count} {layer_type} layers, but a DenseNet with its weights has {expected_count}.",
        hint,
    )


def check_layer_groups(
    group_names: Sequence[str], weight_counts: WeightCounts, *, named_by_class: bool
) -> None:
    """Check the types and counts of the layers without weights in a weights-only file.

    Such a file has an HDF5 group for each layer, but records neither order nor settings. Keras 3
    names a group after the layer's class. Keras 2 names it after the layer, and omits the groups
    of a nested model.
    """
    has_classifier = weight_counts.dense_count == 1
    counts = Counter(_classify_group(name, has_classifier=has_classifier) for name in group_names)
    if not named_by_class and not any("concat" in name for name in group_names):
        return
    # A model without a head may end at its last BN, and a custom head has activations of its own.
    has_head = weight_counts.dense_count > 0 or counts["global pool"] > 0
    _check_count(
        "activation",
        counts["activation"] + counts["relu"],
        weight_counts.norm_count if has_head else weight_counts.norm_count - 1,
        allow_more=not (named_by_class and has_classifier),
    )
    pool_counts = {"max pool": 1, "average pool": weight_counts.transition_count}
    if has_classifier:
        pool_counts["global pool"] = 1
    if named_by_class:
        for pool_type, expected_count in pool_counts.items():
            _check_count(pool_type, counts[pool_type], expected_count, allow_more=False)
    else:
        # A layer's own name does not reliably tell which type of pooling it is.
        pool_count = sum(counts[pool_type] for pool_type in _POOL_TYPES)
        _check_count("pooling", pool_count, sum(pool_counts.values()), allow_more=True)

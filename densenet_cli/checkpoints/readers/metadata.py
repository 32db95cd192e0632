"""Infer a third-party model's preprocessing and class names from its attributes and keys."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from densenet_cli.checkpoints.checkpoint import LayerDescription
from densenet_cli.checkpoints.readers.timm import parse_timm_preprocessing
from densenet_cli.common.arrays import Array
from densenet_cli.data.preprocessing import Preprocessing
from densenet_cli.errors import DenseNetError
from densenet_cli.io.pickles import convert_to_builtin
from densenet_cli.model.stages import NetworkShape

_CLASS_NAME_ATTRIBUTES = ("pathologies", "targets", "classes", "class_names", "class_to_idx")
#: The input channels and outputs of torchxrayvision's pretrained models.
_TORCHXRAYVISION_DIMENSIONS = (1, 18)


def _parse_class_names(value: Any, class_count: int) -> tuple[str, ...] | None:
    """Return the names in a sequence or a name-to-index dict, if there is one for each class."""
    if isinstance(value, dict) and set(value.values()) == set(range(class_count)):
        value = sorted(value, key=value.__getitem__)
    names = tuple(map(convert_to_builtin, value)) if isinstance(value, list | tuple) else ()
    if len(names) == class_count and all(isinstance(name, str) for name in names):
        return names
    return None


def apply_module_attributes(
    layers: Sequence[LayerDescription], shape: NetworkShape, preprocessing: Preprocessing
) -> Preprocessing:
    """Apply the attributes that timm, torchxrayvision and training scripts set on a module."""
    for attributes in (layer.settings for layer in layers if layer.layer_type == "container"):
        if isinstance(attributes.get("pretrained_cfg"), dict):
            preprocessing = parse_timm_preprocessing(attributes["pretrained_cfg"], shape)
        for name in _CLASS_NAME_ATTRIBUTES:
            if not preprocessing.labels:
                value = convert_to_builtin(attributes.get(name))
                labels = _parse_class_names(value, shape.class_count)
                preprocessing = replace(preprocessing, labels=labels)
        if attributes.get("apply_sigmoid") is True:
            preprocessing = replace(preprocessing, activation="sigmoid")
        if "apply_sigmoid" in attributes:
            # Only torchxrayvision has this attribute. It crops the largest central square.
            side = int(attributes.get("input_resolution", shape.default_image_size[0]))
            preprocessing = replace(preprocessing, size=(side, side), resize=side)
    return preprocessing


def _parse_thresholds(values: Array, class_count: int) -> tuple[float | None, ...]:
    """Parse torchxrayvision's operating points, where NaN marks an untrained output."""
    if values.shape != (class_count,):
        raise DenseNetError(
            f"op_threshs has shape {values.shape}, but the classifier has {class_count} outputs."
        )
    if (invalid_values := values[(values <= 0) | (values >= 1)]).size:
        raise DenseNetError(f"op_threshs contains {invalid_values[0]:g}, which is outside (0, 1).")
    return tuple(None if math.isnan(value) else value for value in values.tolist())


def apply_key_conventions(
    tensors: Mapping[str, Array], key_prefix: str, shape: NetworkShape, preprocessing: Preprocessing
) -> Preprocessing:
    """Apply the conventions of torchxrayvision, CheXNet and MONAI, whose keys identify them."""
    if (values := tensors.get(f"{key_prefix}op_threshs")) is not None:
        thresholds = _parse_thresholds(values, shape.class_count)
        preprocessing = replace(preprocessing, thresholds=thresholds, activation="calibrated")
    is_torchxrayvision = (shape.in_channels, shape.class_count) == _TORCHXRAYVISION_DIMENSIONS
    is_chexnet = any(key.endswith("densenet121.classifier.0.weight") for key in tensors)
    if preprocessing.activation is None and (is_torchxrayvision or is_chexnet):
        preprocessing = replace(preprocessing, activation="sigmoid")
    if any(key.endswith("class_layers.out.weight") for key in tensors):
        # The orientation depends on which of MONAI's image readers was used in training.
        preprocessing = replace(preprocessing, orientation=None)
    return preprocessing

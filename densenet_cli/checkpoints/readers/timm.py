"""Read timm's configuration: its model arguments, its preprocessing and its class names."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from densenet_cli.data.preprocessing import Preprocessing
from densenet_cli.errors import DenseNetError
from densenet_cli.model.stages import IMAGENET_CLASS_COUNT, NetworkShape

_DEFAULT_CROP_FRACTION = 0.875
#: For each model argument, the values that select layers which densenet computes.
_SUPPORTED_VALUES = {
    "global_pool": ("avg", "fast", "fast_avg", "fastavg"),
    "act_layer": ("relu",),
    "norm_layer": ("batchnorm2d", "batchnorm"),
    "stem_type": ("",),
    "aa_layer": (None,),
}
#: These arguments are evident from the weights' shapes, or do not affect inference.
_IGNORED_ARGUMENTS = {
    "num_classes",
    "in_chans",
    "growth_rate",
    "block_config",
    "bn_size",
    "aa_stem_only",
    "drop_rate",
    "proj_drop_rate",
    "memory_efficient",
}


def check_model_arguments(config: Mapping[str, Any]) -> None:
    """Refuse a `config` that selects a layer which densenet does not compute."""
    arguments = [(name, config[name]) for name in _SUPPORTED_VALUES if config.get(name) is not None]
    arguments.extend((config.get("model_args") or {}).items())
    for name, value in arguments:
        supported_values = _SUPPORTED_VALUES.get(name, ())
        if name not in _IGNORED_ARGUMENTS and value not in supported_values:
            message = f"{name} is {value!r}, which densenet does not compute."
            if supported_values:
                message += f" The standard value is {supported_values[0]!r}."
            raise DenseNetError(message)


def _parse_class_names(config: Mapping[str, Any], class_count: int) -> list[tuple[str, ...]]:
    """Return each class's name, followed by its description if it has one."""
    names = config.get("label_names") or config.get("labels")
    descriptions = config.get("label_descriptions") or {}
    if isinstance(names, dict):
        # A dict may omit classes, which are then named by their index.
        names_by_index = {int(index): name for index, name in names.items()}
        names = [names_by_index.get(index, index) for index in range(max(class_count, len(names)))]
    return [
        (str(name), str(descriptions[name])) if name in descriptions else (str(name),)
        for name in names or ()
    ]


def _parse_channel_values(values: Any, channel_count: int) -> tuple[float, ...]:
    """Return one value for each channel. A grayscale model takes the mean of RGB values."""
    floats = tuple(map(float, values))
    return floats if len(floats) == channel_count else (statistics.fmean(floats),)


def parse_timm_preprocessing(config: Mapping[str, Any], shape: NetworkShape) -> Preprocessing:
    """Parse `config`, which is config.json or a pickled model's `pretrained_cfg`."""
    settings = config.get("pretrained_cfg", config)
    if "input_size" not in settings:
        return Preprocessing()
    if settings.get("crop_mode", "center") != "center":
        raise DenseNetError(f"crop_mode is {settings['crop_mode']}, but only center is supported.")
    _, height, width = map(int, settings["input_size"])
    crop_fraction = settings.get("crop_pct") or _DEFAULT_CROP_FRACTION
    resize = (math.floor(height / crop_fraction), math.floor(width / crop_fraction))
    class_names = [] if settings is config else _parse_class_names(config, shape.class_count)
    if not class_names and settings.get("num_classes", shape.class_count) == shape.class_count:
        # The names in `pretrained_cfg` belong to the weights that fine-tuning started from.
        class_names = _parse_class_names(settings, shape.class_count)
    return Preprocessing(
        size=(height, width),
        resize=resize[0] if resize[0] == resize[1] else resize,
        interpolation=settings.get("interpolation", "bilinear"),
        mean=_parse_channel_values(settings["mean"], shape.in_channels),
        std=_parse_channel_values(settings["std"], shape.in_channels),
        labels=tuple(names[-1] for names in class_names) or None,
        aliases=tuple(names[:-1] for names in class_names) or None,
    )


def is_imagenet_model(config: Mapping[str, Any], shape: NetworkShape) -> bool:
    """Check the class count as well as the tag, which a fine-tuned model inherits."""
    tag = str(config.get("pretrained_cfg", config).get("tag"))
    return shape.class_count == IMAGENET_CLASS_COUNT and tag.endswith("in1k")

"""The declaration of a model's image settings and class names.

Validation, the model file's metadata, the library's keywords and the choices of the command-line
flags all derive from the fields of `Preprocessing`. The flags are built at start-up, so this
module must not import NumPy.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from numbers import Integral
from typing import Any

from densenet_cli.common.shapes import Size
from densenet_cli.data.labels import ClassAliases, read_class_list
from densenet_cli.errors import DenseNetError, format_list
from densenet_cli.io.streams import PathLike


def _describe_setting(
    parse_item: Callable[[Any], Any],
    choices: Sequence[object] = (),
    *,
    overridable: bool = True,
    describes_outputs: bool = False,
) -> dict[str, Any]:
    """Return a field's metadata. `parse_item` converts its JSON value, or each item of a list."""
    return {
        "parse_item": parse_item,
        "choices": choices,
        "overridable": overridable,
        "describes_outputs": describes_outputs,
    }


def _parse_names(names: Iterable[object]) -> tuple[str, ...]:
    return tuple(map(str, names))


@dataclass(frozen=True)
class Preprocessing:
    """How images become a network's input, and how its logits are read. None is unspecified.

    The fields' names are the keys in model files and in JSON reports.
    """

    #: The (height, width) of the network's input.
    size: Size | None = field(default=None, metadata=_describe_setting(int))
    #: The shorter side before the center crop, or a (height, width) to cover.
    resize: Size | int | None = field(default=None, metadata=_describe_setting(int))
    interpolation: str = field(
        default="bilinear",
        metadata=_describe_setting(
            str, ("nearest", "bilinear", "bicubic", "lanczos"), overridable=False
        ),
    )
    mean: tuple[float, ...] | None = field(default=None, metadata=_describe_setting(float))
    std: tuple[float, ...] | None = field(default=None, metadata=_describe_setting(float))
    #: Each class's name. An output whose name is empty was never trained.
    labels: tuple[str, ...] | None = field(
        default=None, metadata=_describe_setting(str, describes_outputs=True)
    )
    activation: str | None = field(
        default=None,
        metadata=_describe_setting(
            str, ("softmax", "sigmoid", "calibrated"), describes_outputs=True
        ),
    )
    orientation: str | None = field(
        default="upright", metadata=_describe_setting(str, ("upright", "transposed", None))
    )
    #: The significant bits of 16-bit images whose files do not specify them.
    bit_depth: int | None = field(
        default=None, metadata=_describe_setting(int, (*range(1, 17), None))
    )
    #: Each class's other names.
    aliases: tuple[tuple[str, ...], ...] | None = field(
        default=None, metadata=_describe_setting(_parse_names, overridable=False)
    )
    #: torchxrayvision's operating point for each output, or None for an untrained output.
    thresholds: tuple[float | None, ...] | None = field(
        default=None, metadata=_describe_setting(float, overridable=False)
    )
    #: "stretch" resizes the full image to `size` instead of cropping it.
    fit: str = field(default="crop", metadata=_describe_setting(str, ("crop", "stretch")))


_SETTINGS = {setting.name: setting.metadata for setting in fields(Preprocessing)}
#: The settings that a flag or a keyword argument may override.
OVERRIDE_NAMES = tuple(name for name, setting in _SETTINGS.items() if setting["overridable"])
#: The overridable settings that apply to images, as opposed to outputs.
IMAGE_SETTING_NAMES = tuple(
    name for name in OVERRIDE_NAMES if not _SETTINGS[name]["describes_outputs"]
)


def get_setting_choices(name: str) -> tuple[str, ...]:
    """Return the permitted values of the setting `name`, as text."""
    return tuple(str(choice) for choice in _SETTINGS[name]["choices"] if choice is not None)


def check_setting_choices(preprocessing: Preprocessing) -> None:
    for name, setting in _SETTINGS.items():
        value = getattr(preprocessing, name)
        if setting["choices"] and value not in setting["choices"]:
            choices = format_list(get_setting_choices(name), 16)
            raise DenseNetError(f"{name} is {value!r}, but must be one of {choices}.")


def serialize_preprocessing(preprocessing: Preprocessing) -> dict[str, Any]:
    return asdict(preprocessing)


def deserialize_preprocessing(metadata: Mapping[str, Any]) -> Preprocessing:
    """Read the settings from `metadata`. Those that an older format lacks take their defaults."""

    def parse_value(value: Any, parse_item: Callable[[Any], Any]) -> Any:
        if isinstance(value, list | tuple):
            return tuple(None if item is None else parse_item(item) for item in value)
        return None if value is None else parse_item(value)

    values = {
        name: parse_value(metadata[name], setting["parse_item"])
        for name, setting in _SETTINGS.items()
        if name in metadata
    }
    return Preprocessing(**values)


def parse_size(size: Any, name: str = "size") -> Size:
    """Convert one side, or a (height, width), to a `Size`. `name` is the setting, for errors."""
    value = size.tolist() if hasattr(size, "tolist") else size  # A NumPy array or scalar.
    sides = list(value) if isinstance(value, Iterable) else [value]
    are_valid = all(
        isinstance(side, Integral) and not isinstance(side, bool) and int(side) >= 1
        for side in sides
    )
    if len(sides) not in (1, 2) or not are_valid:
        raise DenseNetError(f"{name} is {size}, but must be one or two positive integers.")
    return int(sides[0]), int(sides[-1])


def load_class_names(
    labels: PathLike | Sequence[str] | None, class_count: int
) -> list[ClassAliases] | None:
    """Return each class's aliases from `labels`, which is a file's path or a list of names."""
    if labels is None:
        return None
    if isinstance(labels, str | os.PathLike):
        return read_class_list(labels, class_count)
    # A single output may have two names: the negative class's, then the positive class's.
    if len(labels) != class_count and (class_count, len(labels)) != (1, 2):
        raise DenseNetError(f"there are {len(labels)} labels for {class_count} classes.")
    return [(str(name),) for name in labels]


def get_class_names(preprocessing: Preprocessing, class_count: int) -> list[ClassAliases] | None:
    """Return each class's aliases, of which the last is its label."""
    class_names = load_class_names(preprocessing.labels, class_count)
    aliases = preprocessing.aliases
    if class_names and aliases and len(aliases) == len(class_names):
        return [(*others, *label) for others, label in zip(aliases, class_names, strict=True)]
    return class_names


def replace_class_names(
    preprocessing: Preprocessing, class_names: Sequence[ClassAliases] | None
) -> Preprocessing:
    """Return a copy of `preprocessing` whose `labels` and `aliases` are `class_names`."""
    labels = tuple(names[-1] for names in class_names or ())
    aliases = tuple(names[:-1] for names in class_names or ())
    return replace(preprocessing, labels=labels or None, aliases=aliases if any(aliases) else None)

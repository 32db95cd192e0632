"""The flags of a run: their grouping, their stored form, and the `Recipe` that they resolve to."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from densenet_cli.data.options import DATASET_OPTION_NAMES, DatasetOptions
from densenet_cli.data.preprocessing import IMAGE_SETTING_NAMES, parse_size
from densenet_cli.data.splits import Dataset, Split
from densenet_cli.errors import DenseNetError
from densenet_cli.training.paper_recipes import SVHN_SETTINGS, PaperRecipe, get_paper_recipe
from densenet_cli.training.recipe import RECIPE_KEYS, Recipe, format_flag

_ARCHITECTURE_NAMES = ("depth", "k", "bc", "bottleneck", "compression", "blocks", "c0")
# Each of these lists the settings that differ from the defaults of `Recipe`.
_FORMAT_DEFAULTS: dict[str, dict[str, Any]] = {"cifar": {"augment": True}, "svhn": SVHN_SETTINGS}
_FINE_TUNING_DEFAULTS = {"epochs": 10, "batch_size": 16, "lr": 0.005, "schedule": "cosine"}
_FROZEN_DEFAULTS = _FINE_TUNING_DEFAULTS | {"epochs": 30, "lr": 0.01, "augment": False}
DROPOUT_WITHOUT_AUGMENTATION = 0.2
DEFAULT_HOLD_OUT_FRACTION = 0.2


@dataclass(frozen=True)
class TrainOptions:
    """The flags that the user specified. A field that is None takes its default."""

    dataset: DatasetOptions
    #: The keyword arguments of `build_paper_shape`.
    architecture: Mapping[str, Any]
    #: Fields of `Recipe`.
    hyperparameters: Mapping[str, Any]
    #: Overrides of `Preprocessing`.
    image_settings: Mapping[str, Any]
    paper_recipe: PaperRecipe | None
    #: The model to fine-tune, which is `--from`.
    source: str | None
    key: str | None
    classifier: str | None
    class_count: int | None
    labels: str | Sequence[str] | None
    is_normalized: bool


def normalize_flags(flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `flags` that are not None, with the values that a JSON round trip gives."""
    specified = {name: value for name, value in flags.items() if value is not None}
    if "size" in specified:
        specified["size"] = parse_size(specified["size"])
    for name in specified.keys() & {"mean", "std"}:
        specified[name] = np.ravel(specified[name])
    if "uncertain" in specified:
        specified["uncertain"] = str(specified["uncertain"])

    def convert_to_json(value: object) -> object:
        return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)

    return dict(json.loads(json.dumps(specified, default=convert_to_json)))


def parse_options(flags: Mapping[str, Any]) -> TrainOptions:
    """Group and validate the result of `normalize_flags`."""
    remaining = dict(flags)

    def pop_flags(names: Iterable[str]) -> dict[str, Any]:
        return {name: remaining.pop(name) for name in names if name in remaining}

    recipe_name = remaining.pop("recipe", None)
    options = TrainOptions(
        dataset=DatasetOptions(**pop_flags(DATASET_OPTION_NAMES)),
        architecture=pop_flags(_ARCHITECTURE_NAMES),
        hyperparameters=pop_flags(RECIPE_KEYS),
        image_settings=pop_flags(IMAGE_SETTING_NAMES),
        paper_recipe=None if recipe_name is None else get_paper_recipe(recipe_name),
        source=remaining.pop("source", None),
        key=remaining.pop("key", None),
        classifier=remaining.pop("classifier", None),
        class_count=remaining.pop("classes", None),
        labels=remaining.pop("labels", None),
        is_normalized=bool(remaining.pop("normalized", False)),
    )
    if remaining:
        raise TypeError(f"train() got an unexpected keyword argument {min(remaining)!r}")
    return options


def check_option_conflicts(options: TrainOptions) -> None:
    """Check the flags of a new run against each other."""
    if options.classifier not in (None, "keep", "replace"):
        raise DenseNetError(f"--classifier is {options.classifier}, but must be keep or replace.")
    if options.source is None:
        if options.classifier:
            raise DenseNetError(f"--classifier {options.classifier} requires --from MODEL.")
        if options.hyperparameters.get("freeze"):
            raise DenseNetError(
                "--freeze keeps a trained network's features, so it requires --from MODEL."
            )
    elif options.architecture or options.paper_recipe:
        flag = format_flag(min(options.architecture, default="recipe"))
        raise DenseNetError(
            f"--from {options.source} determines the architecture, so it excludes {flag}."
        )


def check_flags_unchanged(flags: Mapping[str, Any], stored_flags: Mapping[str, Any]) -> None:
    """Check the `flags` of a resumed run against those that it was started with."""
    for name, value in flags.items():
        if value != stored_flags.get(name):
            flag = format_flag(name)
            original = f"without {flag}"
            if name in stored_flags:
                original = f"with {flag} {stored_flags[name]}"
            raise DenseNetError(
                f"was started {original}, but {flag} is now {value}.",
                "A resumed run keeps its settings.",
            )


def _get_default_settings(options: TrainOptions, dataset: Dataset) -> dict[str, Any]:
    if options.paper_recipe:
        return dict(options.paper_recipe.settings)
    settings = dict(_FORMAT_DEFAULTS.get(dataset.format, {}))
    if options.source:
        is_frozen = options.hyperparameters.get("freeze")
        settings |= _FROZEN_DEFAULTS if is_frozen else _FINE_TUNING_DEFAULTS
    return settings


def uses_default_hold_out(
    options: TrainOptions, dataset: Dataset, splits: Mapping[str, Split]
) -> bool:
    """Return whether the data has only a training split, and nothing sets `--validation`."""
    settings = {**_get_default_settings(options, dataset), **options.hyperparameters}
    return splits.keys() == {"train"} and "validation" not in settings


def resolve_recipe(options: TrainOptions, dataset: Dataset, splits: Mapping[str, Split]) -> Recipe:
    """Apply the flags to the defaults for the data. `validation` is a hold-out's target size."""
    settings = _get_default_settings(options, dataset)
    if "val" in splits:
        if requested_count := options.hyperparameters.get("validation"):
            raise DenseNetError(
                f"has a validation split, and --validation {requested_count} would hold out "
                "another.",
                "Leave out --validation, or pass the training split's directory as DATA.",
                dataset.path,
            )
        if settings.get("validation") != 0:
            settings["validation"] = len(splits["val"].labels)
    elif uses_default_hold_out(options, dataset, splits):
        settings["validation"] = round(DEFAULT_HOLD_OUT_FRACTION * len(splits["train"].labels))
    settings |= {**options.hyperparameters, "multi_label": splits["train"].is_multi_label}
    if not options.source and not settings.get("augment"):
        settings.setdefault("dropout", DROPOUT_WITHOUT_AUGMENTATION)
    return Recipe(**settings)

"""The earlier versions of the state file, and the behavior that their runs keep when resumed.

Version 1 had no validation splits, `--balance` or multi-label data. It drew a hold-out without
stratification, recognized images by a shorter list of extensions, and assumed that a 16-bit image
uses all its bits.

Version 2 did not store its hold-out, and drew it without regard to groups or identical images.
Its `--balance` renormalized the weights in each batch, and did not affect the epoch's selection.
Versions 1 and 2 both read data sets with reader version 1.

Version 3 stores the hold-out in the training record.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from densenet_cli.backends.protocols import LossConfig
from densenet_cli.common.arrays import Array
from densenet_cli.data.hold_out import select_hold_out
from densenet_cli.data.sampling import RandomPurpose, create_random_stream
from densenet_cli.data.splits import Dataset, Split
from densenet_cli.errors import check_format_version
from densenet_cli.reference.loss import count_classes
from densenet_cli.training.metrics_file import METRIC_COLUMNS, choose_selection_metric
from densenet_cli.training.recipe import Recipe

STATE_VERSION = 3
_VERSION_1_IMAGE_NAME = re.compile(r".\.(jpe?g|jfif|png|bmp|gif|p[gp]m|tiff?|webp)$", re.IGNORECASE)


def migrate_metadata(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a state file's metadata of any version to `STATE_VERSION`."""
    version = metadata["run"]["format_version"]
    check_format_version(version, STATE_VERSION)
    migrated = dict(metadata)
    for migrate in (_migrate_version_1, _migrate_version_2)[version - 1 :]:
        migrated = migrate(migrated)
    return migrated


def _migrate_version_1(metadata: dict[str, Any]) -> dict[str, Any]:
    run = metadata["run"] | {"format_version": 2, "first_version": 1}
    return metadata | {"bit_depth": 16, "run": run}


def _migrate_version_2(metadata: dict[str, Any]) -> dict[str, Any]:
    # Version 1 and the earliest files of version 2 lack the keys that get defaults here.
    run = {"first_version": 2, "given_validation": False} | metadata["run"]
    recipe = {"balance": False, "multi_label": False} | run["recipe"]
    position = run["position"]
    migrated_run = {
        "format_version": 3,
        "first_version": run["first_version"],
        "reader_version": 1,
        "flags": run["options"],
        "recipe": recipe,
        "selection_metric": choose_selection_metric(
            has_validation=recipe["validation"] > 0,
            is_balanced=False,
            is_multi_label=recipe["multi_label"],
        ),
        "checksum": run["checksum"],
        "has_validation_split": run["given_validation"],
        "position": {
            "history": [dict.fromkeys(METRIC_COLUMNS) | row for row in position["history"]],
            "step": position["step"],
            "sample_count": position["seen"],
            "seconds": position["seconds"],
            "loss_sum": position["loss_sum"],
            "correct_count": position["right"],
        },
    }
    return metadata | {"run": migrated_run}


def read_legacy_splits(dataset: Dataset, first_version: int) -> dict[str, Split] | None:
    """Return the splits that a run of `first_version` saw, or None if a new run sees the same."""
    if first_version > 1:
        return None
    training_split = dataset.require_split("train", "all")
    if isinstance(training_split.images, list):
        is_image = [bool(_VERSION_1_IMAGE_NAME.search(path.name)) for path in training_split.images]
        training_split = training_split.select_images(np.flatnonzero(is_image))
    splits = {"train": training_split}
    if test_split := dataset.read_split("test", "val"):
        splits["test"] = test_split
    return splits


def draw_legacy_hold_out(labels: Array, recipe: Recipe, first_version: int) -> Array:
    """Reproduce the hold-out of a run whose state has no training record."""
    if first_version == 1:
        random = create_random_stream(recipe.seed, RandomPurpose.HOLD_OUT)
        return np.sort(random.permutation(len(labels))[: recipe.validation])
    return select_hold_out(labels, np.arange(len(labels)), recipe.validation, recipe.seed)


def create_legacy_balanced_loss(
    labels: Array, class_count: int, first_version: int
) -> LossConfig | None:
    """Return the `--balance` loss of a run of `first_version`, or None if a new run's is equal."""
    if first_version > 2 or labels.ndim == 2:
        return None
    class_weights = 1 / np.maximum(count_classes(labels, class_count), 1)
    return LossConfig(class_weights, normalize_weights=True)

"""Choose the hold-out of a new run, and how validation selects the saved epoch."""

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.data.hold_out import (
    assign_groups,
    assign_strata,
    restore_missing_classes,
    select_hold_out,
)
from densenet_cli.errors import DenseNetError
from densenet_cli.training.metrics_file import SelectionMetric, choose_selection_metric
from densenet_cli.training.recipe import Recipe
from densenet_cli.training.run_data import RunData

NO_INDICES = np.empty(0, np.intp)
# On fewer images, sampling noise decides which epoch is best, and that epoch's score is too high.
MIN_SELECTING_HOLD_OUT_SIZE = 30


def check_hold_out_size(labels: Array, recipe: Recipe) -> None:
    """Check that a hold-out leaves an image of each stratum, and a batch or half of the images."""
    image_count = len(labels)
    stratum_count = len(np.unique(assign_strata(labels)))
    min_training_count = max(stratum_count, min(recipe.batch_size, -(-image_count // 2)))
    max_count = image_count - min_training_count
    if recipe.validation > max_count:
        raise DenseNetError(
            f"has {image_count:,} training images, too few for --validation {recipe.validation}.",
            f"At most {max_count:,} can be held out, and a tenth to a fifth is usual.",
        )


def choose_hold_out(
    data: RunData, recipe: Recipe, *, is_default: bool, source_hold_out: Array | None
) -> Array:
    """Return the indices of about `recipe.validation` training images, in whole groups.

    A default hold-out may be empty. It equals `source_hold_out`, the images that the model to
    fine-tune was not trained on, if there are any and they form whole groups.
    """
    if data.has_validation_split or not recipe.validation:
        return NO_INDICES
    labels = data.training.labels
    groups = assign_groups(data.pixel_digests["train"], data.group_ids)
    indices = source_hold_out if is_default and source_hold_out is not None else NO_INDICES
    if not len(indices) or np.isin(groups, groups[indices]).sum() > len(indices):
        indices = select_hold_out(labels, groups, recipe.validation, recipe.seed)
    indices = restore_missing_classes(labels, groups, indices)
    if not len(indices) and not is_default:
        raise DenseNetError(
            f"has {groups.max() + 1:,} groups of related or identical images, none of which "
            f"--validation {recipe.validation} can hold out.",
            "Choose another --validation. --group-column none ignores the groups of a label file.",
        )
    return indices


def resolve_selection_metric(recipe: Recipe, *, is_default_hold_out: bool) -> SelectionMetric:
    """A small default hold-out only scores the last epoch, unless `--balance` asks to select."""
    is_score_only = (
        is_default_hold_out
        and recipe.validation < MIN_SELECTING_HOLD_OUT_SIZE
        and not recipe.balance
    )
    return choose_selection_metric(
        has_validation=recipe.validation > 0 and not is_score_only,
        is_balanced=recipe.balance,
        is_multi_label=recipe.multi_label,
    )

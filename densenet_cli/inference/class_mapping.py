"""Map a data set's classes to a model's outputs, by name wherever both have names."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from densenet_cli.api.model import Model
from densenet_cli.common.arrays import Array
from densenet_cli.data.label_files.cells import is_empty_class_set, parse_integer
from densenet_cli.data.labels import ClassAliases, normalize_name
from densenet_cli.data.pixels import check_pixel_array
from densenet_cli.data.splits import IGNORED_LABEL, Dataset, Split
from densenet_cli.errors import DenseNetError, add_error_context, format_list
from densenet_cli.io.npy import LazyArray
from densenet_cli.model.stages import IMAGENET_CLASS_COUNT


def _normalize_class_name(name: str) -> str:
    """Ignore case and spacing, and spell the number "2.0" as "2"."""
    number = parse_integer(name)
    return normalize_name(name) if number is None else str(number)


def match_class_names(
    class_names: Sequence[str], output_aliases: Sequence[ClassAliases] | None
) -> dict[str, int]:
    """Map each of `class_names` that identifies exactly one output to that output's index.

    An exact match takes precedence over a normalized one. If `output_aliases` is None, a decimal
    name is an index.
    """
    if output_aliases is None:
        return {name: int(name) for name in class_names if name.isdecimal()}
    matches: dict[str, int] = {}
    for get_key in (_normalize_class_name, str):
        outputs_by_key = defaultdict(set)
        for output_index, aliases in enumerate(output_aliases):
            for alias in aliases:
                outputs_by_key[get_key(alias)].add(output_index)
        for name in class_names:
            if len(outputs := outputs_by_key[get_key(name)]) == 1:
                matches[name] = min(outputs)
    return matches


def check_label_range(split: Split, labels: Array, class_count: int) -> None:
    """Raise if one of `labels`, which are class indices of `split`, is out of range."""
    invalid_labels = labels[(labels < 0) | (labels >= class_count)]
    if len(invalid_labels):
        raise _create_range_error(split, invalid_labels[0], class_count)


def _create_range_error(split: Split, label: int, class_count: int) -> DenseNetError:
    return DenseNetError(
        f"the {split.name} split has the label {label}, outside 0 to {class_count - 1}."
    )


def _check_numeric_order(class_names: Sequence[str], output_count: int) -> None:
    """Raise if decimal names select other outputs when sorted as text, as torchvision does."""
    if any(name != str(int(name)) for name in class_names):
        return  # With leading zeros, the numeric order is the text order.
    text_order = sorted(map(str, range(output_count)))
    output_by_name = {name: output_index for output_index, name in enumerate(text_order)}
    # A name of several digits shows the ambiguity most clearly.
    for name in sorted(class_names, key=lambda name: (len(name) < 2, int(name))):
        if output_by_name.get(name, int(name)) != int(name):
            last_index = output_count - 1
            raise DenseNetError(
                f"class {name} may be output {name}, or output {output_by_name[name]} if the model "
                "was trained on directories sorted as text, as torchvision and Keras sort them.",
                f"List the classes in the outputs' order with --labels FILE. `seq 0 {last_index}` "
                f"writes the first order, and `seq 0 {last_index} | sort` the second.",
            )


def _create_unmatched_error(
    split: Split, names: Sequence[str], output_aliases: list[ClassAliases] | None, output_count: int
) -> DenseNetError:
    """Explain why each of `names` has no output: it matches either several or none."""
    candidates = [
        output_index
        for output_index, aliases in enumerate(output_aliases or ())
        if _normalize_class_name(names[0]) in map(_normalize_class_name, aliases)
    ]
    if candidates:
        return DenseNetError(
            f"the class {names[0]} is ambiguous: it names the outputs {format_list(candidates)}.",
            "Rename it to an id or a name that only one output has, here or in --labels FILE.",
        )
    model_classes = f"{output_count} unnamed ones"
    if output_aliases:
        model_classes = format_list(aliases[-1] for aliases in output_aliases)
    return DenseNetError(
        f"the {split.name} split has the classes {format_list(names)}, but the model has "
        f"{model_classes}.",
        "Name the model's classes with --labels FILE, one on each line.",
    )


def _find_outputs(
    split: Split, output_aliases: list[ClassAliases] | None, output_count: int, is_ordered: bool
) -> list[int]:
    """Return the output of each named class. `is_ordered` data has a standard class order."""
    names = split.class_names or ()
    matches = match_class_names(names, output_aliases)
    is_matched_by_index = output_aliases is None or not matches
    names_are_all_indices = set(names) == set(map(str, range(output_count)))
    if not matches and (output_count == IMAGENET_CLASS_COUNT or names_are_all_indices):
        matches = match_class_names(names, None)
    if unmatched_names := [name for name in names if name not in matches]:
        if is_ordered and len(names) == output_count:
            return list(range(output_count))
        raise _create_unmatched_error(split, unmatched_names, output_aliases, output_count)
    if is_matched_by_index and not is_ordered:
        _check_numeric_order(names, output_count)
    if (max_output := max(matches.values())) >= output_count:
        raise _create_range_error(split, max_output, output_count)
    return [matches[name] for name in names]


def _map_rows(split: Split, outputs: list[int] | None, output_count: int) -> Array:
    """Return multi-label rows with `IGNORED_LABEL` for each output that has no column."""
    image_count, column_count = split.labels.shape
    if outputs is None and column_count == output_count:
        return split.labels
    if outputs is None or len(set(outputs)) < column_count:
        raise DenseNetError(
            f"its {column_count} label columns do not each match one of the model's "
            f"{output_count} outputs."
        )
    rows = np.full((image_count, output_count), IGNORED_LABEL, np.int8)
    rows[:, outputs] = split.labels
    return rows


def _get_output_aliases(model: Model) -> tuple[list[ClassAliases] | None, int]:
    """Return the names and the number of the model's classes. A single output has two classes."""
    class_count = max(model.network.shape.class_count, 2)
    has_names = len(model.class_names or ()) == class_count
    return model.class_names if has_names else None, class_count


def map_labels_to_outputs(model: Model, dataset: Dataset, split: Split, normalized: bool) -> Array:
    """Return `split.labels` in terms of the model's outputs, and check its array of images."""
    output_aliases, output_count = _get_output_aliases(model)
    with add_error_context(dataset.path):
        outputs = None
        if split.class_names:
            is_ordered = dataset.has_standard_class_order
            outputs = _find_outputs(split, output_aliases, output_count, is_ordered)
        if split.is_multi_label:
            labels = _map_rows(split, outputs, output_count)
        else:
            check_label_range(split, split.labels, len(outputs) if outputs else output_count)
            labels = np.array(outputs)[split.labels] if outputs else split.labels
        if isinstance(split.images, LazyArray):
            check_pixel_array(split.images, model.preprocessor.channel_count, normalized)
    return labels


def _resolve_numeric_names(model: Model, split: Split) -> Split:
    """Name `split`'s integer labels if they are the model's class names, and not its indices."""
    output_aliases, output_count = _get_output_aliases(model)
    if output_aliases is None or split.class_names or split.is_multi_label:
        return split
    unique_labels, class_indices = np.unique(split.labels, return_inverse=True)
    names = tuple(map(str, unique_labels.tolist()))
    matches = match_class_names(names, output_aliases)
    moved_names = [name for name in matches if matches[name] != int(name)]
    if len(matches) < len(names) or not moved_names:
        return split
    if unique_labels[0] < 0 or unique_labels[-1] >= output_count:
        return replace(split, labels=class_indices, class_names=names)
    name = moved_names[0]
    raise DenseNetError(
        f'the label {name} of the {split.name} split may be the class named "{name}" or output '
        f'{name}, which is named "{output_aliases[int(name)][-1]}".',
        "If the labels are names, save them as strings: y.astype(str). If they are indices, add "
        f"--labels FILE with the lines of `seq 0 {output_count - 1}`.",
    )


def _convert_to_rows(model: Model, dataset: Dataset, split: Split) -> Split:
    """Convert single-label `split` to the multi-label rows that its file represents."""
    columns = dataset.label_summary.label_columns if dataset.label_summary else ()
    names = split.class_names
    if len(columns) == 1 and names and set(names) <= {"0", "1"}:
        column = np.array([int(name) for name in names], np.int8)[split.labels]
        return replace(split, labels=column[:, None], class_names=tuple(columns))
    class_count = len(names) if names else model.network.shape.class_count
    check_label_range(split, split.labels, class_count)
    rows = (split.labels[:, None] == np.arange(class_count)).astype(np.int8)
    if not names:
        return replace(split, labels=rows)
    # If no row joins several names, "No Finding" was read as a class, but it means none of them.
    matches = match_class_names(names, model.class_names)
    is_class = [name in matches or not is_empty_class_set(name) for name in names]
    return replace(split, labels=rows[:, is_class], class_names=tuple(compress(names, is_class)))


def map_evaluation_labels(
    model: Model, dataset: Dataset, split: Split, normalized: bool, *, is_training_data: bool
) -> Array:
    """Return `split`'s labels in the form of the model's outputs: class indices, or rows.

    A multi-label model is scored on each output separately, even if every image has one label.
    Training takes integer labels as indices, so they are unambiguous if `is_training_data`.
    """
    with add_error_context(dataset.path):
        if split.is_multi_label and not model.is_multi_label:
            raise DenseNetError(
                f"is multi-label, with {split.labels.shape[1]} label columns, but the model "
                "predicts one class for each image.",
                "If each output was trained independently, add --activation sigmoid.",
            )
        if not is_training_data:
            split = _resolve_numeric_names(model, split)
        if model.is_multi_label and not split.is_multi_label:
            split = _convert_to_rows(model, dataset, split)
        labels = map_labels_to_outputs(model, dataset, split, normalized)
        if model.is_multi_label:
            labels = np.where(model.trained_mask, labels, IGNORED_LABEL)
        if (labels == IGNORED_LABEL).all():
            raise DenseNetError(
                f"all labels of the {split.name} split's {len(labels):,} images are uncertain or "
                "missing.",
                "--uncertain 0 or --uncertain 1 scores the uncertain ones.",
            )
    return labels

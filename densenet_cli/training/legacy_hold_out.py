"""Recognize the training data of a run that began with state version 1 or 2.

Its model file has no training record, or one of the images as an earlier reader of label files
listed them. Its state has their checksum and the settings that reproduce the hold-out.
"""

from pathlib import Path

import numpy as np

from densenet_cli.api.model import Model
from densenet_cli.common.arrays import Array
from densenet_cli.data.datasets import open_dataset
from densenet_cli.data.splits import Dataset, Split
from densenet_cli.errors import DenseNetError
from densenet_cli.inference.class_mapping import map_labels_to_outputs
from densenet_cli.io.streams import PathLike
from densenet_cli.training.migrations import draw_legacy_hold_out, read_legacy_splits
from densenet_cli.training.options import parse_options
from densenet_cli.training.prepared_data import compute_training_checksum, load_split_batches
from densenet_cli.training.run_directory import find_state_file
from densenet_cli.training.state import read_config, read_state
from densenet_cli.training.validation import NO_INDICES


def _resolve_paths(split: Split) -> set[Path]:
    return {path.resolve() for path in split.images} if isinstance(split.images, list) else set()


def find_legacy_hold_out(model_path: PathLike, dataset: Dataset, split: Split) -> Array | None:
    """Return the indices of the images of `split` that the run held out. There may be none.

    `model_path` is a run's directory or a model file in it. Return None if that has no run of
    version 1 or 2, or if `split` is not part of that run's training data.
    """
    # The earlier reader trained on the validation and test rows of some label files.
    if split.name not in ("train", "all") and dataset.label_summary is None:
        return None
    state_path = find_state_file(model_path)
    if state_path is None or read_config(state_path).first_version > 2:
        return None
    state = read_state(state_path)
    config = state.config
    options = parse_options(config.flags)
    model = Model(state.session_state.network, config.preprocessing)
    try:
        with open_dataset(
            dataset.path, options.dataset, reader_version=config.reader_version
        ) as legacy_dataset:
            legacy_splits = read_legacy_splits(legacy_dataset, config.first_version)
            if legacy_splits:
                legacy_split = legacy_splits["train"]
            else:
                legacy_split = legacy_dataset.require_split("train", "all")
            if isinstance(split.images, list) and _resolve_paths(split).isdisjoint(
                _resolve_paths(legacy_split)
            ):
                return None
            labels = map_labels_to_outputs(
                model, legacy_dataset, legacy_split, options.is_normalized
            )
            batches = load_split_batches(legacy_dataset, legacy_split, model, failures=[])
            checksum = compute_training_checksum(labels, batches)
    except DenseNetError:
        return None  # The run could not have read this data.
    if checksum != config.checksum:
        return None
    if config.has_validation_split:
        return NO_INDICES

    indices = draw_legacy_hold_out(labels, config.recipe, config.first_version)
    if not isinstance(split.images, list) or not isinstance(legacy_split.images, list):
        return indices
    # The current reader may list other files, such as none whose label is missing.
    held_out_paths = _resolve_paths(legacy_split.select_images(indices))
    return np.flatnonzero([path.resolve() in held_out_paths for path in split.images])

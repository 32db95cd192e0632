"""Read the data and build the state for a new run, or check the data of a resumed run."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from densenet_cli.api.model import Model
from densenet_cli.backends.protocols import TrainingState
from densenet_cli.common.arrays import Array
from densenet_cli.common.progress import ProgressCallback
from densenet_cli.data.datasets import open_dataset
from densenet_cli.data.splits import Dataset, Split
from densenet_cli.data.training_record import (
    create_training_record,
    detect_training_images,
    find_hold_out,
)
from densenet_cli.errors import DenseNetError, add_error_context
from densenet_cli.io.streams import PathLike
from densenet_cli.model.parameters import Parameters
from densenet_cli.training.initial_model import ClassifierOrigin, create_initial_model
from densenet_cli.training.migrations import draw_legacy_hold_out, read_legacy_splits
from densenet_cli.training.options import parse_options, resolve_recipe, uses_default_hold_out
from densenet_cli.training.prepared_data import (
    PreparedSplit,
    fill_normalization,
    prepare_splits,
)
from densenet_cli.training.recipe import Recipe
from densenet_cli.training.run_data import DataSummary, RunData
from densenet_cli.training.state import RunConfig, RunPosition, RunState
from densenet_cli.training.validation import (
    NO_INDICES,
    check_hold_out_size,
    choose_hold_out,
    resolve_selection_metric,
)

FLOAT32 = np.dtype(np.float32)


class RunSetup(NamedTuple):
    state: RunState
    #: The state's current network with its preprocessing.
    model: Model
    splits: dict[str, PreparedSplit]
    data_summary: DataSummary
    classifier_origin: ClassifierOrigin


def _read_splits(dataset: Dataset) -> dict[str, Split]:
    """Read the training split, and the validation and test splits that exist."""
    splits = {"train": dataset.require_split("train", "all")}
    for name in ("val", "test"):
        if split := dataset.read_split(name):
            splits[name] = split
    return splits


def _create_initial_state(
    model: Model,
    flags: Mapping[str, Any],
    recipe: Recipe,
    data: RunData,
    hold_out_indices: Array,
    is_default_hold_out: bool,
) -> RunState:
    if not data.has_validation_split:
        recipe = replace(recipe, validation=len(hold_out_indices))
    config = RunConfig(
        flags=flags,
        recipe=recipe,
        selection_metric=resolve_selection_metric(recipe, is_default_hold_out=is_default_hold_out),
        preprocessing=model.preprocessing,
        training_record=create_training_record(data.source_digests, hold_out_indices),
        checksum=data.checksum,
        has_validation_split=data.has_validation_split,
    )
    velocity = Parameters(model.network.shape, FLOAT32).network
    return RunState(config, RunPosition(), TrainingState(model.network, velocity))


def set_up_new_run(
    data_path: PathLike,
    flags: Mapping[str, Any],
    directory: Path,
    thread_count: int | None,
    progress: ProgressCallback,
) -> RunSetup:
    """Read `data_path`, cache it in `directory`, and build the state that `flags` describe."""
    options = parse_options(flags)
    with open_dataset(data_path, options.dataset) as dataset:
        source_splits = _read_splits(dataset)
        recipe = resolve_recipe(options, dataset, source_splits)
        model, classifier_origin = create_initial_model(
            options, recipe.seed, dataset, source_splits["train"], thread_count
        )
        is_default_hold_out = uses_default_hold_out(options, dataset, source_splits)
        if "val" not in source_splits and not is_default_hold_out:
            with add_error_context(dataset.path):
                check_hold_out_size(source_splits["train"].labels, recipe)
        prepared = prepare_splits(
            dataset, source_splits, model, options.is_normalized, directory, progress
        )
        data = RunData(dataset, source_splits, prepared)

    source_record = model.training_record
    source_hold_out = find_hold_out(source_record, data.source_digests) if source_record else None
    with add_error_context(dataset.path):
        hold_out_indices = choose_hold_out(
            data, recipe, is_default=is_default_hold_out, source_hold_out=source_hold_out
        )
    preprocessing = fill_normalization(model.preprocessing, recipe.normalize, data.training.samples)
    network = Parameters.from_network(model.network, FLOAT32).network
    model = Model(network, preprocessing, thread_count)

    splits = data.apply_hold_out(hold_out_indices)
    summary = data.summarize_splits(splits, model)
    if is_default_hold_out and not len(hold_out_indices):
        summary = summary._replace(is_hold_out_impossible=True)
    if source_hold_out is not None:
        trained_indices = np.setdiff1d(hold_out_indices, source_hold_out)
        summary = summary._replace(source_trained_count=len(trained_indices))
    elif source_record and detect_training_images(source_record, data.source_digests):
        summary = summary._replace(has_partial_source_overlap=True)
    state = _create_initial_state(model, flags, recipe, data, hold_out_indices, is_default_hold_out)
    return RunSetup(state, model, splits, summary, classifier_origin)


def set_up_resumed_run(
    data_path: PathLike,
    flags: Mapping[str, Any],
    state: RunState,
    directory: Path,
    thread_count: int | None,
    progress: ProgressCallback,
) -> RunSetup:
    """Read `data_path` as the run of `state` first did. `flags` may relocate its images."""
    config = state.config
    options = parse_options({**config.flags, **flags})
    model = Model(state.session_state.network, config.preprocessing, thread_count)
    with open_dataset(data_path, options.dataset, reader_version=config.reader_version) as dataset:
        source_splits = read_legacy_splits(dataset, config.first_version) or _read_splits(dataset)
        prepared = prepare_splits(
            dataset, source_splits, model, options.is_normalized, directory, progress
        )
        data = RunData(dataset, source_splits, prepared)

    hold_out_indices: Array | None = NO_INDICES
    if config.training_record:
        hold_out_indices = find_hold_out(config.training_record, data.source_digests)
    elif not config.has_validation_split:
        hold_out_indices = draw_legacy_hold_out(
            data.training.labels, config.recipe, config.first_version
        )
    is_same_data = data.checksum == config.checksum
    has_same_splits = data.has_validation_split == config.has_validation_split
    if hold_out_indices is None or not is_same_data or not has_same_splits:
        raise DenseNetError(
            f"has other training images, labels or splits than the run in {directory} began with.",
            "Pass the original data, or start a new run in another directory.",
            data_path,
        )

    record = create_training_record(data.source_digests, hold_out_indices)
    state = state._replace(config=replace(config, training_record=record))
    splits = data.apply_hold_out(hold_out_indices)
    return RunSetup(state, model, splits, data.summarize_splits(splits, model), "kept")

"""Train or fine-tune a network, in a directory from which the run can always be resumed."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from densenet_cli.api.model import load_model
from densenet_cli.backends.protocols import (
    Backend,
    LossConfig,
    NetworkExecutor,
    StepConfig,
    TrainingData,
    TrainingSession,
)
from densenet_cli.backends.selection import create_backend
from densenet_cli.common.arrays import Array
from densenet_cli.common.progress import ProgressCallback
from densenet_cli.data.image_directories import RUN_STATE_FILE
from densenet_cli.data.options import DATASET_OPTION_NAMES
from densenet_cli.errors import DenseNetError, add_error_context
from densenet_cli.io.streams import PathLike
from densenet_cli.model.network_weights import Network
from densenet_cli.reference.loss import compute_balanced_weights
from densenet_cli.training.callbacks import TrainingCallback, TrainingRun
from densenet_cli.training.classifier_session import ClassifierSession, LinearClassifier
from densenet_cli.training.evaluation import (
    SplitEvaluation,
    find_unpredicted_classes,
    iterate_prediction_counts,
    select_checked_splits,
)
from densenet_cli.training.loop import run_epochs
from densenet_cli.training.migrations import create_legacy_balanced_loss
from densenet_cli.training.options import (
    check_flags_unchanged,
    check_option_conflicts,
    normalize_flags,
    parse_options,
)
from densenet_cli.training.prepared_data import embed_splits
from densenet_cli.training.recipe import serialize_recipe
from densenet_cli.training.run_directory import (
    check_output_has_no_images,
    contains_run,
    lock_run_directory,
)
from densenet_cli.training.run_setup import RunSetup, set_up_new_run, set_up_resumed_run
from densenet_cli.training.state import RunState, read_state


def train(
    data: PathLike,
    output: PathLike,
    *,
    resume: bool = False,
    threads: int | None = None,
    device: str = "cpu",
    compute_precision: str | None = None,
    callback: TrainingCallback | None = None,
    **flags: Any,
) -> TrainingRun:
    """Do what `densenet train DATA -o OUTPUT` does, with its flags as keyword arguments.

    `threads`, `device` and `compute_precision` are not stored, so they may change on `resume`.
    """
    callback = callback or TrainingCallback()
    progress = callback.on_preparation_progress
    flags = normalize_flags(flags)
    options = parse_options(flags)
    check_output_has_no_images(output, data)
    with lock_run_directory(output) as directory:
        stored_state = _read_resumable_state(directory, resume, flags)
        if stored_state:
            is_frozen = stored_state.config.recipe.freeze
        else:
            check_option_conflicts(options)
            is_frozen = bool(flags.get("freeze"))
        # With --freeze, the device only runs inference, at the precision that `eval` will use.
        backend = create_backend(
            device,
            thread_count=threads,
            compute_precision=compute_precision,
            for_training=not is_frozen,
        )
        if stored_state:
            setup = set_up_resumed_run(data, flags, stored_state, directory, threads, progress)
        else:
            setup = set_up_new_run(data, flags, directory, threads, progress)
        if is_frozen:
            setup = _replace_images_by_embeddings(setup, backend, directory, progress)

        run = TrainingRun(
            model=setup.model,
            recipe=setup.state.config.recipe,
            history=setup.state.position.history,
            selection_metric=setup.state.config.selection_metric,
            classifier_origin=setup.classifier_origin,
            data_summary=setup.data_summary,
            device=backend.device,
            compute_precision=backend.compute_precision,
            is_resumed=stored_state is not None,
        )
        history, evaluations = run_epochs(
            _create_session(setup, backend), setup.state, setup.splits, directory, run, callback
        )
        model = load_model(
            directory, threads=threads, device=device, compute_precision=compute_precision
        )
    unpredicted_classes = _find_unpredicted_classes(model.network, evaluations, setup, backend)
    return replace(run, model=model, history=history, unpredicted_classes=unpredicted_classes)


def _read_resumable_state(
    directory: Path, resume: bool, flags: Mapping[str, Any]
) -> RunState | None:
    """Return the state in `directory`, or None if a new run may start there."""
    with add_error_context(directory):
        if not contains_run(directory):
            if resume and flags.keys() <= {*DATASET_OPTION_NAMES, "normalized"}:
                raise DenseNetError(
                    "contains no run to resume, and no flag describes a new one.",
                    "Check the path after -o. To start a new run, leave out --resume.",
                )
            return None
        if not resume:
            raise DenseNetError(
                "already contains a run.",
                "Add --resume to continue it, or choose another output directory.",
            )
        state = read_state(directory / RUN_STATE_FILE)
        stored_flags = {**serialize_recipe(state.config.recipe), **state.config.flags}
        # The images may have moved since the run started. Their checksum is verified later.
        fixed_flags = {name: value for name, value in flags.items() if name != "image_root"}
        check_flags_unchanged(fixed_flags, stored_flags)
    return state


def _replace_images_by_embeddings(
    setup: RunSetup, backend: Backend, directory: Path, progress: ProgressCallback
) -> RunSetup:
    executor = backend.compile_network(
        setup.model.network, setup.model.preprocessor.normalization, reproducible=True
    )
    return setup._replace(splits=embed_splits(setup.splits, executor, directory, progress))


def _create_loss_config(setup: RunSetup) -> LossConfig:
    config = setup.state.config
    if not config.recipe.balance:
        return LossConfig()
    training = setup.splits["train"]
    labels = training.labels[training.indices]
    class_count = setup.model.network.shape.class_count
    legacy_config = create_legacy_balanced_loss(labels, class_count, config.first_version)
    return legacy_config or LossConfig(compute_balanced_weights(labels, class_count))


def _create_session(setup: RunSetup, backend: Backend) -> TrainingSession:
    recipe = setup.state.config.recipe
    session_state = setup.state.session_state
    step_config = StepConfig(_create_loss_config(setup), recipe.weight_decay, recipe.dropout)
    training = setup.splits["train"]
    if recipe.freeze:
        return ClassifierSession(session_state, step_config, training.samples, training.labels)
    data = TrainingData(training.samples, training.labels, setup.model.preprocessor.normalization)
    return backend.create_session(session_state, step_config, data)


def _find_unpredicted_classes(
    network: Network, evaluations: Sequence[SplitEvaluation], setup: RunSetup, backend: Backend
) -> list[int]:
    """Use the `evaluations` of the saved `network` or, if there are none, run it."""
    splits = select_checked_splits(setup.splits)
    counts: Iterable[Array] = [evaluation.prediction_counts for evaluation in evaluations]
    if not evaluations:
        preprocessor = setup.model.preprocessor
        executor: NetworkExecutor
        if setup.state.config.recipe.freeze:
            executor = LinearClassifier(network)
        else:
            executor = backend.compile_network(network, preprocessor.normalization)
        counts = iterate_prediction_counts(executor, splits, preprocessor.image_size)
    return find_unpredicted_classes(splits, counts, network.shape.class_count)

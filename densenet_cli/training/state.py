"""The state from which a run resumes, and its file format.

The file is a safetensors file with a model file's metadata. Each tensor's key starts with its role:
"current", "velocity" or "best". The metadata key "run" holds the rest. `migrations` lists the
format's versions.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from densenet_cli.backends.protocols import StepTotals, TrainingState
from densenet_cli.checkpoints.assembly import assemble_network
from densenet_cli.checkpoints.keys import build_state_dict
from densenet_cli.checkpoints.serialization import (
    Metadata,
    build_checkpoint,
    build_model_metadata,
    read_metadata,
    read_tensors,
    write_tensors,
)
from densenet_cli.data.datasets import READER_VERSION
from densenet_cli.data.preprocessing import Preprocessing
from densenet_cli.data.training_record import TrainingRecord
from densenet_cli.errors import add_error_context, translate_parse_errors
from densenet_cli.io.streams import open_input_file
from densenet_cli.model.network_weights import Network
from densenet_cli.training.metrics_file import EpochMetrics, SelectionMetric
from densenet_cli.training.migrations import STATE_VERSION, migrate_metadata
from densenet_cli.training.recipe import Recipe, deserialize_recipe, serialize_recipe


@dataclass(frozen=True)
class RunConfig:
    """What is fixed when a run starts. It excludes the device and the thread count."""

    #: The flags that the user specified, as `options.normalize_flags` returns them.
    flags: Mapping[str, Any]
    recipe: Recipe
    selection_metric: SelectionMetric
    preprocessing: Preprocessing
    #: None only in a state that was migrated, until its data has been read.
    training_record: TrainingRecord | None
    #: The result of `compute_training_checksum`.
    checksum: int
    #: Whether the data has a validation split of its own.
    has_validation_split: bool
    reader_version: int = READER_VERSION
    #: The format version with which the run started.
    first_version: int = STATE_VERSION


@dataclass
class RunPosition:
    """A run's progress. `step`, `sample_count` and `seconds` cover the current epoch."""

    history: list[EpochMetrics] = field(default_factory=list)
    step: int = 0
    sample_count: int = 0
    seconds: float = 0.0

    @property
    def epoch(self) -> int:
        """The index of the current epoch, which is the number of finished epochs."""
        return len(self.history)


class RunState(NamedTuple):
    config: RunConfig
    position: RunPosition
    session_state: TrainingState
    #: The network of the best epoch so far, or None if no validation has selected one.
    best_network: Network | None = None

    @property
    def selected_network(self) -> Network:
        """The network for the model file, if the state is at the end of an epoch."""
        return self.best_network or self.session_state.network


def _serialize_run(state: RunState) -> Metadata:
    config = state.config
    return {
        "format_version": STATE_VERSION,
        "first_version": config.first_version,
        "reader_version": config.reader_version,
        "flags": dict(config.flags),
        "recipe": serialize_recipe(config.recipe),
        "selection_metric": config.selection_metric,
        "checksum": config.checksum,
        "has_validation_split": config.has_validation_split,
        "position": {
            "history": state.position.history,
            "step": state.position.step,
            "sample_count": state.position.sample_count,
            "seconds": state.position.seconds,
            "loss_sum": float(state.session_state.totals.loss_sum),
            "correct_count": float(state.session_state.totals.correct_count),
        },
    }


def _deserialize_config(metadata: Metadata) -> RunConfig:
    run = metadata["run"]
    model_settings = build_checkpoint({}, metadata)
    return RunConfig(
        flags=run["flags"],
        recipe=deserialize_recipe(run["recipe"]),
        selection_metric=run["selection_metric"],
        preprocessing=model_settings.preprocessing,
        training_record=model_settings.training_record,
        checksum=run["checksum"],
        has_validation_split=run["has_validation_split"],
        reader_version=run["reader_version"],
        first_version=run["first_version"],
    )


def write_state(path: Path, state: RunState) -> None:
    network = state.session_state.network
    networks = {"current": network, "velocity": state.session_state.velocity}
    if state.best_network:
        networks["best"] = state.best_network
    tensors = {
        f"{role}.{key}": array
        for role, role_network in networks.items()
        for key, array in build_state_dict(role_network).items()
    }
    config = state.config
    metadata = build_model_metadata(network, config.preprocessing, config.training_record)
    write_tensors(path, tensors, metadata | {"run": _serialize_run(state)})


def read_state(path: Path) -> RunState:
    """Read a state file of any version. The resumed run may replace the file."""
    with (
        open_input_file(path, protect=False) as file,
        add_error_context(path),
        translate_parse_errors("training state"),
    ):
        tensors, stored_metadata = read_tensors(file)
        metadata = migrate_metadata(stored_metadata)
        checkpoint = build_checkpoint(tensors, metadata)
        roles = {key.partition(".")[0] for key in tensors}
        networks = {role: assemble_network(checkpoint, role).network for role in roles}
        fields = metadata["run"]["position"]
        totals = StepTotals(fields["loss_sum"], fields["correct_count"])
        return RunState(
            _deserialize_config(metadata),
            RunPosition(
                fields["history"], fields["step"], fields["sample_count"], fields["seconds"]
            ),
            TrainingState(networks["current"], networks["velocity"], totals),
            networks.get("best"),
        )


def read_config(path: Path) -> RunConfig:
    """Read a state file's configuration without its tensors."""
    with (
        open_input_file(path) as file,
        add_error_context(path),
        translate_parse_errors("training state"),
    ):
        return _deserialize_config(migrate_metadata(read_metadata(file)))

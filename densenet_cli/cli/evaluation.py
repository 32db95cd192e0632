"""The flags and the steps that `eval`, `plot confusion` and `plot roc` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from densenet_cli.cli import options
from densenet_cli.cli.dataset_flags import DatasetFlags
from densenet_cli.cli.device_flags import DeviceFlags
from densenet_cli.cli.network_flags import ModelFlags
from densenet_cli.common.progress import ProgressCallback

if TYPE_CHECKING:
    from densenet_cli.common.arrays import Array
    from densenet_cli.data.splits import Dataset, Split
    from densenet_cli.inference.evaluate import Evaluation


@dataclass
class EvaluationFlags:
    split: Annotated[
        Any,
        options.create_choice_option(
            "--split",
            "train|val|test|all",
            "The images to score. Default: test, or else val, or else the model's hold-out.",
        ),
    ] = None
    normalized: options.Normalized = False
    threads: options.Threads = None


def _find_legacy_hold_out(model_path: str, dataset: "Dataset", split: "Split") -> "Array | None":
    """Import the training package only if the model file alone does not identify the hold-out."""
    from densenet_cli.training.legacy_hold_out import find_legacy_hold_out

    return find_legacy_hold_out(model_path, dataset, split)


@contextmanager
def run_evaluation(
    model_path: str,
    data_path: str,
    output_path: str | None,
    flags: EvaluationFlags,
    model_flags: ModelFlags,
    dataset_flags: DatasetFlags,
    device_flags: DeviceFlags,
    progress: ProgressCallback,
) -> "Iterator[Evaluation]":
    """Load the model and evaluate it. The results can be read until the `with` block ends."""
    from densenet_cli.api.model import load_model
    from densenet_cli.inference.evaluate import evaluate_model

    model = load_model(model_path, threads=flags.threads, **vars(model_flags), **vars(device_flags))
    with evaluate_model(
        model,
        data_path,
        dataset_flags.to_options(),
        split_name=flags.split,
        find_legacy_hold_out=partial(_find_legacy_hold_out, model_path),
        output_path=output_path,
        normalized=flags.normalized,
        progress=progress,
    ) as evaluation:
        yield evaluation

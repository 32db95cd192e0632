"""What `train` reports: its result, and the events of a run."""

from dataclasses import dataclass, field
from typing import NamedTuple

from densenet_cli.api.model import Model
from densenet_cli.training.initial_model import ClassifierOrigin
from densenet_cli.training.metrics_file import EpochMetrics, SelectionMetric, select_epoch
from densenet_cli.training.recipe import Recipe
from densenet_cli.training.run_data import DataSummary


@dataclass(frozen=True)
class TrainingRun:
    """The description of a run. In the result of `train`, `model` has the saved weights."""

    model: Model
    recipe: Recipe
    history: list[EpochMetrics]
    selection_metric: SelectionMetric
    classifier_origin: ClassifierOrigin
    data_summary: DataSummary
    device: str
    compute_precision: str | None
    is_resumed: bool
    #: The classes that the saved model never predicts. They are known only in the result.
    unpredicted_classes: list[int] = field(default_factory=list)

    @property
    def selected_epoch(self) -> EpochMetrics:
        """The row of `history` whose model was saved."""
        return select_epoch(self.history, self.selection_metric)


class StepProgress(NamedTuple):
    """`loss` and `accuracy` cover the current epoch, which counts from 0."""

    epoch: int
    loss: float
    accuracy: float
    images_per_second: float
    #: The mean duration of the steps since the previous report.
    seconds_per_step: float
    completed_step_count: int
    total_step_count: int
    is_last_step_of_epoch: bool


class TrainingCallback:
    """Receives a run's events on the thread that called `train`. This base class ignores them."""

    def on_preparation_progress(self, description: str, completed: int, total: int) -> None: ...

    def on_start(self, run: TrainingRun) -> None: ...

    def on_step_progress(self, progress: StepProgress) -> None:
        """Called after the first step, after each epoch's last, and about once a second."""

    def on_epoch_saved(self, metrics: EpochMetrics) -> None: ...

    def on_interruption_saved(self) -> None: ...

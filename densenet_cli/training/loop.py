"""The training loop. It can stop and resume after any step.

A session may only enqueue a step, and reading anything from it waits for the device. So the loop
does little between steps, reads the totals about once a second, and writes its files on another
thread.
"""

import math
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from densenet_cli.backends.protocols import BatchSpec, TrainingSession, TrainingState
from densenet_cli.checkpoints.keys import build_state_dict
from densenet_cli.common.arrays import Array
from densenet_cli.data.sampling import BatchSampler
from densenet_cli.errors import DenseNetError
from densenet_cli.training.background_writer import BackgroundWriter
from densenet_cli.training.callbacks import StepProgress, TrainingCallback, TrainingRun
from densenet_cli.training.evaluation import SplitEvaluation, evaluate_split
from densenet_cli.training.metrics_file import METRIC_COLUMNS, EpochMetrics, select_epoch
from densenet_cli.training.prepared_data import PreparedSplit
from densenet_cli.training.run_directory import save_run
from densenet_cli.training.signals import defer_signals
from densenet_cli.training.state import RunPosition, RunState

SYNC_INTERVAL_SECONDS = 1.0
MIN_CPU_EVALUATION_BATCH_SIZE = 64


class Trainer:
    """Drives `session` from `state`. `splits` has "train", and may have "val" and "test"."""

    def __init__(
        self,
        session: TrainingSession,
        state: RunState,
        splits: Mapping[str, PreparedSplit],
        device: str,
        callback: TrainingCallback,
    ) -> None:
        self._session = session
        self._device = device
        self._config = state.config
        self._recipe = state.config.recipe
        self._position = replace(state.position)
        self._best_network = state.best_network
        self._splits = splits
        self._callback = callback
        training = splits["train"]
        self._sampler = BatchSampler(training.indices, self._recipe.batch_size, self._recipe.seed)
        # The session's totals count each ignored label as 0, so the means divide by this too.
        self._labeled_fraction = float((training.labels[training.indices] >= 0).mean())
        self._batches = self._draw_batches()
        self._sync_time = time.perf_counter()
        self._next_sync_time = 0.0  # The first step, which also plans or compiles, is timed alone.
        self._unsynced_step_count = 0
        #: The evaluations of the selected epoch. Empty if that epoch preceded `state`.
        self.selected_evaluations: list[SplitEvaluation] = []

    @property
    def is_finished(self) -> bool:
        return self._position.epoch >= self._recipe.epochs

    @property
    def has_remaining_steps(self) -> bool:
        """Whether the current epoch has a batch left."""
        return bool(self._batches)

    def _draw_batches(self) -> deque[Array]:
        return deque(self._sampler.draw_batches(self._position.epoch, self._position.sample_count))

    def run_step(self) -> None:
        position = self._position
        indices = self._batches.popleft()
        augmentation = None
        if self._recipe.augment:
            augmentation = self._sampler.draw_augmentation(
                position.epoch, position.step, len(indices)
            )
        dropout_key = (self._recipe.seed, position.epoch, position.step)
        learning_rate = self._recipe.compute_learning_rate(position.epoch)
        self._session.run_step(BatchSpec(indices, augmentation, dropout_key, learning_rate))
        position.step += 1
        position.sample_count += len(indices)
        self._unsynced_step_count += 1
        if not self._batches or time.perf_counter() >= self._next_sync_time:
            self._report_progress()

    def _update_clock(self) -> float:
        """Add the time since the previous update to the epoch, and return it."""
        now = time.perf_counter()
        elapsed_seconds = now - self._sync_time
        self._position.seconds += elapsed_seconds
        self._sync_time = now
        self._next_sync_time = now + SYNC_INTERVAL_SECONDS
        return elapsed_seconds

    def _read_training_metrics(self) -> tuple[float, float]:
        """Wait for the enqueued steps, and return the epoch's mean loss and accuracy so far."""
        totals = self._session.read_totals()
        if not math.isfinite(totals.loss_sum):
            raise self._create_divergence_error("the training loss")
        divisor = self._position.sample_count * self._labeled_fraction
        return float(totals.loss_sum / divisor), float(totals.correct_count / divisor)

    def _report_progress(self) -> None:
        loss, accuracy = self._read_training_metrics()
        elapsed_seconds = self._update_clock()
        position = self._position
        steps_per_epoch = self._sampler.steps_per_epoch
        progress = StepProgress(
            epoch=position.epoch,
            loss=loss,
            accuracy=accuracy,
            images_per_second=position.sample_count / position.seconds,
            seconds_per_step=elapsed_seconds / self._unsynced_step_count,
            completed_step_count=(position.epoch + 1) * steps_per_epoch - len(self._batches),
            total_step_count=self._recipe.epochs * steps_per_epoch,
            is_last_step_of_epoch=not self._batches,
        )
        self._unsynced_step_count = 0
        self._callback.on_step_progress(progress)

    def _create_divergence_error(self, subject: str) -> DenseNetError:
        epoch = self._position.epoch
        return DenseNetError(
            f"{subject} became NaN or infinite in epoch {epoch + 1}, at a learning rate of "
            f"{self._recipe.compute_learning_rate(epoch):g}.",
            "The last finite state is kept. Start a new run with a lower --lr.",
        )

    def _export_finite_state(self) -> TrainingState:
        session_state = self._session.export_state()
        if not math.isfinite(session_state.totals.loss_sum):
            raise self._create_divergence_error("the training loss")
        for key, values in build_state_dict(session_state.network).items():
            if not np.isfinite(values).all():
                raise self._create_divergence_error(key)
        return session_state

    def export_state(self) -> RunState:
        """Return a copy of the state after the current step."""
        session_state = self._export_finite_state()
        self._update_clock()
        return RunState(self._config, replace(self._position), session_state, self._best_network)

    def finish_epoch(self) -> RunState:
        """Evaluate the epoch, add it to the history, and return the state before the next one."""
        epoch = self._position.epoch
        metrics: EpochMetrics = dict.fromkeys(METRIC_COLUMNS)
        metrics["epoch"] = epoch + 1
        metrics["lr"] = self._recipe.compute_learning_rate(epoch)
        metrics["train_loss"], metrics["train_top1"] = self._read_training_metrics()
        self._session.reset_totals()
        session_state = self._export_finite_state()
        evaluations = self._evaluate_splits()
        for name, (split_metrics, _) in evaluations.items():
            if not math.isfinite(split_metrics.loss):
                raise self._create_divergence_error(f"the {name} loss")
            metrics[f"{name}_loss"] = split_metrics.loss
            metrics[f"{name}_top1"] = split_metrics.accuracy
            metrics[f"{name}_balanced_accuracy"] = split_metrics.balanced_accuracy
            metrics[f"{name}_auc"] = split_metrics.auc
        self._update_clock()
        metrics["seconds"] = round(self._position.seconds, 3)

        history = [*self._position.history, metrics]
        if select_epoch(history, self._config.selection_metric) is metrics:
            self.selected_evaluations = list(evaluations.values())
            if self._config.selection_metric != "epoch":
                self._best_network = session_state.network
        self._position = RunPosition(history)
        self._batches = self._draw_batches()
        return RunState(self._config, replace(self._position), session_state, self._best_network)

    def _evaluate_splits(self) -> dict[str, SplitEvaluation]:
        """Evaluate the validation and test splits that exist."""
        names = [name for name in self._splits if name != "train"]
        if not names:
            return {}
        executor = self._session.create_executor()
        if self._device == "cpu":
            # The batch size affects the logits' last bits, so it depends only on the recipe.
            batch_size = max(self._recipe.batch_size, MIN_CPU_EVALUATION_BATCH_SIZE)
        else:
            assert self._config.preprocessing.size, "a run's preprocessing is resolved"
            batch_size = executor.choose_batch_size(self._config.preprocessing.size)
        return {name: evaluate_split(executor, self._splits[name], batch_size) for name in names}


def run_epochs(
    session: TrainingSession,
    state: RunState,
    splits: Mapping[str, PreparedSplit],
    directory: Path,
    run: TrainingRun,
    callback: TrainingCallback,
) -> tuple[list[EpochMetrics], list[SplitEvaluation]]:
    """Train from `state` until the last epoch or a stop signal.

    Return the saved history, and `Trainer.selected_evaluations`.
    """
    with defer_signals() as received_signals, BackgroundWriter() as writer:
        save_run(directory, state)
        callback.on_start(run)
        trainer = Trainer(session, state, splits, run.device, callback)
        while not trainer.is_finished:
            if received_signals:
                state = trainer.export_state()
                writer.submit_write(
                    partial(save_run, directory, state), callback.on_interruption_saved
                )
                break
            if trainer.has_remaining_steps:
                trainer.run_step()
                writer.poll_write()
            else:
                state = trainer.finish_epoch()
                writer.submit_write(
                    partial(save_run, directory, state),
                    partial(callback.on_epoch_saved, state.position.history[-1]),
                )
    return state.position.history, trainer.selected_evaluations

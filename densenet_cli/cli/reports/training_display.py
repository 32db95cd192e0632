"""Show a training run's settings and progress on stderr."""

import statistics
import sys

from densenet_cli.cli.reports.label_files import describe_label_files
from densenet_cli.cli.reports.models import build_model_notes, build_skipped_file_notes
from densenet_cli.cli.reports.progress import ProgressBar
from densenet_cli.cli.reports.record import Column, Report, Table, create_text_column
from densenet_cli.cli.reports.render import escape_unprintable, write_tables
from densenet_cli.cli.reports.training import (
    build_class_rows,
    build_device_notes,
    build_split_notes,
    format_duration,
)
from densenet_cli.data.splits import SPLITS
from densenet_cli.training.callbacks import StepProgress, TrainingCallback, TrainingRun
from densenet_cli.training.metrics_file import EpochMetrics
from densenet_cli.training.recipe import serialize_recipe

#: The expected time is estimated after this many progress reports, or after the first epoch.
ESTIMATE_REPORT_COUNT = 5
#: The time to evaluate an image, relative to the time to train on it.
INFERENCE_TIME_RATIO = 0.25
#: A CPU run that is expected to take longer than this mentions the GPU backend.
LONG_RUN_SECONDS = 600


class TrainingDisplay(TrainingCallback):
    def __init__(
        self, progress_bar: ProgressBar, output_directory: str, *, quiet: bool, resume: bool
    ) -> None:
        self._progress_bar = progress_bar
        self._output_directory = output_directory
        self._quiet = quiet
        self._resume = resume
        self._step_durations: list[float] = []
        self._has_estimate = False

    def _print_line(self, line: str) -> None:
        if not self._quiet:
            self._progress_bar.close()
            print(escape_unprintable(line), file=sys.stderr, flush=True)

    def on_preparation_progress(self, description: str, completed: int, total: int) -> None:
        self._progress_bar(description, completed, total)

    def on_start(self, run: TrainingRun) -> None:
        self._run = run
        shape = run.model.network.shape
        self._print_line(
            f"{shape.name}: {shape.parameter_count:,} parameters, {shape.class_count} classes, "
            f"{run.classifier_origin} classifier."
        )
        if not self._quiet:
            write_tables(_build_start_report(run), sys.stderr)
        if run.is_resumed:
            self._print_line(f"Resuming after epoch {len(run.history)}.")
        elif self._resume:
            self._print_line(
                f"{self._output_directory} contains no run to resume, so this is a new run."
            )

    def on_step_progress(self, progress: StepProgress) -> None:
        if not self._has_estimate:
            self._step_durations.append(progress.seconds_per_step)
            if len(self._step_durations) == ESTIMATE_REPORT_COUNT or progress.is_last_step_of_epoch:
                self._print_estimate(progress.total_step_count - progress.completed_step_count)
        status = (
            f"epoch {progress.epoch + 1}/{self._run.recipe.epochs}  loss {progress.loss:.3f}  "
            f"top-1 {progress.accuracy:.1%}  {progress.images_per_second:,.0f} images/s"
        )
        self._progress_bar(status, progress.completed_step_count, progress.total_step_count)

    def _print_estimate(self, remaining_step_count: int) -> None:
        self._has_estimate = True
        image_counts = self._run.data_summary.image_counts
        evaluated_ratio = sum(image_counts.values()) / image_counts["train"] - 1
        # The median excludes the first step, which also plans or compiles the work.
        seconds = statistics.median_low(self._step_durations) * remaining_step_count
        seconds *= 1 + INFERENCE_TIME_RATIO * evaluated_ratio
        self._print_line(f"Expected time: {format_duration(seconds)}.")
        if seconds > LONG_RUN_SECONDS and self._run.device == "cpu" and not self._run.recipe.freeze:
            self._print_line(
                "An NVIDIA GPU is much faster. To move this run to one, press Ctrl-C and add "
                "--resume --device cuda."
            )

    def on_epoch_saved(self, metrics: EpochMetrics) -> None:
        parts = [f"epoch {metrics['epoch']}/{self._run.recipe.epochs}", f"lr {metrics['lr']:.3g}"]
        for name in SPLITS:
            if metrics[f"{name}_loss"] is None:
                continue
            part = f"{name} loss {metrics[f'{name}_loss']:.4f} top-1 {metrics[f'{name}_top1']:.2%}"
            balanced_accuracy = metrics.get(f"{name}_balanced_accuracy")
            if self._run.recipe.balance and balanced_accuracy is not None:
                part += f" balanced {balanced_accuracy:.2%}"
            parts.append(part)
        self._print_line("  ".join([*parts, format_duration(metrics["seconds"] or 0)]))

    def on_interruption_saved(self) -> None:
        self._print_line("Stopped and saved. Add --resume to continue.")


def _build_start_report(run: TrainingRun) -> Report:
    summary = run.data_summary
    columns = [create_text_column("label", "class")]
    columns += [Column(split_name, split_name) for split_name in summary.image_counts]
    table = Table(columns, build_class_rows(run), {"label": "all", **summary.image_counts})
    settings = serialize_recipe(run.recipe) | {"threads": run.model.thread_count}
    settings_text = ", ".join(
        f"{name.replace('_', '-')} {value}".lower() for name, value in settings.items()
    )
    notes = [
        *describe_label_files(summary.label_summary).notes,
        *(build_skipped_file_notes(summary.skipped_count) or ["Files skipped: 0."]),
        *build_split_notes(summary),
        f"Settings: {settings_text}.",
        *build_device_notes(run),
        build_model_notes(run.model)[0],
    ]
    return Report("Images", {}, [], [table], notes)

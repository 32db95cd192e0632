"""The report of a finished training run."""

from datetime import timedelta
from typing import Any

from densenet_cli.cli.reports.label_files import describe_label_files
from densenet_cli.cli.reports.models import build_model_fields
from densenet_cli.cli.reports.record import (
    Column,
    Report,
    Row,
    Table,
    create_number_column,
    create_text_column,
)
from densenet_cli.errors import format_list
from densenet_cli.training.callbacks import TrainingRun
from densenet_cli.training.recipe import serialize_recipe
from densenet_cli.training.run_data import DataSummary

_SELECTION_CRITERIA = {
    "val_top1": "the highest validation top-1",
    "val_balanced_accuracy": "the highest balanced validation accuracy",
    "val_loss": "the lowest validation loss",
}


def format_duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def build_class_rows(run: TrainingRun) -> list[Row]:
    """Return a row for each class, with its image count in each split."""
    class_counts = run.data_summary.class_counts
    return [
        {"label": run.model.label(index)}
        | {split_name: counts[index] for split_name, counts in class_counts.items()}
        for index in range(run.model.network.shape.class_count)
    ]


def _get_group_column(summary: DataSummary) -> str | None:
    return summary.label_summary.group_column if summary.label_summary else None


def build_split_notes(summary: DataSummary) -> list[str]:
    """Describe the hold-out or its absence, and what the data's own splits share."""
    notes = []
    if summary.hold_out_count:
        total_count = summary.hold_out_count + summary.image_counts["train"]
        note = f"Held out {summary.hold_out_count:,} of {total_count:,} images for validation"
        if group_column := _get_group_column(summary):
            note += f', in whole groups by "{group_column}"'
        notes.append(f"{note}. --validation N sets the number, and 0 turns it off.")
    elif summary.is_hold_out_impossible:
        notes.append(
            "There are too few images or groups to hold any out, so nothing measures accuracy on "
            "unseen images."
        )
    elif summary.image_counts.keys() == {"train"}:
        notes.append("No images are held out, so nothing measures accuracy on unseen images.")
    if summary.source_trained_count:
        notes.append(
            "Held-out images that the model of --from was trained on: "
            f"{summary.source_trained_count:,}. They make the validation score optimistic."
        )
    if summary.has_partial_source_overlap and summary.hold_out_count:
        notes.append(
            "The model of --from was trained on some of these images, so the validation score is "
            "optimistic. For a valid score, fine-tune a model that has not seen them."
        )
    if summary.duplicate_count:
        notes.append(
            f"Training images that are identical to another one: {summary.duplicate_count:,}."
        )
    for overlap in summary.overlaps:
        subject = f"Images of the {overlap.second_split} split"
        consequence = "They make its score optimistic."
        if overlap.identical_image_count:
            notes.append(
                f"{subject} that are also in the {overlap.first_split} split: "
                f"{overlap.identical_image_count:,}. {consequence}"
            )
        if overlap.shared_group_image_count:
            notes.append(
                f'{subject} whose "{_get_group_column(summary)}" group is also in the '
                f"{overlap.first_split} split: {overlap.shared_group_image_count:,}. {consequence}"
            )
    return notes


def build_device_notes(run: TrainingRun) -> list[str]:
    if run.compute_precision is None:
        return []
    return [f"Device: {run.device}, with {run.compute_precision} matrix products."]


def _build_score_table(run: TrainingRun) -> Table:
    epoch = run.selected_epoch
    rows: list[Row] = [
        {"split": name, "count": count}
        | {key: epoch.get(f"{name}_{key}") for key in ("loss", "top1", "balanced_accuracy", "auc")}
        for name, count in run.data_summary.image_counts.items()
        if epoch[f"{name}_loss"] is not None
    ]
    metric_columns = [
        create_number_column("loss", "loss", ".4f"),
        create_number_column("top1", "top-1", ".2%"),
        create_number_column("balanced_accuracy", "balanced accuracy", ".2%"),
        create_number_column("auc", "AUC", ".4f"),
    ]
    columns = [create_text_column("split", "split"), Column("count", "images")]
    columns += [
        column for column in metric_columns if any(row[column.key] is not None for row in rows)
    ]
    return Table(columns, rows)


def _build_notes(run: TrainingRun, output_directory: str) -> list[str]:
    notes = [f"The model and its metrics are in {output_directory}."]
    if criterion := _SELECTION_CRITERIA.get(run.selection_metric):
        notes.append(f"The saved model is that of the epoch with {criterion}.")
    elif run.recipe.validation:
        notes.append("The last epoch is saved, since the hold-out is too small to select one.")
    if run.recipe.multi_label:
        notes.append("For multi-label data, top-1 is the fraction of 0s and 1s that are correct.")
    if run.unpredicted_classes:
        names = format_list(run.model.label(index) for index in run.unpredicted_classes)
        note = f"Classes that the model never predicts: {names}."
        if not run.recipe.balance:
            note += " If they are rare, --balance may help."
        notes.append(note)
    return notes + build_split_notes(run.data_summary) + build_device_notes(run)


def _build_data_fields(summary: DataSummary) -> dict[str, Any]:
    return {
        "skipped": summary.skipped_count,
        "hold_out": summary.hold_out_count,
        "duplicate_images": summary.duplicate_count,
        "split_overlaps": [
            {
                "splits": [overlap.first_split, overlap.second_split],
                "identical_images": overlap.identical_image_count,
                "shared_group_images": overlap.shared_group_image_count,
            }
            for overlap in summary.overlaps
        ],
        **describe_label_files(summary.label_summary).json_fields,
    }


def build_training_report(run: TrainingRun, output_directory: str) -> Report:
    shape = run.model.network.shape
    seconds = sum(row["seconds"] or 0 for row in run.history)
    json_fields = {
        **build_model_fields(run.model),
        "params": shape.parameter_count,
        "classifier": run.classifier_origin,
        "classes": build_class_rows(run),
        **_build_data_fields(run.data_summary),
        "settings": serialize_recipe(run.recipe),
        "device": run.device,
        "compute_precision": run.compute_precision,
        "resumed": run.is_resumed,
        "selected_by": run.selection_metric,
        "unpredicted_classes": [run.model.label(index) for index in run.unpredicted_classes],
        **run.selected_epoch,
        "seconds": seconds,
        "history": run.history,
    }
    title = (
        f"{shape.name} after epoch {run.selected_epoch['epoch']} of {len(run.history)}, "
        f"in {format_duration(seconds)}"
    )
    tables = [_build_score_table(run)]
    return Report(title, json_fields, run.history, tables, _build_notes(run, output_directory))

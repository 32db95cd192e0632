"""The report of an evaluation, and its CSV file with a row for each image."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from densenet_cli.cli.reports.label_files import describe_label_files
from densenet_cli.cli.reports.models import add_model_details, build_skipped_file_notes
from densenet_cli.cli.reports.record import (
    Column,
    LazyRows,
    Report,
    Row,
    Table,
    create_number_column,
    create_text_column,
)
from densenet_cli.cli.reports.render import write_csv
from densenet_cli.common.arrays import Array
from densenet_cli.errors import format_list
from densenet_cli.inference.curves import Curves
from densenet_cli.inference.evaluate import Evaluation
from densenet_cli.inference.intervals import Estimate, estimate_proportion
from densenet_cli.inference.metrics import NO_PREDICTION
from densenet_cli.io.streams import PathLike, open_output_file


def _describe_split(evaluation: Evaluation) -> str:
    """Return a noun phrase for the images that were scored."""
    if evaluation.training_role == "hold-out":
        return "the hold-out"
    if evaluation.split.name == "all":
        return "all images"
    return f"the {evaluation.split.name} split"


def format_figure_title(model_path: str, data_path: str, evaluation: Evaluation) -> str:
    return f"{Path(model_path).name} on {_describe_split(evaluation)} of {Path(data_path).name}"


def _build_split_notes(evaluation: Evaluation) -> list[str]:
    """Explain how the images relate to those that the model was trained on."""
    record = evaluation.model.training_record
    if evaluation.training_role == "training":
        return [
            "The model was trained on images of this split, so expect lower scores on new ones."
        ]
    if evaluation.training_role == "hold-out":
        return [
            "Training held these images out. If they selected its epoch, the scores are optimistic."
        ]
    if evaluation.split.name == "val" and record:
        return ["If this split selected the model's epoch, the scores are optimistic."]
    if evaluation.split.name != "all":
        return []
    if record:
        cause = f"This is not the set of {record.image_count:,} images that the training run read"
    else:
        cause = "The model does not record its training data"
    return [f"{cause}. If it was trained on any of these images, the scores are too high."]


def add_evaluation_details(report: Report, evaluation: Evaluation, normalized: bool) -> Report:
    """Add the JSON fields and notes that every report of an evaluation has, and return `report`."""
    split = evaluation.split
    unpredicted_classes = evaluation.results.counts.unpredicted_classes
    label_files = describe_label_files(evaluation.label_summary)
    report.json_fields = {
        "split": split.name,
        "training_role": evaluation.training_role,
        **report.json_fields,
        "never_predicted": unpredicted_classes,
        **label_files.json_fields,
    }
    if unpredicted_classes:
        names = format_list(evaluation.class_names[index] for index in unpredicted_classes)
        report.notes.append(f"Classes that the model never predicts: {names}.")
    if evaluation.results.is_multi_label and not split.is_multi_label:
        report.notes.append(
            "The model is multi-label, so each class is scored separately. With --activation "
            "softmax, it predicts one class for each image."
        )
    report.notes += _build_split_notes(evaluation)
    report.notes += label_files.notes
    report.notes += build_skipped_file_notes(split.skipped_count)
    return add_model_details(report, evaluation.model, normalized)


def _build_interval_fields(name: str, estimate: Estimate | None) -> Row:
    """Return the fields `name`_low and `name`_high."""
    return {
        f"{name}_low": estimate.low if estimate else None,
        f"{name}_high": estimate.high if estimate else None,
    }


def _build_class_row(evaluation: Evaluation, class_index: int) -> Row:
    counts = evaluation.results.counts
    image_count = int(counts.positives[class_index])
    predicted_count = int(counts.predicted_positives[class_index])
    correct_count = int(counts.true_positives[class_index])
    recall = estimate_proportion(correct_count / image_count, image_count) if image_count else None
    auc = evaluation.results.aucs.by_class.get(class_index)
    return {
        "class": class_index,
        "label": evaluation.class_names[class_index],
        "count": image_count,
        "top1": recall.value if recall else None,
        "precision": correct_count / predicted_count if predicted_count else None,
        "recall": recall.value if recall else None,
        "auc": auc.value if auc else None,
        **_build_interval_fields("recall", recall),
        **_build_interval_fields("auc", auc),
    }


def _build_table(class_rows: list[Row], totals: Row) -> Table:
    def add_interval_text(row: Row) -> Row:
        if row["auc"] is None:
            return row
        return row | {"auc_interval": f"{row['auc_low']:.3f}–{row['auc_high']:.3f}"}

    columns = [
        Column("class", "class", str),
        create_text_column("label", "label"),
        Column("count", "images"),
        create_number_column("precision", "precision", ".2%"),
        create_number_column("recall", "recall", ".2%"),
        create_number_column("auc", "AUC", ".4f"),
        Column("auc_interval", "95% interval", str),
    ]
    footer = add_interval_text(totals | {"class": "all"})
    return Table(columns, list(map(add_interval_text, class_rows)), footer)


def _build_score_notes(evaluation: Evaluation, totals: Row) -> list[str]:
    results = evaluation.results
    counts = results.counts
    correct = f"{counts.correct_count:,} of {counts.label_count:,}"
    interval = f"95% interval {totals['top1_low']:.2%}–{totals['top1_high']:.2%}"
    if results.is_multi_label:
        summary = f"At a threshold of 0.5, {correct} labels are correct: {totals['top1']:.2%}"
    else:
        summary = f"{correct} correct: top-1 {totals['top1']:.2%}"
    summary += f" ({interval})"
    if not results.is_multi_label and results.class_count > 5:
        summary += f", top-5 {totals['top5']:.2%}"
    notes = [f"{summary}, loss {totals['loss']:.4f}."]
    if totals["balanced_accuracy"] is not None:
        notes.append(f"Balanced accuracy: {totals['balanced_accuracy']:.2%}.")
    return notes


def build_evaluation_report(evaluation: Evaluation, normalized: bool) -> Report:
    results = evaluation.results
    accuracy = results.accuracy
    mean_auc = results.aucs.mean
    class_rows = [_build_class_row(evaluation, index) for index in results.labeled_classes]
    totals: Row = {
        "count": results.image_count,
        "top1": accuracy.value,
        **_build_interval_fields("top1", accuracy),
        "top5": None if results.is_multi_label else results.top5_count / results.image_count,
        "loss": results.loss,
        "balanced_accuracy": results.counts.balanced_accuracy,
        "auc": mean_auc.value if mean_auc else None,
        **_build_interval_fields("auc", mean_auc),
    }
    json_fields = {
        "multi_label": results.is_multi_label,
        **totals,
        "skipped": evaluation.split.skipped_count,
        "per_class": class_rows,
        "confusion": LazyRows(lambda: map(np.ndarray.tolist, results.iterate_confusion_rows())),
    }
    report = Report(
        f"{evaluation.model.network.shape.name} on {_describe_split(evaluation)}",
        json_fields,
        class_rows,
        [_build_table(class_rows, totals)],
        _build_score_notes(evaluation, totals),
    )
    return add_evaluation_details(report, evaluation, normalized)


def build_curve_report(
    output_path: str,
    evaluation: Evaluation,
    curves_by_class: Mapping[int, Curves],
    normalized: bool,
) -> Report:
    """Return the report of `plot roc`, which has a row for each class that it drew."""
    rows = [
        _build_class_row(evaluation, index) | {"average_precision": curves.average_precision}
        for index, curves in curves_by_class.items()
    ]
    report = Report(f"Wrote {output_path}", {"output": output_path, "per_class": rows}, rows, [])
    return add_evaluation_details(report, evaluation, normalized)


def write_image_rows(path: PathLike, evaluation: Evaluation) -> None:
    """Write each image's label, prediction, probabilities and loss to the CSV file `path`."""
    results = evaluation.results
    class_names = evaluation.class_names
    if results.is_multi_label:
        shown_classes = results.labeled_classes
        probability_columns = {
            f"probability:{class_names[index]}": results.probabilities.read_column(index)
            for index in shown_classes
        }
    else:
        shown_classes = []
        probability_columns = {
            "probability": results.prediction_probabilities,
            "label_probability": results.label_probabilities,
        }

    def format_label(label: Array) -> str:
        if results.is_multi_label:
            return "|".join(class_names[index] for index in shown_classes if label[index] == 1)
        return "" if label == NO_PREDICTION else class_names[int(label)]

    def iterate_rows() -> Iterator[Row]:
        for index in range(results.image_count):
            yield {
                "image": evaluation.split.get_image_name(index),
                "label": format_label(results.labels[index]),
                "prediction": format_label(results.predictions[index]),
                **{key: float(column[index]) for key, column in probability_columns.items()},
                "loss": float(results.losses[index]),
            }

    with open_output_file(path) as file:
        stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        write_csv(Report("", {}, LazyRows(iterate_rows), []), stream)
        stream.detach()

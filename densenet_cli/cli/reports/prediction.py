"""The report of `predict`."""

from collections.abc import Iterator

from densenet_cli.api.model import Model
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
from densenet_cli.inference.predict import Predictions


def build_prediction_report(model: Model, predictions: Predictions, normalized: bool) -> Report:
    def iterate_json_rows() -> Iterator[Row]:
        for image_names, class_indices, probabilities in predictions.rankings:
            for image_name, indices, values in zip(
                image_names, class_indices.tolist(), probabilities.tolist(), strict=True
            ):
                top_classes = [
                    {"class": index, "label": model.label(index), "probability": probability}
                    for index, probability in zip(indices, values, strict=True)
                ]
                yield {"image": image_name, "top": top_classes}

    def iterate_csv_rows() -> Iterator[Row]:
        for prediction in iterate_json_rows():
            for rank, entry in enumerate(prediction["top"], 1):
                yield {"image": prediction["image"], "rank": rank} | entry

    def iterate_table_rows() -> Iterator[Row]:
        for row in iterate_csv_rows():
            yield row if row["rank"] == 1 else row | {"image": None}

    columns = [create_text_column("image", "image"), Column("class", "class", str)]
    if model.class_names:
        columns.append(create_text_column("label", "label"))
    columns.append(create_number_column("probability", "probability", ".2%"))
    json_fields = {
        "predictions": LazyRows(iterate_json_rows),
        "skipped": predictions.skipped_count,
        "errors": list(map(str, predictions.failures)),
    }
    report = Report(
        model.network.shape.name,
        json_fields,
        LazyRows(iterate_csv_rows),
        [Table(columns, LazyRows(iterate_table_rows))],
        failures=predictions.failures,
    )
    add_model_details(report, model, normalized)
    if model.network.shape.class_count and not model.class_names:
        report.notes.append("The model has no class names. --labels FILE supplies them.")
    report.notes += build_skipped_file_notes(predictions.skipped_count)
    return report

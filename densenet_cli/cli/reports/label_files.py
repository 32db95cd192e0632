"""The part of a report that tells how a data set's label files were interpreted."""

from typing import Any, NamedTuple

from densenet_cli.data.label_files.summary import LabelFileSummary
from densenet_cli.errors import format_list


class LabelFileSection(NamedTuple):
    """Notes and JSON fields to add to a report."""

    notes: list[str]
    json_fields: dict[str, Any]


def describe_label_files(summary: LabelFileSummary | None) -> LabelFileSection:
    """Render `Dataset.label_summary`. The JSON field `label_file` is null without label files."""
    if summary is None:
        return LabelFileSection([], {"label_file": None})
    fields = {
        "files": [str(path) for path in summary.files],
        "ignored_files": [str(path) for path in summary.ignored_files],
        "image_column": summary.image_column,
        "label_columns": list(summary.label_columns),
        "split_columns": list(summary.split_columns),
        "group_column": summary.group_column,
        "missing": summary.missing_count,
        "blank": summary.blank_count,
        "uncertain": summary.uncertain_count,
        "uncertain_as": summary.uncertain_label,
        "unlabeled_rows": summary.unlabeled_row_count,
    }
    notes = [_describe_columns(summary), *_describe_special_cells(summary)]
    if summary.ignored_files:
        notes.append(f"CSV files not used: {format_list(summary.ignored_files)}.")
    return LabelFileSection(notes, {"label_file": fields})


def _describe_columns(summary: LabelFileSummary) -> str:
    def quote_names(*names: str) -> str:
        return format_list((f'"{name}"' for name in names), max_count=20)

    roles = [
        f"images from {quote_names(summary.image_column)}",
        f"labels from {quote_names(*summary.label_columns)}",
    ]
    if summary.split_columns:
        roles.append(f"splits from {quote_names(*summary.split_columns)}")
    if summary.group_column == summary.image_column:
        roles.append("groups from the ids in the image paths")
    elif summary.group_column is not None:
        roles.append(f"groups from {quote_names(summary.group_column)}")
    return f"Read {format_list(summary.files)}: {'; '.join(roles)}."


def _describe_special_cells(summary: LabelFileSummary) -> list[str]:
    treatment = "left out"
    if summary.uncertain_label is not None:
        treatment = f"read as {summary.uncertain_label}"
    counts = {
        "missing (left out)": summary.missing_count,
        "blank (read as 0)": summary.blank_count,
        f"uncertain ({treatment})": summary.uncertain_count,
    }
    notes = []
    if parts := [f"{count:,} {description}" for description, count in counts.items() if count]:
        notes.append(f"Labels in all splits: {', '.join(parts)}.")
    if summary.unlabeled_row_count:
        notes.append(f"Rows left out because they have no label: {summary.unlabeled_row_count:,}.")
    return notes

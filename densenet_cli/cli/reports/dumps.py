"""The report of a comparison of a network's stages."""

from collections.abc import Iterable

from densenet_cli.cli.reports.comparison import (
    STATUS_COLUMN,
    SUMMARY_COLUMNS,
    TITLE,
    add_table_fields,
    build_comparison_report,
    describe_match,
)
from densenet_cli.cli.reports.record import Report, Row, Table, create_text_column
from densenet_cli.model.lowering import BlockOperation
from densenet_cli.verification.dumps import StageResult


def _build_stage_report(stage: StageResult) -> Report:
    """A stage that is compared channel by channel has no layers to name or to tabulate."""
    report = build_comparison_report(stage.result)
    groups = stage.result.groups
    if groups is None or groups.block_shape is None:
        is_block = groups is not None and isinstance(stage.operation, BlockOperation)
        report.json_fields["first_bad_layer"] = -1 if is_block and report.has_mismatch else None
        report.tables = []
    return report


def _create_stage_row(name: str, fields: Row) -> Row:
    layers = fields["layers"]
    return {
        "stage": name,
        "error_over_tolerance": max((row["error_over_tolerance"] for row in layers), default=None),
        "bad_values": sum(row["bad_values"] for row in layers) if layers else None,
        "first_bad_layer": fields["first_bad_layer"],
        "match": fields["match"],
        "checked_values": fields["checked_values"],
        "total_values": fields["total_values"],
    }


def build_dumps_report(stage_results: Iterable[StageResult]) -> Report:
    """List all stages, with the details of the first wrong stage or else of the last stage."""
    stages = list(stage_results)
    reports = {stage.operation.name: _build_stage_report(stage) for stage in stages}
    rows = [_create_stage_row(name, report.json_fields) for name, report in reports.items()]
    wrong_stage = next((name for name, report in reports.items() if report.has_mismatch), None)
    details = reports[wrong_stage or rows[-1]["stage"]]
    counts = {key: sum(row[key] for row in rows) for key in ("checked_values", "total_values")}
    fields = details.json_fields | counts | {"first_bad_stage": wrong_stage, "stages": rows}
    columns = [create_text_column("stage", "stage"), *SUMMARY_COLUMNS, STATUS_COLUMN]
    tables = [Table(columns, list(map(add_table_fields, rows)))]
    if wrong_stage is None:
        return Report(
            TITLE, fields, rows, tables, describe_match(stages[-1].result, *counts.values())
        )
    remark = ", already in its input" if fields["first_bad_layer"] == -1 else ""
    notes = [f"The first wrong stage is {wrong_stage}{remark}.", *details.notes]
    return Report(TITLE, fields, rows, tables + details.tables, notes, has_mismatch=True)

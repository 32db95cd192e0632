"""The reports of `run` and `inspect`."""

from typing import TYPE_CHECKING

from densenet_cli.backends.protocols import Backend, BlockMode
from densenet_cli.cli.reports.growth import build_growth_report, describe_block
from densenet_cli.cli.reports.record import (
    Column,
    Report,
    Row,
    Table,
    create_number_column,
    create_text_column,
    format_dimensions,
    format_layer_name,
)
from densenet_cli.data.block_files.features import to_nhwc_shape
from densenet_cli.inference.inspect import FileContents
from densenet_cli.inference.run import BlockRun
from densenet_cli.inference.statistics import Statistics

if TYPE_CHECKING:
    from densenet_cli.verification.result import ComparisonResult

_STATISTICS_COLUMNS = [
    *(create_number_column(name, name) for name in ("min", "max", "mean", "std")),
    create_number_column("zeroed", "≤ 0", ".1%"),
    Column("nan", "NaN"),
    Column("inf", "inf"),
]


def build_block_report(run: BlockRun) -> Report:
    """Return the sizes and costs of the block of `run`, which `run` and `generate` extend."""
    sample_count, height, width, _ = run.shape
    report = build_growth_report(run.block.shape, (height, width), sample_count, run.dtype.itemsize)
    report.json_fields["output_shape"] = run.output_shape
    report.json_fields["dtype"] = str(run.dtype)
    return report


def _add_statistics(report: Report, statistics: Statistics) -> None:
    rows: list[Row] = [
        {"layer": layer_index, **fields}
        for layer_index, fields in enumerate(statistics.serialize_groups(), -1)
    ]
    columns = [Column("layer", "layer", format_layer_name), *_STATISTICS_COLUMNS]
    report.tables.append(Table(columns, rows, split_wide=True))
    input_row, *layer_rows = rows
    report.json_fields["input"] = input_row
    for report_row, layer_row in zip(report.csv_rows, layer_rows, strict=True):
        report_row.update(layer_row)


def build_run_report(
    run: BlockRun, backend: Backend, mode: BlockMode, output_name: str | None
) -> Report:
    report = build_block_report(run)
    report.json_fields["exact"] = mode == "exact"
    report.json_fields["device"] = backend.device
    report.json_fields["compute_precision"] = backend.compute_precision
    note = f"Output: {format_dimensions(run.output_shape)} {run.dtype}"
    if backend.compute_precision is not None:
        note += f", computed on {backend.device} with {backend.compute_precision} products"
    if output_name is not None:
        note += f", written to {output_name}"
    report.notes.append(note)
    if run.statistics is not None:
        _add_statistics(report, run.statistics)
    return report


def add_comparison(report: Report, result: "ComparisonResult") -> None:
    """Extend the report of `run` with the `result` of --expect."""
    from densenet_cli.cli.reports.comparison import build_comparison_report

    comparison = build_comparison_report(result)
    report.json_fields["match"] = comparison.json_fields["match"]
    report.json_fields["first_bad_layer"] = comparison.json_fields["first_bad_layer"]
    report.json_fields["comparison"] = comparison.json_fields
    # The comparison's first row describes the input, and a shape mismatch has no rows.
    layer_rows = list(comparison.csv_rows)[1:]
    for report_row, layer_row in zip(report.csv_rows, layer_rows, strict=False):
        report_row.update(layer_row)
    report.tables += comparison.tables
    report.notes += comparison.notes
    report.has_mismatch = comparison.has_mismatch


def _describe_contents(contents: FileContents) -> list[str]:
    notes = []
    if contents.block_shape is not None:
        note = f"It looks like a kernel list: {describe_block(contents.block_shape)}."
        if contents.layout == "nchw":
            note += " Its kernels are OIHW, so use --layout nchw."
        notes.append(note)
    if contents.block_error is not None:
        notes.append(f"Its kernels do not form a block: {contents.block_error}")
    for array in contents.inputs:
        sample_count, height, width, channel_count = to_nhwc_shape(array.shape, contents.layout)
        notes.append(
            f"{array.key} looks like an input: "
            f"a batch of {sample_count}, {height}×{width} pixels, {channel_count} channels."
        )
    return notes or ["It looks like neither an input nor a kernel list."]


def build_inspect_report(path: str, contents: FileContents) -> Report:
    rows: list[Row] = [
        {"key": array.key, "shape": array.shape, "dtype": array.dtype.name}
        | next(statistics.serialize_groups())
        for array, statistics in contents.array_statistics
    ]
    content_types = ["input"] if contents.inputs else []
    block_fields = None
    if (shape := contents.block_shape) is not None:
        content_types.append("kernels")
        block_fields = {"c0": shape.c0, "k": shape.k, "num_layers": shape.layer_count}
    json_fields = {
        "kind": " and ".join(content_types) or None,
        "block": block_fields,
        "arrays": rows,
    }
    columns = [
        create_text_column("key", "key"),
        Column("shape", "shape", format_dimensions, left_aligned=True),
        create_text_column("dtype", "type"),
        *_STATISTICS_COLUMNS,
    ]
    table = Table(columns, rows, split_wide=True)
    return Report(path, json_fields, rows, [table], _describe_contents(contents))

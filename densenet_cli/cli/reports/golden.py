"""The reports of `generate` and `extract`."""

from densenet_cli.cli.reports.blocks import build_block_report
from densenet_cli.cli.reports.growth import describe_block
from densenet_cli.cli.reports.record import (
    Column,
    Report,
    Row,
    Table,
    create_text_column,
    format_byte_size,
    format_dimensions,
)
from densenet_cli.errors import format_list
from densenet_cli.verification.golden.generate import GoldenResult

# Below this coverage, the report advises how to raise it.
MIN_ADEQUATE_COVERAGE = 0.99
_GENERATE_ADVICE = "Raise --size or --batch."
_EXTRACT_ADVICE = (
    "Add more --image files, or raise --size. No input activates a network's dead channels."
)


def _format_coverage(fraction: float) -> str:
    """Round down, so that 100% means every weight."""
    return f"{int(fraction * 10_000) / 100:.2f}%"


def _complete_report(report: Report, result: GoldenResult, coverage: float, advice: str) -> Report:
    """Add the title, the files and the coverage, which all reports of golden files have."""
    report.title = f"Wrote golden files to {result.output_directory}"
    report.json_fields["coverage"] = coverage
    report.json_fields["files"] = list(result.file_sizes)
    report.json_fields["leftover_files"] = list(result.leftover_paths)
    file_rows = [{"file": name, "bytes": size} for name, size in result.file_sizes.items()]
    file_columns = [create_text_column("file", "file"), Column("bytes", "size", format_byte_size)]
    report.tables.insert(0, Table(file_columns, file_rows))
    report.notes.append(
        f"Coverage: {_format_coverage(coverage)} of the weights change a sum. This counts weights, "
        "not shapes: a bug may appear only at another image size, batch size or channel count."
    )
    if coverage < MIN_ADEQUATE_COVERAGE:
        report.notes.append(f"A bug in the other weights would go undetected. {advice}")
    if result.leftover_paths:
        report.notes.append(
            "Left in place, but not part of this output: "
            f"{format_list(result.leftover_paths, len(result.leftover_paths))}."
        )
    return report


def _build_single_block_report(result: GoldenResult, advice: str) -> Report:
    ((run, coverage),) = result.block_summaries.values()
    report = build_block_report(run)
    report.json_fields["layout"] = run.batch.layout
    report.tables = []
    report.notes = [
        f"Block: {describe_block(run.block.shape)}, in {run.dtype}.",
        f"Input {format_dimensions(run.batch.array.shape)}, "
        f"output {format_dimensions(run.output_shape)}, {run.batch.layout.upper()}.",
    ]
    return _complete_report(report, result, coverage, advice)


def _build_network_report(result: GoldenResult) -> Report:
    rows: list[Row] = [
        {
            "block": name,
            "output_shape": summary.run.output_shape,
            "weights": summary.run.block.shape.weight_count,
            "coverage": summary.coverage,
        }
        for name, summary in result.block_summaries.items()
    ]
    covered_count = sum(row["coverage"] * row["weights"] for row in rows)
    weight_count = sum(row["weights"] for row in rows)
    first_run = next(iter(result.block_summaries.values())).run
    json_fields = {"dtype": str(first_run.dtype), "layout": first_run.batch.layout, "blocks": rows}
    columns = [
        create_text_column("block", "directory"),
        Column("output_shape", "output", format_dimensions),
        Column("weights", "weights"),
        Column("coverage", "coverage", _format_coverage),
    ]
    report = Report("", json_fields, rows, [Table(columns, rows)])
    return _complete_report(report, result, covered_count / weight_count, _EXTRACT_ADVICE)


def build_generation_report(result: GoldenResult) -> Report:
    return _build_single_block_report(result, _GENERATE_ADVICE)


def build_extraction_report(result: GoldenResult) -> Report:
    if result.is_network:
        return _build_network_report(result)
    return _build_single_block_report(result, _EXTRACT_ADVICE)

"""The report of a comparison."""

import math

import numpy as np

from densenet_cli.cli.reports.mismatches import (
    describe_mismatches,
    serialize_mismatches,
    serialize_worst_value,
)
from densenet_cli.cli.reports.record import (
    Column,
    Report,
    Row,
    Table,
    create_number_column,
    create_text_column,
    format_count,
    format_layer_name,
)
from densenet_cli.verification.comparison.error_statistics import ErrorStatistics
from densenet_cli.verification.comparison.groups import ChannelGroups
from densenet_cli.verification.comparison.precision import select_coarsest
from densenet_cli.verification.result import ComparisonResult

TITLE = "Comparison"
MAX_CHANNEL_ROWS = 20


def _format_error_ratio(ratio: float) -> str:
    return f"{ratio:,.2f}" if ratio < 1e6 else f"{ratio:.1e}"


def _format_checked_fraction(fraction: float) -> str:
    """Round down, so that 100% means every value."""
    return f"{math.floor(100 * fraction)}%"


#: The columns that layers and stages share. `add_table_fields` provides some of their values.
SUMMARY_COLUMNS = [
    Column("error_over_tolerance", "error ÷ bound", _format_error_ratio),
    Column("bad_values", "wrong"),
    Column("checked_fraction", "checked", _format_checked_fraction),
]
STATUS_COLUMN = create_text_column("status", "status")


def _get_status(row: Row) -> str:
    if not row["match"]:
        return "wrong"
    return "ok" if row["checked_values"] or not row["total_values"] else "unchecked"


def add_table_fields(row: Row) -> Row:
    """Return `row` with the fields that only the table shows."""
    fraction = row["checked_values"] / row["total_values"] if row["total_values"] else None
    return {"status": _get_status(row), "checked_fraction": fraction} | row


@np.errstate(all="ignore")
def _compute_cosines(statistics: ErrorStatistics, groups: ChannelGroups) -> list[float | None]:
    """Return each group's cosine similarity, from the sums of e·e, d·e and d·d."""
    ee, de, dd = groups.reduce_sum(statistics.drift.products)
    cosines = np.clip((ee + de) / np.sqrt(ee) / np.sqrt(ee + 2 * de + dd), -1, 1)
    cosines[dd == 0] = 1
    return [cosine if math.isfinite(cosine) else None for cosine in cosines.tolist()]


def _create_layer_rows(result: ComparisonResult) -> list[Row]:
    groups, statistics = result.groups, result.statistics
    if groups is None or statistics is None:
        return []
    drift = statistics.drift
    mismatch_counts = groups.reduce_sum(statistics.mismatch_counts)
    total_counts = (
        groups.widths * len(statistics.sample_ratios) * statistics.worst.pixel_ratios.size
    )
    checked_counts = total_counts - groups.reduce_sum(statistics.unchecked_counts)
    columns = {
        "layer": np.arange(len(groups.starts)) + groups.get_layer_index(0),
        "max_abs_error": groups.reduce_max(drift.absolute[0]),
        "max_rel_error": groups.reduce_max(drift.relative[0]),
        "max_ulp_error": groups.reduce_max(drift.ulp[0]),
        "cosine": np.array(_compute_cosines(statistics, groups), object),
        "error_over_tolerance": groups.reduce_max(statistics.channel_ratios),
        "bad_values": mismatch_counts,
        "match": mismatch_counts == 0,
    }
    if result.criterion.isolates_layers:
        is_inherited = groups.reduce_max(statistics.has_drifted) & (np.cumsum(mismatch_counts) > 0)
        columns["isolated_abs_error"] = groups.reduce_max(statistics.max_errors)
        columns["status"] = np.select(
            [mismatch_counts > 0, is_inherited, checked_counts == 0],
            ["wrong", "inherited", "unchecked"],
            "ok",
        )
    columns |= {"checked_values": checked_counts, "total_values": total_counts}
    values = zip(*(column.tolist() for column in columns.values()), strict=True)
    rows = [dict(zip(columns, row_values, strict=True)) for row_values in values]
    return [row for row in rows if result.selected_layer in (None, row["layer"])]


def _create_table(result: ComparisonResult, rows: list[Row]) -> tuple[Table, list[str]]:
    """Return the table and, if it leaves out channels of a mismatch, a note that says so."""
    assert result.groups is not None
    notes = []
    if not result.groups.block_shape and len(rows) > MAX_CHANNEL_ROWS:
        if result.match:
            rows = sorted(rows, key=lambda row: -row["error_over_tolerance"])
        else:
            rows = [row for row in rows if not row["match"]]
            notes.append(
                f"The table shows {min(len(rows), MAX_CHANNEL_ROWS)} of {len(rows)} wrong "
                "channels. --kernels groups them into layers."
            )
        rows = rows[:MAX_CHANNEL_ROWS]
    error_columns = [create_number_column("max_abs_error", "error", ".1e")]
    if result.criterion.isolates_layers:
        error_columns = [
            create_number_column("isolated_abs_error", "error", ".1e"),
            create_number_column("max_abs_error", "drift", ".1e"),
        ]
    columns = [
        Column("layer", result.groups.noun, format_layer_name),
        *SUMMARY_COLUMNS,
        *error_columns,
        create_number_column("cosine", "cosine", ".6f"),
        STATUS_COLUMN,
    ]
    return Table(columns, list(map(add_table_fields, rows))), notes


def describe_match(result: ComparisonResult, checked_count: int, total_count: int) -> list[str]:
    if checked_count < total_count:
        return [
            f"Match, but only {checked_count:,} of {total_count:,} values could be checked.",
            "The others are NaN or infinite, or their error bounds are too wide to test them.",
        ]
    summary = f"Match. {format_count(total_count, 'value')} checked"
    if result.criterion.allows_rounding:
        return [f"{summary}, within {result.criterion.precision.name}'s rounding."]
    return [f"{summary}."]


def _suggest_precision(result: ComparisonResult) -> list[str]:
    finest = result.statistics.finest_precision if result.statistics else None
    precision = result.criterion.precision
    if finest is None or select_coarsest(precision, finest) == precision:
        return []
    names = "float16 (or tf32)" if finest.name == "float16" else finest.name
    return [f"It would pass in {names}. If that is its arithmetic, add --precision {finest.name}."]


def _create_json_fields(result: ComparisonResult, rows: list[Row]) -> Row:
    """The fields from `worst` to `weights` describe the first mismatch."""
    groups, statistics = result.groups, result.statistics
    mismatches = serialize_mismatches(result)
    fields: Row = {
        "match": result.match,
        "first_bad_layer": mismatches[0]["layer"] if mismatches else None,
        "actual_shape": result.shapes[0],
        "expected_shape": result.shapes[1],
        "precision": result.criterion.precision.name,
        **dict.fromkeys(["fits", "rule", "worst", "bad_values", "where", "location"]),
        **dict.fromkeys(["mistake", "cause", "weights"]),
        "hint": result.shape_hint,
        "checked_values": sum(row["checked_values"] for row in rows),
        "total_values": sum(row["total_values"] for row in rows),
        "layers": rows,
        "mismatches": mismatches,
    }
    if groups:
        is_integer_valued = statistics is not None and statistics.is_integer_valued
        fields["rule"] = result.criterion.describe_rule(groups, is_integer_valued=is_integer_valued)
        fields["bad_values"] = 0
        if result.criterion.isolates_layers:
            fields["wrong_layers"] = [row["layer"] for row in rows if not row["match"]]
    if statistics:
        fields["fits"] = statistics.finest_precision and statistics.finest_precision.name
        fields["worst"] = serialize_worst_value(result, statistics.worst)
    if mismatches:
        fields |= {key: value for key, value in mismatches[0].items() if key != "layer"}
    return fields


def build_comparison_report(result: ComparisonResult) -> Report:
    rows = _create_layer_rows(result)
    fields = _create_json_fields(result, rows)
    if result.groups is None:
        notes = [f"Different shapes: {result.shapes[0]}, but {result.shapes[1]} is expected."]
        if result.shape_hint:
            notes.append(result.shape_hint)
        return Report(TITLE, fields, [], [], notes, has_mismatch=True)
    table, table_notes = _create_table(result, rows)
    if result.statistics and result.statistics.mismatches:
        first_name = result.groups.describe_group(min(result.statistics.mismatches))
        notes = [
            *describe_mismatches(first_name, fields["mismatches"]),
            f"Rule: {fields['rule']}.",
            *_suggest_precision(result),
            *table_notes,
        ]
    else:
        notes = describe_match(result, fields["checked_values"], fields["total_values"])
    return Report(TITLE, fields, rows, [table], notes, has_mismatch=not result.match)

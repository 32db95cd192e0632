"""Where and why each wrong layer differs, as JSON fields and as sentences."""

from typing import Any

from densenet_cli.cli.reports.record import Row, format_count
from densenet_cli.verification.comparison.error_statistics import Mismatch, WorstValue
from densenet_cli.verification.comparison.location import describe_mismatch, format_indices
from densenet_cli.verification.comparison.precision import INT8
from densenet_cli.verification.diagnosis.cause import Cause
from densenet_cli.verification.result import ComparisonResult

# The kernel size that defines the border if the block is unknown.
DEFAULT_KERNEL_SIZE = (3, 3)
_HWIO_TO_OIHW = (3, 2, 0, 1)


def serialize_worst_value(result: ComparisonResult, worst: WorstValue) -> Row:
    index = result.convert_to_stored_index(worst.nhwc_index)
    return {"index": index, "actual": worst.actual, "expected": worst.expected}


def _serialize_weights(result: ComparisonResult, cause: Cause) -> list[Row]:
    """Index the weights as the kernel file does: OIHW in a plain NCHW list, and otherwise HWIO."""
    shape = result.groups.block_shape if result.groups else None
    is_kernel_list = shape and not shape.has_batch_norm and result.criterion.precision != INT8
    axes = _HWIO_TO_OIHW if is_kernel_list and result.kernel_layout == "nchw" else range(4)
    rows = []
    for weight in cause.weights:
        row: Row = {
            "index": [weight.index[axis] for axis in axes],
            "expected": float(weight.expected),
            "acts_as": float(weight.actual),
        }
        if shape and shape.bottleneck_channels:
            row["conv"] = weight.conv_number
        rows.append(row)
    return rows


def _format_distinct(actual: float, expected: float, min_digits: int) -> tuple[str, str]:
    """Format two numbers with the fewest significant digits that tell them apart."""
    for digit_count in range(min_digits, 18):
        texts = f"{actual:.{digit_count}g}", f"{expected:.{digit_count}g}"
        if texts[0] != texts[1]:
            break
    return texts


def _describe_cause(cause: Cause, weights: list[Row]) -> str:
    clauses = []
    for weight in weights:
        name = f"conv{weight['conv']}" if "conv" in weight else "kernel"
        actual, expected = _format_distinct(weight["acts_as"], weight["expected"], 3)
        clauses.append(f"{name}{weight['index']} were {actual}, not {expected}")
    if not clauses:
        return cause.description
    return f"{cause.description or 'the layer'} acts as if {', and '.join(clauses)}"


def _serialize_mismatch(result: ComparisonResult, group_index: int, mismatch: Mismatch) -> Row:
    groups, statistics = result.groups, result.statistics
    assert groups is not None and statistics is not None
    channel_count = int(groups.widths[group_index])
    shape = (len(statistics.sample_ratios), *mismatch.pixel_mask.shape, channel_count)
    kernel_size = groups.block_shape.kernel_size if groups.block_shape else DEFAULT_KERNEL_SIZE
    cause = result.causes.get(group_index)
    weights = _serialize_weights(result, cause) if cause else []
    return {
        "layer": groups.get_layer_index(group_index),
        "worst": serialize_worst_value(result, mismatch.worst),
        "bad_values": mismatch.value_count,
        "where": {name: sorted(indices) for name, indices in mismatch.indices.items()},
        "location": describe_mismatch(mismatch, shape, kernel_size),
        "mistake": cause and cause.code,
        "cause": cause and _describe_cause(cause, weights),
        "weights": weights if cause and cause.code == "wrong_weights" else None,
    }


def serialize_mismatches(result: ComparisonResult) -> list[Row]:
    """Return the value of the JSON key `mismatches`."""
    mismatches = result.statistics.mismatches if result.statistics else {}
    return [_serialize_mismatch(result, *item) for item in mismatches.items()]


def describe_location_and_cause(mismatch: Row) -> list[str]:
    lines = [f"Where: {mismatch['location']}."]
    if mismatch["cause"]:
        lines.append(f"Why: {mismatch['cause']}.")
    return lines


def describe_mismatches(first_name: str, mismatches: list[Row]) -> list[str]:
    """Describe serialized `mismatches`. Later layers with the same description share its lines."""
    first, *others = mismatches
    worst = first["worst"]
    actual, expected = _format_distinct(worst["actual"], worst["expected"], 7)
    lines = [
        f"Different, first in {first_name}: {format_count(first['bad_values'], 'wrong value')}.",
        *describe_location_and_cause(first),
        f"Worst: {list(worst['index'])} is {actual}, but should be {expected}.",
    ]
    by_description: dict[Any, list[Row]] = {}
    for mismatch in others:
        by_description.setdefault((mismatch["location"], mismatch["cause"]), []).append(mismatch)
    for similar in by_description.values():
        layers = format_indices("layer", [mismatch["layer"] for mismatch in similar])
        value_count = sum(mismatch["bad_values"] for mismatch in similar)
        lines.append(f"Also different in {layers}: {format_count(value_count, 'wrong value')}.")
        lines += describe_location_and_cause(similar[0])
    return lines

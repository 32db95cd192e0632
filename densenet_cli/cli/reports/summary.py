"""The report of `densenet summary`."""

import math

from densenet_cli.cli.reports.record import (
    Column,
    Report,
    Row,
    Table,
    create_text_column,
    format_byte_size,
    format_dimensions,
)
from densenet_cli.common.shapes import ITEM_BYTES, Size
from densenet_cli.model.costs import compute_costs
from densenet_cli.model.stages import NetworkShape

_COLUMNS = [
    create_text_column("stage", "stage"),
    Column("output_shape", "output", format_dimensions),
    Column("params", "params"),
    Column("macs", "MACs"),
    Column("memory_bytes", "memory", format_byte_size),
    Column("peak_bytes", "peak", format_byte_size),
]


def build_summary_report(
    shape: NetworkShape, image_size: Size, dtype: str, *, per_layer: bool
) -> Report:
    """Report the costs of one image of `image_size`, with weights and features of `dtype`."""
    item_bytes = ITEM_BYTES[dtype]
    rows: list[Row] = [
        {
            "stage": cost.name,
            "output_shape": list(cost.output_shape),
            "params": cost.parameter_count,
            "macs": cost.mac_count,
            "memory_bytes": item_bytes * math.prod(cost.output_shape),
            "peak_bytes": item_bytes * cost.peak_value_count,
        }
        for cost in compute_costs(shape, image_size, per_layer=per_layer)
    ]
    totals = {
        "params": sum(row["params"] for row in rows),
        "macs": sum(row["macs"] for row in rows),
        "peak_bytes": max(row["peak_bytes"] for row in rows),
    }
    weight_bytes = item_bytes * totals["params"]
    json_fields = {
        "network": shape.name,
        "size": image_size,
        "classes": shape.class_count,
        "dtype": dtype,
        **totals,
        "weight_bytes": weight_bytes,
        "stages": rows,
    }
    image_shape = format_dimensions((*image_size, shape.in_channels))
    title = f"{shape.name}: {shape.class_count:,} classes, one {image_shape} image"
    table = Table(_COLUMNS, rows, totals | {"stage": "total"})
    notes = [f"The weights take {format_byte_size(weight_bytes)} in {dtype}."]
    return Report(title, json_fields, rows, [table], notes)

"""Reports of a block's channel growth and costs, which depend only on its shape."""

from densenet_cli.cli.reports.record import (
    MAX_BAR_WIDTH,
    Column,
    Report,
    Row,
    Table,
    create_bar_column,
    format_byte_size,
    format_dimensions,
)
from densenet_cli.cli.reports.render import COLUMN_GAP, TERMINAL_WIDTH, measure_column_widths
from densenet_cli.common.shapes import ITEM_BYTES, Size
from densenet_cli.model.block_shape import BlockShape

_HARDWARE_KEYS = ("peak_bytes", "macs_per_byte", "fused_macs_per_byte", "line_buffer_bytes")


def describe_block(block: BlockShape) -> str:
    noun = "layer" if block.layer_count == 1 else "layers"
    if block.bottleneck_channels:
        noun = f"bottleneck {noun}"
    elif block.has_batch_norm:
        noun = f"BN {noun}"
    return f"C0 {block.c0}, k {block.k}, {block.layer_count} {noun}"


def _create_growth_table(block: BlockShape, rows: list[Row], totals: Row) -> Table:
    kernel_header = "bottleneck" if block.bottleneck_channels else "kernel"
    columns = [
        Column("layer", "layer", str),
        Column("in_channels", "in", str),
        Column("out_channels", "out", str),
        Column("kernel", kernel_header, format_dimensions, left_aligned=True),
        Column("params", "params"),
    ]
    if totals["macs"] is not None:
        columns += [Column("macs", "MACs"), Column("memory_bytes", "memory", format_byte_size)]
    table_rows = [
        row | {"kernel": block.get_conv_shapes(row["layer"])[0].hwio, "growth": row["out_channels"]}
        for row in rows
    ]
    table = Table(columns, table_rows, totals | {"layer": "total"})
    free_width = TERMINAL_WIDTH - sum(width + COLUMN_GAP for width in measure_column_widths(table))
    if free_width >= len("growth"):
        bar_width = min(free_width, MAX_BAR_WIDTH)
        table.columns.append(create_bar_column("growth", "growth", block.out_channels, bar_width))
    return table


def build_growth_report(
    block: BlockShape, size: Size | None, batch_size: int = 1, item_size: int = 4
) -> Report:
    """MACs and memory are those of the whole batch, and are None without `size`."""

    def compute_costs(parameter_count: int, weight_count: int, channel_count: int) -> Row:
        costs: Row = {"out_channels": channel_count, "params": parameter_count}
        if size is None:
            return costs | {"macs": None, "memory_bytes": None}
        pixel_count = batch_size * size[0] * size[1]
        byte_count = channel_count * pixel_count * item_size
        return costs | {"macs": weight_count * pixel_count, "memory_bytes": byte_count}

    rows = []
    for index in range(block.layer_count):
        convs = block.get_conv_shapes(index)
        costs = compute_costs(
            sum(conv.parameter_count for conv in convs),
            sum(conv.weight_count for conv in convs),
            block.count_input_channels(index + 1),
        )
        rows.append({"layer": index, "in_channels": block.count_input_channels(index)} | costs)
    totals = compute_costs(block.parameter_count, block.weight_count, block.out_channels)
    title = f"Dense block: {describe_block(block)}"
    if size:
        title += f", on {format_dimensions((batch_size, *size))}"
    notes = []
    if block.bottleneck_channels:
        kernel = format_dimensions((*block.kernel_size, block.bottleneck_channels, block.k))
        notes.append(f"A {kernel} kernel follows each bottleneck.")
    table = _create_growth_table(block, rows, totals)
    return Report(title, totals | {"layers": rows}, rows, [table], notes)


def _compute_hardware_costs(block: BlockShape, size: Size, batch_size: int, item_size: int) -> Row:
    """Return the values of `_HARDWARE_KEYS`, which docs/commands.md defines."""
    layer_indices = range(block.layer_count)
    pixel_count = batch_size * size[0] * size[1]
    channel_bytes = pixel_count * item_size
    weight_bytes = block.parameter_count * item_size
    mac_count = block.weight_count * pixel_count
    moved_channels = sum(block.count_input_channels(index + 1) for index in layer_indices)
    buffered_channels = sum(map(block.count_line_buffer_channels, layer_indices))
    return {
        "peak_bytes": channel_bytes * block.count_live_channels(layer_indices[-1]),
        "macs_per_byte": mac_count / (channel_bytes * moved_channels + weight_bytes),
        "fused_macs_per_byte": mac_count / (channel_bytes * block.out_channels + weight_bytes),
        "line_buffer_bytes": size[1] * item_size * buffered_channels,
    }


def build_shapes_report(
    block: BlockShape, size: Size | None, batch_size: int, dtype: str
) -> Report:
    item_size = ITEM_BYTES[dtype]
    weight_bytes = block.parameter_count * item_size
    report = build_growth_report(block, size, batch_size, item_size)
    report.notes.append(f"Weights: {format_byte_size(weight_bytes)} in {dtype}.")
    costs: Row = dict.fromkeys(_HARDWARE_KEYS)
    if size and block.layer_count:
        costs = _compute_hardware_costs(block, size, batch_size, item_size)
        report.notes += [
            f"Peak of live features: {format_byte_size(costs['peak_bytes'])}.",
            f"MACs per byte moved: {costs['macs_per_byte']:,.1f} layer by layer, and "
            f"{costs['fused_macs_per_byte']:,.1f} fused.",
            f"Line buffers of a streaming design: {format_byte_size(costs['line_buffer_bytes'])}.",
        ]
    report.json_fields = {"dtype": dtype, "weight_bytes": weight_bytes} | costs | report.json_fields
    return report

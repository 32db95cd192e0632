"""The `shapes` command."""

from typing import Annotated, Any

from densenet_cli.cli import options
from densenet_cli.cli.block_flags import ShapeFlags
from densenet_cli.cli.command import Reporter
from densenet_cli.cli.reports.growth import build_shapes_report
from densenet_cli.cli.reports.record import Report


def command(
    reporter: Reporter,
    flags: ShapeFlags,
    size: Annotated[
        Any,
        options.create_size_option(
            "--size", "The image size, which adds MACs and memory to the report."
        ),
    ] = None,
    batch: options.Batch = 1,
    dtype: options.DTypeFlag = "float32",
) -> Report:
    """Show how channels grow through a dense block.

    Example: densenet shapes --c0 24 --k 12 --layers 16 --size 32
    """
    return build_shapes_report(flags.shape, size, batch, dtype)

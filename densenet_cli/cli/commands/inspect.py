"""The `densenet inspect` command."""

from typing import Annotated

from densenet_cli.cli import options
from densenet_cli.cli.command import Reporter
from densenet_cli.cli.reports.record import Report


def command(
    reporter: Reporter,
    path: Annotated[str, options.create_argument("FILE", "An .npy or .npz file, or - for stdin.")],
) -> Report:
    """List an array file's keys, shapes, types and statistics.

    Example: densenet inspect samples/kernels.npz
    """
    from densenet_cli.cli.reports.blocks import build_inspect_report
    from densenet_cli.inference.inspect import inspect_file
    from densenet_cli.io.streams import get_display_name

    return build_inspect_report(get_display_name(path), inspect_file(path))

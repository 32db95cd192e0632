"""The `compare` command."""

import os

from densenet_cli.cli import options
from densenet_cli.cli.block_flags import BlockFlags, LayerSelectionFlags
from densenet_cli.cli.command import Reporter
from densenet_cli.cli.comparison_flags import ComparisonFlags
from densenet_cli.cli.reports.record import Report
from densenet_cli.errors import DenseNetError


def command(
    reporter: Reporter,
    block_flags: BlockFlags,
    selection_flags: LayerSelectionFlags,
    comparison_flags: ComparisonFlags,
    actual: options.Actual,
    expected: options.Expected,
    threads: options.Threads = None,
) -> Report:
    """Check an output, and report where and why it is wrong.

    The exit code is 0 for a match and 1 for a mismatch.

    Example: densenet compare out.bin golden
    """
    from densenet_cli.cli.reports.comparison import build_comparison_report
    from densenet_cli.verification.compare import compare_files
    from densenet_cli.verification.golden.directory import open_golden_directory

    block_options = block_flags.block_options
    selection = selection_flags.create_selection(block_flags)
    comparison_options = comparison_flags.options
    directory = open_golden_directory(expected)
    if directory is None or not directory.is_network:
        result = compare_files(
            actual,
            expected,
            block_options,
            selection,
            comparison_options,
            threads,
            reporter.progress,
        )
        return build_comparison_report(result)

    from densenet_cli.cli.reports.dumps import build_dumps_report
    from densenet_cli.verification.dumps import compare_dumps

    single_block_flags = {
        "--kernels": block_options.kernels,
        "--c0": block_options.c0,
        "--k": block_options.k,
        "--key": block_options.key,
        "--layers": selection.layer_count,
        "--layer": selection.layer_index,
    }
    for flag, value in single_block_flags.items():
        if value is not None:
            raise DenseNetError(
                f"holds a whole network, but {flag} applies to one block.",
                f"Pass that block's directory, such as {os.path.join(expected, 'block1')}.",
                expected,
            )
    stage_results = compare_dumps(
        actual, directory, selection.layout, comparison_options, threads, reporter.progress
    )
    return build_dumps_report(stage_results)

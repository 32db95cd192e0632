"""The `densenet generate` command."""

from typing import Annotated, Any

from densenet_cli.cli import options
from densenet_cli.cli.block_flags import GoldenOutputFlags, ShapeFlags
from densenet_cli.cli.command import Reporter
from densenet_cli.cli.reports.record import Report

_ImageSize = Annotated[Any, options.create_size_option("--size", "The input's height and width.")]
_Integers = Annotated[
    bool,
    options.create_flag_option(
        "--integers", "Use small integers, so that every order of summation gives the same bits."
    ),
]


def command(
    reporter: Reporter,
    shape_flags: ShapeFlags,
    size: _ImageSize,
    output_flags: GoldenOutputFlags,
    batch: options.Batch = 1,
    dtype: options.DTypeFlag = "float32",
    seed: options.Seed = None,
    integers: _Integers = False,
) -> Report:
    """Write a seeded input, kernels and their exact output.

    Example: densenet generate --c0 19 --k 6 --layers 4 --size 9x13 --format raw -o golden
    """
    from densenet_cli.cli.reports.golden import build_generation_report
    from densenet_cli.verification.golden.generate import write_golden_block
    from densenet_cli.verification.vectors.seeded import generate_vectors

    inputs, block = generate_vectors(
        shape_flags.shape,
        size,
        batch,
        dtype,
        seed=seed or 0,
        use_integers=integers,
        thread_count=output_flags.threads,
    )
    result = write_golden_block(inputs, block, output_flags.create_options(reporter.progress))
    return build_generation_report(result)

"""The `densenet extract` command."""

import re
from typing import Annotated, Any

import typer

from densenet_cli.cli import options
from densenet_cli.cli.block_flags import GoldenOutputFlags
from densenet_cli.cli.command import Reporter
from densenet_cli.cli.network_flags import ImageFlags
from densenet_cli.cli.reports.record import Report


def _parse_block(text: str) -> str:
    if not re.fullmatch(r"all|[0-9]{1,9}", text.lower()):
        raise typer.BadParameter(f"{text!r} is neither a block number nor 'all'.")
    return text.lower()


_Block = Annotated[
    str,
    typer.Option(
        parser=_parse_block,
        metavar="N|all",
        help="The dense block to extract, counted from 1, or all for every stage.",
    ),
]
_Images = Annotated[
    list[str] | None,
    options.create_file_option(
        "--image", "An input image of the network. Repeatable. Default: seeded noise."
    ),
]
_DType = Annotated[
    Any,
    options.create_choice_option(
        "--dtype",
        options.DTYPE_CHOICES.removesuffix("|int8"),
        "The type of the weights and features. Default: the model's type.",
    ),
]


def command(
    reporter: Reporter,
    image_flags: ImageFlags,
    source: options.ModelSource,
    block: _Block,
    output_flags: GoldenOutputFlags,
    image: _Images = None,
    dtype: _DType = None,
    normalized: options.Normalized = False,
) -> Report:
    """Write golden files for a trained block, or for every stage.

    Example: densenet extract hf:timm/densenet121.tv_in1k --block 1 --image photo.jpg -o golden
    """
    from densenet_cli.api.model import load_model
    from densenet_cli.cli.reports.golden import build_extraction_report
    from densenet_cli.cli.reports.models import add_model_details
    from densenet_cli.verification.golden.extract import (
        extract_block,
        extract_network,
        load_network_input,
    )

    model = load_model(source, threads=output_flags.threads, **vars(image_flags))
    x = load_network_input(model, image or (), is_normalized=normalized)
    golden_options = output_flags.create_options(reporter.progress)
    if block == "all":
        result = extract_network(model, x, dtype, golden_options)
    else:
        result = extract_block(model, int(block), x, dtype, golden_options)
    report = build_extraction_report(result)
    return add_model_details(report, model, normalized) if image else report

"""Flags that several commands share, so that each has one name and one meaning."""

import re
from typing import Annotated, Any

import typer

from densenet_cli.common.shapes import ITEM_BYTES, MAX_DIMENSION

MAX_THREADS = 1024


def _parse_size(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([1-9]\d{0,8})(?:\s*[xX×,]\s*([1-9]\d{0,8}))?\s*", text)
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size, such as 32 or 24x48.")
    return int(match[1]), int(match[2] or match[1])


def _parse_numbers(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.strip("[]() ").split(",")))
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not a list of numbers, such as 0.5,0.5,0.5."
        ) from None


def create_size_option(name: str, help: str, metavar: str = "H[xW]") -> Any:
    return typer.Option(name, parser=_parse_size, metavar=metavar, help=help)


def create_choice_option(name: str, choices: str, help: str) -> Any:
    def parse_choice(text: str) -> str:
        if text.lower() not in choices.split("|"):
            raise typer.BadParameter(f"{text!r} is not one of {choices.replace('|', ', ')}.")
        return text.lower()

    return typer.Option(name, parser=parse_choice, metavar=choices, help=help)


def create_integer_option(
    name: str, help: str, min_value: int = 1, max_value: int = MAX_DIMENSION
) -> Any:
    def parse_integer(text: str) -> int:
        if not re.fullmatch(r"\d{1,12}", str(text)) or not min_value <= int(text) <= max_value:
            raise typer.BadParameter(f"{text} is not an integer from {min_value} to {max_value:,}.")
        return int(text)

    return typer.Option(name, parser=parse_integer, metavar="N", help=help)


def create_float_option(help: str, metavar: str = "X") -> Any:
    return typer.Option(parser=float, metavar=metavar, help=help)


def create_flag_option(name: str, help: str) -> Any:
    return typer.Option(name, help=help, show_default=False)


def create_output_option(help: str, metavar: str = "FILE") -> Any:
    return typer.Option("--output", "-o", metavar=metavar, help=help)


def create_file_option(name: str, help: str) -> Any:
    return typer.Option(name, metavar="FILE", help=help)


def create_argument(metavar: str, help: str) -> Any:
    return typer.Argument(metavar=metavar, help=help, show_default=False)


Batch = Annotated[int, create_integer_option("--batch", "The number of images in the batch.")]
Threads = Annotated[
    int | None,
    create_integer_option(
        "--threads",
        "The number of threads. Default: the available cores, up to 8.",
        max_value=MAX_THREADS,
    ),
]
Seed = Annotated[
    int | None,
    create_integer_option("--seed", "The seed of the random numbers. Default: 0.", 0, 2**32 - 1),
]
Key = Annotated[
    str | None,
    typer.Option(
        "--key", metavar="NAME", help="The array or network to read from a file that holds several."
    ),
]
LayoutFlag = Annotated[
    Any,
    create_choice_option(
        "--layout",
        "nhwc|nchw",
        "The axis order: NHWC with HWIO kernels, or NCHW with OIHW kernels.",
    ),
]
KernelFile = Annotated[
    str | None, create_file_option("--kernels", "The file with the block's kernels.")
]
Normalized = Annotated[
    bool,
    create_flag_option("--normalized", "Treat float arrays as already normalized."),
]
ModelSource = Annotated[
    str, create_argument("MODEL", "A checkpoint, a training run's directory or hf:OWNER/NAME.")
]
Actual = Annotated[
    str, create_argument("ACTUAL", "The output to check: a NumPy, raw or hex file, or - for stdin.")
]
Expected = Annotated[
    str,
    create_argument(
        "EXPECTED", "A golden directory, the expected output or, with --kernels, the block's input."
    ),
]
PerChannel = Annotated[
    Any,
    typer.Option(
        parser=_parse_numbers,
        metavar="R,G,B",
        help="The normalization for each channel, on a scale from 0 to 1.",
    ),
]
OptionalLayoutFlag = Annotated[
    Any,
    create_choice_option(
        "--layout",
        "nhwc|nchw",
        "The axis order: NHWC with HWIO kernels, or NCHW with OIHW kernels. "
        "Default: that of a golden directory, or else nhwc.",
    ),
]
DTYPE_CHOICES = "|".join(ITEM_BYTES)
DTypeFlag = Annotated[
    Any,
    create_choice_option("--dtype", DTYPE_CHOICES, "The data type of the weights and features."),
]

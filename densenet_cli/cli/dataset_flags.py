"""The flags that control how a data set is read, shared by `train`, `eval` and `plot`."""

import csv
from dataclasses import dataclass
from typing import Annotated, Any

import typer

from densenet_cli.cli.options import create_choice_option
from densenet_cli.data.options import UNCERTAIN_CHOICES, DatasetOptions

DataArgument = Annotated[
    str,
    typer.Argument(
        metavar="DATA",
        help="Class directories, a CSV label file or its directory, an .npz file, CIFAR or SVHN.",
        show_default=False,
    ),
]


def _parse_column_names(text: str) -> tuple[str, ...]:
    """Split `text` as one CSV row, so that a quoted name may contain a comma."""
    names = next(csv.reader([text], skipinitialspace=True)) or [""]
    return tuple(name.strip() for name in names)


@dataclass
class DatasetFlags:
    columns: Annotated[
        Any,
        typer.Option(
            "--columns",
            parser=_parse_column_names,
            metavar="A,B",
            help="The label columns of a CSV file. Default: inferred if unambiguous.",
        ),
    ] = None
    image_column: Annotated[
        str | None,
        typer.Option(
            "--image-column",
            metavar="NAME",
            help="The CSV column that names the images. Default: the one that resolves to files.",
        ),
    ] = None
    image_root: Annotated[
        str | None,
        typer.Option(
            "--image-root",
            metavar="DIR",
            help="The directory that contains the images. Default: the CSV file's directory.",
        ),
    ] = None
    group_column: Annotated[
        str | None,
        typer.Option(
            "--group-column",
            metavar="NAME|none",
            help="The CSV column whose groups a hold-out keeps whole. "
            "Default: a patient or lesion id.",
        ),
    ] = None
    uncertain: Annotated[
        Any,
        create_choice_option(
            "--uncertain",
            "|".join(UNCERTAIN_CHOICES),
            "How to read -1 in 0/1 label columns. Default: ignore.",
        ),
    ] = None

    def to_options(self) -> DatasetOptions:
        return DatasetOptions(**vars(self))

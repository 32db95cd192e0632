"""The flags that select a backend, shared by `run`, `predict`, `eval` and `train`."""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

from densenet_cli.cli import options


@dataclass
class DeviceFlags:
    device: Annotated[
        str,
        typer.Option(
            "--device",
            metavar="cpu|cuda[:N]",
            help="The device that computes. A GPU requires the gpu extra.",
        ),
    ] = "cpu"
    compute_precision: Annotated[
        Any,
        options.create_choice_option(
            "--compute-precision",
            "float32|tf32|bfloat16",
            "The precision of a GPU's matrix products. Default: bfloat16 for training, and "
            "otherwise float32.",
        ),
    ] = None

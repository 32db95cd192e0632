"""The `densenet summary` command."""

import os
from dataclasses import replace
from typing import Annotated, Any

from densenet_cli.cli import options
from densenet_cli.cli.command import Reporter
from densenet_cli.cli.network_flags import ArchitectureFlags
from densenet_cli.cli.reports.record import Report
from densenet_cli.cli.reports.summary import build_summary_report
from densenet_cli.common.shapes import Size
from densenet_cli.errors import DenseNetError
from densenet_cli.model.presets import PRESETS, build_paper_shape
from densenet_cli.model.stages import NetworkShape

_PRESETS_HINT = f"The presets are {', '.join(PRESETS)}."


def _resolve_shape(
    source: str | None, key: str | None, flag_values: dict[str, Any]
) -> tuple[NetworkShape, Size | None]:
    """Return the network that the arguments describe, and its image size if a file stores one."""
    if source is None:
        if "depth" not in flag_values:
            raise DenseNetError("summary needs either a MODEL or --depth.", _PRESETS_HINT)
        return build_paper_shape(**flag_values), None
    if conflicting_flags := flag_values.keys() - {"classes"}:
        raise DenseNetError(
            f"{source} fixes the architecture, so summary takes no --{min(conflicting_flags)}."
        )
    if source in PRESETS:
        return PRESETS[source], None
    if source.startswith("densenet") and not os.path.exists(source):
        raise DenseNetError("is neither a preset nor a file.", _PRESETS_HINT, source)
    from densenet_cli.checkpoints.loading import read_model

    model = read_model(source, key)
    return model.network.shape, model.preprocessing.size


def command(
    reporter: Reporter,
    architecture: ArchitectureFlags,
    source: Annotated[
        str | None, options.create_argument("MODEL", "A preset, a checkpoint or hf:OWNER/NAME.")
    ] = None,
    size: Annotated[
        Any, options.create_size_option("--size", "Image size. Default: the model's setting.")
    ] = None,
    per_layer: Annotated[
        bool, options.create_flag_option("--per-layer", "Show each layer of each block.")
    ] = False,
    dtype: options.DTypeFlag = "float32",
    key: options.Key = None,
) -> Report:
    """List each stage of a network with its output shape, parameters, MACs and memory.

    Name a MODEL, or describe a CIFAR network of 10 classes with --depth.

    Example: densenet summary --depth 100 --k 12 --bc
    """
    shape, stored_size = _resolve_shape(source, key, architecture.get_specified_values())
    if architecture.classes is not None:
        shape = replace(shape, class_count=architecture.classes)
    image_size = size or stored_size or shape.default_image_size
    return build_summary_report(shape, image_size, dtype, per_layer=per_layer)

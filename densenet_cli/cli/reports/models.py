"""The description of a model and its preprocessing in a report, and the report of `convert`."""

from collections.abc import Sequence
from typing import Any

from densenet_cli.api.model import Model
from densenet_cli.cli.reports.growth import describe_block
from densenet_cli.cli.reports.record import Report, format_dimensions
from densenet_cli.data.preprocessing import serialize_preprocessing
from densenet_cli.model.block_weights import Block


def build_model_fields(model: Model, normalized: bool = False) -> dict[str, Any]:
    """Return the JSON fields. `normalized` is the value of `--normalized`."""
    settings = serialize_preprocessing(model.preprocessing)
    del settings["labels"], settings["aliases"]
    return {
        "network": model.network.shape.name,
        "key": model.key_prefix or None,
        "preprocessing": settings | {"normalized": normalized},
    }


def _format_channel_values(values: Sequence[float] | None) -> str:
    return ",".join(f"{value:.4g}" for value in values) if values else "unknown"


def build_model_notes(model: Model, normalized: bool = False) -> list[str]:
    settings = model.preprocessing
    size = format_dimensions(model.preprocessor.image_size)
    steps = ["transpose"] if settings.orientation == "transposed" else []
    if settings.fit == "stretch":
        steps.append(f"stretch to {size} ({settings.interpolation})")
    else:
        resize = settings.resize
        resize_text = format_dimensions(resize) if isinstance(resize, tuple) else resize
        steps += [f"resize {resize_text} ({settings.interpolation})", f"crop {size}"]
    steps.append(f"mean {_format_channel_values(settings.mean)}")
    steps.append(f"std {_format_channel_values(settings.std)}")
    if settings.bit_depth:
        steps.append(f"bit depth {settings.bit_depth}")
    exception = "none for float arrays; " if normalized else ""
    notes = [f"Preprocessing: {exception}{', '.join(steps)}, {settings.activation}."]
    if model.key_prefix:
        notes.append(f"Weights: those under {model.key_prefix}.")
    return notes


def build_skipped_file_notes(count: int) -> list[str]:
    if not count:
        return []
    return [f"Files skipped, because they are not images or are in no class directory: {count:,}."]


def add_model_details(report: Report, model: Model, normalized: bool = False) -> Report:
    """Add the model's JSON fields and notes to `report`, and return it."""
    report.json_fields = build_model_fields(model, normalized) | report.json_fields
    report.notes += build_model_notes(model, normalized)
    return report


def build_conversion_report(weights: Block | Model, output: str) -> Report:
    if isinstance(weights, Block):
        name = f"a block ({describe_block(weights.shape)})"
        parameter_count = weights.shape.parameter_count
    else:
        name = weights.network.shape.name
        parameter_count = weights.network.shape.parameter_count
    row = {"output": output, "params": parameter_count}
    report = Report(f"Wrote {name} with {parameter_count:,} parameters to {output}", row, [row], [])
    return report if isinstance(weights, Block) else add_model_details(report, weights)

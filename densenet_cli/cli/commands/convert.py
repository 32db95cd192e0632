"""The `densenet convert` command."""

from typing import Annotated

from densenet_cli.cli import options
from densenet_cli.cli.command import Reporter
from densenet_cli.cli.network_flags import ModelFlags
from densenet_cli.cli.reports.record import Report


def command(
    reporter: Reporter,
    model_flags: ModelFlags,
    source: Annotated[str, options.create_argument("SOURCE", "A model, or a kernel file.")],
    output: Annotated[
        str, options.create_output_option("The .safetensors or .onnx file to write.")
    ],
    layout: options.LayoutFlag = "nhwc",
) -> Report:
    """Convert a model to safetensors or ONNX, or a block to ONNX.

    Example: densenet convert hf:timm/densenet121.tv_in1k -o densenet121.onnx
    """
    from densenet_cli.cli.reports.models import build_conversion_report
    from densenet_cli.inference.convert import convert_weights

    weights = convert_weights(source, output, layout, **vars(model_flags))
    return build_conversion_report(weights, output)

"""densenet plot"""

from pathlib import Path
from typing import Annotated

import typer

from densenet_cli.cli import options
from densenet_cli.cli.block_flags import BlockFlags, LayerSelectionFlags
from densenet_cli.cli.command import Reporter, register_command
from densenet_cli.cli.comparison_flags import ComparisonFlags
from densenet_cli.cli.dataset_flags import DataArgument, DatasetFlags
from densenet_cli.cli.device_flags import DeviceFlags
from densenet_cli.cli.evaluation import EvaluationFlags, run_evaluation
from densenet_cli.cli.network_flags import ModelFlags
from densenet_cli.cli.reports.record import Report, Row
from densenet_cli.errors import DenseNetError

FigurePath = Annotated[str, options.create_output_option("A .png, .svg or .pdf file.")]
app = typer.Typer(
    help="Plot a block, a model, an evaluation or a training run.",
    epilog="\b\nExample:\n  densenet plot reuse samples/kernels.npz -o reuse.png",
    no_args_is_help=True,
    rich_markup_mode=None,
)


def _check_output_path(output_path: str, *input_paths: str | None) -> None:
    """Reject an unusable `output_path` before any long computation."""
    from densenet_cli.cli.plots.figures import SUFFIXES
    from densenet_cli.io.streams import check_output_is_not_input, check_suffix

    check_suffix(output_path, SUFFIXES)
    check_output_is_not_input(output_path, input_paths)


def _build_report(output_path: str, fields: Row | None = None) -> Report:
    row: Row = {"output": output_path, **(fields or {})}
    return Report(f"Wrote {output_path}", dict(row), [row], [])


def plot_reuse(
    reporter: Reporter,
    source: Annotated[str, options.create_argument("MODEL", "A model or a kernel file.")],
    output: FigurePath,
    scaled: Annotated[
        bool, options.create_flag_option("--bn-scales", "Multiply each weight by its BN scale.")
    ] = False,
    layout: options.LayoutFlag = "nhwc",
    key: options.Key = None,
) -> Report:
    """Plot the mean weight from each layer to each later layer.

    Example: densenet plot reuse samples/kernels.npz -o reuse.png
    """
    from densenet_cli.cli.plots.attribution import draw_reuse
    from densenet_cli.inference.attribution import compute_reuse_maps
    from densenet_cli.inference.convert import load_weights

    _check_output_path(output, source)
    reuse_maps = compute_reuse_maps(load_weights(source, layout, key=key), scaled)
    draw_reuse(output, Path(source).name, reuse_maps, scaled)
    return _build_report(output)


def plot_features(
    reporter: Reporter,
    block_flags: BlockFlags,
    source: Annotated[str, options.create_argument("OUT", "A block's output.")],
    output: FigurePath,
    sample: Annotated[
        int, options.create_integer_option("--sample", "The sample's index, from 0.", 0)
    ] = 0,
) -> Report:
    """Plot one sample's feature maps, with a row for each layer.

    Example: densenet plot features out.npy --kernels samples/kernels.npz -o features.png
    """
    from densenet_cli.cli.plots.features import draw_features
    from densenet_cli.data.block_files.outputs import read_output_sample

    _check_output_path(output, source, block_flags.kernels)
    features, block_shape = read_output_sample(source, sample, block_flags.block_options)
    title = f"Feature maps of {Path(source).name}, sample {sample}"
    draw_features(output, title, features, block_shape)
    return _build_report(output)


def plot_errors(
    reporter: Reporter,
    block_flags: BlockFlags,
    layer_flags: LayerSelectionFlags,
    comparison_flags: ComparisonFlags,
    actual: options.Actual,
    expected: options.Expected,
    output: FigurePath,
) -> Report:
    """Plot each layer's error, and its location in the first mismatching layer.

    Example: densenet plot errors out.npy expected.npy --kernels kernels.npz -o errors.png
    """
    from densenet_cli.cli.plots.errors import draw_errors
    from densenet_cli.verification.compare import compare_files

    _check_output_path(output, actual, expected, block_flags.kernels)
    result = compare_files(
        actual,
        expected,
        block_flags.block_options,
        layer_flags.create_selection(block_flags),
        comparison_flags.options,
        None,
        reporter.progress,
    )
    if result.statistics is None:
        raise DenseNetError(
            f"the shapes {result.shapes[0]} and {result.shapes[1]} leave no errors to plot."
        )
    draw_errors(output, f"{Path(actual).name} and {Path(expected).name}", result)
    return _build_report(output, {"match": result.match})


def plot_cam(
    reporter: Reporter,
    model_flags: ModelFlags,
    source: options.ModelSource,
    image: Annotated[str, options.create_argument("IMAGE", "An image file or an array file.")],
    output: FigurePath,
    class_name: Annotated[
        str | None,
        typer.Option("--class", metavar="NAME|N", help="The class. Default: the most probable."),
    ] = None,
    normalized: options.Normalized = False,
) -> Report:
    """Plot the class activation map of an image.

    Example: densenet plot cam hf:timm/densenet121.tv_in1k photo.jpg -o cam.png
    """
    from densenet_cli.api.model import load_model
    from densenet_cli.cli.plots.attribution import draw_activation_map
    from densenet_cli.cli.reports.models import add_model_details
    from densenet_cli.inference.attribution import compute_activation_map

    _check_output_path(output, source, image)
    model = load_model(source, **vars(model_flags))
    activation = compute_activation_map(model, image, class_name, normalized)
    draw_activation_map(output, Path(image).name, activation)
    fields = {
        "class": activation.class_index,
        "label": model.label(activation.class_index),
        "probability": activation.probability,
    }
    return add_model_details(_build_report(output, fields), model, normalized)


def plot_confusion(
    reporter: Reporter,
    source: options.ModelSource,
    data: DataArgument,
    output: FigurePath,
    flags: EvaluationFlags,
    dataset_flags: DatasetFlags,
    model_flags: ModelFlags,
    device_flags: DeviceFlags,
) -> Report:
    """Plot a model's confusion matrix.

    Example: densenet plot confusion run data.npz -o confusion.png
    """
    from densenet_cli.cli.plots.confusion import draw_confusion
    from densenet_cli.cli.reports.evaluation import add_evaluation_details, format_figure_title

    _check_output_path(output, source, data)
    with run_evaluation(
        source, data, output, flags, model_flags, dataset_flags, device_flags, reporter.progress
    ) as evaluation:
        title = format_figure_title(source, data, evaluation)
        draw_confusion(output, title, evaluation)
        report = _build_report(output, {"split": evaluation.split.name})
        return add_evaluation_details(report, evaluation, flags.normalized)


def plot_roc(
    reporter: Reporter,
    source: options.ModelSource,
    data: DataArgument,
    output: FigurePath,
    flags: EvaluationFlags,
    dataset_flags: DatasetFlags,
    model_flags: ModelFlags,
    device_flags: DeviceFlags,
) -> Report:
    """Plot each class's ROC curve and precision-recall curve.

    Example: densenet plot roc run data.npz -o roc.png
    """
    from densenet_cli.cli.plots.roc import draw_roc, select_curves
    from densenet_cli.cli.reports.evaluation import build_curve_report, format_figure_title

    _check_output_path(output, source, data)
    with run_evaluation(
        source, data, output, flags, model_flags, dataset_flags, device_flags, reporter.progress
    ) as evaluation:
        title = format_figure_title(source, data, evaluation)
        curves = select_curves(evaluation)
        draw_roc(output, title, evaluation, curves)
        return build_curve_report(output, evaluation, curves, flags.normalized)


def plot_training(
    reporter: Reporter,
    directories: Annotated[
        list[str], options.create_argument("DIR", "The directories of training runs.")
    ],
    output: FigurePath,
) -> Report:
    """Plot the loss and error curves of training runs.

    Example: densenet plot training run -o training.png
    """
    from densenet_cli.cli.plots.training import RunCurves, draw_training
    from densenet_cli.training.metrics_file import read_metrics
    from densenet_cli.training.run_directory import read_run_summary

    _check_output_path(output, *directories)
    runs = []
    for directory in directories:
        history = read_metrics(directory)
        runs.append(RunCurves(directory, history, read_run_summary(directory, history)))
    draw_training(output, runs)
    return _build_report(output)


register_command(app, "reuse", plot_reuse)
register_command(app, "features", plot_features)
register_command(app, "errors", plot_errors)
register_command(app, "cam", plot_cam)
register_command(app, "confusion", plot_confusion)
register_command(app, "roc", plot_roc)
register_command(app, "training", plot_training)

"""densenet eval"""

from typing import Annotated

from densenet_cli.cli import options
from densenet_cli.cli.command import Reporter
from densenet_cli.cli.dataset_flags import DataArgument, DatasetFlags
from densenet_cli.cli.device_flags import DeviceFlags
from densenet_cli.cli.evaluation import EvaluationFlags, run_evaluation
from densenet_cli.cli.network_flags import ModelFlags
from densenet_cli.cli.reports.record import Report


def command(
    reporter: Reporter,
    source: options.ModelSource,
    data: DataArgument,
    flags: EvaluationFlags,
    dataset_flags: DatasetFlags,
    model_flags: ModelFlags,
    device_flags: DeviceFlags,
    output: Annotated[
        str | None, options.create_output_option("A CSV file for each image's prediction.")
    ] = None,
) -> Report:
    """Measure a model's accuracy and AUC on held-out images.

    Example: densenet eval run/model.safetensors cifar-10-python.tar.gz
    """
    from densenet_cli.cli.reports.evaluation import build_evaluation_report, write_image_rows

    reporter.avoid_stdout_conflict(output)
    with run_evaluation(
        source, data, output, flags, model_flags, dataset_flags, device_flags, reporter.progress
    ) as evaluation:
        if output is not None:
            write_image_rows(output, evaluation)
        return build_evaluation_report(evaluation, flags.normalized)

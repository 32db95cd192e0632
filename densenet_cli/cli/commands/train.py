"""densenet train"""

from dataclasses import dataclass
from typing import Annotated, Any

import typer

from densenet_cli.cli import options
from densenet_cli.cli.command import Reporter
from densenet_cli.cli.dataset_flags import DataArgument, DatasetFlags
from densenet_cli.cli.device_flags import DeviceFlags
from densenet_cli.cli.network_flags import ArchitectureFlags, LabelFlags
from densenet_cli.cli.reports.record import Report


@dataclass
class RecipeFlags:
    recipe: Annotated[
        str | None,
        typer.Option(
            "--recipe",
            metavar="NAME",
            help="The network and settings of a cell of the paper's Table 2, such as "
            "densenet-40-12-c10 or densenet-bc-100-12-c100+. Other flags override it.",
        ),
    ] = None
    epochs: Annotated[
        int | None,
        options.create_integer_option(
            "--epochs", "The number of epochs. Default: 300, 10 with --from, 30 with --freeze."
        ),
    ] = None
    batch_size: Annotated[
        int | None,
        options.create_integer_option(
            "--batch-size", "The maximum batch size. Default: 64, or 16 with --from."
        ),
    ] = None
    lr: Annotated[
        float | None,
        options.create_float_option(
            "The initial learning rate. Default: 0.1, 0.005 with --from, 0.01 with --freeze."
        ),
    ] = None
    weight_decay: Annotated[
        float | None,
        options.create_float_option("The weight decay of all parameters. Default: 1e-4."),
    ] = None
    dropout: Annotated[
        float | None,
        options.create_float_option(
            "The dropout rate. Default: 0.2, or 0 with --augment or --from."
        ),
    ] = None
    augment: Annotated[
        bool | None,
        options.create_flag_option(
            "--augment/--no-augment",
            "Mirror and shift the images at random. Default: only for CIFAR's own files.",
        ),
    ] = None
    schedule: Annotated[
        Any,
        options.create_choice_option(
            "--schedule",
            "step|cosine",
            "The learning rate schedule. Default: step, or cosine with --from.",
        ),
    ] = None
    normalize: Annotated[
        Any,
        options.create_choice_option(
            "--normalize",
            "channels|255",
            "Normalize by the training images' mean and std, or only divide by 255.",
        ),
    ] = None
    validation: Annotated[
        int | None,
        options.create_integer_option(
            "--validation",
            "The number of training images to hold out, which select the saved epoch. Default: "
            "20% if the data has neither a validation nor a test split.",
            min_value=0,
        ),
    ] = None
    balance: Annotated[
        bool | None,
        options.create_flag_option(
            "--balance",
            "Weight all classes equally in the loss, and select the epoch by balanced accuracy.",
        ),
    ] = None
    seed: options.Seed = None


def command(
    out: Reporter,
    architecture_flags: ArchitectureFlags,
    recipe_flags: RecipeFlags,
    image_flags: LabelFlags,
    dataset_flags: DatasetFlags,
    device_flags: DeviceFlags,
    data: DataArgument,
    output: Annotated[
        str,
        options.create_output_option(
            "The directory for the model, its metrics and its state.", "DIR"
        ),
    ],
    source: Annotated[
        str | None, typer.Option("--from", metavar="MODEL", help="Fine-tune this model.")
    ] = None,
    freeze: Annotated[
        bool, options.create_flag_option("--freeze", "With --from, train only the classifier.")
    ] = False,
    classifier: Annotated[
        Any,
        options.create_choice_option(
            "--classifier",
            "keep|replace",
            "What to do with the classifier of --from. Default: keep it if the classes match.",
        ),
    ] = None,
    resume: Annotated[
        bool, options.create_flag_option("--resume", "Continue the run in DIR.")
    ] = False,
    normalized: options.Normalized = False,
    threads: options.Threads = None,
) -> Report:
    """Train a network by the paper's recipe, or fine-tune one.

    The default network is DenseNet-BC-100-12.

    Example: densenet train cifar-10-python.tar.gz --depth 40 --bc --epochs 20 -o run
    """
    from densenet_cli.cli.reports.training import build_training_report
    from densenet_cli.cli.reports.training_display import TrainingDisplay
    from densenet_cli.training.train import train

    run = train(
        data,
        output,
        resume=resume,
        threads=threads,
        callback=TrainingDisplay(out.progress, output, quiet=out.quiet, resume=resume),
        source=source,
        classifier=classifier,
        freeze=freeze or None,
        normalized=normalized or None,
        **architecture_flags.get_specified_values(),
        **vars(recipe_flags),
        **vars(image_flags),
        **vars(dataset_flags),
        **vars(device_flags),
    )
    return build_training_report(run, output)

"""densenet predict"""

from typing import Annotated

from densenet_cli.cli import options
from densenet_cli.cli.command import Reporter
from densenet_cli.cli.device_flags import DeviceFlags
from densenet_cli.cli.network_flags import ModelFlags
from densenet_cli.cli.reports.record import Report


def command(
    reporter: Reporter,
    model_flags: ModelFlags,
    device_flags: DeviceFlags,
    source: options.ModelSource,
    images: Annotated[
        list[str], options.create_argument("IMAGE", "Image files, directories or array files.")
    ],
    top: Annotated[
        int, options.create_integer_option("--top", "The number of classes to show for each image.")
    ] = 5,
    output: Annotated[
        str | None, options.create_output_option("An .npy file for the (N, classes) logits.")
    ] = None,
    embeddings: Annotated[
        str | None,
        options.create_file_option("--embeddings", "An .npy file for the pooled features."),
    ] = None,
    normalized: options.Normalized = False,
    threads: options.Threads = None,
) -> Report:
    """Classify images.

    Example: densenet predict hf:timm/densenet121.tv_in1k photo.jpg
    """
    from densenet_cli.api.model import load_model
    from densenet_cli.cli.reports.prediction import build_prediction_report
    from densenet_cli.inference.predict import classify_images
    from densenet_cli.io.streams import check_single_stdin

    reporter.avoid_stdout_conflict(output)
    reporter.avoid_stdout_conflict(embeddings)
    check_single_stdin(source, *images)
    model = load_model(source, threads=threads, **vars(model_flags), **vars(device_flags))
    predictions = classify_images(
        model,
        images,
        top_count=top,
        logits_path=output,
        embeddings_path=embeddings,
        normalized=normalized,
        progress=reporter.progress,
    )
    report = build_prediction_report(model, predictions, normalized)
    if embeddings is not None and not predictions.failures:
        report.notes.append(f"Wrote the embeddings to {embeddings}.")
    return report

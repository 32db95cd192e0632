"""The model that a new run starts from: random weights, or a checkpoint to fine-tune."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from densenet_cli.api.model import Model, load_model
from densenet_cli.common.shapes import Size, check_weight_count
from densenet_cli.data.images import read_image
from densenet_cli.data.labels import ClassAliases
from densenet_cli.data.preprocessing import (
    Preprocessing,
    load_class_names,
    parse_size,
    replace_class_names,
)
from densenet_cli.data.sampling import RandomPurpose, create_random_stream
from densenet_cli.data.splits import Dataset, Split
from densenet_cli.errors import DenseNetError, add_error_context, format_list
from densenet_cli.inference.class_mapping import check_label_range, match_class_names
from densenet_cli.io.npy import LazyArray
from densenet_cli.model.network_weights import Network
from densenet_cli.model.presets import build_paper_shape
from densenet_cli.reference.optimizer import initialize_classifier, initialize_parameters
from densenet_cli.training.options import TrainOptions

#: Without `--size`, image files are trained at their own size only up to this side length.
MAX_NATIVE_IMAGE_SIDE = 128
#: The number of evenly spaced image files whose sizes are compared.
SIZE_SAMPLE_COUNT = 256
_DEFAULT_ARCHITECTURE = {"depth": 100, "bc": True}
_SIZE_HINT = "Choose a --size, such as 32 or 64, or fine-tune a trained network with --from MODEL."

ClassifierOrigin = Literal["new", "kept", "replaced"]


class _InitialWeights(NamedTuple):
    network: Network
    preprocessing: Preprocessing
    classifier_origin: ClassifierOrigin


def create_initial_model(
    options: TrainOptions, seed: int, dataset: Dataset, split: Split, thread_count: int | None
) -> tuple[Model, ClassifierOrigin]:
    """Return the model for the training `split` of `dataset`, and the origin of its classifier.

    The model's `training_record` is that of the checkpoint to fine-tune.
    """
    with add_error_context(dataset.path):
        class_count = _infer_class_count(split, options)
    class_names = load_class_names(options.labels or split.class_names, class_count)
    random = create_random_stream(seed, RandomPurpose.WEIGHTS)
    source_record = None
    if options.source is None:
        weights = _create_random_weights(options, split, class_count, class_names, random)
    else:
        source = load_model(options.source, key=options.key)
        source_record = source.training_record
        weights = _adapt_source_weights(source, options, dataset, class_count, class_names, random)
    preprocessing = replace(
        weights.preprocessing,
        activation="sigmoid" if split.is_multi_label else "softmax",
        thresholds=None,
        # A crop could remove the part of an image that determines its label.
        fit="crop" if options.image_settings.get("resize") else "stretch",
    )
    model = Model(weights.network, preprocessing, thread_count, **options.image_settings)
    model.training_record = source_record
    if options.source and not options.is_normalized:
        # These raise now, before any image is read, if the checkpoint lacks a setting.
        if "normalize" in options.hyperparameters:
            model.preprocessor.check_orientation()
        else:
            model.preprocessor.get_normalization()
    return model, weights.classifier_origin


def _infer_class_count(split: Split, options: TrainOptions) -> int:
    """Return the number of classes, and check that `split` has an image of each."""
    if split.is_multi_label:
        class_count = int(split.labels.shape[1])
        present_classes = set(np.flatnonzero((split.labels > 0).any(axis=0)).tolist())
    else:
        if split.class_names:
            class_count = len(split.class_names)
        else:
            class_count = options.class_count or int(split.labels.max()) + 1
        check_label_range(split, split.labels, max(class_count, 1))
        present_classes = set(split.labels.tolist())
    if options.class_count not in (None, class_count):
        raise DenseNetError(f"has {class_count} classes, but --classes is {options.class_count}.")
    if options.paper_recipe and options.paper_recipe.class_count != class_count:
        raise DenseNetError(
            f"has {class_count} classes, but the data set of --recipe {options.paper_recipe.name} "
            f"has {options.paper_recipe.class_count}."
        )
    if len(present_classes) < class_count:
        empty_classes = (
            split.class_names[index] if split.class_names else index
            for index in range(class_count)
            if index not in present_classes
        )
        hint = "" if split.class_names else "Labels must count from 0, without gaps."
        if split.is_multi_label and split.class_names:
            hint = "Select the other label columns with --columns."
        raise DenseNetError(
            f"the {split.name} split has no image of class {format_list(empty_classes)}.", hint
        )
    if class_count < 2:
        raise DenseNetError(f"has {class_count} class, but training requires at least 2.")
    return class_count


def _read_common_size(paths: Sequence[Path], bit_depth: int | None) -> Size | None:
    """Return the size that a sample of `paths` shares, or None if none of them is readable."""
    common_size: Size | None = None
    first_path = None
    for path in paths[:: -(-len(paths) // SIZE_SAMPLE_COUNT)]:
        try:
            width, height = read_image(path, bit_depth).size
        except DenseNetError:
            continue  # Reading the data reports all unreadable images together.
        if common_size is None:
            common_size = (height, width)
            first_path = path
        if (height, width) != common_size:
            raise DenseNetError(
                f"the images differ in size: {first_path} is {common_size[0]}×{common_size[1]}, "
                f"and {path} is {height}×{width}.",
                _SIZE_HINT,
            )
        if max(height, width) > MAX_NATIVE_IMAGE_SIDE:
            raise DenseNetError(
                f"{path} is {height}×{width}, at which a new network would train very slowly.",
                _SIZE_HINT,
            )
    return common_size


def _create_random_weights(
    options: TrainOptions,
    split: Split,
    class_count: int,
    class_names: Sequence[ClassAliases] | None,
    random: np.random.RandomState,
) -> _InitialWeights:
    architecture: dict[str, Any] = dict(options.architecture)
    if options.paper_recipe:
        architecture = options.paper_recipe.architecture | architecture
    elif "depth" not in architecture:
        architecture = _DEFAULT_ARCHITECTURE | architecture
    channel_count = split.images.shape[3] if isinstance(split.images, LazyArray) else 3
    shape = build_paper_shape(**architecture, in_channels=channel_count, classes=class_count)
    check_weight_count(shape.parameter_count)

    settings = options.image_settings
    if isinstance(split.images, LazyArray):
        height, width = split.images.shape[1:3]
    elif "size" in settings:
        height, width = parse_size(settings["size"])
    else:
        common_size = _read_common_size(split.images, settings.get("bit_depth"))
        height, width = common_size or shape.default_image_size
    size = (width, height) if settings.get("orientation") == "transposed" else (height, width)

    network = initialize_parameters(shape, np.dtype(np.float32), random).network
    preprocessing = replace_class_names(Preprocessing(size, min(size)), class_names)
    return _InitialWeights(network, preprocessing, "new")


def _match_source_outputs(
    source: Model, class_count: int, class_names: Sequence[ClassAliases] | None
) -> list[int] | None:
    """Return the output of `source` for each class of the data, or None if the classes differ."""
    if source.network.shape.class_count != class_count:
        return None
    if class_names is None:
        return list(range(class_count)) if source.class_names is None else None
    if source.class_names is None:
        return None
    all_names = [name for aliases in class_names for name in aliases]
    output_by_name = match_class_names(all_names, source.class_names)
    outputs = [
        next((output_by_name[name] for name in aliases if name in output_by_name), -1)
        for aliases in class_names
    ]
    return outputs if sorted(outputs) == list(range(class_count)) else None


def _adapt_source_weights(
    source: Model,
    options: TrainOptions,
    dataset: Dataset,
    class_count: int,
    class_names: Sequence[ClassAliases] | None,
    random: np.random.RandomState,
) -> _InitialWeights:
    network = source.network
    preprocessing = source.preprocessing
    if "normalize" in options.hyperparameters:
        preprocessing = replace(preprocessing, mean=None, std=None)
    outputs = _match_source_outputs(source, class_count, class_names)

    if options.classifier == "replace" or (outputs is None and options.classifier != "keep"):
        weights = initialize_classifier((network.head.shape.in_channels, class_count), random)
        network = network.replace_classifier(weights, np.zeros(class_count, np.float32))
        return _InitialWeights(network, replace_class_names(preprocessing, class_names), "replaced")

    if network.shape.class_count != class_count:
        raise DenseNetError(
            f"--classifier keep requires the model's {network.shape.class_count} classes, "
            f"but the data has {class_count}."
        )
    if outputs is None:
        is_directory_order = dataset.format == "folders" and options.labels is None
        if is_directory_order and class_names and class_names != sorted(class_names):
            raise DenseNetError(
                f"the class directories {format_list(names[-1] for names in class_names)} sort "
                "differently as text and as numbers.",
                "List them in the order of the model's outputs with --labels FILE.",
            )
        preprocessing = replace_class_names(preprocessing, class_names or source.class_names)
    elif options.labels is not None:  # Otherwise the data's labels map to the outputs by name.
        kernel = network.head.kernel[0, 0]
        network = network.replace_classifier(kernel[:, outputs], network.bias[outputs])
        preprocessing = replace_class_names(preprocessing, class_names)
    return _InitialWeights(network, preprocessing, "kept")

"""Load a model from a checkpoint in any container, a directory or the Hugging Face hub."""

import io
import json
import os
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from densenet_cli.checkpoints.assembly import AssembledNetwork, assemble_network
from densenet_cli.checkpoints.checkpoint import (
    COMPLETE_GRAPH,
    Checkpoint,
    LayerDescription,
    check_expansion_ratio,
    create_no_densenet_error,
)
from densenet_cli.checkpoints.layer_order import check_layer_order
from densenet_cli.checkpoints.layer_validation import validate_layers
from densenet_cli.checkpoints.readers.hub import (
    CONFIG_FILE_NAME,
    HUB_PREFIXES,
    WEIGHT_FILE_NAMES,
    download_model,
    fetch_imagenet_class_names,
)
from densenet_cli.checkpoints.readers.keras import read_keras
from densenet_cli.checkpoints.readers.metadata import apply_key_conventions, apply_module_attributes
from densenet_cli.checkpoints.readers.pytorch import read_legacy_container, read_zip_container
from densenet_cli.checkpoints.readers.timm import (
    check_model_arguments,
    is_imagenet_model,
    parse_timm_preprocessing,
)
from densenet_cli.checkpoints.serialization import build_checkpoint, read_tensors
from densenet_cli.checkpoints.tool_artifacts import remove_tool_artifacts
from densenet_cli.data.preprocessing import Preprocessing, replace_class_names
from densenet_cli.data.training_record import TrainingRecord
from densenet_cli.errors import DenseNetError, add_error_context, translate_parse_errors
from densenet_cli.io.streams import (
    File,
    PathLike,
    get_display_name,
    open_input_file,
    read_signature,
)
from densenet_cli.model.network_weights import Network
from densenet_cli.model.presets import PRESETS
from densenet_cli.model.stages import NetworkShape

_HDF5_SIGNATURE = b"\x89HDF"
_PICKLE_SIGNATURE = b"\x80"
_ZIP_SIGNATURE = b"PK"
_KERAS_WEIGHTS_MEMBER = "model.weights.h5"
_KERAS_CONFIG_MEMBER = "config.json"


class LoadedModel(NamedTuple):
    network: Network
    preprocessing: Preprocessing
    source_files: tuple[PathLike, ...]
    key_prefix: str  # The network's module path in the checkpoint.
    classifier_error: DenseNetError | None  # Why it has no usable classifier.
    training_record: TrainingRecord | None


def _locate_checkpoint(source: PathLike) -> PathLike:
    if str(source) in PRESETS and not os.path.exists(source):
        raise DenseNetError(
            "is a preset, which has a shape but no weights.",
            "Name a checkpoint, or a model on the hub such as hf:timm/densenet121.tv_in1k.",
        )
    if str(source).startswith(HUB_PREFIXES):
        source = download_model(str(source))
    if not os.path.isdir(source):
        return source
    for name in WEIGHT_FILE_NAMES:
        if Path(source, name).exists():
            return Path(source, name)
    raise DenseNetError(
        f"holds neither {' nor '.join(WEIGHT_FILE_NAMES)}.", "Name the checkpoint itself."
    )


def _read_zip_archive(file: File) -> Checkpoint:
    archive = zipfile.ZipFile(file)
    expanded_bytes = sum(member.file_size for member in archive.infolist())
    check_expansion_ratio(expanded_bytes, file.seek(0, io.SEEK_END))
    for name in archive.namelist():
        if name.endswith("/data.pkl"):
            return read_zip_container(archive, name)
        if name == _KERAS_WEIGHTS_MEMBER:
            config_json = archive.read(_KERAS_CONFIG_MEMBER).decode()
            return read_keras(io.BytesIO(archive.read(name)), config_json)
    raise create_no_densenet_error()


def _read_container(file: File) -> Checkpoint:
    signature = read_signature(file)
    # A safetensors file starts with the 8-byte length of its JSON header.
    if signature[8:9] == b"{":
        return build_checkpoint(*read_tensors(file))
    if signature.startswith(_HDF5_SIGNATURE):
        return read_keras(file)
    if signature.startswith(_PICKLE_SIGNATURE):
        return read_legacy_container(file)
    if signature.startswith(_ZIP_SIGNATURE):
        return _read_zip_archive(file)
    raise DenseNetError("is not a checkpoint.", "Models are safetensors, PyTorch or Keras files.")


def _read_checkpoint(path: PathLike) -> Checkpoint:
    with open_input_file(path) as file, translate_parse_errors("checkpoint"):
        checkpoint = _read_container(file)
        file_bytes = file.seek(0, io.SEEK_END)
    # A tensor may be a view that repeats a few stored values.
    check_expansion_ratio(sum(array.nbytes for array in checkpoint.tensors.values()), file_bytes)
    return replace(checkpoint, tensors=remove_tool_artifacts(checkpoint.tensors))


def _read_timm_config(path: Path, shape: NetworkShape, *, is_from_hub: bool) -> Preprocessing:
    with (
        add_error_context(path),
        open_input_file(path) as file,
        translate_parse_errors("timm configuration"),
    ):
        config = json.load(file)
        check_model_arguments(config)
        preprocessing = parse_timm_preprocessing(config, shape)
        if is_from_hub and not preprocessing.labels and is_imagenet_model(config, shape):
            return replace_class_names(preprocessing, fetch_imagenet_class_names())
        return preprocessing


def _find_layers(
    checkpoint: Checkpoint, assembled: AssembledNetwork, key: str | None
) -> list[LayerDescription]:
    """Return the described layers of the module that holds the network, within `key` if given."""
    scope = "" if key is None else f"{key}."
    for root_prefix, layers in checkpoint.descriptions.items():
        if all(path.startswith(root_prefix) for path in assembled.module_paths):
            return [layer for layer in layers if f"{layer.path}.".startswith(scope)]
    return []


def _interpret_foreign_checkpoint(
    checkpoint: Checkpoint,
    assembled: AssembledNetwork,
    key: str | None,
    preprocessing: Preprocessing,
) -> tuple[Network, Preprocessing]:
    """Check that another program's network is one that densenet computes, and read its settings."""
    network = assembled.network
    layers = _find_layers(checkpoint, assembled, key)
    if layers:
        preprocessing = apply_module_attributes(layers, network.shape, preprocessing)
        eps, preprocessing = validate_layers(layers, assembled, preprocessing)
        network = replace(network, eps=eps)
    if not any(layer.sequence == COMPLETE_GRAPH for layer in layers):
        check_layer_order(assembled, checkpoint.tensors if checkpoint.preserves_key_order else None)
    return network, apply_key_conventions(
        checkpoint.tensors, assembled.key_prefix, network.shape, preprocessing
    )


def read_model(source: PathLike, key: str | None = None) -> LoadedModel:
    """Load the model at `source`. `key` selects one network by its module path."""
    with add_error_context(get_display_name(source)):
        path = _locate_checkpoint(source)
        source_files = [path]
        checkpoint = _read_checkpoint(path)
        assembled = assemble_network(checkpoint, key)
        network = assembled.network
        preprocessing = checkpoint.preprocessing
        if not checkpoint.is_native_format:
            config_path = Path(path).with_name(CONFIG_FILE_NAME)
            if Path(path).name in WEIGHT_FILE_NAMES and config_path.exists():
                is_from_hub = str(source).startswith(HUB_PREFIXES)
                preprocessing = _read_timm_config(
                    config_path, network.shape, is_from_hub=is_from_hub
                )
                source_files.append(config_path)
            with translate_parse_errors("checkpoint"):
                network, preprocessing = _interpret_foreign_checkpoint(
                    checkpoint, assembled, key, preprocessing
                )
    if assembled.classifier_error:
        assembled.classifier_error.subject = get_display_name(source)
        preprocessing = replace_class_names(preprocessing, None)
        preprocessing = replace(preprocessing, thresholds=None, activation=None)
    return LoadedModel(
        network,
        preprocessing,
        tuple(source_files),
        assembled.key_prefix.rstrip("."),
        assembled.classifier_error,
        checkpoint.training_record,
    )

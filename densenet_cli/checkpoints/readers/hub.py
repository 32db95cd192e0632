"""Fetch a model from the Hugging Face hub, or from its local cache."""

import json
from contextlib import suppress
from pathlib import Path

from densenet_cli.data.labels import ClassAliases, split_synonyms
from densenet_cli.errors import DenseNetError, import_optional_module
from densenet_cli.model.stages import IMAGENET_CLASS_COUNT

HUB_PREFIXES = ("hf:", "hf-hub:", "hf_hub:")
WEIGHT_FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
CONFIG_FILE_NAME = "config.json"
#: A public model whose configuration lists ImageNet's class names.
_IMAGENET_NAMES_REPOSITORY = "microsoft/resnet-50"


def download_model(source: str) -> Path:
    """Download `source`, hf:OWNER/NAME[@REVISION], and return its directory in the hub's cache.

    Without a network connection, a file that the cache lacks counts as absent.
    """
    hub = import_optional_module("huggingface_hub", "hub")
    hub_errors = import_optional_module("huggingface_hub.errors", "hub")
    repository, _, revision = source.partition(":")[2].partition("@")
    failures: list[Exception] = []

    def download_file(file_name: str) -> Path | None:
        try:
            return Path(hub.hf_hub_download(repository, file_name, revision=revision or None))
        except hub_errors.EntryNotFoundError as error:
            if isinstance(error, hub_errors.LocalEntryNotFoundError):
                failures.append(error)
            return None

    try:
        for file_name in WEIGHT_FILE_NAMES:
            if path := download_file(file_name):
                download_file(CONFIG_FILE_NAME)
                return path.parent
    except Exception as error:
        failures.insert(0, error)
    if failures:
        cause = str(failures[0]).strip().partition("\n")[0]
    else:
        cause = f"the repository has neither {' nor '.join(WEIGHT_FILE_NAMES)}."
    raise DenseNetError(
        f"cannot be downloaded: {cause}", "Check hf:OWNER/NAME and the network connection."
    )


def fetch_imagenet_class_names() -> list[ClassAliases] | None:
    """Return ImageNet's class names, from the cache if possible, or None if they are unavailable.

    A model works without names, so a failed download is not an error.
    """
    hub = import_optional_module("huggingface_hub", "hub")
    for local_files_only in (True, False):
        with suppress(Exception):
            path = hub.hf_hub_download(
                _IMAGENET_NAMES_REPOSITORY, CONFIG_FILE_NAME, local_files_only=local_files_only
            )
            names = json.loads(Path(path).read_bytes())["id2label"]
            return [split_synonyms(names[str(index)]) for index in range(IMAGENET_CLASS_COUNT)]
    return None

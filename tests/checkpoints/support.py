"""A small network's state dict, and other inputs that the checkpoint tests share."""

import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from densenet_cli.checkpoints.keys import build_state_dict
from tests.support import NETWORKS, STORED_DIRECTORY, create_parameters

NETWORK = create_parameters(NETWORKS["imagenet"]).network
TENSORS = {key: np.ascontiguousarray(array) for key, array in build_state_dict(NETWORK).items()}
FEATURE_TENSORS = {key: array for key, array in TENSORS.items() if "classifier" not in key}


def add_key_prefix(prefix, tensors=TENSORS):
    return {f"{prefix}{key}": array for key, array in tensors.items()}


def save_changed_tensors(path, changes):
    """Save TENSORS with `changes` applied. None removes a key."""
    save_file({key: array for key, array in (TENSORS | changes).items() if array is not None}, path)


def extract_torchscript_file(name, path):
    """Copy one of the files that PyTorch 2.13 wrote to `path`."""
    with tarfile.open(STORED_DIRECTORY / "torchscript/archives.tar.xz") as archive:
        Path(path).write_bytes(archive.extractfile(name).read())


def import_h5py():
    """Return h5py, or skip the calling test where it cannot be installed."""
    if sys.version_info[:2] == (3, 15):
        return pytest.importorskip("h5py", reason="h5py has no build for Python 3.15")
    import h5py

    return h5py

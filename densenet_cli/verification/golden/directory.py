"""Open a golden directory that a command receives in place of its individual files."""

import os
from pathlib import Path
from typing import NamedTuple

from densenet_cli.common.shapes import Layout
from densenet_cli.errors import DenseNetError, add_error_context
from densenet_cli.io.input_guard import register_input
from densenet_cli.io.streams import STANDARD_STREAM, open_input_file
from densenet_cli.verification.golden.manifest import (
    MANIFEST_FILE,
    Manifest,
    compute_checksum,
    list_journals,
    read_manifest,
)

INPUT_FILE = "input.npz"
# A block's directory has these two files.
KERNELS_FILE = "kernels.npz"
EXPECTED_FILE = "expected.npy"
# A whole network's directory has these two instead, and a subdirectory for each block.
STAGES_FILE = "stages.npz"
MODEL_FILE = "model.safetensors"

_INTERRUPTED_HINT = "Run the interrupted generate or extract command again."


class GoldenDirectory(NamedTuple):
    """A directory of golden files. Without a manifest, it is one NHWC block."""

    path: str
    manifest: Manifest | None

    @property
    def layout(self) -> Layout:
        return self.manifest.layout if self.manifest else "nhwc"

    @property
    def dtype_name(self) -> str | None:
        return self.manifest.dtype_name if self.manifest else None

    @property
    def is_network(self) -> bool:
        return self.manifest is not None and self.manifest.stage_names is not None

    def get_file_path(self, name: str) -> str:
        """Return the path of the file `name`, after verifying it against the manifest."""
        if self.is_network and name in (KERNELS_FILE, EXPECTED_FILE):
            raise DenseNetError(
                "contains a whole network, but this command needs one block.",
                f"Pass a block's directory, such as {os.path.join(self.path, 'block1')}.",
                self.path,
            )
        path = os.path.join(self.path, name)
        if self.manifest is not None:
            self._verify_checksum(path, self.manifest.checksums.get(name))
        return path

    def _verify_checksum(self, path: str, expected_checksum: str | None) -> None:
        # Opening the file as an input gives the specific errors for empty and Git LFS files.
        with open_input_file(path), add_error_context(path):
            if compute_checksum(path) == expected_checksum:
                return
        manifest_path = os.path.join(self.path, MANIFEST_FILE)
        if expected_checksum is None:
            problem = f"is not listed in {manifest_path}."
        else:
            problem = f"differs from its SHA-256 checksum in {manifest_path}."
        if list_journals(Path(self.path)):
            raise DenseNetError(problem, _INTERRUPTED_HINT, path)
        raise DenseNetError(
            problem,
            "Restore the file, or write the directory again with --force. To use a modified "
            "file, pass the individual files instead of the directory.",
            path,
        )


def open_golden_directory(path: str | None) -> GoldenDirectory | None:
    """Return the golden directory at `path`, or None if `path` is not a directory."""
    if path is None or path == STANDARD_STREAM or not os.path.isdir(path):
        return None
    manifest_path = Path(path, MANIFEST_FILE)
    manifest = read_manifest(manifest_path)
    register_input(manifest_path)
    if manifest is None and list_journals(Path(path)):
        raise DenseNetError(
            f"is incomplete: its {MANIFEST_FILE} was never written.", _INTERRUPTED_HINT, path
        )
    if not Path(path, INPUT_FILE).exists():
        raise DenseNetError(
            f"is a directory without {INPUT_FILE}.",
            "Pass a file, or a directory that generate or extract wrote.",
            path,
        )
    return GoldenDirectory(path, manifest)

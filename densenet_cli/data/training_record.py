"""The record by which a model recognizes its training images and their hold-out.

People share model files, so the record contains no path and no per-image hash. It has one checksum
of all images, and one bit for each image. Both follow the sorted order of the images' digests, so
they do not depend on file names, row order, labels, image settings or the image decoder.

That checksum changes when one image is added or removed. To detect the overlap even then, the
record also has checksums of some windows, each of three consecutive digests in the sorted order.
A window matches only data that has all three images, so it cannot identify a single image.
"""

import base64
import hashlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from densenet_cli.common.arrays import Array
from densenet_cli.errors import DenseNetError, add_error_context

if TYPE_CHECKING:  # Reading a model file must not import Pillow.
    from densenet_cli.data.splits import Split

_WINDOW_SIZE = 3
_MAX_WINDOW_COUNT = 256


class TrainingRecord(NamedTuple):
    """`image_count` and `checksum` cover the training split before its hold-out was removed."""

    image_count: int
    checksum: str
    #: One bit for each image in digest order, packed as by `np.packbits`. Empty without a hold-out.
    hold_out_mask: bytes
    #: Little-endian uint64 checksums of windows that contain an image that was trained on.
    window_checksums: bytes


def _truncate_digests(digests: Iterable[bytes]) -> Array:
    return np.frombuffer(b"".join(digest[:8] for digest in digests), "<u8")


def _hash_file(path: Path) -> bytes:
    with add_error_context(path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def compute_image_digests(split: "Split") -> Array:
    """Return (N,) uint64: the start of the SHA-256 of each image's file, or of its array values."""
    if isinstance(split.images, list):
        digests = (_hash_file(path) for path in split.images)
    else:
        samples = map(np.asarray, split.iterate_samples())
        digests = (hashlib.sha256(sample.tobytes()).digest() for sample in samples)
    return _truncate_digests(digests)


def _compute_checksum(digests: Array) -> str:
    return hashlib.sha256(np.sort(digests).astype("<u8").tobytes()).hexdigest()


def _list_windows(digests: Array) -> Array:
    """Return (windows, `_WINDOW_SIZE`): each run of consecutive digests, without duplicates."""
    unique_digests = np.unique(digests).astype("<u8")
    if len(unique_digests) < _WINDOW_SIZE:
        return np.empty((0, _WINDOW_SIZE), "<u8")
    return sliding_window_view(unique_digests, _WINDOW_SIZE)


def _hash_windows(windows: Array) -> Array:
    return _truncate_digests(hashlib.sha256(window.tobytes()).digest() for window in windows)


def create_training_record(digests: Array, hold_out_indices: Array) -> TrainingRecord:
    """Describe a training split by its `digests`. `hold_out_indices` are not trained on."""
    is_held_out = np.isin(np.argsort(digests, kind="stable"), hold_out_indices)
    mask = np.packbits(is_held_out).tobytes() if is_held_out.any() else b""
    windows = _list_windows(digests)
    windows = windows[np.isin(windows, np.delete(digests, hold_out_indices)).any(axis=1)]
    stride = max(1, len(windows) // _MAX_WINDOW_COUNT)
    window_checksums = _hash_windows(windows[::stride][:_MAX_WINDOW_COUNT]).tobytes()
    return TrainingRecord(len(digests), _compute_checksum(digests), mask, window_checksums)


def find_hold_out(record: TrainingRecord, digests: Array) -> Array | None:
    """Return the sorted indices into `digests` of the held-out images, of which there may be none.

    Return None if `digests` are not those of the images that `record` describes.
    """
    if _compute_checksum(digests) != record.checksum:
        return None
    is_held_out = np.unpackbits(np.frombuffer(record.hold_out_mask, np.uint8))[: len(digests)]
    return np.sort(np.argsort(digests, kind="stable")[np.flatnonzero(is_held_out)])


def detect_training_images(record: TrainingRecord, digests: Array) -> bool:
    """Return whether a window proves that the model was trained on some of `digests`.

    A small overlap, or one that is a small part of either set, may contain no recorded window.
    """
    recorded_checksums = np.frombuffer(record.window_checksums, "<u8")
    return bool(np.isin(recorded_checksums, _hash_windows(_list_windows(digests))).any())


def serialize_training_record(record: TrainingRecord) -> dict[str, Any]:
    return {
        "image_count": record.image_count,
        "checksum": record.checksum,
        "hold_out_mask": base64.b64encode(record.hold_out_mask).decode("ascii"),
        "window_checksums": base64.b64encode(record.window_checksums).decode("ascii"),
    }


def deserialize_training_record(fields: Mapping[str, Any]) -> TrainingRecord:
    image_count = int(fields["image_count"])
    mask = base64.b64decode(fields["hold_out_mask"], validate=True)
    if len(mask) not in (0, -(-image_count // 8)):
        raise DenseNetError(
            f"its hold_out_mask has {len(mask):,} bytes, which is not one bit for each of "
            f"{image_count:,} images."
        )
    window_checksums = base64.b64decode(fields.get("window_checksums", ""), validate=True)
    if len(window_checksums) % 8:
        raise DenseNetError(
            f"its window_checksums has {len(window_checksums):,} bytes, not a multiple of 8."
        )
    return TrainingRecord(image_count, str(fields["checksum"]), mask, window_checksums)

"""Read a data set from the arrays of an .npz file, such as x_train and y_train."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from densenet_cli.common.arrays import Array, is_integer_valued, is_real_dtype
from densenet_cli.data.splits import SPLIT_ALIASES, Dataset, Split, map_splits_to_sources
from densenet_cli.errors import DenseNetError, translate_parse_errors
from densenet_cli.io.npy import LazyArray, describe_arrays


def _find_split_keys(keys: Iterable[str], prefix: str, suffix: str) -> dict[str, str]:
    """Map each split to its key: `prefix` and its name, or as in MedMNIST its name and `suffix`."""
    aliases = {key: key.lower().removeprefix(prefix).removesuffix(suffix) for key in keys}
    return map_splits_to_sources(
        (key, alias)
        for key, alias in aliases.items()
        if alias in SPLIT_ALIASES and alias != key.lower()
    )


def read_array_dataset(arrays: dict[str, LazyArray], path: str) -> Dataset:
    image_keys = _find_split_keys(arrays, "x_", "_images")
    label_keys = _find_split_keys(arrays, "y_", "_labels")
    if not image_keys:
        raise DenseNetError(
            f"contains {describe_arrays(arrays)}, but no split.",
            "A data set has x_train and y_train, or x_test and y_test.",
        )

    @cache
    def is_multi_label() -> bool:
        """All splits decide together, because one may be one-hot by chance."""
        matrices = (
            arrays[key].load() for key in label_keys.values() if len(arrays[key].shape) == 2
        )
        return any(_is_indicator_matrix(y) and (y.sum(axis=1) != 1).any() for y in matrices)

    def read_split(name: str) -> Split:
        images = arrays[image_keys[name]]
        if name not in label_keys:
            has_prefix = images.key.lower().startswith("x_")
            label_key = f"y{images.key[1:]}" if has_prefix else f"{images.key.split('_')[0]}_labels"
            raise DenseNetError(f"contains {images.key}, but {label_key} is missing.")
        if len(images.shape) not in (3, 4):
            raise DenseNetError(
                f"{images.key} has shape {images.shape}, but images are (N, H, W, C) or (N, H, W)."
            )
        if len(images.shape) == 3:
            images = replace(images, shape=(*images.shape, 1))
        labels, class_names = _read_labels(arrays[label_keys[name]], is_multi_label())
        return Split(name, images, labels, class_names)

    return Dataset(path, "arrays", {name: partial(read_split, name) for name in image_keys})


def _is_indicator_matrix(y: Array) -> bool:
    is_matrix = y.ndim == 2 and y.shape[1] > 1 and is_real_dtype(y.dtype)
    return is_matrix and bool(np.isin(y, (0, 1)).all())


def _read_labels(array: LazyArray, is_multi_label: bool) -> tuple[Array, tuple[str, ...] | None]:
    """Return `Split.labels` and `Split.class_names` for indices, names, or rows of 0 and 1."""
    y = array.load()
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    if y.ndim == 1 and y.dtype.kind in "UST":
        names, indices = np.unique(y, return_inverse=True)
        if y.dtype.kind == "S":
            with translate_parse_errors("list of UTF-8 names"):
                names = np.char.decode(names)
        return indices, tuple(names.tolist())
    if _is_indicator_matrix(y):
        return (y.astype(np.int8) if is_multi_label else y.argmax(axis=1)), None
    is_vector = y.ndim == 1 and is_real_dtype(y.dtype)
    if not (is_vector and is_integer_valued(y) and np.isfinite(y).all()):
        raise DenseNetError(
            f"{array.key} is {y.shape} of {y.dtype}, but must give each image one class, or a "
            "row of 0 and 1."
        )
    return y.astype(np.int64), None

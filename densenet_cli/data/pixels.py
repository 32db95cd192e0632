"""Resize images to a network's input size, and validate and iterate arrays of images."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import batched, compress
from pathlib import Path

import numpy as np
from PIL import Image

from densenet_cli.common.arrays import Array, is_float_dtype
from densenet_cli.common.shapes import Size, check_sample_size
from densenet_cli.data.images import read_image
from densenet_cli.data.preprocessing import Preprocessing
from densenet_cli.errors import DenseNetError
from densenet_cli.io.npy import LazyArray

_MODE_BY_CHANNEL_COUNT = {1: "L", 3: "RGB"}
# If the resized image would exceed this multiple of the crop's area, only the crop is resized.
_MAX_RESIZE_AREA_RATIO = 64
_READ_CHUNK_VALUES = 1 << 18
_LAYOUT_HINT = "Arrays of images are (N, H, W, C)."

#: An image file's path, a decoded image, or (H, W, C) values.
ImageSource = Path | Image.Image | Array


def _get_input_size(settings: Preprocessing) -> Size:
    assert settings.size is not None, "the settings are not resolved"
    return settings.size


def _compute_resized_size(image_size: Size, settings: Preprocessing) -> Size:
    """Return the (height, width) of an image of `image_size` before the center crop.

    A single `resize` rounds down, as torchvision does. A pair rounds to the nearest, as timm does.
    """
    height, width = image_size
    crop_size = _get_input_size(settings)
    if settings.fit == "stretch":
        return crop_size
    if isinstance(settings.resize, tuple):
        ratio = min(height / settings.resize[0], width / settings.resize[1])
        return round(height / ratio), round(width / ratio)
    assert settings.resize is not None, "the settings are not resolved"
    # The scale is set by the axis along which the crop covers more of the image.
    axis = 0 if crop_size[0] * width >= crop_size[1] * height else 1
    numerator = settings.resize * crop_size[axis]
    denominator = min(crop_size) * image_size[axis]
    return height * numerator // denominator, width * numerator // denominator


def _resize_image(image: Image.Image, settings: Preprocessing) -> Image.Image:
    if settings.orientation == "transposed":
        image = image.transpose(Image.Transpose.TRANSPOSE)
    height, width = _get_input_size(settings)
    resized_height, resized_width = _compute_resized_size((image.height, image.width), settings)
    top = round((resized_height - height) / 2)
    left = round((resized_width - width) / 2)
    resampling = Image.Resampling[settings.interpolation.upper()]
    if resized_height * resized_width <= _MAX_RESIZE_AREA_RATIO * height * width:
        resized = image.resize((resized_width, resized_height), resampling)
        return resized.crop((left, top, left + width, top + height))
    x_scale = image.width / resized_width
    y_scale = image.height / resized_height
    source_box = (
        left * x_scale,
        top * y_scale,
        min((left + width) * x_scale, image.width),
        min((top + height) * y_scale, image.height),
    )
    return image.resize((width, height), resampling, source_box)


def _needs_resizing(pixels: Array, settings: Preprocessing, channel_count: int) -> bool:
    size = _get_input_size(settings)
    return (
        pixels.shape != (*size, channel_count)
        or settings.orientation == "transposed"
        or _compute_resized_size(size, settings) != size
    )


def resize_sample(sample: ImageSource, settings: Preprocessing, channel_count: int) -> Array:
    """Resize and crop `sample` to uint8 (H, W, `channel_count`), exactly as torchvision does.

    A float array, or an array that needs no change, is returned as the same object.
    """
    if isinstance(sample, np.ndarray):
        if sample.dtype != np.uint8 or not _needs_resizing(sample, settings, channel_count):
            return sample
        if sample.shape[2] not in _MODE_BY_CHANNEL_COUNT:
            planes = (Image.fromarray(plane) for plane in np.moveaxis(sample, 2, 0))
            return np.dstack([np.asarray(_resize_image(plane, settings)) for plane in planes])
        sample = Image.fromarray(sample.squeeze(2) if sample.shape[2] == 1 else sample)
    if channel_count not in _MODE_BY_CHANNEL_COUNT:
        raise DenseNetError(
            f"the network takes {channel_count} channels, but an image file has 1 or 3.",
            "Use an array file.",
        )
    image = read_image(sample, settings.bit_depth) if isinstance(sample, Path) else sample
    image = _resize_image(image.convert("L") if channel_count == 1 else image, settings)
    return np.atleast_3d(np.asarray(image.convert(_MODE_BY_CHANNEL_COUNT[channel_count])))


def _check_pixel_dtype(array: LazyArray, name: str, normalized: bool) -> None:
    if is_float_dtype(array.dtype):
        if not normalized:
            raise DenseNetError(
                f"{name} contains floats ({array.dtype}), which may or may not be normalized.",
                "Add --normalized if they are, or save the pixels as uint8.",
            )
    elif array.dtype != np.uint8:
        raise DenseNetError(
            f"{name} has dtype {array.dtype}, but pixels are uint8.", "Save them as uint8."
        )
    elif normalized:
        raise DenseNetError(
            f"{name} contains uint8 pixels, but --normalized applies only to floats.",
            "Leave out --normalized.",
        )


def check_pixel_array(array: LazyArray, channels: int, normalized: bool) -> None:
    """Validate an (N, H, W, C) `array` of images for a network with `channels` input channels."""
    name = f"{array.key} {array.shape}"
    _check_pixel_dtype(array, name, normalized)
    _, height, width, array_channels = array.shape
    if height in _MODE_BY_CHANNEL_COUNT and width > 4 and array_channels > 4:
        raise DenseNetError(f"{name} looks like NCHW.", _LAYOUT_HINT)
    if height == 0 or width == 0:
        raise DenseNetError(f"{name} has images of {height}×{width} pixels.", _LAYOUT_HINT)
    is_convertible = array.dtype == np.uint8 and {array_channels, channels} == {1, 3}
    if array_channels != channels and not is_convertible:
        raise DenseNetError(
            f"{name} has {array_channels} channels, but the network takes {channels}.", _LAYOUT_HINT
        )
    check_sample_size((height, width), array_channels, array.dtype.itemsize)


def _count_sample_values(array: LazyArray) -> int:
    return max(1, math.prod(array.shape[1:]))


def iterate_array_samples(array: LazyArray) -> Iterator[Array]:
    """Yield each entry of the first axis of `array`, reading a bounded chunk at a time."""
    for chunk in array.iter_chunks(max(1, _READ_CHUNK_VALUES // _count_sample_values(array))):
        yield from chunk


def select_array_samples(array: LazyArray, indices: Array) -> LazyArray:
    """Return a lazy view of the samples of `array` at `indices`, which must be ascending."""
    is_selected = np.zeros(array.shape[0], bool)
    is_selected[indices] = True

    def iterate_values(value_count: int) -> Iterator[Array]:
        samples = compress(iterate_array_samples(array), is_selected)
        for batch in batched(samples, max(1, value_count // _count_sample_values(array))):
            yield np.stack(batch).reshape(-1)

    return replace(array, shape=(len(indices), *array.shape[1:]), iter_values=iterate_values)

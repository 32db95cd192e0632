"""Resolve a model's image settings, and apply them to images."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from densenet_cli.common.arrays import Array
from densenet_cli.common.shapes import Size, check_sample_size
from densenet_cli.data.images import convert_to_8_bit
from densenet_cli.data.pixels import ImageSource, check_pixel_array, resize_sample
from densenet_cli.data.preprocessing import (
    OVERRIDE_NAMES,
    Preprocessing,
    check_setting_choices,
    get_class_names,
    load_class_names,
    parse_size,
    replace_class_names,
)
from densenet_cli.errors import DenseNetError
from densenet_cli.io.npy import LazyArray, wrap_array
from densenet_cli.io.streams import PathLike
from densenet_cli.model.stages import NetworkShape
from densenet_cli.reference.inputs import Normalization, normalize_images

IMAGENET_RESIZE = 256
#: An image as a caller of the library may pass it.
ImageLike = PathLike | Image.Image | Array


def check_override_names(names: Iterable[str]) -> None:
    if unknown_names := set(names).difference(OVERRIDE_NAMES):
        raise TypeError(f"unexpected keyword argument {min(unknown_names)!r}")


def _expand_per_channel(name: str, setting: Any, channel_count: int) -> tuple[float, ...] | None:
    """Validate `setting`, the value of "mean" or "std", and return one value for each channel."""
    if setting is None:
        return None
    values = np.ravel(setting).astype(float).tolist()
    if len(values) not in (1, channel_count):
        raise DenseNetError(
            f"--{name} has {len(values)} values, but the network takes {channel_count} channels."
        )
    if max(values) > 1:
        scaled_values = ",".join(f"{value / 255:.4f}" for value in values)
        raise DenseNetError(
            f"--{name} is on the 0 to 1 scale, but has {max(values):g}.",
            f"Use --{name} {scaled_values}.",
        )
    for value in values:
        if not (value > 0 or (name == "mean" and value == 0)):
            limit = "at least 0" if name == "mean" else "above 0"
            raise DenseNetError(f"--{name} has the value {value:g}, but must be {limit}.")
    return tuple(values) * (channel_count // len(values))


def _resolve_sizes(
    shape: NetworkShape, stored: Preprocessing, overrides: Mapping[str, Any]
) -> tuple[Size, Size | int]:
    """Return `size` and `resize`. Overriding only `size` preserves the crop fraction."""
    stored_size = parse_size(stored.size or shape.default_image_size)
    uses_imagenet_crop = shape.stem == "imagenet" and stored_size == shape.default_image_size
    stored_resize = stored.resize or (IMAGENET_RESIZE if uses_imagenet_crop else min(stored_size))
    size = parse_size(overrides.get("size", stored_size))
    shorter_side = min(parse_size(overrides.get("resize", stored_resize), "resize"))
    if "resize" not in overrides:
        shorter_side = min(size) * shorter_side // min(stored_size)
    shape.compute_output_sizes(size)  # Raises if the poolings leave no pixel.
    check_sample_size((shorter_side, shorter_side), shape.in_channels, 1)
    if shorter_side < min(size):
        raise DenseNetError(
            f"--resize {shorter_side} is less than the crop's shorter side, {min(size)} pixels.",
            "Give a smaller --size too.",
        )
    if size == stored_size and "resize" not in overrides and isinstance(stored_resize, tuple):
        return size, parse_size(stored_resize)
    return size, shorter_side


def resolve_preprocessing(
    shape: NetworkShape, stored_preprocessing: Preprocessing, overrides: Mapping[str, Any]
) -> Preprocessing:
    """Apply the `overrides` that are not None, fill in the defaults and validate the result."""
    check_override_names(overrides)
    specified = {name: value for name, value in overrides.items() if value is not None}
    class_names = load_class_names(specified.pop("labels", None), shape.class_count)
    if not class_names:
        class_names = get_class_names(stored_preprocessing, shape.class_count)
    merged = replace(stored_preprocessing, **specified)
    if not merged.activation:
        merged = replace(merged, activation="sigmoid" if shape.class_count == 1 else "softmax")
    check_setting_choices(merged)
    threshold_count = len(merged.thresholds or ())
    needs_thresholds = threshold_count > 0 or merged.activation == "calibrated"
    if needs_thresholds and threshold_count != shape.class_count:
        raise DenseNetError(
            f"the model has {threshold_count} thresholds, but needs one for each of its "
            f"{shape.class_count} outputs."
        )
    if "resize" in specified and merged.fit == "stretch":
        raise DenseNetError(
            f"--resize {specified['resize']} applies before a crop, but the images are stretched.",
            "Add --fit crop.",
        )
    size, resize = _resolve_sizes(shape, stored_preprocessing, specified)
    return replace(
        replace_class_names(merged, class_names),
        size=size,
        resize=resize,
        mean=_expand_per_channel("mean", merged.mean, shape.in_channels),
        std=_expand_per_channel("std", merged.std, shape.in_channels),
        bit_depth=merged.bit_depth and int(merged.bit_depth),
    )


class Preprocessor:
    """Converts images to a network's input. `settings` is a result of `resolve_preprocessing`."""

    def __init__(self, settings: Preprocessing, channel_count: int) -> None:
        assert settings.size and settings.resize, "the settings are not resolved"
        self.settings = settings
        self.channel_count = channel_count
        self.image_size = settings.size

    @property
    def normalization(self) -> Normalization | None:
        """The mean and std, or None if either is unspecified."""
        if self.settings.mean is None or self.settings.std is None:
            return None
        return Normalization(self.settings.mean, self.settings.std)

    def check_orientation(self) -> None:
        if self.settings.orientation is None:
            raise DenseNetError(
                "the model is MONAI's, and does not specify the orientation of its images.",
                "Add --orientation transposed if MONAI's default reader loaded them, since that "
                "swaps height and width. Otherwise add --orientation upright.",
            )

    def get_normalization(self) -> Normalization:
        """Return the mean and std. Raise if a setting that uint8 images need is unspecified."""
        if self.normalization is None:
            example = (
                "torchxrayvision's are --mean 0.5 --std 0.00048828125, with --resize 224."
                if self.channel_count == 1
                else "ImageNet's usual ones are --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225."
            )
            raise DenseNetError(
                "the model does not specify how its images were normalized.",
                f"Give the --mean and --std that it was trained with. {example}",
            )
        self.check_orientation()
        return self.normalization

    def normalize_pixels(self, pixels: Array) -> Array:
        """Convert uint8 (..., W, C) `pixels` to float32. Floats are already normalized."""
        if pixels.dtype != np.uint8:
            return pixels
        return normalize_images(pixels, self.get_normalization())

    def load_image(self, sample: ImageSource) -> Array:
        """Decode, resize and crop `sample` to uint8 (H, W, C). A float array is unchanged."""
        return resize_sample(sample, self.settings, self.channel_count)

    def is_ready(self, images: LazyArray) -> bool:
        """Return whether `load_image` would leave each of the (N, H, W, C) `images` unchanged."""
        sample = np.zeros(images.shape[1:], images.dtype)
        return self.load_image(sample) is sample

    def load_batch(self, images: ImageLike | Iterable[ImageLike]) -> Array:
        """Return one image or several as uint8 (N, H, W, C)."""
        image_list: Iterable[Any]
        if isinstance(images, str | os.PathLike | Image.Image) or self._is_single_array(images):
            image_list = [images]
        else:
            image_list = images
        pixels = [self.load_image(self._convert_to_source(image)) for image in image_list]
        return np.array(pixels, np.uint8).reshape(-1, *self.image_size, self.channel_count)

    def is_channel_axis(self, length: int) -> bool:
        """Return whether a 3-D array whose last axis has `length` is (H, W, C), not (N, H, W)."""
        return length <= max(4, self.channel_count)

    def _is_single_array(self, images: object) -> bool:
        if not isinstance(images, np.ndarray) or images.dtype.kind in "UO":
            return False
        return images.ndim < 3 or (images.ndim == 3 and self.is_channel_axis(images.shape[2]))

    def _convert_to_source(self, image: ImageLike) -> ImageSource:
        if isinstance(image, str | os.PathLike):
            return Path(image)
        if isinstance(image, Image.Image):
            return convert_to_8_bit(image, self.settings.bit_depth)
        pixels = np.asarray(image)
        if pixels.ndim not in (2, 3) or pixels.dtype != np.uint8:
            raise DenseNetError(
                f"an image is {pixels.shape} of {pixels.dtype}, but (H, W, C) of uint8 is needed.",
                "Pass floats that are already normalized directly to model(x).",
            )
        pixels = np.atleast_3d(pixels)
        batch = wrap_array("", "an image", pixels[None])
        check_pixel_array(batch, self.channel_count, normalized=False)
        return pixels

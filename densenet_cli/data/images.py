"""Decode an image file to upright 8-bit pixels, as a viewer shows them on a white background."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError, features

from densenet_cli.common.arrays import Array
from densenet_cli.data.bit_depth import (
    MAX_16_BIT_VALUE,
    SampleFormat,
    check_reduced_color,
    convert_deep_grayscale,
    find_white_value,
    read_sample_format,
    scale_to_8_bit,
)
from densenet_cli.errors import DenseNetError, add_error_context, translate_parse_errors
from densenet_cli.io.streams import File, open_input_file

# Pillow would pass some other formats, such as EPS, to external programs.
IMAGE_FORMATS = ["JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000"]
if "avif" in features.modules:
    IMAGE_FORMATS.append("AVIF")
_TIFF_NEW_SUBFILE_TYPE = 254
_TIFF_THUMBNAIL_FLAG = 1


class Version1ImagePath(Path):
    """An image of a training run that began with version 1 of the data set reader.

    That version ignored `bit_depth` for PPM and JPEG 2000, and the transparency of 16-bit
    grayscale. The run resumes only on identical pixels, so `read_image` does the same.
    """


def _open_image(file: File) -> Any:
    try:
        return Image.open(file, formats=IMAGE_FORMATS)
    except UnidentifiedImageError as error:
        raise DenseNetError(
            "is not an image that can be read.",
            f"The supported formats are {', '.join(IMAGE_FORMATS)}.",
        ) from error
    except Image.DecompressionBombError as error:
        max_pixel_count = 2 * (Image.MAX_IMAGE_PIXELS or 0)
        raise DenseNetError(
            f"exceeds the limit of {max_pixel_count:,} pixels.", "Reduce its size."
        ) from error


def has_image_signature(path: Path) -> bool:
    """Return whether the file at `path` starts with the header of a supported format."""
    try:
        with Image.open(path, formats=IMAGE_FORMATS):
            return True
    except Exception as error:
        return isinstance(error, Image.DecompressionBombError)


def _check_single_page(tiff: Any) -> None:
    """Refuse a TIFF whose further pages are anything but thumbnails."""
    for page_index in range(1, tiff.n_frames):
        tiff.seek(page_index)
        if not tiff.tag_v2.get(_TIFF_NEW_SUBFILE_TYPE, 0) & _TIFF_THUMBNAIL_FLAG:
            raise DenseNetError(f"has {tiff.n_frames} pages.", "Save each page as a separate file.")
    tiff.seek(0)


def convert_to_8_bit(
    image: Image.Image, bit_depth: int | None = None, *, apply_exif_orientation: bool = False
) -> Image.Image:
    """Return `image` in mode L or RGB. `bit_depth` is that of a 16-bit image that declares none."""
    sample_format = read_sample_format(image)
    if apply_exif_orientation:
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode[0] in "IF":
        return convert_deep_grayscale(image, sample_format, bit_depth)
    if image.has_transparency_data:
        background = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(background, image.convert("RGBA"))
    mode = "L" if image.mode in ("1", "L") else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if sample_format.has_16_bit_color:
        check_reduced_color(image, bit_depth)
    return image


def _decode_bytes(file: File, raw_mode: str) -> Array:
    """Decode a PNG or binary PPM file, selecting the bytes of each pixel by Pillow's `raw_mode`."""
    image = _open_image(file)
    codec_name = "raw" if image.format == "PPM" else image.tile[0].codec_name
    image.tile = [image.tile[0]._replace(codec_name=codec_name, args=raw_mode)]
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)


def _decode_16_bit_color(file: File, image: Any, bit_depth: int | None) -> Image.Image:
    """Return mode RGB or RGBA. Pillow has no 16-bit color mode, so each byte is decoded apart."""
    if image.tile[0].args == "LA;16B":
        gray_and_alpha = _decode_bytes(file, "RGBA").view(">u2")
        samples = gray_and_alpha[..., [0, 0, 0, 1]]
    else:
        samples = _decode_bytes(file, f"{image.mode};16B").astype(np.uint16) << 8
        samples |= _decode_bytes(file, f"{image.mode};16L")
    color = samples[..., :3]
    alpha = (samples[..., 3] >> 8).astype(np.uint8) if image.mode == "RGBA" else None
    if "transparency" in image.info:
        alpha = (color != image.info["transparency"]).any(axis=2) * np.uint8(255)
    is_visible = True if alpha is None else alpha[..., None] > 0
    white = find_white_value(int(color.max(where=is_visible, initial=0)), SampleFormat(), bit_depth)
    if image.format == "PNG" and white == MAX_16_BIT_VALUE:
        pixels = (color >> 8).astype(np.uint8)  # As Pillow, and therefore torchvision, reads it.
    else:
        pixels = scale_to_8_bit(color, white)
    return Image.fromarray(pixels if alpha is None else np.dstack([pixels, alpha]))


def decode_image(
    file: File, bit_depth: int | None = None, *, as_version_1: bool = False
) -> Image.Image:
    """Return the upright image in mode L or RGB. For `as_version_1`, see `Version1ImagePath`."""
    with translate_parse_errors("image"):
        image = _open_image(file)
        if image.format == "TIFF":
            _check_single_page(image)
        elif as_version_1:
            if image.format in ("PPM", "JPEG2000"):
                bit_depth = 16
            elif image.mode[0] == "I":
                image.info.pop("transparency", None)
        elif read_sample_format(image).has_16_bit_color and (
            image.format == "PNG" or image.tile[0].codec_name == "ppm"
        ):
            image = _decode_16_bit_color(file, image, bit_depth)
        return convert_to_8_bit(image, bit_depth, apply_exif_orientation=True)


def read_image(path: Path, bit_depth: int | None = None) -> Image.Image:
    """Decode the file at `path`, as `decode_image` does."""
    with open_input_file(path) as file, add_error_context(path):
        return decode_image(file, bit_depth, as_version_1=isinstance(path, Version1ImagePath))

"""Scale images with more than 8 bits per sample to 8 bits.

Many files store 10- or 12-bit values in 16-bit samples without declaring it. Such a file cannot be
told apart from a dark 16-bit image, so the user's `bit_depth` decides.
"""

import re
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from densenet_cli.common.arrays import Array
from densenet_cli.errors import DenseNetError

MAX_16_BIT_VALUE = 0xFFFF
#: A 16-bit image whose values are all below this needs a `bit_depth`.
AMBIGUOUS_DEPTH_THRESHOLD = 1 << 12
_TIFF_BITS_PER_SAMPLE = 258
_TIFF_PHOTOMETRIC_INTERPRETATION = 262
_TIFF_MAX_SAMPLE_VALUE = 281
_TIFF_SAMPLE_FORMAT = 339
# The precision follows the codestream's SOC and SIZ markers, or the image header box of a JP2 file.
_JPEG_2000_PRECISION = re.compile(rb"\A\xff\x4f\xff\x51.{38}(.)|ihdr.{10}(.)", re.DOTALL)
_JPEG_2000_HEADER_BYTES = 1 << 16
_BIT_DEPTH_HINT = "Give the bits that its values use, such as --bit-depth 12 or --bit-depth 16."


class SampleFormat(NamedTuple):
    """What an image file's header declares about the values that Pillow decodes from it."""

    bit_count: int = 16
    is_signed: bool = False
    #: The value of white, if it is declared. It holds unless the image has a larger value.
    white: int | None = None
    #: Whether 0 is white. Pillow inverts such a TIFF only if it has up to 8 bits.
    is_inverted: bool = False
    #: Whether Pillow reduces 16-bit color to 8 bits, as if all 16 were in use.
    has_16_bit_color: bool = False
    #: Whether Pillow may have scaled the values to 16 bits, by a header that is no longer open.
    may_be_scaled: bool = False


def read_sample_format(image: Image.Image) -> SampleFormat:
    """Inspect `image`'s header. Pillow discards most of it when it loads the pixels."""
    tiles = getattr(image, "tile", None)
    if image.format in ("PPM", "JPEG2000"):
        if not tiles:
            return SampleFormat(may_be_scaled=True)
        is_16_bit = _is_16_bit_ppm(tiles[0]) if image.format == "PPM" else _is_16_bit_jp2(image)
        if not is_16_bit:  # Pillow scales any other declared range to the full range.
            return SampleFormat(white=MAX_16_BIT_VALUE)
        return SampleFormat(has_16_bit_color=image.mode[0] != "I")
    tags = getattr(image, "tag_v2", {})
    bit_count = tags.get(_TIFF_BITS_PER_SAMPLE, (16,))[0]
    max_sample_value = tags.get(_TIFF_MAX_SAMPLE_VALUE, (0,))[0]
    white = max_sample_value if 0 < max_sample_value < MAX_16_BIT_VALUE else None
    return SampleFormat(
        bit_count,
        is_signed=tags.get(_TIFF_SAMPLE_FORMAT, (1,))[0] != 1,
        white=2**bit_count - 1 if bit_count < 16 else white,
        is_inverted=tags.get(_TIFF_PHOTOMETRIC_INTERPRETATION) == 0,
        has_16_bit_color=bool(re.search(r"[AB];16[BLN]", str(tiles))),
    )


def _is_16_bit_ppm(tile: Any) -> bool:
    """Pillow's decoder arguments are a raw mode, or a mode and the file's maximum value."""
    return bool(tile.args == "I;16B" or tile.args[-1] == MAX_16_BIT_VALUE)


def _is_16_bit_jp2(image: Any) -> bool:
    position = image.fp.tell()
    image.fp.seek(0)
    match = _JPEG_2000_PRECISION.search(image.fp.read(_JPEG_2000_HEADER_BYTES))
    image.fp.seek(position)
    # The byte is the bit count minus 1, with the top bit set for signed values.
    return match is not None and ord(match[1] or match[2]) == 15


def find_white_value(max_value: int, sample_format: SampleFormat, bit_depth: int | None) -> int:
    """Return the value that stands for white in an image whose largest value is `max_value`."""
    if sample_format.white is not None and max_value <= sample_format.white:
        return sample_format.white
    if bit_depth is None:
        is_unsigned_16_bit = sample_format.bit_count == 16 and not sample_format.is_signed
        if is_unsigned_16_bit and not 0 < max_value < AMBIGUOUS_DEPTH_THRESHOLD:
            return MAX_16_BIT_VALUE
        raise DenseNetError(
            f"has {sample_format.bit_count}-bit pixels of up to {max_value:,}, and does not "
            "declare which value is white.",
            _BIT_DEPTH_HINT,
        )
    if max_value < 1 << bit_depth:
        return (1 << bit_depth) - 1
    if sample_format.may_be_scaled:
        return MAX_16_BIT_VALUE
    raise DenseNetError(
        f"has the value {max_value:,}, which exceeds --bit-depth {bit_depth}.", _BIT_DEPTH_HINT
    )


def scale_to_8_bit(samples: Array, white: int) -> Array:
    """Map 0 to `white` linearly to uint8. Larger values become 255."""
    levels = np.rint(np.arange(white + 1) * 255 / white).astype(np.uint8)
    # Indexing converts its indices to 8-byte integers, so a whole image would need much memory.
    return np.array([levels.take(row, mode="clip") for row in samples])


def convert_deep_grayscale(
    image: Image.Image, sample_format: SampleFormat, bit_depth: int | None
) -> Image.Image:
    """Convert an image of mode I, I;16 or F to mode L, with transparent pixels white."""
    samples = np.asarray(image)
    if image.mode == "F" or samples.min() < 0 or samples.max() > MAX_16_BIT_VALUE:
        raise DenseNetError(
            f"has {samples.dtype} pixels from {samples.min():g} to {samples.max():g}, "
            "which have no fixed range.",
            "Save it with unsigned 8-bit or 16-bit pixels.",
        )
    is_opaque = samples != image.info.get("transparency", -1)
    max_value = int(samples.max(where=is_opaque, initial=0))
    pixels = scale_to_8_bit(samples, find_white_value(max_value, sample_format, bit_depth))
    if sample_format.is_inverted:
        pixels = 255 - pixels
    pixels[~is_opaque] = 255
    return Image.fromarray(pixels)


def check_reduced_color(image: Image.Image, bit_depth: int | None) -> None:
    """Refuse 16-bit color of which Pillow kept only the upper bytes, unless those suffice."""
    if bit_depth == 16:
        return
    if bit_depth or 0 < np.asarray(image).max() < AMBIGUOUS_DEPTH_THRESHOLD >> 8:
        raise DenseNetError(
            "has 16-bit color that may not use all 16 bits, which only PNG and binary PPM files "
            "support.",
            "Add --bit-depth 16 if it uses them all. Otherwise save it as PNG, or with 8 bits.",
        )

"""Image files decode to the 8-bit pixels that a viewer shows."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from densenet_cli.data.images import convert_to_8_bit, read_image
from densenet_cli.errors import DenseNetError
from tests.support import create_pixels, measure_peak_mib, save_model

RGB = create_pixels(6, 9, 3)
GRAY = np.repeat(RGB[..., :1], 3, axis=2)
LEVELS = np.arange(0, 256, 17).reshape(4, 4)
LEVELS_12_BIT = LEVELS * 4095 // 255
LEVELS_16_BIT = LEVELS * 257
PATH = Path("image")
PNG_COLOR_TYPE_BY_CHANNEL_COUNT = {1: 0, 2: 4, 3: 2, 4: 6}


def stack_channels(*planes):
    return np.dstack(np.broadcast_arrays(*planes))


def write_with_pillow(values, dtype, image_format, **options):
    Image.fromarray(values.astype(dtype)).save(PATH, image_format, **options)


def write_12_bit_tiff():
    pairs = LEVELS_12_BIT.reshape(-1, 2).tolist()
    data = b"".join((first << 12 | second).to_bytes(3) for first, second in pairs)
    tags = {256: 4, 257: 4, 258: 12, 259: 1, 262: 1, 273: 8, 277: 1, 278: 4, 279: len(data)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = struct.pack("<2sHI", b"II", 42, 8 + len(data))
    PATH.write_bytes(header + data + struct.pack("<H", len(tags)) + entries + bytes(4))


def write_16_bit_png(*planes, transparent_color=None):
    """Pillow cannot write 16-bit color."""

    def encode_chunk(name, data):
        return (
            struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        )

    color_type = PNG_COLOR_TYPE_BY_CHANNEL_COUNT[len(planes)]
    chunks = {b"IHDR": struct.pack(">IIBBBBB", 4, 4, 16, color_type, 0, 0, 0)}
    if transparent_color is not None:
        chunks[b"tRNS"] = np.array(transparent_color, ">u2").tobytes()
    rows = stack_channels(*planes).astype(">u2")
    chunks[b"IDAT"] = zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks[b"IEND"] = b""
    PATH.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(encode_chunk, chunks, chunks.values())))


def write_netpbm(max_value, *planes):
    header = f"{'P5' if len(planes) == 1 else 'P6'} 4 4 {max_value} "
    PATH.write_bytes(header.encode() + stack_channels(*planes).astype(">u2").tobytes())


def write_plain_netpbm(*planes):
    values = " ".join(map(str, stack_channels(*planes).flat))
    PATH.write_text(f"{'P2' if len(planes) == 1 else 'P3'} 4 4 65535 {values}")


def write_12_bit_jpeg_2000():
    """Declare 12 bits in a 16-bit codestream. Its samples are stored relative to mid-range."""
    write_with_pillow(LEVELS_12_BIT + 32768 - 2048, "u2", "JPEG2000", no_jp2=True)
    data = bytearray(PATH.read_bytes())
    data[42] = 11
    PATH.write_bytes(data)


#: Writers of 16-bit samples, in formats that do not declare how many bits are in use.
UNDECLARED_DEPTH_WRITERS = {
    "PNG": lambda values: write_with_pillow(values, "u2", "PNG"),
    "TIFF": lambda values: write_with_pillow(values, "u2", "TIFF"),
    "PGM": lambda values: write_with_pillow(values, "u2", "PPM"),
    "plain PGM": write_plain_netpbm,
    "JP2": lambda values: write_with_pillow(values, "u2", "JPEG2000"),
    "J2K": lambda values: write_with_pillow(values, "u2", "JPEG2000", no_jp2=True),
    "PPM": lambda values: write_netpbm(65535, values, values, values),
    "RGB PNG": lambda values: write_16_bit_png(values, values, values),
    "RGBA PNG": lambda values: write_16_bit_png(values, values, values, 65535),
    "gray PNG with alpha": lambda values: write_16_bit_png(values, 65535),
}


def read_gray_levels(bit_depth=None):
    return np.asarray(read_image(PATH, bit_depth).convert("L"))


@pytest.mark.parametrize(
    ("image", "image_format", "expected"),
    [
        (Image.fromarray(RGB), "BMP", RGB),
        (Image.fromarray(RGB), "PPM", RGB),
        (Image.fromarray(RGB), "JPEG2000", RGB),
        (Image.fromarray(RGB[..., 0]), "PNG", GRAY),
        (Image.fromarray(RGB[..., 0]), "PPM", GRAY),
        (Image.fromarray(RGB).convert("RGBA"), "PNG", RGB),
        (Image.fromarray(RGB).convert("CMYK"), "TIFF", RGB),
        (Image.fromarray(RGB).quantize(256), "GIF", RGB),
        (Image.fromarray((RGB[..., 0].astype(np.uint16) * 257).astype(">u2")), "TIFF", GRAY),
        (Image.new("RGBA", (9, 6)), "PNG", np.full_like(RGB, 255)),
    ],
)
def test_mode_is_converted(image, image_format, expected):
    image.save(PATH, image_format)
    np.testing.assert_array_equal(read_image(PATH).convert("RGB"), expected)


def test_exif_rotation_is_applied():
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(PATH, "PNG", exif=exif)
    np.testing.assert_array_equal(read_image(PATH), RGB)


def test_postscript_is_not_passed_to_interpreter():
    Image.fromarray(RGB).save(PATH, "EPS")
    with pytest.raises(DenseNetError, match="not an image that can be read"):
        read_image(PATH)


@pytest.mark.parametrize("format_name", UNDECLARED_DEPTH_WRITERS)
def test_undeclared_depth_is_read_alike_in_all_formats(format_name):
    write_image = UNDECLARED_DEPTH_WRITERS[format_name]
    write_image(LEVELS_12_BIT)
    np.testing.assert_array_equal(read_gray_levels(bit_depth=12), LEVELS)
    assert read_gray_levels(bit_depth=16).max() <= 16
    with pytest.raises(DenseNetError, match=r"up to 4,095.*which value is white"):
        read_image(PATH)

    write_image(LEVELS_16_BIT)
    np.testing.assert_array_equal(read_gray_levels(), LEVELS)
    with pytest.raises(DenseNetError, match="65,535, which exceeds --bit-depth 12"):
        read_image(PATH, bit_depth=12)


@pytest.mark.parametrize("bit_depth", [None, 10, 16])
@pytest.mark.parametrize(
    "write_image",
    [
        write_12_bit_tiff,
        write_12_bit_jpeg_2000,
        lambda: write_with_pillow(LEVELS * 4, "u2", "TIFF", tiffinfo={281: 1020}),
        lambda: write_netpbm(1020, LEVELS * 4),
        lambda: write_netpbm(1020, *[LEVELS * 4] * 3),
    ],
)
def test_declared_depth_takes_precedence(write_image, bit_depth):
    write_image()
    np.testing.assert_array_equal(read_gray_levels(bit_depth), LEVELS)


def test_signed_and_inverted_tiff():
    write_with_pillow(LEVELS, "i4", "TIFF")
    np.testing.assert_array_equal(read_gray_levels(bit_depth=8), LEVELS)
    write_with_pillow(65535 - LEVELS_16_BIT, "u2", "TIFF", tiffinfo={262: 0})
    np.testing.assert_array_equal(read_gray_levels(), LEVELS)


@pytest.mark.parametrize(("max_value", "values"), [(4095, LEVELS_12_BIT), (65535, LEVELS_12_BIT)])
def test_loaded_pillow_image_follows_bit_depth(max_value, values):
    write_netpbm(max_value, values)
    with Image.open(PATH) as image:
        image.load()
        np.testing.assert_array_equal(convert_to_8_bit(image, bit_depth=12), LEVELS)


@pytest.mark.parametrize(("values", "bit_depth"), [(LEVELS_16_BIT, None), (LEVELS_12_BIT, 12)])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_transparent_16_bit_pixels_become_white(values, bit_depth, channel_count):
    # The first pixel differs from the transparent value only in its lower byte.
    values = values.copy()
    values[0, 1] = 1
    if channel_count % 2:
        write_16_bit_png(*[values] * channel_count, transparent_color=[1] * channel_count)
    else:
        write_16_bit_png(*[values] * (channel_count - 1), np.where(values == 1, 0, 65535))
    np.testing.assert_array_equal(read_gray_levels(bit_depth), np.where(values == 1, 255, LEVELS))


@pytest.mark.parametrize(
    ("write_image", "cause"),
    [
        (lambda: write_with_pillow(LEVELS, "i4", "TIFF"), "32-bit"),
        (lambda: write_with_pillow(LEVELS, "f4", "TIFF"), "float32 pixels from 0 to 255"),
        (lambda: write_plain_netpbm(*[LEVELS * 8] * 3), "16-bit color"),
        (
            lambda: write_with_pillow(
                LEVELS, "u1", "TIFF", save_all=True, append_images=[Image.new("L", (4, 4))]
            ),
            "2 pages",
        ),
        (lambda: PATH.write_bytes(b"P4 20000 20000 "), "limit of 178,956,970 pixels"),
    ],
)
def test_unsupported_image_names_cause(write_image, cause):
    write_image()
    with pytest.raises(DenseNetError, match=cause):
        read_image(PATH)


@pytest.mark.parametrize(("mode", "size"), [("RGB", (1, 200_000)), ("1", (10_000, 9000))])
def test_small_file_needs_little_memory_and_gives_no_warning(mode, size):
    save_model("model")
    Image.new(mode, size).save("image.png")
    assert measure_peak_mib("predict model image.png") < 300

"""Write golden values as one header for C99 and C++."""

from collections.abc import Mapping, Sequence

import numpy as np

from densenet_cli.common.arrays import Array, DType
from densenet_cli.io.raw import iter_value_chunks
from densenet_cli.io.streams import File
from densenet_cli.verification.golden.manifest import ArrayGroups

# C has no portable half-precision type, so those values are written as their bits.
_HALF_PRECISION_TYPE = "uint16_t"
_C_TYPES = {"float64": "double", "float32": "float", "int8": "int8_t", "int32": "int32_t"}
# 9 and 17 significant digits identify a float and a double exactly.
_LITERAL_FORMATS = {"double": "%.16e,", "float": "%.8ef,", _HALF_PRECISION_TYPE: "0x%04x,"}
_WIDE_VALUES_PER_LINE = 4
_NARROW_VALUES_PER_LINE = 12
_PREAMBLE = """/* Written by densenet. manifest.json gives each array's shape and offset. */
#ifndef GOLDEN_INCLUDED
#define GOLDEN_INCLUDED
{includes}

#ifdef __GNUC__
#define GOLDEN_DATA __attribute__((unused)) static const
#else
#define GOLDEN_DATA static const
#endif

{macros}

typedef {element_type} golden_t;
"""


def _get_c_type(dtype: DType) -> str:
    return _C_TYPES.get(dtype.name, _HALF_PRECISION_TYPE)


def _write_decimal_digits(characters: Array, columns: Sequence[int], numbers: Array) -> None:
    """Write the digits of `numbers` into `columns` of `characters`, which has a row for each."""
    for column in reversed(columns):
        quotients = numbers // 10
        characters[:, column] = numbers - 10 * quotients + ord("0")
        numbers = quotients


def _format_finite_float32(values: Array) -> bytes:
    """Return `values` in the notation of "% .8ef,", four times as fast as `%` formats them.

    The last digit may be off by one. That is under 1e-8 of the value, and a literal identifies its
    float up to an error of 3e-8.
    """
    magnitudes = np.abs(values, dtype=np.float64)
    exponents = np.floor(np.log10(np.where(magnitudes > 0, magnitudes, 1)))
    significands = np.rint(magnitudes * 10 ** (8 - exponents)).clip(max=999_999_999)
    characters = np.tile(np.frombuffer(b" 0.00000000e+00f, ", np.uint8), (len(values), 1))
    characters[np.signbit(values), 0] = ord("-")
    _write_decimal_digits(characters, [1, *range(3, 11)], significands.astype(np.uint32))
    characters[exponents < 0, 12] = ord("-")
    _write_decimal_digits(characters, [13, 14], np.abs(exponents).astype(np.uint8))
    characters[_WIDE_VALUES_PER_LINE - 1 :: _WIDE_VALUES_PER_LINE, -1] = ord("\n")
    characters[-1:, -1] = ord("\n")
    return characters.tobytes()


def _format_literals(values: Array) -> bytes:
    """Return `values` as lines of C literals, each followed by a comma."""
    is_finite = np.isfinite(values).all()
    c_type = _get_c_type(values.dtype)
    if c_type == "float" and is_finite:
        return _format_finite_float32(values)
    if c_type == _HALF_PRECISION_TYPE:
        values = values.view(np.uint16)
    literal_format = _LITERAL_FORMATS.get(c_type, "%d,")
    values_per_line = _WIDE_VALUES_PER_LINE if values.itemsize > 2 else _NARROW_VALUES_PER_LINE
    line_count, remainder = divmod(len(values), values_per_line)
    template = f"{literal_format * values_per_line}\n" * line_count
    if remainder:
        template += f"{literal_format * remainder}\n"
    text = template % tuple(values.tolist())
    if not is_finite:
        for word, macro in [("inf", "INFINITY"), ("nan", "NAN")]:
            text = text.replace(f"{word}f", word).replace(word, macro)
    return text.encode()


def _needs_math_header(groups: ArrayGroups) -> bool:
    """Return whether a value is written as INFINITY or NAN, which <math.h> defines."""
    arrays = [array for group in groups.values() for array in group]
    float_arrays = [array for array in arrays if _get_c_type(array.dtype) in ("float", "double")]
    return not all(np.isfinite(values).all() for values in iter_value_chunks(float_arrays))


def write_header(
    file: File, groups: ArrayGroups, macros: Mapping[str, float], dtype: DType
) -> None:
    """Write each group as one flat array, and each of `macros` with the prefix GOLDEN_.

    `dtype` is the type of the features, and becomes `golden_t`.
    """
    # A freestanding compiler provides <stdint.h>, but not <math.h>.
    header_names = ["math.h", "stdint.h"] if _needs_math_header(groups) else ["stdint.h"]
    macros = {**macros, dtype.name: 1}
    preamble = _PREAMBLE.format(
        includes="\n".join(f"#include <{name}>" for name in header_names),
        macros="\n".join(
            f"#define GOLDEN_{name.upper()} {value!r}" for name, value in macros.items()
        ),
        element_type=_get_c_type(dtype),
    )
    file.write(preamble.encode())
    for name, arrays in groups.items():
        c_type = "golden_t" if arrays[0].dtype == dtype else _get_c_type(arrays[0].dtype)
        value_count = sum(array.size for array in arrays)
        file.write(f"\nGOLDEN_DATA {c_type} golden_{name}[{value_count}] = {{\n".encode())
        file.writelines(map(_format_literals, iter_value_chunks(arrays)))
        file.write(b"};\n")
    file.write(b"\n#endif\n")

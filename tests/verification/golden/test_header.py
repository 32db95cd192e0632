"""The literals and the includes of golden.h. tests/peers/test_header.py compiles it."""

import io
import re

import numpy as np
import pytest

from densenet_cli.io.npy import wrap_array
from densenet_cli.verification.golden.header import write_header


def format_header(values):
    file = io.BytesIO()
    write_header(file, {"input": [wrap_array("", "input", values)]}, {}, values.dtype)
    return file.getvalue().decode()


def parse_literals(header):
    return "".join(re.search(r"= \{(.*)\};", header, re.DOTALL)[1].split()).split(",")[:-1]


@pytest.mark.parametrize(("dtype", "suffix"), [(np.float32, "f"), (np.float64, "")])
def test_float_literals_are_valid_c_and_exact(dtype, suffix):
    random_values = np.frombuffer(np.random.RandomState(0).bytes(40_000), dtype)
    limits = np.finfo(dtype)
    edge_values = [0.0, -0.0, limits.max, limits.smallest_subnormal]
    powers_of_ten = (10.0 ** np.arange(-45, 39)).astype(dtype)
    neighbors = [np.nextafter(powers_of_ten, direction) for direction in (0, np.inf)]
    finite_values = random_values[np.isfinite(random_values)]
    values = np.concatenate([finite_values, edge_values, powers_of_ten, *neighbors], dtype=dtype)
    literals = parse_literals(format_header(values))
    assert all(re.fullmatch(rf"-?\d+\.\d*(e[+-]\d+)?{suffix}", text) for text in literals)
    parsed_values = np.array([float(text.removesuffix(suffix)) for text in literals], dtype)
    assert parsed_values.tobytes() == values.tobytes()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_non_finite_values_use_the_macros_of_math_h(dtype):
    header = format_header(np.array([np.inf, -np.inf, np.nan], dtype))
    assert parse_literals(header) == ["INFINITY", "-INFINITY", "NAN"]
    assert "#include <math.h>" in header


@pytest.mark.parametrize(
    "values", [np.int8([-128, 1]), np.float32([1.5]), np.float16([np.inf, np.nan])]
)
def test_other_headers_include_only_stdint_h(values):
    assert re.findall("#include <(.*)>", format_header(values)) == ["stdint.h"]

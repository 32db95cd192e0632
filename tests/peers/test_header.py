"""golden.h with real C and C++ compilers."""

from pathlib import Path

import pytest

from tests.support import run_shell
from tests.verification.golden.test_formats import BLOCK_FLAGS, GENERATE

DUMP_PROGRAM = """#include <stdio.h>
#include "g/golden.h"
#define DUMP(array) fwrite(array, sizeof array, 1, stdout)
int main(void) { DUMP(golden_input); DUMP(golden_kernels); DUMP(golden_expected); return 0; }
"""
WARNING_FLAGS = "-pedantic -Wall -Wextra -Werror"


@pytest.mark.parametrize("flags", BLOCK_FLAGS)
def test_the_header_compiles_without_warnings_to_the_raw_bytes(densenet, flags):
    densenet.ok(f"{GENERATE} {flags} --format c")
    Path("dump.c").write_text(DUMP_PROGRAM)
    names = ("input", "kernels", "expected")
    expected_bytes = b"".join(Path(f"g/{name}.bin").read_bytes() for name in names)
    for compiler in ("cc -std=c99", "c++ -std=c++11 -x c++"):
        result = run_shell(f"{compiler} {WARNING_FLAGS} dump.c && ./a.out")
        assert result.stdout == expected_bytes, result.stderr


@pytest.mark.parametrize("dtype", ["int8", "float32", "bfloat16"])
def test_the_header_compiles_with_only_the_freestanding_headers(densenet, dtype):
    densenet.ok(f"{GENERATE} --dtype {dtype} --format c")
    Path("firmware.c").write_text('#include "g/golden.h"\n')
    include_flags = '-nostdinc -isystem "$(cc -print-file-name=include)"'
    result = run_shell(f"cc -std=c99 -ffreestanding {include_flags} {WARNING_FLAGS} -c firmware.c")
    assert result.returncode == 0, result.stderr

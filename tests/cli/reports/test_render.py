"""The layout of tables."""

import io

import pytest

from densenet_cli.cli.reports.record import Column, Report, Table
from densenet_cli.cli.reports.render import write_tables
from tests.support import run_shell


def test_redirected_table_has_no_colors_and_no_cropped_cells():
    command = "densenet shapes --c0 2400 --k 120 --layers 3 --size 224 --batch 999999 --bottleneck"
    result = run_shell(command, GITHUB_ACTIONS="true", FORCE_COLOR="1", COLUMNS="30", LC_ALL="C")
    table = result.stdout.decode()
    assert "\x1b" not in table and "…" not in table and "1×1×2400×480" in table


def test_long_table_has_one_header_and_one_footer():
    rows = [{"index": index, "square": index**2} for index in range(4500)]
    table = Table([Column("index", "index"), Column("square", "square")], rows, {"square": "end"})
    stream = io.StringIO()
    write_tables(Report("Title", {}, [], [table]), stream)
    _, header, top_rule, *lines, bottom_rule, footer = stream.getvalue().splitlines()
    assert lines == [f"{index:5,}  {index**2:10,}" for index in range(4500)]
    assert (header.split(), footer.split()) == (["index", "square"], ["end"])
    assert top_rule == bottom_rule == "─" * 17


@pytest.mark.parametrize("block_flags", ["64 --layers 6 --size 56", "512 --layers 16 --size 7"])
def test_tables_fit_80_columns(densenet, block_flags):
    for command_line in [
        f"shapes --k 32 --c0 {block_flags} --batch 256",
        f"generate --k 32 --c0 {block_flags} --bottleneck -o g",
        "run g --stats --expect g",
        "inspect g/kernels.npz",
        "summary densenet121 --per-layer",
    ]:
        # Notes, which are sentences, are left to the terminal to wrap.
        lines = [line for line in densenet.ok(command_line).splitlines() if not line.endswith(".")]
        assert max(map(len, lines)) <= 80, command_line

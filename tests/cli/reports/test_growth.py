"""The sizes and costs that `shapes` and `summary` report."""

import csv
import io

import pytest


def test_shapes_in_each_format(densenet):
    command_line = "shapes --c0 24 --k 12 --layers 16"
    report = densenet.json(command_line)
    assert (report["out_channels"], report["params"], report["macs"]) == (216, 196_992, None)
    assert densenet.json(f"{command_line} --size 32x16 --batch 2")["macs"] == 196_992 * 1024
    assert densenet.json(f"{command_line} --kernel 1x5")["params"] == 196_992 // 9 * 5
    assert densenet.json(f"{command_line} --bn")["params"] == 196_992 + 2 * 1824
    rows = csv.DictReader(io.StringIO(densenet.ok(f"{command_line} --csv")))
    assert [int(row["in_channels"]) for row in rows] == list(range(24, 216, 12))
    assert "196,992" in densenet.ok(command_line)
    assert densenet.ok(f"{command_line} --quiet") == ""


def test_block_costs_equal_a_manual_calculation(densenet):
    report = densenet.json(
        "shapes --c0 4 --k 2 --layers 2 --size 5x10 --batch 3 --bottleneck --dtype float16"
    )
    weight_count = 4 * 8 + 6 * 8 + 2 * 9 * 8 * 2
    pixel_count = 3 * 5 * 10
    mac_count = weight_count * pixel_count
    assert report["weight_bytes"] == 2 * (weight_count + 2 * (4 + 8 + 6 + 8)) == 840
    assert report["peak_bytes"] == 2 * pixel_count * (8 + 8)
    assert report["macs_per_byte"] == mac_count / (840 + 2 * pixel_count * (6 + 8))
    assert report["fused_macs_per_byte"] == mac_count / (840 + 2 * pixel_count * 8)
    assert report["line_buffer_bytes"] == 2 * 2 * (2 * 10 * 8)


def test_summary_counts_parameters_and_stages(densenet):
    assert densenet.json("summary --depth 100 --k 12 --bc")["params"] == 769_162
    assert densenet.json("summary --depth 100 --bottleneck --compression 0.5")["params"] == 769_162
    assert densenet.json("summary densenet121 --classes 14")["params"] == 7_978_856 - 986 * 1025
    assert len(densenet.json("summary densenet264 --per-layer")["stages"]) == 130 + 5


def test_network_peak_includes_the_stem_and_bottlenecks(densenet):
    report = densenet.json("summary densenet121 --dtype int8")
    stem, block, transition = (stage["peak_bytes"] for stage in report["stages"][:3])
    assert (stem, block, transition) == ((112**2 + 56**2) * 64, 56**2 * 384, 56**2 * 384)
    assert (report["peak_bytes"], report["weight_bytes"]) == (block, 7_978_856)


@pytest.mark.parametrize(
    "command_line", ["shapes --c0 64 --k 32 --layers 6", "summary densenet121"]
)
def test_sizes_beyond_the_memory_limit_are_reported(densenet, command_line):
    assert densenet.json(f"{command_line} --size 20000")["peak_bytes"] > 2**31

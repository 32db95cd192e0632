"""Cells resolve to files by path, name or id, at a cost that is linear in the row count."""

import os
import sys

import pytest

from tests.data.label_files.support import (
    LABEL_FILE,
    encode_image,
    read_error,
    read_only_split,
    read_splits,
    write_file,
    write_images,
)


def test_ambiguous_name_lists_matches():
    write_images("data/new/a.png", "data/new/b.png")
    write_images("data/old/a.png")
    write_file(LABEL_FILE, "image,label\nb.png,cat\na.png,dog")
    assert (
        "row 3 names a.png, which matches 2 files: data/new/a.png, data/old/a.png" in read_error()
    )
    assert read_only_split(image_root="data/new").images == ["data/new/b.png", "data/new/a.png"]


def test_id_with_two_extensions_is_ambiguous():
    write_images("data/a.png", "data/a.jpg", "data/b.png")
    write_file("data/a.xml", "<annotation/>")
    write_file(LABEL_FILE, "id,label\na,cat\nb,dog")
    assert "matches 2 files: data/a.jpg, data/a.png" in read_error()


def test_split_decides_between_equal_names():
    write_images("data/train_images/a.png", "data/test_images/a.png")
    write_file(LABEL_FILE, "id,label,set\na,cat,test\na,dog,train")
    images = {name: split.images for name, split in read_splits().items()}
    assert images == {"test": ["data/test_images/a.png"], "train": ["data/train_images/a.png"]}


def test_directory_copy_that_differs_in_case_is_read_once():
    write_images("data/Part/a.png")
    write_images("data/part/a.png")
    write_file(LABEL_FILE, "id,label\na,cat")
    assert read_only_split().images == ["data/Part/a.png"]
    if not os.path.samefile("data/Part", "data/part"):
        write_file("data/part/a.png", encode_image(seed=5))
        assert "matches 2 files" in read_error()


def test_ids_may_contain_dots_and_accents():
    write_images("data/x/1.2.840.png", "data/x/cafe\u0301.png")
    write_file(LABEL_FILE, "id,label\n1.2.840,a\ncaf\u00e9,b")
    assert read_only_split().images == ["data/x/1.2.840.png", "data/x/cafe\u0301.png"]


def test_absent_image_does_not_resolve_to_namesake():
    write_images("data/cat/0.png", "data/1.png")
    write_file(LABEL_FILE, "image,label\ncat/0.png,cat\ncat/1.png,cat")
    assert "row 3 names cat/1.png" in read_error()


def test_image_root_may_lie_elsewhere():
    write_images("disk/part/a.png")
    write_file(LABEL_FILE, "id,label\na,cat")
    assert "--image-root" in read_error()
    assert read_only_split(image_root="disk").images == ["disk/part/a.png"]
    assert "--image-root typo is not a directory" in read_error(image_root="typo")


def count_function_calls(function):
    call_count = 0

    def count_call(frame, event, argument):
        nonlocal call_count
        call_count += event in ("call", "c_call")

    sys.setprofile(count_call)
    try:
        function()
    finally:
        sys.setprofile(None)
    return call_count


@pytest.mark.parametrize("cell_pattern", ["scan{}", "p{}/view"])
def test_cost_is_linear_in_row_count(cell_pattern):
    def measure_cost(row_count):
        cells = [cell_pattern.format(index) for index in range(row_count)]
        for cell in cells:
            write_file(f"data{row_count}/images/{cell}.png", b"")
        lines = [f"{cell},{'ab'[index % 2]},{index // 2}" for index, cell in enumerate(cells)]
        write_file(f"data{row_count}/labels.csv", "\n".join(["image,label,patient_id", *lines]))
        return count_function_calls(lambda: read_splits(f"data{row_count}"))

    assert measure_cost(1000) < 11 * measure_cost(100)

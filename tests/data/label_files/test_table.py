"""A label file gives the same result however it was saved, or an error that names the cause."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.label_files.support import (
    LABEL_FILE,
    read_error,
    read_only_split,
    read_splits,
    read_summary,
    write_file,
    write_images,
)

CLEAN = "image,red,green,split\ni/0.png,1,0,train\ni/1.png,1,1,train\ni/2.png,0,0,test\n"
EXPECTED = {
    "train": (["data/i/0.png", "data/i/1.png"], [[1, 0], [1, 1]], ("red", "green"), None),
    "test": (["data/i/2.png"], [[0, 0]], ("red", "green"), None),
}


def add_index_column(text, header):
    lines = text.splitlines()
    return "\n".join(f"{index - 1 if index else header},{line}" for index, line in enumerate(lines))


VARIANTS = {
    "clean": CLEAN,
    "spreadsheet": "\ufeff"
    + CLEAN.replace(",", "; ")
    .replace("; 1", "; 1,0")
    .replace("/", "\\")
    .replace("train", "Train")
    .replace("\n", ";\r\n;;;;\r\n"),
    "tabs": CLEAN.replace(",", "\t"),
    "booleans": CLEAN.replace(",1", ",TRUE").replace(",0", ",FALSE"),
    "title": "Export of 3 March\r\n\r\n" + CLEAN,
    "padded title": "Export,,,\nAuthor:,Kim,,\n,,,\n" + CLEAN,
    "title with another delimiter": "Labels; final; checked\n" + CLEAN,
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "sep line with a bar": "sep=|\n" + CLEAN.replace(",", "|"),
    "pandas index": add_index_column(CLEAN, ""),
    "pandas index saved twice": add_index_column(add_index_column(CLEAN, "Unnamed: 0"), ""),
    "repeated header": CLEAN.replace("i/2", "image,red,green,split\ni/2"),
    "bare names": CLEAN.replace("i/", ""),
    "ids": CLEAN.replace("i/", "").replace(".png", ""),
    "upper-case extensions": CLEAN.replace(".png", ".PNG"),
    "relative to the parent": CLEAN.replace("i/", "data/i/"),
    "another computer": CLEAN.replace("i/", "C:\\Users\\kim\\i\\"),
}


@pytest.fixture(autouse=True)
def write_three_images(use_temporary_directory):
    write_images("data/i/0.png", "data/i/1.png", "data/i/2.png")


@pytest.mark.parametrize("path", [LABEL_FILE, "data"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variant_gives_clean_result(variant, path):
    write_file(LABEL_FILE, VARIANTS[variant])
    assert read_splits(path) == EXPECTED


@settings(max_examples=40)
@given(st.permutations(range(6)), st.sampled_from(",;\t"), st.sampled_from(["", "Title\n\n"]))
def test_column_order_does_not_matter(order, delimiter, title):
    rows = [["", "file", "label", "set", "age", "patient_id"]]
    rows += [[index, f"{index}.png", "ab"[index % 2], "train", 2, 0] for index in range(3)]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([row[i] for i in order] for row in rows)
    write_file(LABEL_FILE, title + text.getvalue() + "\n")
    images = [f"data/i/{index}.png" for index in range(3)]
    assert read_splits() == {"train": (images, [0, 1, 0], ("a", "b"), [0, 0, 0])}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("i/1", "i/7", "row 3 names i/7.png, which matches no file"),
        ("i/0", "i/7", "row 2 names i/7.png"),
        ("i/1.png", "", "row 3 has an empty cell under image"),
        ("i/", "other/x", "Rows without an image: 3 of 3"),
        ("i/2", "i/0", "row 2 and row 4 give i/0.png different labels"),
        ("green", "red", "2 columns named red"),
        ("1,1", "1,1,1", "row 3 has more cells"),
        ("1,1,train", '1,1,"train', "row 3 opens a quotation"),
        ("image,red,green,split\n", "", "Add a header"),
        (CLEAN, "image,label\n", "needs a header and a row"),
        (CLEAN, "id,label\nx,cat\ny,dog", "no column names an image file in or below data"),
    ],
)
def test_error_names_cause(old, new, cause):
    write_file(LABEL_FILE, CLEAN.replace(old, new))
    assert cause in read_error()


def test_absent_first_image_is_not_taken_for_header():
    write_file(LABEL_FILE, "id,label\nx9,cat\n1,dog\n2,cat")
    assert "row 2 names x9" in read_error()


def test_class_indices_are_not_taken_for_image_ids():
    write_images("data/i/a1.png", "data/i/a2.png", "data/i/a3.png")
    write_file(LABEL_FILE, "level,code\n0,a1\n1,a2\n1,a3")
    assert read_summary().image_column == "code"


def test_row_numbers_do_not_replace_incomplete_file_names():
    write_file(LABEL_FILE, "id,file,label\n0,2.png,a\n1,1.png,b\n2,7.png,a")
    assert "row 4 names 7.png" in read_error()


def test_unnamed_index_may_hold_image_names():
    write_file(LABEL_FILE, ",label\n0.png,cat\n1.png,dog")
    assert read_only_split("data").labels == [0, 1]


def test_mask_column_is_not_image_column():
    write_images("data/masks/m0.png", "data/masks/m1.png")
    write_file(LABEL_FILE, "mask_path,scan,label\nmasks/m0.png,0,a\nmasks/m1.png,1,b")
    assert read_summary().image_column == "scan"


def test_two_image_columns_need_flag():
    write_file(LABEL_FILE, "left,right,label\ni/0.png,i/1.png,a\ni/1.png,i/2.png,b")
    assert "left, right name different images. Choose one with --image-column" in read_error()
    assert read_only_split(image_column="Right").images == ["data/i/1.png", "data/i/2.png"]
    assert "no columns named middle" in read_error(image_column="middle")

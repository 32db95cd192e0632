"""Label cells become classes, zeros, ignored labels or omitted rows, and each kind is counted."""

import pytest

from densenet_cli.cli.reports.label_files import describe_label_files
from densenet_cli.data.options import DatasetOptions
from densenet_cli.errors import DenseNetError
from tests.data.label_files.support import (
    read_error,
    read_only_split,
    read_summary,
    write_label_file,
)


def test_joined_names_are_multi_label():
    write_label_file("findings", "animal|cat", "No Finding", "flies | animal", "", "NA", "cat")
    split = read_only_split()
    assert split.class_names == ("animal", "cat", "flies")
    assert split.labels == [[1, 1, 0], [0, 0, 0], [1, 0, 1], [0, 0, 0], [0, 1, 0]]
    assert "data/images/4.png" not in split.images
    assert (read_summary().blank_count, read_summary().missing_count) == (1, 1)


@pytest.mark.parametrize("marker", ["NA", "N/A", "n/a", "NaN", "null", "#N/A", "", "-1", "?", "-"])
@pytest.mark.parametrize("class_names", [("cat", "dog"), ("1", "2")])
def test_missing_label_is_not_class(marker, class_names):
    write_label_file("label", class_names[1], marker, class_names[0])
    images = ["data/images/0.png", "data/images/2.png"]
    assert read_only_split() == (images, [1, 0], class_names, None)
    assert (read_summary().missing_count, read_summary().unlabeled_row_count) == (1, 1)


@pytest.mark.parametrize(
    ("cells", "class_names"),
    [
        (["None", "Mild"], ("Mild", "None")),
        (["None", "2", "3"], ("2", "3")),
        (["+", "-"], ("+", "-")),
        (["-2", "-1", "0"], ("-1", "-2", "0")),
        (["2.0", "2", "NaN", "0.0"], ("0", "2")),
        (["2.000000000000000000e+00", "3", "2"], ("2", "3")),
        (["02", "2.5"], ("02", "2.5")),
        (["yes", "no"], ("no", "yes")),
        (["True", "false"], ("0", "1")),
        (['"b, c"', "a"], ("a", "b, c")),
    ],
)
def test_class_names_depend_on_whole_column(cells, class_names):
    write_label_file("label", *cells)
    assert read_only_split().class_names == class_names


@pytest.mark.parametrize(("uncertain", "label"), [(None, -1), ("ignore", -1), ("0", 0), (1, 1)])
def test_indicator_columns(uncertain, label):
    write_label_file("a,b", "1.0,-1.0", ",0.0", "NA,1", "NA,NA")
    assert read_only_split(uncertain=uncertain).labels == [[1, label], [0, 0], [-1, 1]]
    notes, fields = describe_label_files(read_summary(uncertain=uncertain))
    counts = [fields["label_file"][key] for key in ("missing", "blank", "uncertain")]
    assert counts == [3, 1, 1]
    treatment = "left out" if label < 0 else f"read as {label}"
    assert f"3 missing (left out), 1 blank (read as 0), 1 uncertain ({treatment})" in notes[1]


def test_single_indicator_column_has_two_classes():
    write_label_file("a,b", "1,1", "-1,1", ",1")
    assert read_only_split(columns=["a"])[1:3] == ([1, 0], ("0", "1"))
    assert read_only_split(columns=["a"], uncertain=1).labels == [1, 1, 0]


def test_one_hot_columns_are_single_label():
    write_label_file("a,b", "0,1", "1,", "NA,1", "NA,0")
    assert read_only_split()[1:3] == ([1, 0, 1], ("a", "b"))


def test_plus_minus_one_coding_needs_flag():
    write_label_file("a,b", "1,1", "-1,1", "-1,-1")
    assert "Add --uncertain 0" in read_error()
    assert read_only_split(uncertain=0).labels == [[1, 1], [0, 1], [0, 0]]


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["cat", "Cat"], "row 3 has the class Cat, but earlier rows have cat"),
        (["a|b", "B"], "row 3 has the class B"),
        (["a|b", "a|No Finding"], "row 3 has a|No Finding"),
        (["NA", ""], "no column of labels"),
        (["?", "-"], "no row with a label"),
    ],
)
def test_contradictory_labels_are_refused(cells, cause):
    write_label_file("label", *cells)
    assert cause in read_error()


@pytest.mark.parametrize("options", [{"uncertain": 0.5}, {"columns": "label"}])
def test_invalid_library_option_is_refused(options):
    with pytest.raises(DenseNetError, match=f"{next(iter(options))} is"):
        DatasetOptions(**options)


@pytest.mark.parametrize(
    "cells", [("a", "b", "a;b"), ("a", "b", '"b, a"'), ("['a']", "['b']", "\"['a', 'b']\"")]
)
def test_names_joined_by_another_separator_are_refused(cells):
    write_label_file("label", *cells)
    assert "Join them as a|b" in read_error()


@pytest.mark.parametrize("cells", [("tench", "goldfish", '"tench, Tinca"'), ("1", "5", '"1,5"')])
def test_comma_within_one_name_is_accepted(cells):
    write_label_file("label", *cells)
    assert len(read_only_split().class_names) == 3

"""The label, split and group columns are inferred if they are unambiguous."""

import re
import shlex

import pytest

from tests.data.label_files.support import (
    LABEL_FILE,
    read_error,
    read_only_split,
    read_splits,
    read_summary,
    write_file,
    write_images,
    write_label_file,
)


@pytest.mark.parametrize(
    ("header", "rows", "expected"),
    [
        ("sex", ["F", "M"], ["sex"]),
        (
            "Sex,Age,AP/PA,Edema,No Finding",
            ["F,60,AP,1.0,", "M,41,,-1.0,0.0"],
            ["Edema", "No Finding"],
        ),
        ("mass,sex,nodule,fold", ["1,0,1,0", "0,1,0,1"], ["mass", "nodule"]),
        ("date,fig,id2", ["1,1,0", "0,1,1"], ["date", "fig", "id2"]),
        ("dx,dx_type,localization", ["nv,histo,back", "mel,consensus,face"], ["dx"]),
        ("Width,Roi.X1,ClassId", ["27,5,20", "28,6,3"], ["ClassId"]),
        ("tags,Follow-up #,Patient ID", ["a|b,0,0", "a,1,1"], ["tags"]),
        ("breed,age,notes", ["pug,3,", "husky,4,"], ["breed"]),
        ("label,blurry", ["cat,0", "dog,1"], ["label"]),
        ("target,blurry", ["1,0", "0,1"], ["target"]),
    ],
)
def test_unambiguous_labels_are_inferred(header, rows, expected):
    write_label_file(header, *rows)
    assert list(read_summary().label_columns) == expected


@pytest.mark.parametrize(
    ("header", "rows", "expected"),
    [
        ("breed,color", ["pug,red", "husky,white"], [["breed"], ["color"]]),
        ("diagnosis,target", ["nevus,0", "melanoma,1"], [["diagnosis"], ["target"]]),
        ("sex,age", ["F,3", "M,4"], [["sex"], ["age"]]),
        (
            'breed,"big, old",dog\'s $toy',
            ["pug,1,1", "husky,0,1"],
            [["big, old", "dog's $toy"], ["breed"]],
        ),
    ],
)
def test_suggested_flags_work_when_pasted(densenet, header, rows, expected):
    write_label_file(header, *rows)
    hint = densenet.error(f"train {LABEL_FILE} -o run")
    label_columns = []
    for index, flag in enumerate(re.findall("`(--columns .*?)`", hint)):
        command = f"train {LABEL_FILE} --depth 7 --k 2 --epochs 1 -o run{index}"
        report = densenet.json(command, *shlex.split(flag))
        label_columns.append(report["label_file"]["label_columns"])
    assert label_columns == expected


def test_invalid_cell_does_not_remove_its_column():
    write_label_file("a,b,c", *["1,0,1"] * 10, "1,O,1")
    assert "row 12 has O under b" in read_error()


def test_requested_columns_ignore_case_and_keep_their_order():
    write_label_file("a,Pleural Effusion,c", "1,0,1", "1,1,0")
    split = read_only_split(columns=["c", "pleural_effusion", "C"], uncertain=0)
    assert split.class_names == ("c", "Pleural Effusion")
    assert "no columns named d" in read_error(columns=["d"])


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("set", ["train", "TEST", "Validation"], ["train", "test", "val"]),
        ("anything", ["training", "valid"], ["train", "val"]),
        ("is_valid", ["False", "True"], ["train", "val"]),
        ("isTest", ["1", "0"], ["test", "train"]),
        ("is_train", ["1", "0"], ["train", "test"]),
        ("is_valid,is_test", ["0,0", "1,0", "0,1"], ["train", "val", "test"]),
        ("status,part", ["valid,train", "valid,test"], ["train", "test"]),
        ("is_valid,split", ["1,train", "1,test"], ["train", "test"]),
    ],
)
@pytest.mark.parametrize("columns", [None, ["animal"]])
def test_split_column_is_recognized(header, cells, expected, columns):
    write_label_file(f"animal,{header}", *(f"1,{cell}" for cell in cells))
    images = {name: split.images for name, split in read_splits(columns=columns).items()}
    assert images == {name: [f"data/images/{index}.png"] for index, name in enumerate(expected)}
    assert read_summary(columns=columns).label_columns == ("animal",)


@pytest.mark.parametrize(
    ("header", "cells", "cause"),
    [
        ("split", ["0", "1"], "row 2 has the split '0' under split"),
        ("set", ["train", "reserve"], "row 3 has the split 'reserve'"),
        ("part", ["train", "test", "tset"], "row 4 has the split 'tset'"),
        ("part", ["train", "test", ""], "row 4 has the split ''"),
        ("is_valid", ["1", "maybe"], "row 3 has 'maybe' under is_valid"),
        ("is_valid,is_test", ["0,0", "1,1"], "row 3 is flagged as both val and test"),
        ("old,new", ["train,test", "test,train"], "old, new assign different splits"),
    ],
)
def test_invalid_split_is_refused(header, cells, cause):
    write_label_file(f"label,{header}", *(f"cat,{cell}" for cell in cells))
    assert cause in read_error()


def test_class_named_train_is_not_split():
    write_label_file("vehicle", "train", "train", "boat")
    assert read_splits()["all"].class_names == ("boat", "train")


@pytest.mark.parametrize(
    "header", ["Patient ID", "patient_id", "PatientID", "lesion_id", "patient"]
)
def test_group_column_is_recognized(header):
    write_label_file(f"label,{header}", "a,7", "b,8", "a,7.0", "b,", "b,NA", "NA,8")
    assert read_only_split().group_ids == [0, 1, 0, 2, 3]
    assert read_summary().group_column == header


def test_widest_group_takes_precedence():
    write_label_file("label,lesion_id,patient_id", "a,L1,P1", "b,L2,P1", "a,L3,", "b,L3,")
    assert read_only_split().group_ids == [0, 0, 1, 1]
    assert read_only_split(group_column="lesion_id").group_ids == [0, 1, 2, 2]
    assert read_only_split(group_column="none").group_ids is None


def test_requested_group_column_is_not_label():
    write_label_file("breed,kennel,set", "pug,x,train", "husky,y,test", "husky,x,test")
    splits = read_splits(group_column="kennel")
    assert (splits["train"].group_ids, splits["test"].group_ids) == ([0], [1, 0])
    assert "no columns named owner" in read_error(columns=["breed"], group_column="owner")


def test_groups_come_from_paths_without_column():
    paths = ["patient01/study1/a.png", "patient02/study1/a.png", "patient01/study2/a.png"]
    write_images(*(f"data/{path}" for path in paths))
    write_file(LABEL_FILE, "\n".join(["Path,label", *(f"{path},a" for path in paths)]))
    assert read_only_split().group_ids == [0, 1, 0]


@pytest.mark.parametrize(
    ("header", "training_cell", "other_cell", "other_split"),
    [
        ("list", "train_val", "test", "test"),
        ("part", "train", "Hold-out", "test"),
        ("part", "train", "dev", "val"),
        ("part", "train", "eval", "val"),
        ("is_training_image", "1", "0", "test"),
        ("is_test_set", "0", "1", "test"),
    ],
)
def test_other_spellings_of_splits(header, training_cell, other_cell, other_split):
    write_label_file(
        f"label,{header}", f"a,{training_cell}", f"b,{training_cell}", f"a,{other_cell}"
    )
    image_counts = {name: len(split.images) for name, split in read_splits().items()}
    assert image_counts == {"train": 2, other_split: 1}


def test_image_quality_flag_is_not_split():
    write_label_file("label,is_valid_image", "a,1", "b,0")
    assert list(read_splits()) == ["all"]


def test_indicator_column_named_after_split_is_label_only_on_request():
    write_label_file("cat,dog,test", "1,1,0", "0,1,1", "1,0,0")
    assert "rename it to is_test" in read_error()
    assert read_only_split(columns=["cat", "dog", "test"]).class_names == ("cat", "dog", "test")

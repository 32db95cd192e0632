"""A directory's label files form one data set, as in the layouts of published data sets."""

from pathlib import Path

import pytest

from tests.data.label_files.support import (
    read_error,
    read_only_split,
    read_splits,
    read_summary,
    write_file,
    write_images,
)

IMAGE_COUNT = 30
FINDINGS = ["Edema|Mass", "No Finding", "Mass"]


def write_csv(path, header, rows):
    write_file(path, "\n".join([header, *rows]) + "\n")


def write_chest_x_ray_14():
    names = [f"{index // 2:08}_{index % 2:03}.png" for index in range(IMAGE_COUNT)]
    write_images(*(f"data/images_00{i % 2}/images/{name}" for i, name in enumerate(names)))
    write_csv(
        "data/Data_Entry_2017.csv",
        "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,"
        "View Position,OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y],",
        [
            f"{name},{FINDINGS[i % 3]},{i % 2},{i // 2},58,M,PA,2682,2749,0.143,0.143"
            for i, name in enumerate(names)
        ],
    )
    header = "Image Index,Finding Label,Bbox [x,y,w,h],,,"
    write_csv("data/BBox_List_2017.csv", header, [f"{names[0]},Mass,225.0,547.0,86.7,79.1"])


def write_chexpert():
    """The directory is renamed, so the paths in its files do not start with its name."""
    header = "Path,Sex,Age,Frontal/Lateral,AP/PA,No Finding,Edema,Pleural Effusion"
    findings = ["Frontal,AP,1.0,,", "Lateral,,,1.0,-1.0", "Frontal,PA,,0.0,1.0"]
    splits = ["train"] * (IMAGE_COUNT - 6) + ["valid"] * 6
    paths = [f"{split}/patient{i // 2:05}/study{i % 2}/view1.jpg" for i, split in enumerate(splits)]
    write_images(*(f"data/{path}" for path in paths))
    rows = [f"CheXpert-v1.0-small/{path},Male,68,{findings[i % 3]}" for i, path in enumerate(paths)]
    write_csv("data/train.csv", header, rows[:-6])
    write_csv("data/valid.csv", header, rows[-6:])


def write_ham10000():
    indices = range(IMAGE_COUNT)
    write_images(*(f"data/HAM10000_images_part_{i % 2}/ISIC_{i:07}.jpg" for i in indices))
    write_csv(
        "data/HAM10000_metadata.csv",
        "lesion_id,image_id,dx,dx_type,age,sex,localization",
        [
            f"HAM_{i // 2:07},ISIC_{i:07},{['nv', 'mel'][i // 2 % 2]},histo,80.0,male,scalp"
            for i in indices
        ],
    )
    write_csv("data/hmnist_8_8_L.csv", "pixel0000,pixel0001,label", ["172,182,2", "98,149,2"])


def write_aptos():
    ids = [f"{0xC0FFEE * index:012x}" for index in range(IMAGE_COUNT)]
    write_images(*(f"data/train_images/{name}.png" for name in ids), "data/test_images/0f.png")
    write_csv("data/train.csv", "id_code,diagnosis", [f"{x},{i % 3}" for i, x in enumerate(ids)])
    write_csv("data/test.csv", "id_code", ["0f"])
    write_csv("data/sample_submission.csv", "id_code,diagnosis", ["0f,0"])


def write_roboflow():
    splits = ["train"] * (IMAGE_COUNT - 12) + ["valid"] * 6 + ["test"] * 6
    names = [f"{index}_jpg.rf.d341d833.jpg" for index in range(IMAGE_COUNT)]
    write_images(*(f"data/{split}/{name}" for split, name in zip(splits, names, strict=True)))
    for split in set(splits):
        rows = [f"{x}, {i % 2}, {1 - i % 2}" for i, x in enumerate(names) if splits[i] == split]
        write_csv(f"data/{split}/_classes.csv", "filename, glioma, no-tumor", rows)


@pytest.mark.parametrize(
    ("write_layout", "class_names", "group_column", "multi_label", "eval_count"),
    [
        (write_chest_x_ray_14, ["Edema", "Mass"], "Patient ID", True, 6),
        (write_chexpert, ["No Finding", "Edema", "Pleural Effusion"], "Path", True, 6),
        (write_ham10000, ["mel", "nv"], "lesion_id", False, 6),
        (write_aptos, ["0", "1", "2"], None, False, 6),
        (write_roboflow, ["glioma", "no-tumor"], None, False, 6),
    ],
)
def test_published_layout_trains_and_evaluates(
    densenet, write_layout, class_names, group_column, multi_label, eval_count
):
    write_layout()
    assert sum(len(split.images) for split in read_splits("data").values()) == IMAGE_COUNT
    training = densenet.json("train data --depth 7 --k 2 --epochs 1 -o run")
    assert [row["label"] for row in training["classes"]] == class_names
    assert training["label_file"]["group_column"] == group_column
    evaluation = densenet.json("eval run data")
    assert (evaluation["multi_label"], evaluation["count"]) == (multi_label, eval_count)


def test_unused_files_are_reported():
    write_aptos()
    assert read_summary("data").ignored_files == (
        Path("data/sample_submission.csv"),
        Path("data/test.csv"),
    )


@pytest.mark.parametrize("test_file", ["image,age\nc.png,3", "image,a,b\nc.png,,"])
def test_file_without_labels_is_not_split(test_file):
    write_images("data/a.png", "data/b.png", "data/c.png")
    write_csv("data/train.csv", "image,age,a,b", ["a.png,3,1,1", "b.png,4,0,1"])
    write_file("data/test.csv", test_file)
    assert list(read_splits("data")) == ["train"]


def test_files_are_aligned_by_header():
    write_images("data/images/a.png", "data/images/b.png", "data/images/c.png")
    write_csv("data/labels/train_v2.csv", "image,x,y,z", ["a.png,1,1,0", "b.png,0,0,1"])
    write_csv("data/labels/val.csv", "Y,file,x", ["1,c.png,0"])
    splits = read_splits("data")
    assert (splits["val"].labels, splits["val"].class_names) == ([[0, 1, -1]], ("x", "y", "z"))


def test_error_names_file_and_row():
    write_chexpert()
    Path("data/valid/patient00012/study1/view1.jpg").unlink()
    assert "row 3 of data/valid.csv names" in read_error("data")


@pytest.mark.parametrize("other_name", ["second.csv", "test.csv"])
def test_competing_label_files_are_refused(other_name):
    write_images("data/images/a.png")
    write_csv("data/first.csv", "image,label", ["a.png,cat"])
    write_csv(f"data/{other_name}", "image,color", ["a.png,red"])
    assert f"several label files: data/first.csv, data/{other_name}" in read_error("data")
    assert read_only_split("data", columns=["color"]).class_names == ("red",)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"image,label\nabsent.png,cat", "row 2 names absent.png"),
        (b"image,source\na.png,web", "`--columns source`"),
        (b"a.png,cat\nb.png,dog", "has no header"),
        ("image,label\na.png,caf\u00e9".encode("cp1252"), "not UTF-8"),
        ("image,label\na.png,cat".encode("utf-16"), "not UTF-8"),
    ],
)
def test_unusable_label_file_does_not_leave_directories_as_classes(data, cause):
    write_images("data/part_1/a.png", "data/part_2/b.png")
    write_file("data/labels.csv", data)
    assert cause in read_error("data")


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"index,name\n0,cat\n1,dog",
        b"epoch,loss\n0,0.9\n1,0.7\n2,0.6",
        b",item,price\n0,tea,3\n1,rum,7\n2,gin,6",
        "item,price\ncaf\u00e9,3".encode("cp1252"),
        b",image\n0,a.png\n1,b.png",
        b"image,label,prediction,probability\ndata/cat/a.png,cat,dog,0.9",
    ],
)
def test_other_csv_file_leaves_directories_as_classes(data):
    write_images("data/cat/a.png", "data/dog/b.png", "data/cat/0.png", "data/dog/1.png")
    write_file("data/other.csv", data)
    assert read_only_split("data").class_names == ("cat", "dog")
    assert "--uncertain needs a CSV file" in read_error("data", uncertain=1)

"""A multi-label file, from training to the commands that evaluate the model."""

import csv
from pathlib import Path

import numpy as np

from densenet_cli import load_model
from tests.data.label_files.support import write_file
from tests.support import create_pixels, save_class_directories


def test_multi_label_file_trains_and_reveals_its_mislabeled_image(densenet):
    labels = (create_pixels(96, 3) > 150).astype(np.uint8)
    images = create_pixels(96, 8, 8, 3) // 4 + 150 * labels[:, None, None]
    save_class_directories("data", images, [0] * 96, ["images"])
    labels[95] = 1 - labels[95]
    lines = [
        f"images/{index}.png,{index},{red},{green},{blue},{'train' if index < 72 else 'test'}"
        for index, (red, green, blue) in enumerate(labels)
    ]
    write_file("data/labels.csv", "\n".join(["image,id,=red,green,blue,split", *lines]))
    densenet.ok(
        "train data/labels.csv --balance --validation 12 --depth 7 --k 3 --batch-size 8 "
        "--dropout 0 --epochs 12 -o run"
    )
    assert load_model("run").preprocessing.activation == "sigmoid"

    report = densenet.json("eval run data/labels.csv --columns blue,=red -o images.csv")
    assert report["auc"] > 0.85
    assert [row["label"] for row in report["per_class"]] == ["=red", "blue"]
    with open("images.csv") as file:
        rows = list(csv.DictReader(file))
    assert max(rows, key=lambda row: float(row["loss"]))["image"] == "data/images/95.png"
    assert not any(row["label"].startswith("=") for row in rows)

    assert "input" in densenet.error("eval run data -o data/labels.csv")
    densenet.ok("plot confusion run data --columns blue,green -o confusion.svg")
    assert ">green<" in Path("confusion.svg").read_text()

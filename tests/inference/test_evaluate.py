import csv
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from tests.inference.sample_model import (
    CLASS_NAMES,
    IMAGES,
    compute_reference_logits,
    save_model_and_images,
    write_label_file,
)
from tests.support import NETWORKS, save_class_directories, save_model

PATHS = [f"images/all/{index}.png" for index in range(len(IMAGES))]


@pytest.fixture(autouse=True)
def logits(densenet):
    return save_model_and_images()


def read_rows(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def test_the_totals_and_the_image_rows(densenet, logits):
    labels = np.array([*logits[:3].argmax(axis=1), *logits[3:].argmin(axis=1)])
    np.savez("data.npz", x_test=IMAGES, y_test=labels)
    report = densenet.json("eval m data.npz -o rows.csv")
    assert [report[key] for key in ("split", "count", "top1", "top5")] == ["test", 5, 0.6, 1]
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[range(5), labels]
    assert report["loss"] == pytest.approx(losses.mean(), rel=1e-4)
    assert sum(row["count"] * row["top1"] for row in report["per_class"]) == pytest.approx(3)
    rows = read_rows("rows.csv")
    assert [row["prediction"] for row in rows] == [CLASS_NAMES[i] for i in logits.argmax(axis=1)]
    actual = [float(row["label_probability"]) for row in rows]
    assert actual == pytest.approx(np.exp(-losses), rel=1e-4)


def test_five_of_five_is_reported_with_its_interval(densenet, logits):
    np.savez("data.npz", x_test=IMAGES, y_test=logits.argmax(axis=1))
    assert "top-1 100.00% (95% interval 56.55%–100.00%)" in densenet.ok("eval m data.npz")


@pytest.mark.parametrize("command", ["eval m data.npz", "plot roc m data.npz -o roc.svg"])
def test_a_class_that_is_never_predicted_is_reported(densenet, logits, command):
    labels = logits.argmax(axis=1)
    labels[0] = min(set(range(4)) - set(labels))
    np.savez("data.npz", x_test=IMAGES, y_test=labels)
    assert densenet.json(command)["never_predicted"] == [labels[0]]
    assert f"never predicts: {CLASS_NAMES[labels[0]]}." in densenet.ok(command)


@pytest.mark.parametrize(
    ("root", "split_name"), [("data", "all"), ("data/val", "val"), ("data/Test", "test")]
)
def test_directories_match_labels_by_name(densenet, logits, root, split_name):
    Path("labels.txt").write_text("10\n2\nSea lion\n1\n")
    save_class_directories(root, IMAGES, logits.argmax(axis=1), ["10", "2", "sea_lion", "1"])
    report = densenet.json("eval m data --labels labels.txt")
    assert (report["split"], report["top1"]) == (split_name, 1)
    assert "ant, bee" in densenet.error("eval m data")


def test_directories_named_by_all_indices_match_a_model_with_names(densenet, logits):
    save_class_directories("data", IMAGES, logits.argmax(axis=1), "0123")
    for name in "0123":
        Path("data", name).mkdir(exist_ok=True)
    assert densenet.json("eval m data")["top1"] == 1


def test_indices_that_sort_differently_as_text_require_labels(densenet):
    network = save_model("m", replace(NETWORKS["bc"], class_count=12))
    outputs = compute_reference_logits(network).argmax(axis=1)
    text_order = sorted(map(str, range(12)))
    save_class_directories("data", [*IMAGES, IMAGES[0]], [*outputs, 2], text_order)
    assert "may be output 10, or output 2" in densenet.error("eval m data")
    Path("labels").write_text("\n".join(text_order))
    assert densenet.json("eval m data --labels labels")["top1"] >= 5 / 6
    save_class_directories("padded", IMAGES, outputs, [f"{index:03}" for index in range(12)])
    assert densenet.json("eval m padded")["top1"] == 1


@pytest.mark.parametrize(
    ("arrays", "expected_message"),
    [
        ({"x_test": IMAGES, "y_test": [0, 1, 2, 3, 4]}, "label 4"),
        ({"x_test": IMAGES, "y_test": [0, 1]}, "5 images but 2 labels"),
        ({"x_test": IMAGES}, "y_test is missing"),
        ({"x_train": IMAGES, "y_train": [0] * 5}, "no test split"),
        ({"x_test": IMAGES, "y_test": np.ones((5, 4))}, "--activation sigmoid"),
        ({"images": IMAGES}, "x_test"),
    ],
)
def test_unusable_data_is_rejected(densenet, arrays, expected_message):
    np.savez("data.npz", **arrays)
    assert expected_message in densenet.error("eval m data.npz")


def test_the_image_rows_never_replace_the_label_file_or_an_image(densenet):
    write_label_file("data.csv", "path,label", zip(PATHS, [*CLASS_NAMES, "ant"], strict=True))
    for path in ("data.csv", PATHS[4]):
        assert "is also the input" in densenet.error(f"eval m data.csv -o {path}")


class TestIntegerLabelsAndNumericClassNames:
    """The model's classes are the grades 1 to 4, so grade 1 is output 0."""

    @pytest.fixture(autouse=True)
    def save_graded_model(self, logits):
        save_model("m", labels=("1", "2", "3", "4"))

    def count_images_by_label(self, densenet, labels):
        np.savez("data.npz", x_test=IMAGES, y_test=labels)
        return {row["label"]: row["count"] for row in densenet.json("eval m data.npz")["per_class"]}

    def test_labels_that_can_only_be_names(self, densenet):
        assert self.count_images_by_label(densenet, [1, 1, 1, 4, 4]) == {"1": 3, "4": 2}

    def test_labels_that_can_only_be_indices(self, densenet):
        assert self.count_images_by_label(densenet, [0, 0, 0, 3, 3]) == {"1": 3, "4": 2}

    def test_ambiguous_labels_are_rejected_and_both_remedies_work(self, densenet):
        labels = np.array([1, 1, 1, 2, 3])
        np.savez("data.npz", x_test=IMAGES, y_test=labels)
        assert 'class named "1" or output 1, which is named "2"' in densenet.error(
            "eval m data.npz"
        )
        Path("indices").write_text("0\n1\n2\n3\n")
        assert densenet.json("eval m data.npz --labels indices")["per_class"][0]["class"] == 1
        assert self.count_images_by_label(densenet, labels.astype(str)) == {"1": 3, "2": 1, "3": 1}


class TestMultiLabelModel:
    IS_CAT = np.array([1, 1, 0, 1, 0])

    @pytest.fixture(autouse=True)
    def save_sigmoid_model(self, logits):
        save_model("m", labels=CLASS_NAMES, activation="sigmoid")

    def evaluate_cat(self, densenet, header, *columns, flags=""):
        write_label_file("data.csv", f"path,{header}", zip(PATHS, *columns, strict=True))
        report = densenet.json(f"eval m data.csv {flags}")
        assert report["multi_label"]
        (row,) = (row for row in report["per_class"] if row["label"] == "cat")
        return row, report["confusion"][row["class"]]

    def test_a_class_scores_the_same_whatever_other_columns_exist(self, densenet):
        is_cat = self.IS_CAT
        expected = self.evaluate_cat(densenet, "ant,cat,dog", [1] * 5, is_cat, 1 - is_cat)
        assert self.evaluate_cat(densenet, "cat,dog", is_cat, 1 - is_cat) == expected
        assert self.evaluate_cat(densenet, "cat", is_cat) == expected
        assert self.evaluate_cat(densenet, "label", np.where(is_cat, "cat", "dog")) == expected

    def test_uncertain_labels_are_left_out_unless_they_are_given_a_value(self, densenet):
        columns = ([1, -1, 0, -1, 0], [1, 1, 0, 0, 1])
        for flags, expected_counts in [
            ("", [2, 1]),
            ("--uncertain 0", [4, 1]),
            ("--uncertain 1", [2, 3]),
        ]:
            _, confusion = self.evaluate_cat(densenet, "cat,dog", *columns, flags=flags)
            assert np.sum(confusion, axis=1).tolist() == expected_counts

    def test_the_image_rows_have_a_probability_for_each_labeled_class(self, densenet, logits):
        self.evaluate_cat(densenet, "cat,dog", [-1, 1, 0, 1, 0], [1] * 5, flags="-o rows.csv")
        rows = read_rows("rows.csv")
        assert list(rows[0])[3:] == ["probability:cat", "probability:dog", "loss"]
        assert [row["label"] for row in rows[:2]] == ["dog", "cat|dog"]
        actual = [float(row["probability:cat"]) for row in rows]
        assert actual == pytest.approx(1 / (1 + np.exp(-logits[:, 2])), rel=1e-4)


def test_a_numeric_class_name_matches_in_another_spelling(densenet):
    save_model("grades", labels=("4.0", "3.0", "2.0", "1.0"))
    write_label_file("list.csv", "path,grade", zip(PATHS, [1.0, 2.0, 3.0, 4.0, 4.0], strict=True))
    rows = densenet.json("eval grades list.csv")["per_class"]
    assert [(row["label"], row["count"]) for row in rows[:2]] == [("4.0", 2), ("3.0", 1)]


def test_no_finding_is_negative_for_a_multi_label_model_without_any_joined_names(densenet):
    findings = ["ant", "No Finding", "bee", "No Finding", "ant"]
    write_label_file("list.csv", "path,findings", zip(PATHS, findings, strict=True))
    report = densenet.json("eval m list.csv --activation sigmoid")
    assert report["count"] == 5
    assert [(row["label"], row["count"]) for row in report["per_class"]] == [("ant", 2), ("bee", 1)]

"""Files that users have stored open in every release. Add files and values; never change them."""

import hashlib
import shutil
from itertools import chain
from pathlib import Path

import numpy as np
import pytest

from densenet_cli import load_model, train
from densenet_cli.checkpoints.serialization import read_tensors, write_tensors
from densenet_cli.data.datasets import open_dataset
from densenet_cli.training.legacy_hold_out import find_legacy_hold_out
from tests.inference.sample_model import write_label_file
from tests.support import (
    ROOT,
    STORED_DIRECTORY,
    create_colored_images,
    create_normal_array,
    save_class_directories,
    save_npz_dataset,
)
from tests.training.support import get_batch_indices, spy_on_session

GOLDEN_FILE_NAMES = ("input.npz", "kernels.npz", "expected.npy")
#: The hold-out that the run of state-v2-balance.safetensors drew.
VERSION_2_HOLD_OUT = [0, 1, 5, 7, 8, 20, 24, 25, 27, 29, 32, 35]

pytestmark = pytest.mark.usefixtures("densenet")


def hash_files(*paths):
    return hashlib.sha256(b"".join(Path(path).read_bytes() for path in paths)).hexdigest()


@pytest.mark.parametrize(
    ("flags", "expected_hash"),
    [
        ("", "cb6df6f6d41a6be039f9b76462088d8f31f0ada6e615cd9bb7aeb330ddc37cc9"),
        (
            "--dtype float64 --kernel 2x3 --seed 5",
            "3b8bd4cda96067eda9e7d4c10b4220cc1ed558b6bd6a5150c772b83bb7792e1a",
        ),
        ("--integers", "7887748271619445f1d96340e17d42ce2570ffa7708069a65fec872e62a31ca7"),
    ],
)
def test_generate_and_exact_run_write_the_same_bytes(densenet, flags, expected_hash):
    densenet.ok(f"generate --c0 8 --k 4 --layers 12 --size 9x7 --batch 3 {flags} -o .")
    assert hash_files(*GOLDEN_FILE_NAMES) == expected_hash
    densenet.ok("run input.npz kernels.npz --exact --threads 1 -o out.npy")
    assert hash_files("out.npy") == hash_files("expected.npy")


@pytest.mark.parametrize(
    ("flags", "expected_hash"),
    [
        ("", "17407a3f4581f799b680ee79e05722e5"),
        ("--layout nchw", "508970aa02265a7d65a6cab36d34bf34"),
        ("--bn --dtype float64", "c22b04f72791fd8e6dde1cc1f1a726a9"),
        ("--bottleneck", "56d3ccaa05a9bdc037a81f34bf318170"),
        ("--dtype float16", "e8a862243d0ab4d280cf9ec94d9fdd2b"),
        ("--dtype bfloat16 --bn", "e82066371bdc462e3f51049237612586"),
        ("--dtype int8", "24d0fda265a320bf9d8cb5d7aadbecee"),
        ("--dtype int8 --layout nchw", "936fcef0d2e7951cf2708523de6ca908"),
        ("--integers --dtype float16", "933856fd105a39c78e1b30031617608d"),
    ],
)
def test_generate_writes_the_same_bytes_in_the_data_formats(densenet, flags, expected_hash):
    """The text of a C header may change. tests/peers checks the bytes that it compiles to."""
    formats = "--format raw --format hex"
    densenet.ok(f"generate --c0 8 --k 4 --layers 6 --size 9x7 --batch 3 {formats} {flags} -o .")
    assert hash_files(*sorted(Path().iterdir())).startswith(expected_hash)


def test_the_samples_match_their_documented_command(densenet):
    densenet.ok("generate --c0 8 --k 4 --layers 4 --size 16 --batch 2 -o .")
    sample_paths = [ROOT / "samples" / name for name in GOLDEN_FILE_NAMES]
    assert hash_files(*GOLDEN_FILE_NAMES) == hash_files(*sample_paths)


def test_block_version_1(densenet):
    np.save("x.npy", (np.arange(-100, 100).reshape(2, 5, 5, 4) / 64).astype(np.float32))
    densenet.ok("run x.npy --exact -o out.npy", STORED_DIRECTORY / "block-v1.npz")
    expected_hash = "6bc0aed3f142998cde8677f9e81c62b4dce42e37c446e36342e4ae01df508f08"
    assert hash_files("out.npy") == expected_hash


def test_int8_block_version_1(densenet):
    np.save("x.npy", np.arange(-100, 100, dtype=np.int8).reshape(2, 5, 5, 4))
    densenet.ok("run x.npy -o out.npy", STORED_DIRECTORY / "int8-v1.npz")
    expected_hash = "010480abccf526977106864d9c44d1fb7cc8a3968d6893d80dd78dcbf93094b5"
    assert hash_files("out.npy") == expected_hash


def test_manifest_version_1(densenet):
    shutil.copytree(ROOT / "samples", "golden")
    shutil.copy(STORED_DIRECTORY / "manifest-v1.json", "golden/manifest.json")
    densenet.ok("generate --c0 2 --k 2 --layers 1 --size 2 -o golden")
    assert np.load("golden/expected.npy").shape == (1, 2, 2, 4)


def test_model_version_1():
    model = load_model(STORED_DIRECTORY / "model-v1.safetensors")
    logits = model(create_normal_array(1, 8, 8, 3))
    np.testing.assert_allclose(logits, [[0.2352236, 0.0321677, 0.0465536]], atol=1e-5)
    settings = model.preprocessing
    assert (settings.size, settings.resize) == ((8, 8), 8)
    assert settings.labels == ("red", "green", "blue")
    assert (settings.mean[0], settings.std[2]) == pytest.approx((0.3767936, 0.2364834))


def test_model_version_2():
    model = load_model(STORED_DIRECTORY / "model-v2.safetensors")
    version_1_model = load_model(STORED_DIRECTORY / "model-v1.safetensors")
    x = create_normal_array(1, 8, 8, 3)
    np.testing.assert_array_equal(model(x), version_1_model(x))
    settings = model.preprocessing
    assert (settings.size, settings.resize, settings.fit) == ((8, 12), (9, 14), "crop")
    assert (settings.interpolation, settings.orientation) == ("bilinear", "transposed")
    assert settings.bit_depth == 12
    assert settings.thresholds == (0.25, None, 0.5)
    assert model.class_names == [("r", "red"), ("green",), ("b", "blue")]


def copy_stored_state(file_name):
    Path("run").mkdir()
    shutil.copy(STORED_DIRECTORY / file_name, "run/state.safetensors")


def resume_stored_run(file_name):
    """Return the resumed run, and the sample indices of each step that it took."""
    copy_stored_state(file_name)
    with spy_on_session() as spies:
        run = train("data.npz", "run", resume=True)
    return run, get_batch_indices(spies[0])


def save_imbalanced_dataset():
    labels = (np.arange(40) % 6 == 0).astype(int)
    np.savez("data.npz", x_train=create_colored_images(40)[0], y_train=labels)


def test_state_version_1_resumes_in_the_middle_of_an_epoch():
    save_npz_dataset()
    run, _ = resume_stored_run("state-v1.safetensors")
    # The second loss comes from the resumed steps, so it depends on how dropout is seeded.
    losses = [row["test_loss"] for row in run.history]
    assert losses == pytest.approx([0.892385, 0.870677], abs=1e-4)
    assert run.model.preprocessing.bit_depth == 16


def test_state_version_1_keeps_its_hold_out_and_the_rest_of_its_epoch():
    """The run stopped after 8 of 33 images. Version 1 would have ended on a batch of 1."""
    save_npz_dataset(count=40)
    run, batches = resume_stored_run("state-v1-hold-out.safetensors")
    training_indices = np.sort(np.random.RandomState([0, 1, 0, 0]).permutation(40)[7:])
    shuffled_indices = np.random.RandomState([0, 2, 0, 0]).permutation(training_indices).tolist()
    assert list(chain(*batches[:4])) == shuffled_indices[8:]
    assert min(map(len, batches)) == 6
    assert sorted(chain(*batches[4:])) == training_indices.tolist()
    assert run.data_summary.image_counts["val"] == 7


def test_state_version_2():
    save_npz_dataset(count=40)
    run, batches = resume_stored_run("state-v2.safetensors")
    assert list(map(len, batches)) == [7, 7, 6, 6, 7, 7, 7, 6, 6]
    assert run.history[-1]["val_loss"] == pytest.approx(0.587851, abs=1e-4)


def test_state_version_2_keeps_its_balanced_loss_and_its_epoch_selection():
    save_imbalanced_dataset()
    run, batches = resume_stored_run("state-v2-balance.safetensors")
    assert set(range(40)) - set(chain(*batches)) == set(VERSION_2_HOLD_OUT)
    losses = [row["train_loss"] for row in run.history[:3]]
    assert losses == pytest.approx([0.879785, 0.679588, 0.399776], abs=1e-3)
    assert run.history[0]["val_auc"] is None
    # The migrated state, which is now of the current version, keeps both.
    with spy_on_session() as spies:
        assert train("data.npz", "run", resume=True).selection_metric == "val_top1"
    assert spies[0].config.loss.normalize_weights


def test_state_version_2_identifies_its_training_data_and_hold_out():
    save_imbalanced_dataset()
    copy_stored_state("state-v2-balance.safetensors")
    with open_dataset("data.npz") as dataset:
        hold_out = find_legacy_hold_out("run", dataset, dataset.require_split("train"))
    assert hold_out.tolist() == VERSION_2_HOLD_OUT
    save_npz_dataset("other.npz", count=40)
    np.savez("same_classes.npz", x_train=create_colored_images(40)[0], y_train=[0, 1] * 20)
    for other_path in ("other.npz", "same_classes.npz"):
        with open_dataset(other_path) as dataset:
            assert find_legacy_hold_out("run", dataset, dataset.require_split("train")) is None


def save_label_file():
    """Version 2 read "NA" as a class, and ignored the column "set" beside `--columns label`."""
    save_class_directories("images", create_colored_images(24)[0], [0] * 24, ["all"])
    labels = ["red", "green", "NA"] * 8
    split_names = ["train"] * 18 + ["test"] * 6
    rows = zip(sorted(Path("images/all").iterdir()), labels, split_names, strict=True)
    write_label_file("list.csv", "path,label,set", rows)


def test_state_version_2_resumes_on_a_label_file_as_it_first_read_it(densenet):
    save_label_file()
    copy_stored_state("state-v2-label-file.safetensors")
    run = train("list.csv", "run", resume=True)
    assert run.model.preprocessing.labels == ("NA", "green", "red")
    assert run.data_summary.image_counts == {"train": 15, "val": 9}
    losses = [row["train_loss"] for row in run.history]
    assert losses == pytest.approx([1.164957, 1.124813, 1.016015], abs=1e-4)

    # The current reader finds 12 labeled training rows and 4 test rows. The run trained on both.
    for split_flag, expected_count in [("", 2), ("--split val", 4)]:
        report = densenet.json(f"eval run list.csv {split_flag}")
        assert (report["training_role"], report["count"]) == ("hold-out", expected_count)


def test_state_version_3():
    save_imbalanced_dataset()
    run, batches = resume_stored_run("state-v3.safetensors")
    assert len(batches) == 7
    assert batches[0] == [36, 2, 12, 23, 14, 33, 22, 17]
    assert run.selection_metric == "val_balanced_accuracy"
    losses = [row["train_loss"] for row in run.history]
    assert losses == pytest.approx([0.668318, 0.474721, 0.409813], abs=1e-3)


def test_a_state_of_a_later_version_is_refused(densenet):
    save_imbalanced_dataset()
    with (STORED_DIRECTORY / "state-v3.safetensors").open("rb") as file:
        tensors, metadata = read_tensors(file)
    metadata["run"]["format_version"] = 99
    Path("run").mkdir()
    write_tensors("run/state.safetensors", tensors, metadata)
    assert "format_version 99" in densenet.error("train data.npz -o run --resume")

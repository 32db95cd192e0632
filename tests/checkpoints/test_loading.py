import pickle
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from tests.support import STORED_DIRECTORY, run_shell, save_model

LEGACY_CHECKPOINT = STORED_DIRECTORY / "pytorch-legacy.pth"


class FileCreator:
    """Unpickling this object in the usual way creates a file."""

    def __reduce__(self):
        return open, ("created", "w")


def test_a_small_archive_that_expands_past_the_limit_is_refused(densenet):
    with zipfile.ZipFile("model.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", bytes(100 << 20))
    assert "the limit of 20 times" in densenet.error("summary model.pt")


@pytest.mark.parametrize("file_name", ["model.safetensors", "pytorch_model.bin"])
def test_a_cached_hub_model_opens_offline(densenet, file_name):
    repository = Path("cache/models--owner--name")
    commit = "0" * 40
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    shutil.copy(LEGACY_CHECKPOINT, snapshot / file_name)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    environment = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": "cache"}
    assert run_shell("densenet summary hf:owner/name", **environment).returncode == 0
    result = run_shell("densenet summary hf:owner/other", **environment)
    assert b"cannot be downloaded" in result.stderr


def test_a_pickle_is_never_executed(densenet):
    Path("legacy.pth").write_bytes(pickle.dumps(FileCreator()))
    with zipfile.ZipFile("zipped.pth", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"state_dict": FileCreator()}))
    assert "Nothing was run" in densenet.error("summary legacy.pth")
    assert "no DenseNet" in densenet.error("summary zipped.pth")
    assert not Path("created").exists()


def test_a_missing_extra_gives_its_install_command(densenet, monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert 'pip install ".[hub]"' in densenet.error("summary hf:owner/name")


def test_a_preset_has_no_weights(densenet):
    assert "no weights" in densenet.error("convert densenet121 -o model.onnx")


def test_a_corrupt_checkpoint_gives_a_result_or_an_input_error(densenet):
    save_model("model")
    random = np.random.RandomState(0)
    for original in (Path("model").read_bytes(), LEGACY_CHECKPOINT.read_bytes()):
        for _ in range(150):
            data = bytearray(original)
            # The structure of both formats is at the start of the file.
            index = random.randint(random.choice([400, 2500]))
            data[index] = random.choice(list(b'019e"[{\0\xff'))
            Path("corrupt").write_bytes(data)
            result = densenet("convert corrupt -o out.safetensors -q")
            assert result.code in (0, 2), result.err
            assert "bug in densenet" not in result.err, result.err

import json

import ml_dtypes
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from densenet_cli.checkpoints.checkpoint import decode_floats
from densenet_cli.checkpoints.loading import read_model
from densenet_cli.checkpoints.serialization import MODEL_FORMAT_VERSION, write_model
from densenet_cli.data.preprocessing import Preprocessing
from densenet_cli.data.training_record import create_training_record
from tests.checkpoints.support import NETWORK, TENSORS

RECORD = create_training_record(np.arange(20, dtype=np.uint64), np.array([3, 17]))


def read_raw_metadata(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["densenet"])


def test_the_metadata_has_the_documented_keys(tmp_path):
    write_model(tmp_path / "model", NETWORK, Preprocessing())
    assert set(read_raw_metadata(tmp_path / "model")) == {
        *["format_version", "eps", "size", "resize", "interpolation", "mean", "std", "labels"],
        *["activation", "orientation", "bit_depth", "aliases", "thresholds", "fit"],
    }
    assert read_model(tmp_path / "model").training_record is None


def test_the_training_record_survives_conversion(densenet):
    write_model("model", NETWORK, Preprocessing(), RECORD)
    densenet.ok("convert model -o converted.safetensors")
    np.testing.assert_equal(read_model("converted.safetensors").training_record, RECORD)


def test_a_newer_format_version_is_refused(densenet):
    metadata = {"format_version": MODEL_FORMAT_VERSION + 1}
    save_file(TENSORS, "model", {"densenet": json.dumps(metadata)})
    assert "Upgrade densenet" in densenet.error("summary model")


def test_bfloat16_weights_are_widened(tmp_path):
    tensors = {key: array.astype(ml_dtypes.bfloat16) for key, array in TENSORS.items()}
    save_file(tensors, tmp_path / "model")
    bias = read_model(tmp_path / "model").network.bias
    np.testing.assert_array_equal(bias, tensors["classifier.bias"].astype(np.float32), strict=True)


def test_big_endian_floats_are_decoded():
    assert decode_floats(b"\x3f\xc0", "bfloat16", is_big_endian=True).tolist() == [1.5]
    assert decode_floats(b"\x3f\xc0\0\0", "float32", is_big_endian=True).tolist() == [1.5]

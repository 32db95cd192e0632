import json
import subprocess
import sys

import numpy as np
import pytest

from densenet_cli.data.splits import Split
from densenet_cli.data.training_record import (
    compute_image_digests,
    create_training_record,
    deserialize_training_record,
    detect_training_images,
    find_hold_out,
    serialize_training_record,
)
from densenet_cli.errors import DenseNetError
from densenet_cli.io.npy import wrap_array
from tests.support import ROOT, create_pixels

IMAGES = create_pixels(21, 4, 4, 3)
HOLD_OUT = [0, 7, 20]


def hash_images(images):
    split = Split("all", wrap_array("", "x", images), np.zeros(len(images), int), None)
    return compute_image_digests(split)


RECORD = create_training_record(hash_images(IMAGES), np.array(HOLD_OUT))


def test_the_hold_out_follows_its_images_into_another_order():
    order = np.random.RandomState(0).permutation(len(IMAGES))
    assert sorted(order[find_hold_out(RECORD, hash_images(IMAGES[order]))]) == HOLD_OUT


def test_one_changed_value_or_one_missing_image_is_other_data():
    changed_images = IMAGES.copy()
    changed_images[20, 3, 3, 2] ^= 1
    assert find_hold_out(RECORD, hash_images(changed_images)) is None
    assert find_hold_out(RECORD, hash_images(IMAGES[1:])) is None


def test_a_record_without_a_hold_out_still_recognizes_its_images():
    record = create_training_record(hash_images(IMAGES), np.empty(0, int))
    assert find_hold_out(record, hash_images(IMAGES)).tolist() == []


@pytest.mark.parametrize("image_count", [12, 300, 20_000])
def test_an_overlap_is_detected_after_images_are_added_or_removed(image_count):
    digests = np.random.RandomState(0).randint(2**63, size=2 * image_count, dtype=np.uint64)
    hold_out = np.arange(0, image_count, 5)
    record = create_training_record(digests[:image_count], hold_out)
    assert len(record.window_checksums) <= 2048
    assert detect_training_images(record, digests[: image_count + 1])
    assert detect_training_images(record, digests)
    assert detect_training_images(record, digests[: image_count * 3 // 4])
    assert not detect_training_images(record, digests[image_count:])
    assert not detect_training_images(record, digests[hold_out])


def test_the_record_does_not_identify_a_single_image():
    digests = hash_images(np.repeat(IMAGES, 3, axis=0))
    record = create_training_record(digests, np.empty(0, int))
    assert not any(detect_training_images(record, np.full(3, digest)) for digest in digests)


def test_reading_a_record_does_not_import_pillow():
    code = "import sys, densenet_cli.checkpoints.serialization; print('PIL' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT).strip() == b"False"


def test_the_serialized_record_has_one_checksum_and_one_bit_for_each_image():
    fields = json.loads(json.dumps(serialize_training_record(RECORD)))
    assert deserialize_training_record(fields) == RECORD
    assert (len(RECORD.checksum), len(RECORD.hold_out_mask)) == (64, 3)
    with pytest.raises(DenseNetError, match=r"3 bytes.*100 images"):
        deserialize_training_record(fields | {"image_count": 100})

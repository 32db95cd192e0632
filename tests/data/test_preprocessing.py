import json
from dataclasses import fields

from densenet_cli.data.preprocessing import (
    Preprocessing,
    deserialize_preprocessing,
    serialize_preprocessing,
)

SETTINGS = Preprocessing(
    size=(8, 12),
    resize=9,
    interpolation="bicubic",
    mean=(0.5,),
    std=(0.25,),
    labels=("a", "b"),
    activation="calibrated",
    orientation=None,
    bit_depth=12,
    aliases=(("x", "y"), ()),
    thresholds=(0.1, None),
    fit="stretch",
)


def test_every_setting_survives_a_round_trip_through_json():
    assert all(getattr(SETTINGS, field.name) != field.default for field in fields(SETTINGS))
    metadata = json.loads(json.dumps(serialize_preprocessing(SETTINGS)))
    assert deserialize_preprocessing(metadata) == SETTINGS


def test_absent_settings_take_their_defaults_and_other_keys_are_ignored():
    assert deserialize_preprocessing({"size": [4, 4], "eps": 1}) == Preprocessing(size=(4, 4))

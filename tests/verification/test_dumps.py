"""`densenet compare` on the dumped outputs of a network's stages."""

import numpy as np
import pytest
from PIL import Image

from densenet_cli import load_model
from tests.support import NETWORKS, NORMALIZATION_FLAGS, create_pixels, save_model

EXTRACT = f"extract m --image 0.png --image 1.png --size 32 {NORMALIZATION_FLAGS}"


def extract_stages(densenet, flags="", network="bc"):
    """Write the golden directory g, and return its stages."""
    save_model("m", NETWORKS[network])
    for index in range(2):
        Image.fromarray(create_pixels(32, 32, 3, seed=index)).save(f"{index}.png")
    densenet.ok(f"{EXTRACT} --block all -o g {flags}")
    return dict(np.load("g/stages.npz"))


@pytest.mark.parametrize("network", NETWORKS)
def test_stages_are_the_outputs_of_the_network(densenet, network):
    stages = extract_stages(densenet, network=network)
    x = np.load("g/input.npz")["input"]
    assert len(x) == 2 and list(stages)[:3] == ["stem", "block1", "transition1"]
    np.testing.assert_allclose(stages["logits"], load_model("m")(x), atol=1e-4)
    densenet.ok(f"{EXTRACT} --block 2 -o two")
    np.testing.assert_allclose(np.load("two/expected.npy"), stages["block2"], atol=1e-4)
    densenet.ok("run g/block2 --expect g/block2")
    report = densenet.json("compare g/stages.npz g")
    value_count = sum(stage.size for stage in stages.values())
    assert (report["checked_values"], report["total_values"]) == (value_count, value_count)


@pytest.mark.parametrize(
    "flags", ["--format c", "--layout nchw --format raw", "--dtype bfloat16 --format hex"]
)
def test_any_subset_of_the_stages_passes(densenet, flags):
    stages = extract_stages(densenet, flags)
    for keys in (stages, ["block2"], ["logits", "stem"]):
        np.savez("dumps.npz", **{key: stages[key] for key in keys})
        for criterion_flags in ("", "--no-isolate", "--atol 1e-3"):
            report = densenet.json(f"compare dumps.npz g {criterion_flags}")
            assert report["first_bad_stage"] is None


@pytest.mark.parametrize(
    ("key", "channel", "layer_index"),
    [("stem", 0, None), ("transition1", 1, None), ("block2", 0, -1), ("logits", 1, None)],
)
def test_first_wrong_stage_is_named(densenet, key, channel, layer_index):
    stages = extract_stages(densenet)
    stages[key][..., channel] += 0.01
    for dumps in (stages, {key: stages[key]}):
        np.savez("dumps.npz", **dumps)
        report = densenet.json("compare dumps.npz g", code=1)
        assert (report["first_bad_stage"], report["first_bad_layer"]) == (key, layer_index)
        assert f"first wrong stage is {key}" in densenet("compare dumps.npz g").out


def test_misspelled_stage_is_refused_and_a_wrong_shape_fails(densenet):
    stages = extract_stages(densenet)
    np.savez("dumps.npz", stem=stages["stem"], block_1=stages["block1"])
    assert "block_1" in densenet.error("compare dumps.npz g")
    np.savez("dumps.npz", stem=stages["stem"][:1])
    assert densenet.json("compare dumps.npz g", code=1)["first_bad_stage"] == "stem"
    assert "stem" in densenet("compare dumps.npz g").out
    assert "g/block1" in densenet.error("run g")
    assert "--layer applies to one block" in densenet.error("compare dumps.npz g --layer 0")

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.checkpoints.support import TENSORS, save_changed_tensors
from tests.support import NORMALIZATION_FLAGS, create_pixels


def test_a_monai_model_requires_an_orientation_and_stores_it(densenet):
    tensors = {key.replace("classifier", "class_layers.out"): TENSORS[key] for key in TENSORS}
    save_file(tensors, "monai")
    image = create_pixels(40, 60, 3)
    np.save("image.npy", image)
    np.save("transposed.npy", image.swapaxes(0, 1))
    densenet.ok(f"convert monai {NORMALIZATION_FLAGS} -o unspecified.safetensors")
    assert "--orientation" in densenet.error(f"predict monai image.npy {NORMALIZATION_FLAGS}")
    assert "--orientation" in densenet.error("predict unspecified.safetensors image.npy")

    densenet.ok(
        f"convert monai {NORMALIZATION_FLAGS} --orientation transposed -o model.safetensors"
    )
    densenet.ok("predict model.safetensors image.npy -o actual.npy")
    densenet.ok(
        f"predict monai transposed.npy {NORMALIZATION_FLAGS} --orientation upright -o expected.npy"
    )
    np.testing.assert_array_equal(np.load("actual.npy"), np.load("expected.npy"))


def test_torchxrayvision_thresholds_are_applied_and_untrained_outputs_omitted(densenet):
    changes = {
        # With zero weights, the logits are the bias.
        "classifier.weight": np.zeros((4, 12), np.float32),
        "classifier.bias": np.array([9, 0, 0, -3], np.float32),
        "op_threshs": np.array([np.nan, 0.8, 0.5, 0.01], np.float32),
    }
    save_changed_tensors("xray", changes)
    np.savez("data.npz", x_test=create_pixels(1, 8, 8, 3), y_test=[3])
    densenet.ok(f"convert xray {NORMALIZATION_FLAGS} -o model.safetensors")

    top = densenet.json("predict model.safetensors data.npz")["predictions"][0]["top"]
    assert [entry["class"] for entry in top] == [3, 2, 1]
    probabilities = [entry["probability"] for entry in top]
    assert probabilities == pytest.approx([0.518902, 0.5, 0.3125], abs=1e-5)
    assert densenet.json("eval model.safetensors data.npz")["top1"] == 1
    assert densenet.json("plot cam model.safetensors data.npz -o cam.png")["class"] == 3

    report = densenet.json("predict model.safetensors data.npz --activation sigmoid")
    top = report["predictions"][0]["top"]
    assert [(entry["class"], entry["probability"]) for entry in top[:2]] == [(1, 0.5), (2, 0.5)]


@pytest.mark.parametrize(
    ("thresholds", "message"),
    [([0.5, 0.5], "shape (2,), but the classifier has 4"), ([0.5, 0.5, 1.5, 0.5], "contains 1.5")],
)
def test_invalid_thresholds_are_refused(densenet, thresholds, message):
    save_changed_tensors("xray", {"op_threshs": np.array(thresholds, np.float32)})
    assert message in densenet.error("summary xray")

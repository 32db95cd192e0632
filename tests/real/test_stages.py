"""The stage dumps of ONNX Runtime, on DenseNet-121."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

from benchmarks.cases import PRETRAINED_MODELS, list_photos

pytestmark = pytest.mark.real

# The stem, 6 bottleneck layers, a transition and 12 bottleneck layers come before it.
TRANSITION_2_CONV_INDEX = 1 + 12 + 1 + 24


def save_dumps(stage_names, wrong_conv_index=None):
    """Run model.onnx, with one wrong weight in the convolution at `wrong_conv_index`."""
    model = onnx.load("model.onnx")
    model.graph.output.extend(
        helper.make_empty_tensor_value_info(name) for name in stage_names if name != "logits"
    )
    if wrong_conv_index is not None:
        convs = [node for node in model.graph.node if node.op_type == "Conv"]
        kernel_name = convs[wrong_conv_index].input[1]
        (tensor,) = (tensor for tensor in model.graph.initializer if tensor.name == kernel_name)
        kernel = numpy_helper.to_array(tensor).copy()
        kernel[5, 17, 0, 0] += 0.05
        tensor.CopyFrom(numpy_helper.from_array(kernel, kernel_name))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    outputs = session.run(stage_names, dict(np.load("g/input.npz")))
    np.savez("dumps.npz", **dict(zip(stage_names, outputs, strict=True)))


@pytest.mark.parametrize("source", PRETRAINED_MODELS)
def test_dumps_pass_and_a_wrong_weight_is_located(densenet, source):
    photos = list_photos()
    densenet.ok(f"convert {source} -o model.onnx")
    densenet.ok(f"extract {source} --block all -o g", "--image", photos[0], "--image", photos[1])
    all_names = list(np.load("g/stages.npz"))
    for stage_names in (all_names, ["block4"], ["logits"]):
        save_dumps(stage_names)
        densenet.ok("compare dumps.npz g")

    save_dumps(all_names, TRANSITION_2_CONV_INDEX)
    report = densenet.json("compare dumps.npz g", code=1)
    assert [row["stage"] for row in report["stages"] if not row["match"]] == ["transition2"]
    assert (report["first_bad_layer"], report["where"]["channels"]) == (None, [5])
    assert report["weights"][0]["index"] == [0, 0, 17, 5]

    save_dumps(all_names, TRANSITION_2_CONV_INDEX + 16)
    report = densenet.json("compare dumps.npz g", code=1)
    assert [row["stage"] for row in report["stages"] if not row["match"]] == ["block3"]
    assert (report["first_bad_layer"], report["where"]["channels"]) == (7, [256 + 32 * 7 + 5])

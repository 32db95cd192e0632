"""The shortest Python scripts that do a command's job, as source text for `python -c`."""

#: Each runs peer.onnx on `x` with `thread_count` threads, and assigns the output to `y`.
RUNTIME_SNIPPETS = {
    "OpenVINO": """import openvino
settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": thread_count}
model = openvino.Core().compile_model("peer.onnx", "CPU", settings)
y = model([x], share_inputs=True, share_outputs=True)[0]""",
    "ONNX Runtime": """import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = thread_count
y = onnxruntime.InferenceSession("peer.onnx", options).run(None, {"x": x})[0]""",
}

LOAD_ARRAY_SNIPPET = "x = np.load('input.npz')['x']"

LOAD_PHOTO_SNIPPET = """from PIL import Image
image = Image.open("photo.jpg").convert("RGB")
width, height = (256 * side // min(image.size) for side in image.size)
left, top = round((width - 224) / 2), round((height - 224) / 2)
image = image.resize((width, height), Image.BICUBIC).crop((left, top, left + 224, top + 224))
x = (np.asarray(image)[None] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
x = x.astype(np.float32)"""

ALLCLOSE_SCRIPT = """import numpy as np
assert np.allclose(np.load("output.npy"), np.load("peer_output.npy"))"""

STATISTICS_SCRIPT = """import numpy as np
x = np.load("output.npy")
x.min(), x.max(), x.mean(), x.std()
(x <= 0).mean(), np.isnan(x).sum(), np.isinf(x).sum()"""

MINIMAL_APP_SCRIPT = """import typer
from rich.console import Console
from rich.table import Table
def main(c0: int = 24, k: int = 12, layers: int = 16):
    table = Table("layer", "in", "out", "kernel", "params", "growth")
    for index in range(layers + 1):
        table.add_row(str(index), str(c0), str(k), "3x3x24x12", "2,592", "#" * index)
    Console().print(table)
typer.run(main)"""

#: Like densenet, this script postpones garbage collection and exits without cleanup.
IMPORTS_ONLY_SCRIPT = """import gc, os
gc.set_threshold(100_000)
import numpy, typer
from rich.console import Console
from rich.table import Table
def main(path: str):
    Console().print(Table(path))
    os._exit(0)
typer.run(main)"""


def build_runtime_script(runtime_name, load_snippet, thread_count):
    """Return a script that loads `x`, runs peer.onnx on it and saves peer_output.npy."""
    lines = [
        "import numpy as np",
        load_snippet,
        f"thread_count = {thread_count}",
        RUNTIME_SNIPPETS[runtime_name],
        "np.save('peer_output.npy', y)",
    ]
    return "\n".join(lines)

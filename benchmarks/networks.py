"""The sections that time inference and training steps of whole networks.

PyTorch is imported inside the functions that use it, so that it does not count towards the peak
memory of densenet's training process.
"""

import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from unittest import mock

import numpy as np

from benchmarks.cases import (
    PRETRAINED_MODELS,
    SHARED_DATA_DIRECTORY,
    list_photos,
    load_cifar_images,
)
from benchmarks.timing import (
    DENSENET,
    build_memory_row,
    build_time_row,
    check_and_measure_runners,
    check_output,
    list_peers,
    measure_runners,
    run_python,
)
from densenet_cli import load_model
from densenet_cli.backends.protocols import (
    BatchSpec,
    LossConfig,
    StepConfig,
    TrainingData,
    TrainingState,
)
from densenet_cli.backends.selection import create_backend
from densenet_cli.model.lowering import LOGITS
from densenet_cli.model.parameters import Parameters
from densenet_cli.model.presets import PRESETS, build_paper_shape
from densenet_cli.reference.optimizer import initialize_parameters

FLOAT32 = np.dtype(np.float32)
#: The network's shape and the NHWC shape of a batch, by name.
TRAINING_CASES = {
    "DenseNet-40-12": (build_paper_shape(40), (64, 32, 32, 3)),
    "DenseNet-BC-100-12": (build_paper_shape(100, bc=True), (64, 32, 32, 3)),
    "DenseNet-121": (PRESETS["densenet121"], (16, 224, 224, 3)),
}
LEARNING_RATE = 0.01
MOMENTUM = 0.9
WEIGHT_DECAY = 1e-4
BATCH_COUNT = 2


def initialize_network(shape):
    return initialize_parameters(shape, FLOAT32, np.random.RandomState(0)).network


def load_untrained_cifar_case():
    return initialize_network(build_paper_shape(40)), load_cifar_images()


def load_trained_cifar_case():
    model = load_model(SHARED_DATA_DIRECTORY / "cifar10/densenet_bc_100_12.pth.tar")
    return model.network, load_cifar_images()


def load_photo_case(source, photo_count):
    model = load_model(source)
    return model.network, model.preprocess(list_photos()[:photo_count])


#: A function that returns the network and its input, by row label.
INFERENCE_CASES = {
    "DenseNet-40-12, 64 images": load_untrained_cifar_case,
    "DenseNet-BC-100-12, 64 images": load_trained_cifar_case,
    "DenseNet-121 tv_in1k, 16 photos": partial(load_photo_case, PRETRAINED_MODELS[0], 16),
    "DenseNet-121 tv_in1k, 1 photo": partial(load_photo_case, PRETRAINED_MODELS[0], 1),
    "DenseNet-121 ra_in1k, 16 photos": partial(load_photo_case, PRETRAINED_MODELS[1], 16),
    "DenseNet-121 ra_in1k, 1 photo": partial(load_photo_case, PRETRAINED_MODELS[1], 1),
}
AVX2_CASE_NAMES = list(INFERENCE_CASES)[:3]


def measure_inference_case(case_name, thread_count, excluded_peers=()):
    from benchmarks import peers
    from benchmarks.torch_models import build_torch_network

    network, x = INFERENCE_CASES[case_name]()
    executor = create_backend(thread_count=thread_count).compile_network(network, None)
    runners = {DENSENET: lambda images: executor.compute_outputs(images, [LOGITS])[LOGITS]}
    runners |= peers.create_peer_runners(partial(build_torch_network, network), x, thread_count)
    for name in excluded_peers:
        del runners[name]
    return check_and_measure_runners(runners, x, tolerance=1e-4)


def measure_inference(settings):
    for label in filter(settings.selects_row, INFERENCE_CASES):
        yield build_time_row(label, measure_inference_case(label, settings.thread_count))


def measure_avx2_inference(settings):
    """Disable AVX-512 in a new process, because the libraries read the variables when they load.

    ONNX Runtime has no such variable, so it is left out.
    """
    simd_features = np.show_config("dicts")["SIMD Extensions"]["found"]
    avx512_features = [name for name in simd_features if "512" in name or "V4" in name]
    variables = {
        "OPENBLAS_CORETYPE": "Haswell",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "NPY_DISABLE_CPU_FEATURES": " ".join(avx512_features),
    }
    with (
        mock.patch.dict(os.environ, variables),
        ProcessPoolExecutor(1, get_context("spawn")) as pool,
    ):
        for case_name in AVX2_CASE_NAMES:
            if settings.selects_row(label := f"Held to AVX2: {case_name}"):
                future = pool.submit(
                    measure_inference_case, case_name, settings.thread_count, ["ONNX Runtime"]
                )
                yield build_time_row(label, future.result())


def generate_training_data(batch_shape):
    """Return `TrainingData` of `BATCH_COUNT` random batches, and each batch's sample indices."""
    sample_count = BATCH_COUNT * batch_shape[0]
    images = np.random.default_rng(0).standard_normal((sample_count, *batch_shape[1:]), FLOAT32)
    indices = np.arange(sample_count)
    return TrainingData(images, indices % 10, None), np.split(indices, BATCH_COUNT)


def create_densenet_step(network, data, thread_count):
    state = TrainingState(network, velocity=Parameters(network.shape, FLOAT32).network)
    backend = create_backend(thread_count=thread_count, for_training=True)
    session = backend.create_session(state, StepConfig(LossConfig(), WEIGHT_DECAY), data)

    def run_step(indices):
        session.reset_totals()
        session.run_step(BatchSpec(indices, None, (0, 0, 0), LEARNING_RATE))
        return session.read_totals().loss_sum / len(indices)

    return run_step


def create_pytorch_step(peer_name, network, data, thread_count):
    import torch

    from benchmarks.torch_models import MEMORY_FORMATS, build_torch_network

    torch.set_num_threads(thread_count)
    memory_format = MEMORY_FORMATS[peer_name.removesuffix(" compiled")]
    module = build_torch_network(network, memory_format).train()
    optimizer = torch.optim.SGD(
        module.parameters(), LEARNING_RATE, MOMENTUM, weight_decay=WEIGHT_DECAY, nesterov=True
    )
    forward = torch.compile(module) if peer_name.endswith(" compiled") else module

    def run_step(indices):
        optimizer.zero_grad()
        logits = forward(torch.from_numpy(data.images[indices]))
        loss = torch.nn.functional.cross_entropy(logits, torch.from_numpy(data.labels[indices]))
        loss.backward()
        optimizer.step()
        return loss.item()

    return run_step


def create_training_step(name, shape, data, thread_count):
    """Return a function that takes an SGD step on the samples at some indices, and gives its loss.

    `name` is `DENSENET` or a PyTorch peer's. All of them start from the same weights.
    """
    network = initialize_network(shape)
    if name == DENSENET:
        return create_densenet_step(network, data, thread_count)
    return create_pytorch_step(name, network, data, thread_count)


def check_training_steps(steps, batch):
    """Check the initial loss on `batch`, and its change in one step, which tests the gradients."""
    losses = {name: np.array([step(batch), step(batch)]) for name, step in steps.items()}
    for name in list_peers(steps):
        check_output(name, losses[name][0], losses[DENSENET][0], tolerance=1e-4)
        # A deep network amplifies rounding errors: in DenseNet-121, PyTorch's own float32 step is
        # up to 1e-2 away from its float64 step.
        check_output(name, np.diff(losses[name]), np.diff(losses[DENSENET]), tolerance=3e-2)


def measure_training(settings):
    for case_name, (shape, batch_shape) in TRAINING_CASES.items():
        if not settings.selects_row(
            label := f"Training step, {case_name}, {batch_shape[0]} images"
        ):
            continue
        names = [DENSENET, "PyTorch", "PyTorch NCHW"]
        if shape.stem == "cifar":
            names.append("PyTorch compiled")
        data, batches = generate_training_data(batch_shape)
        steps = {
            name: create_training_step(name, shape, data, settings.thread_count) for name in names
        }
        check_training_steps(steps, batches[0])
        yield build_time_row(label, measure_runners(steps, batches))
        peak_mib = {}
        for name in names:
            _, peak_mib[name] = run_python(["-m", __name__, name, case_name, settings.thread_count])
        yield build_memory_row(peak_mib, min(list_peers(names), key=peak_mib.get))


def run_training_process(name, case_name, thread_count):
    """Take three steps. `measure_training` runs this in a process whose peak memory it reads."""
    shape, batch_shape = TRAINING_CASES[case_name]
    data, batches = generate_training_data(batch_shape)
    run_step = create_training_step(name, shape, data, thread_count)
    for indices in (*batches, batches[0]):
        run_step(indices)


if __name__ == "__main__":
    run_training_process(sys.argv[1], sys.argv[2], int(sys.argv[3]))

"""A network together with its preprocessing and the backend that runs it."""

import os
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from densenet_cli.backends.protocols import NetworkExecutor
from densenet_cli.backends.selection import create_backend
from densenet_cli.checkpoints.loading import read_model
from densenet_cli.common.arrays import Array, as_real_array, is_float_dtype
from densenet_cli.common.threads import resolve_thread_count
from densenet_cli.data.loader import ImageLoader
from densenet_cli.data.preprocessing import Preprocessing, get_class_names
from densenet_cli.data.preprocessor import (
    ImageLike,
    Preprocessor,
    check_override_names,
    resolve_preprocessing,
)
from densenet_cli.data.training_record import TrainingRecord
from densenet_cli.errors import DenseNetError
from densenet_cli.io.streams import PathLike
from densenet_cli.model.lowering import EMBEDDING, LOGITS
from densenet_cli.model.network_weights import Network
from densenet_cli.reference.loss import log_sigmoid, log_softmax


class Model:
    """Maps normalized (N, H, W, C) floats to (N, classes) logits, from any number of threads."""

    def __init__(
        self,
        network: Network,
        stored_preprocessing: Preprocessing,
        threads: int | None = None,
        *,
        device: str = "cpu",
        compute_precision: str | None = None,
        **overrides: Any,
    ) -> None:
        shape = network.shape
        self.network = network
        #: The number of threads that decode images.
        self.thread_count = resolve_thread_count(threads)
        self.preprocessing = resolve_preprocessing(shape, stored_preprocessing, overrides)
        self.preprocessor = Preprocessor(self.preprocessing, shape.in_channels)
        #: Each class's aliases, or None if the classes have no names.
        self.class_names = get_class_names(self.preprocessing, shape.class_count)
        #: False for an output that was never trained, as some of torchxrayvision's are.
        self.trained_mask = np.array([self._is_trained(i) for i in range(shape.class_count)], bool)
        self.source_files: Sequence[PathLike] = ()
        #: The prefix of the network's keys in its checkpoint.
        self.key_prefix = ""
        #: Why the checkpoint's classifier could not be read, if it has one.
        self.classifier_error: DenseNetError | None = None
        self.training_record: TrainingRecord | None = None
        # `threads` stays None by default, because a backend's default depends on the job.
        self._create_backend = partial(
            create_backend, device, thread_count=threads, compute_precision=compute_precision
        )
        self.backend = self._create_backend()

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the backend and the executor, which own locks and device memory."""
        return {
            name: value for name, value in vars(self).items() if name not in ("backend", "executor")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.backend = self._create_backend()

    def _is_trained(self, output_index: int) -> bool:
        thresholds = self.preprocessing.thresholds
        return bool(self.label(output_index) and (not thresholds or thresholds[output_index]))

    @cached_property
    def executor(self) -> NetworkExecutor:
        """The compiled network. `compute_outputs` is the checked way to run it."""
        return self.backend.compile_network(self.network, self.preprocessor.normalization)

    @property
    def is_multi_label(self) -> bool:
        """Whether the model has several outputs that do not exclude each other."""
        return self.preprocessing.activation != "softmax" and self.network.shape.class_count > 1

    def __call__(self, x: ArrayLike) -> Array:
        self.check_classifier()
        return self.compute_outputs(self._check_input(x), [LOGITS])[LOGITS]

    def embed(self, x: ArrayLike) -> Array:
        """Map normalized (N, H, W, C) floats to the classifier's (N, features) input."""
        return self.compute_outputs(self._check_input(x), [EMBEDDING])[EMBEDDING]

    def preprocess(self, images: ImageLike | Iterable[ImageLike]) -> Array:
        """Resize, crop and normalize image files, PIL images or uint8 arrays into one batch."""
        return self.preprocessor.normalize_pixels(self.preprocessor.load_batch(images))

    def label(self, output: int) -> str:
        """Return the name of the class with the index `output`, or that index as text."""
        labels = self.preprocessing.labels
        # A single output may have two labels, of which the last is the positive class's.
        return labels[output - self.network.shape.class_count] if labels else str(output)

    def check_classifier(self) -> None:
        if not self.network.shape.class_count:
            raise self.classifier_error or DenseNetError(
                "the model has no classifier, so it gives no logits.",
                "It still serves `predict --embeddings`, `extract` and `train --from`.",
            )

    def _check_input(self, values: ArrayLike) -> Array:
        x = as_real_array(values, "the input", "N, H, W, C")
        if not is_float_dtype(x.dtype):
            raise DenseNetError(
                f"the input is {x.dtype}, but the network takes normalized floats.",
                "model.preprocess(images) converts pixels.",
            )
        if x.shape[3] != self.preprocessor.channel_count:
            raise DenseNetError(
                f"the input has {x.shape[3]} channels, but the network takes "
                f"{self.preprocessor.channel_count}."
            )
        return x

    def compute_outputs(self, images: Array, names: Sequence[str]) -> dict[str, Array]:
        """Run NHWC `images`, which are uint8 pixels or normalized floats.

        `names` selects the outputs, as in `NetworkExecutor.compute_outputs`.
        """
        if images.dtype == np.uint8:
            self.preprocessor.get_normalization()  # Raises if the model does not specify it.
        return self.executor.compute_outputs(images, names)

    def create_loader(self) -> ImageLoader:
        """Return a loader whose batches keep the backend busy."""
        batch_size = self.executor.choose_batch_size(self.preprocessor.image_size)
        return ImageLoader(self.preprocessor, batch_size, self.thread_count)

    @np.errstate(all="ignore")
    def rank_outputs(self, logits: Array) -> tuple[Array, Array]:
        """Return the probabilities, and each image's trained outputs in descending order."""
        activation = self.preprocessing.activation
        log_activation = log_softmax if activation == "softmax" else log_sigmoid
        probabilities = np.exp(log_activation(logits))
        sort_keys = logits  # Unlike probabilities, logits do not saturate.
        if activation == "calibrated":
            thresholds = np.array(self.preprocessing.thresholds, float)
            probabilities = _calibrate_probabilities(probabilities, thresholds)
            sort_keys = probabilities
        outputs = np.flatnonzero(self.trained_mask)
        return probabilities, outputs[np.argsort(-sort_keys[:, outputs], axis=1, kind="stable")]


def _calibrate_probabilities(probabilities: Array, thresholds: Array) -> Array:
    """Apply torchxrayvision's piecewise linear map, which takes each threshold to 0.5."""
    lower_segment = probabilities / (2 * thresholds)
    upper_segment = 1 - (1 - probabilities) / (2 - 2 * thresholds)
    return np.asarray(np.where(probabilities < thresholds, lower_segment, upper_segment))


def load_model(
    source: PathLike,
    *,
    key: str | None = None,
    threads: int | None = None,
    device: str = "cpu",
    compute_precision: str | None = None,
    **overrides: Any,
) -> Model:
    """Open a checkpoint, a training run's directory or `hf:OWNER/NAME`.

    `key` selects one of several networks in a checkpoint. `device` is "cpu", "cuda" or "cuda:N".
    `overrides` replace the model's own `size`, `resize`, `fit`, `mean`, `std`, `orientation`,
    `bit_depth`, `activation` or `labels` (a file or a list of names).
    """
    check_override_names(overrides)
    loaded = read_model(source, key)
    model = Model(
        loaded.network,
        loaded.preprocessing,
        threads,
        device=device,
        compute_precision=compute_precision,
        **overrides,
    )
    model.source_files = list(loaded.source_files)
    if isinstance(labels := overrides.get("labels"), str | os.PathLike):
        model.source_files.append(labels)
    model.key_prefix = loaded.key_prefix
    model.classifier_error = loaded.classifier_error
    model.training_record = loaded.training_record
    return model

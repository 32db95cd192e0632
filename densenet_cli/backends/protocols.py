"""The boundary between a compute backend and the rest of the package.

A backend offers three coarse operations: run a block, run a network and train a network. Only
NumPy arrays cross the boundary, so each backend chooses its own layouts, kernels and scheduling.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, Protocol

from densenet_cli.common.arrays import Array, DType
from densenet_cli.common.shapes import Size
from densenet_cli.model.block_weights import Block

if TYPE_CHECKING:  # A job on one block does not import these modules.
    from densenet_cli.model.network_weights import Network
    from densenet_cli.reference.inputs import Normalization

#: "fast" permits any algorithm within the documented error bounds. "accurate" keeps small jobs on
#: direct convolution. "exact" requires the reference's bytes.
BlockMode = Literal["fast", "accurate", "exact"]


class BlockJob(NamedTuple):
    """How to run one batch: in chunks of `chunk_size` images, `worker_count` chunks at a time.

    `compute_chunk(x, out)` reads NHWC `x` of any real type, and fills `out`, which has the result
    type. Either array may have any strides.
    """

    chunk_size: int
    worker_count: int
    compute_chunk: Callable[[Array, Array], None]


class BlockExecutor(Protocol):
    """A block with prepared weights. It may be called from several threads."""

    def plan_job(self, input_shape: tuple[int, ...], dtype: DType) -> BlockJob:
        """Plan a non-empty NHWC batch of `input_shape` whose result has the type `dtype`."""
        ...


class NetworkExecutor(Protocol):
    """A network in inference mode. It may be called from several threads."""

    def choose_batch_size(self, image_size: Size) -> int:
        """Return the number of images for each call that keeps the device busy."""
        ...

    def compute_outputs(self, images: Array, names: Sequence[str]) -> dict[str, Array]:
        """Run any number of NHWC `images`, which are uint8 pixels or normalized floats.

        `names` may contain `LOGITS` (N, classes), `EMBEDDING` (N, features) and the name of any
        `BlockOperation` (N, H, W, C). The results are new arrays.
        """
        ...


class SampleStore(Protocol):
    """Random access to training images of one shape, which need not fit in memory."""

    @property
    def shape(self) -> tuple[int, ...]:
        """(N, H, W, C)"""
        ...

    @property
    def dtype(self) -> DType:
        """uint8 for pixels, or float32 for normalized images."""
        ...

    def __getitem__(self, indices: Array, /) -> Array:
        """Return the images at the integer `indices`. A NumPy array or memory map qualifies."""
        ...


class TrainingData(NamedTuple):
    """`labels` is (N,) class indices, or (N, classes) of 1, 0 and −1, which is left out."""

    images: SampleStore
    labels: Array
    normalization: Normalization | None


class LossConfig(NamedTuple):
    """The loss of a batch of N images, with w = `class_weights`, or 1 if that is None.

    For class indices, it is Σ w[label] · cross entropy / N. With `normalize_weights`, the divisor
    is the batch's Σ w[label] instead. For multi-label rows, it is the sum of the binary cross
    entropies of the 0s and 1s, with each 1 of class c weighted by w[c], over N · classes.
    """

    class_weights: Array | None = None
    normalize_weights: bool = False


class StepConfig(NamedTuple):
    """The settings that all steps of a run share. The optimizer is `reference.optimizer`'s."""

    loss: LossConfig
    weight_decay: float
    dropout: float = 0.0


class StepTotals(NamedTuple):
    """Sums over the steps since the last reset, accumulated in float64 in step order.

    A step adds N times its loss to `loss_sum`. For multi-label rows, each correct 0 or 1 adds
    1 / classes to `correct_count`.
    """

    loss_sum: float = 0.0
    correct_count: float = 0.0

    def add_step(self, loss: float, sample_count: int, correct_count: float) -> StepTotals:
        """Return the totals after one more step, whose mean loss is `loss`."""
        return StepTotals(self.loss_sum + loss * sample_count, self.correct_count + correct_count)


class TrainingState(NamedTuple):
    """The float32 weights with their BN statistics, and the optimizer's velocity for each weight.

    The BN statistics of `velocity` are unused, and zero.
    """

    network: Network
    velocity: Network
    totals: StepTotals = StepTotals()


class BatchSpec(NamedTuple):
    """One step. All random draws are made on the host, so every backend sees the same batches.

    `augmentation` holds the draws of `reference.inputs.augment_images`, or is None.
    `dropout_key` is (seed, epoch, step); the masks that follow from it depend on the backend.
    """

    indices: Array
    augmentation: Array | None
    dropout_key: tuple[int, ...]
    learning_rate: float


class TrainingSession(Protocol):
    """The owner of a run's state. Its results depend only on the initial state and the batches."""

    def run_step(self, batch: BatchSpec) -> None:
        """Update the state from one batch. This may only enqueue the work."""
        ...

    def read_totals(self) -> StepTotals:
        """Wait for all enqueued steps, and return their totals."""
        ...

    def reset_totals(self) -> None: ...

    def export_state(self) -> TrainingState:
        """Wait for all enqueued steps, and return a copy of the state."""
        ...

    def create_executor(self) -> NetworkExecutor:
        """Return an executor for the current weights, which is valid until the next step."""
        ...


class Backend(Protocol):
    @property
    def device(self) -> str:
        """The device's name, such as "cpu" or "cuda:0"."""
        ...

    @property
    def compute_precision(self) -> str | None:
        """The precision of matrix products, or None if they follow the arrays' type."""
        ...

    def compile_block(self, block: Block, mode: BlockMode = "fast") -> BlockExecutor:
        """Prepare `block`, whose arrays must not change afterwards."""
        ...

    def compile_network(
        self, network: Network, normalization: Normalization | None, *, reproducible: bool = False
    ) -> NetworkExecutor:
        """Prepare `network`. `normalization` applies to uint8 images.

        With `reproducible`, batches of `choose_batch_size` images give outputs whose bits do not
        depend on the thread count.
        """
        ...

    def create_session(
        self, state: TrainingState, config: StepConfig, data: TrainingData
    ) -> TrainingSession:
        """Start or resume training from a copy of `state`."""
        ...

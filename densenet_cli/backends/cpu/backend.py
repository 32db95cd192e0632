"""The CPU backend. Each operation imports its modules when called, to keep start-up short."""

from typing import TYPE_CHECKING

from densenet_cli.backends.protocols import (
    BlockExecutor,
    BlockMode,
    NetworkExecutor,
    StepConfig,
    TrainingData,
    TrainingSession,
    TrainingState,
)
from densenet_cli.common.threads import resolve_thread_count
from densenet_cli.model.block_weights import Block

if TYPE_CHECKING:
    from densenet_cli.model.network_weights import Network
    from densenet_cli.reference.inputs import Normalization


class CpuBackend:
    """NumPy and BLAS on `thread_count` threads. None selects a default for each kind of job."""

    device = "cpu"
    compute_precision = None

    def __init__(self, thread_count: int | None = None) -> None:
        self._thread_count = None if thread_count is None else resolve_thread_count(thread_count)

    def compile_block(self, block: Block, mode: BlockMode = "fast") -> BlockExecutor:
        from densenet_cli.backends.cpu.block.executor import CpuBlockExecutor

        return CpuBlockExecutor(block, mode, resolve_thread_count(self._thread_count))

    def compile_network(
        self,
        network: "Network",
        normalization: "Normalization | None",
        *,
        reproducible: bool = False,
    ) -> NetworkExecutor:
        from densenet_cli.backends.cpu.inference.executor import CpuNetworkExecutor

        return CpuNetworkExecutor(network, normalization, self._thread_count, reproducible)

    def create_session(
        self, state: TrainingState, config: StepConfig, data: TrainingData
    ) -> TrainingSession:
        from densenet_cli.backends.cpu.training.session import CpuTrainingSession

        return CpuTrainingSession(state, config, data, self._thread_count)

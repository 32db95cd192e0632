"""The `Backend` protocol on one GPU."""

from densenet_cli.backends.cuda.block import CudaBlockExecutor
from densenet_cli.backends.cuda.device import Device
from densenet_cli.backends.cuda.network import CudaNetworkExecutor, upload_pixel_table
from densenet_cli.backends.cuda.session import CudaTrainingSession
from densenet_cli.backends.cuda.weights import DeviceWeights
from densenet_cli.backends.protocols import BlockMode, StepConfig, TrainingData, TrainingState
from densenet_cli.errors import DenseNetError
from densenet_cli.model.block_weights import Block
from densenet_cli.model.network_weights import Network
from densenet_cli.reference.inputs import Normalization


class CudaBackend:
    """Creates executors and sessions on `device`, at its compute precision."""

    def __init__(self, device: Device) -> None:
        self._device = device

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def compute_precision(self) -> str:
        return self._device.compute_precision

    def compile_block(self, block: Block, mode: BlockMode = "fast") -> CudaBlockExecutor:
        if mode == "exact":
            raise DenseNetError(
                f"--exact runs only on the CPU, but the device is {self.device}.",
                "Leave out --device or --exact.",
            )
        if block.requantization is not None:
            raise DenseNetError(
                f"an int8 block runs only on the CPU, but the device is {self.device}.",
                "Leave out --device.",
            )
        return CudaBlockExecutor(self._device, block)

    def compile_network(
        self, network: Network, normalization: Normalization | None, *, reproducible: bool = False
    ) -> CudaNetworkExecutor:
        """Every executor is `reproducible`: its sums depend only on the batch's shape."""
        with self._device.activate():
            weights = DeviceWeights(self._device, network.convs, network.bias, network.eps)
            pixel_table = upload_pixel_table(self._device, normalization)
        return CudaNetworkExecutor(self._device, network.shape, weights, pixel_table)

    def create_session(
        self, state: TrainingState, config: StepConfig, data: TrainingData
    ) -> CudaTrainingSession:
        return CudaTrainingSession(self._device, state, config, data)

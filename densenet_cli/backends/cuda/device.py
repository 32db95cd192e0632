"""One GPU: its capabilities, its memory and the precision of its matrix products."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import triton

from densenet_cli.common.arrays import Array, DType
from densenet_cli.errors import DenseNetError

MIN_CAPABILITY = (8, 0)
# From this capability on, a kernel's launch may overlap the end of the previous kernel.
OVERLAP_CAPABILITY = (9, 0)
# "tf32x3" splits each float32 operand into two TF32 parts and sums three tensor-core products,
# which keeps 22 bits of each operand. The setting applies only to float32 operands, so bfloat16
# has Triton's default.
DOT_PRECISIONS = {"float32": "tf32x3", "tf32": "tf32", "bfloat16": "tf32"}


@dataclass(frozen=True)
class Device:
    """A GPU, or the host if Triton's interpreter runs the kernels."""

    index: int
    compute_precision: str
    torch_device: torch.device
    multiprocessor_count: int
    capability: tuple[int, int]
    max_shared_bytes: int

    @property
    def name(self) -> str:
        return f"cuda:{self.index}"

    @property
    def is_interpreted(self) -> bool:
        return self.torch_device.type == "cpu"

    @property
    def overlaps_launches(self) -> bool:
        return self.capability >= OVERLAP_CAPABILITY

    @property
    def operand_dtype(self) -> torch.dtype:
        """The type of the operands of matrix products, and of a network's features."""
        return torch.bfloat16 if self.compute_precision == "bfloat16" else torch.float32

    @property
    def dot_precision(self) -> str:
        return DOT_PRECISIONS[self.compute_precision]

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Make this the current device, and report exhausted memory as a `DenseNetError`."""
        # The interpreter computes with NumPy, which would warn about values in masked lanes.
        scope = np.errstate(all="ignore") if self.is_interpreted else torch.cuda.device(self.index)
        try:
            with scope:
                yield
        except torch.OutOfMemoryError as error:
            raise DenseNetError(
                f"{self.name} ran out of memory.",
                "Free the GPU's memory, use a smaller batch or image size, or use --device cpu. A "
                "training run keeps its last saved state, and --resume continues from it.",
            ) from error

    def allocate_zeros(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.torch_device)

    def upload_array(self, array: Array) -> torch.Tensor:
        """Return a contiguous copy of `array` on this device."""
        return view_as_tensor(array).to(self.torch_device, copy=True)

    def allocate_staging_bytes(self, byte_count: int) -> torch.Tensor:
        """Return host memory for an asynchronous copy. torch reuses it after the copy ends."""
        return torch.empty(byte_count, dtype=torch.uint8, pin_memory=not self.is_interpreted)

    def get_free_bytes(self) -> int:
        return 1 << 30 if self.is_interpreted else torch.cuda.mem_get_info(self.index)[0]


def get_torch_dtype(dtype: DType) -> torch.dtype:
    torch_dtype: torch.dtype = getattr(torch, dtype.name)
    return torch_dtype


def view_as_tensor(array: Array) -> torch.Tensor:
    """Return `array` as a contiguous host tensor, which shares its memory if possible."""
    array = np.require(array, array.dtype.newbyteorder("="), ["C", "A", "W"])
    # Bytes serve every type, including bfloat16, which torch does not accept from NumPy.
    flat = torch.from_numpy(array.reshape(-1).view(np.uint8))
    return flat.view(get_torch_dtype(array.dtype)).view(array.shape)


def download_tensor(tensor: torch.Tensor) -> Array:
    """Return a float32 copy of `tensor` on the host."""
    return tensor.float().to("cpu", copy=True).numpy()


def open_device(index: int, compute_precision: str) -> Device:
    """Return GPU `index`, or raise `DenseNetError` if it is missing or too old."""
    if triton.knobs.runtime.interpret:
        if compute_precision == "bfloat16":
            raise DenseNetError(
                "TRITON_INTERPRET is set, and the interpreter cannot compute in bfloat16.",
                "Add --compute-precision float32.",
            )
        return Device(
            index,
            compute_precision,
            torch.device("cpu"),
            multiprocessor_count=2,
            capability=MIN_CAPABILITY,
            max_shared_bytes=0,
        )
    device_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not device_count:
        raise DenseNetError(
            f"--device cuda requires an NVIDIA GPU, but torch {torch.__version__} finds none.",
            "Check `nvidia-smi` and that torch is a CUDA build, or use --device cpu.",
        )
    if index >= device_count:
        raise DenseNetError(
            f"--device is cuda:{index}, but the last GPU is cuda:{device_count - 1}.",
            "`nvidia-smi` lists the GPUs, and CUDA_VISIBLE_DEVICES can hide some.",
        )
    properties = torch.cuda.get_device_properties(index)
    capability = (properties.major, properties.minor)
    if capability < MIN_CAPABILITY:
        raise DenseNetError(
            f"cuda:{index} ({properties.name}) has compute capability {properties.major}."
            f"{properties.minor}, but the kernels require {MIN_CAPABILITY[0]}.0 or newer.",
            "Use --device cpu.",
        )
    return Device(
        index,
        compute_precision,
        torch.device("cuda", index),
        properties.multi_processor_count,
        capability,
        properties.shared_memory_per_block_optin,
    )

"""The CUDA backend: Triton kernels, with torch for memory, streams and CUDA graphs.

Lowered operations become `layers`, the recorders in `forward` and `backward` turn those into
`launches`, and `block`, `network` and `session` replay the launches behind the protocols.
"""

from densenet_cli.backends.protocols import Backend
from densenet_cli.errors import import_optional_module


def create_cuda_backend(device_index: int, compute_precision: str) -> Backend:
    """Return the backend for GPU `device_index`, or raise `DenseNetError` with the remedy."""
    import_optional_module("torch", "gpu")
    import_optional_module("triton", "gpu")
    from densenet_cli.backends.cuda.backend import CudaBackend
    from densenet_cli.backends.cuda.device import open_device

    return CudaBackend(open_device(device_index, compute_precision))

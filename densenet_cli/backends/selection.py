"""Create the backend for a device name. A backend's package is imported only when selected."""

import re

from densenet_cli.backends.protocols import Backend
from densenet_cli.errors import DenseNetError

COMPUTE_PRECISIONS = ("float32", "tf32", "bfloat16")


def create_backend(
    device: str = "cpu",
    *,
    thread_count: int | None = None,
    compute_precision: str | None = None,
    for_training: bool = False,
) -> Backend:
    """Return the backend for `device`, which is "cpu", "cuda" or "cuda:N".

    On a GPU, `compute_precision` defaults to bfloat16 `for_training`, and otherwise to float32.
    """
    match = re.fullmatch(r"cpu|cuda(?::(\d{1,4}))?", str(device))
    if not match:
        raise DenseNetError(f"device is {device!r}, but must be cpu, cuda or cuda:N.")
    if compute_precision not in (None, *COMPUTE_PRECISIONS):
        raise DenseNetError(
            f"compute_precision is {compute_precision!r}, but must be one of "
            f"{', '.join(COMPUTE_PRECISIONS)}."
        )
    if match[0] == "cpu":
        if compute_precision is not None:
            raise DenseNetError(
                f"--compute-precision {compute_precision} applies only to a GPU, but the device "
                "is cpu.",
                "Add --device cuda, or leave out --compute-precision.",
            )
        from densenet_cli.backends.cpu.backend import CpuBackend

        return CpuBackend(thread_count)
    from densenet_cli.backends.cuda import create_cuda_backend

    default_precision = "bfloat16" if for_training else "float32"
    return create_cuda_backend(int(match[1] or 0), compute_precision or default_precision)

"""Sequences of kernel launches on fixed buffers, recorded once for a shape and run many times."""

import gc
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import triton

from densenet_cli.backends.cuda.device import Device

# The number of input shapes whose sequences, with their buffers, an executor keeps.
CACHED_SEQUENCE_COUNT = 4


class Buffer:
    """Zero-initialized device memory, allocated on first use at the largest size requested."""

    def __init__(self, device: Device, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.value_count = 1
        self._device = device
        self._tensor: torch.Tensor | None = None

    def get_tensor(self) -> torch.Tensor:
        # After growth, earlier sequences keep the smaller tensor that they were recorded with.
        if self._tensor is None or len(self._tensor) < self.value_count:
            self._tensor = self._device.allocate_zeros(self.value_count, dtype=self.dtype)
        return self._tensor


class BufferPool:
    """Buffers by key. Layers, and sequences, that request the same key share memory."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._buffers: dict[Hashable, Buffer] = {}

    def request(
        self, key: Hashable, value_count: int, dtype: torch.dtype = torch.float32
    ) -> Buffer:
        buffer = self._buffers.setdefault((key, dtype), Buffer(self.device, dtype))
        buffer.value_count = max(buffer.value_count, value_count)
        return buffer

    def get_buffer(self, key: Hashable) -> Buffer:
        """Return the float32 buffer that was requested for `key`."""
        return self._buffers[key, torch.float32]


@dataclass
class Launch:
    """One call of a Triton kernel. `arguments` includes launch options such as `num_warps`."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    def compile(self) -> Any:
        return self.kernel.warmup(grid=self.grid, **self.arguments)

    def run(self) -> None:
        self.kernel[self.grid](**self.arguments)


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """The collector could destroy another CUDA graph, which is not permitted during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class LaunchSequence:
    """Launches that run in order. From the second run on, they replay as one CUDA graph."""

    def __init__(self, device: Device, launches: list[Launch]) -> None:
        self._device = device
        self.launches = [self._bind_arguments(launch) for launch in launches]
        self._has_run = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def _bind_arguments(self, launch: Launch) -> Launch:
        arguments = {
            name: value.get_tensor() if isinstance(value, Buffer) else value
            for name, value in launch.arguments.items()
        }
        overlaps = self._device.overlaps_launches
        arguments |= {"OVERLAP_LAUNCHES": overlaps, "launch_pdl": overlaps}
        return Launch(launch.kernel, launch.grid, arguments)

    def run(self) -> None:
        """Enqueue all launches on the current stream."""
        if self._device.is_interpreted:
            self._launch_kernels()
        elif not self._has_run:
            self.compile_kernels()
            self._launch_kernels()
            self._has_run = True
        else:
            self._graph = self._graph or self._capture_graph()
            self._graph.replay()

    def compile_kernels(self) -> None:
        """Compile in parallel, then shorten each pipeline that exceeds the shared memory."""
        with ThreadPoolExecutor() as executor, triton.AsyncCompileMode(executor):
            for launch in self.launches:
                launch.compile()
        for launch in self.launches:
            while (
                launch.arguments.get("STAGES", 1) > 1
                and launch.compile().metadata.shared > self._device.max_shared_bytes
            ):
                launch.arguments["STAGES"] -= 1

    def _launch_kernels(self) -> None:
        for launch in self.launches:
            launch.run()

    def _capture_graph(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        with _pause_garbage_collection(), torch.cuda.stream(stream):
            graph.capture_begin(capture_error_mode="thread_local")
            try:
                self._launch_kernels()
            finally:
                graph.capture_end()
        return graph

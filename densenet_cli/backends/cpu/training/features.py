"""The features of a whole training batch, with their statistics and their gradient."""

import numpy as np

from densenet_cli.backends.cpu.kernels.direct import Grid
from densenet_cli.backends.cpu.runtime import tuning
from densenet_cli.backends.cpu.runtime.memory import Scratch
from densenet_cli.backends.cpu.training.batch_norm import BatchStatistics
from densenet_cli.common.arrays import Array, compute_chunk_size, split_range


def split_batch(grid: Grid) -> list[range]:
    """Return each chunk's images. The thread count has no influence, so it changes no sum."""
    max_chunk_size = tuning.TRAINING_CHUNK_PIXELS // (grid.height * grid.width)
    return split_range(grid.image_count, compute_chunk_size(grid.image_count, max_chunk_size, 2))


class Features:
    """For each chunk of images, a (channels, pixels) matrix of values and one of gradients."""

    def __init__(
        self,
        channel_count: int,
        grid: Grid,
        chunks: list[range],
        value_storage: Scratch,
        gradient_storage: Scratch,
    ) -> None:
        self.channel_count = channel_count
        self.grid = grid
        self.chunks = chunks
        self.chunk_grids = [grid._replace(image_count=len(images)) for images in chunks]
        pixel_counts = [chunk_grid.pixel_count for chunk_grid in self.chunk_grids]

        def view_chunks(storage: Scratch) -> list[Array]:
            stacked = storage.get_matrix(len(chunks) * channel_count, max(pixel_counts))
            matrices = np.split(stacked, len(chunks))
            return [matrix[:, :count] for matrix, count in zip(matrices, pixel_counts, strict=True)]

        self.values = view_chunks(value_storage)
        self.gradient = view_chunks(gradient_storage)
        self.statistics = BatchStatistics(channel_count, pixel_counts, self.values[0].dtype)

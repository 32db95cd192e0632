"""Random access to samples that need not fit in memory, through a memory-mapped temporary file."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.errors import translate_os_errors
from densenet_cli.io.streams import create_temporary_file


def cache_samples(batches: Iterable[Array], directory: Path) -> Array:
    """Concatenate `batches` in a temporary file in `directory`, and return a read-only map of it.

    The batches must agree in dtype and sample shape. The file exists as long as the result does.
    """
    empty_batch = np.empty(0)
    # The error context encloses the file, because closing it retries a failed write.
    with (
        translate_os_errors(f"the temporary image cache in {directory}"),
        create_temporary_file(directory) as file,
    ):
        for batch in batches:
            empty_batch = np.empty_like(batch[:0])
            file.write(np.ascontiguousarray(batch).data)
        file.flush()
        if not file.tell():
            return empty_batch
        values = np.memmap(file, empty_batch.dtype, mode="r")
    return np.asarray(values).reshape(-1, *empty_batch.shape[1:])

"""Load batches of images on worker threads, one batch ahead of their consumer."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import batched
from threading import Event

import numpy as np

from densenet_cli.common.arrays import Array
from densenet_cli.data.pixels import ImageSource
from densenet_cli.data.preprocessor import Preprocessor
from densenet_cli.data.splits import Split
from densenet_cli.errors import DenseNetError

# Decoding a smaller image is mostly Python code, so several workers would only contend for the GIL.
MIN_PARALLEL_IMAGE_SIDE = 65


def prefetch_batches[Item, Result](
    load_item: Callable[[Item], Result], items: Iterable[Item], batch_size: int, worker_count: int
) -> Generator[list[Result]]:
    """Yield `load_item` of each of `items`, in order and in lists of `batch_size`.

    While the caller processes one batch, `worker_count` threads load the next one and no more.
    `items` is advanced on the caller's thread, where Ctrl-C can interrupt a blocked pipe. Close
    the generator to stop the workers.
    """
    from concurrent.futures import Future, ThreadPoolExecutor  # Slow to import.

    is_closed = Event()

    def load_chunk(chunk: Sequence[Item]) -> list[Result]:
        return [load_item(item) for item in chunk if not is_closed.is_set()]

    pending_batches: deque[list[Future[list[Result]]]] = deque()

    def collect_batch() -> list[Result]:
        return [result for future in pending_batches.popleft() for result in future.result()]

    with ThreadPoolExecutor(worker_count, "densenet-loader") as pool:
        try:
            for batch in batched(items, batch_size):
                chunks = batched(batch, -(-len(batch) // worker_count))
                pending_batches.append([pool.submit(load_chunk, chunk) for chunk in chunks])
                if len(pending_batches) > 1:
                    yield collect_batch()
            if pending_batches:
                yield collect_batch()
        finally:
            is_closed.set()


class ImageLoader:
    """Applies `preprocessor` to batches of `batch_size` images.

    With a `thread_count` of 1, it starts no thread, and decoding does not overlap the consumer.
    """

    def __init__(self, preprocessor: Preprocessor, batch_size: int, thread_count: int) -> None:
        self._preprocessor = preprocessor
        self._batch_size = batch_size
        self._thread_count = thread_count

    @contextmanager
    def load_keyed_batches[Key](
        self, samples: Iterable[tuple[Key, ImageSource]]
    ) -> Iterator[Iterator[list[tuple[Key, Array | DenseNetError]]]]:
        """Provide batches of each sample's key with its pixels, or with the error in reading it."""

        def load_sample(sample: tuple[Key, ImageSource]) -> tuple[Key, Array | DenseNetError]:
            key, source = sample
            try:
                return key, self._preprocessor.load_image(source)
            except DenseNetError as error:
                return key, error

        if self._thread_count == 1:
            yield map(list, batched(map(load_sample, samples), self._batch_size))
            return
        is_parallel = min(self._preprocessor.image_size) >= MIN_PARALLEL_IMAGE_SIDE
        worker_count = self._thread_count if is_parallel else 1
        batches = prefetch_batches(load_sample, samples, self._batch_size, worker_count)
        with closing(batches):
            yield batches

    @contextmanager
    def load_batches(
        self, split: Split, failures: list[DenseNetError]
    ) -> Iterator[Iterator[Array]]:
        """Provide `split`'s images as (N, H, W, C) batches, and append read errors to `failures`.

        No batch follows a failure, but the remaining images are still read to report them all.
        """

        def stack_batches(
            batches: Iterable[list[tuple[int, Array | DenseNetError]]],
        ) -> Iterator[Array]:
            for batch in batches:
                failures.extend(result for _, result in batch if isinstance(result, DenseNetError))
                if not failures:
                    yield np.stack([image for _, image in batch if isinstance(image, np.ndarray)])

        if not isinstance(split.images, list) and self._preprocessor.is_ready(split.images):
            yield (batch for batch in split.images.iter_chunks(self._batch_size) if not failures)
            return
        with self.load_keyed_batches(enumerate(split.iterate_samples())) as batches:
            yield stack_batches(batches)

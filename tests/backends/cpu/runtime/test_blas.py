from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_limits

from densenet_cli.backends.cpu.runtime.blas import (
    get_blas_thread_counts,
    limit_blas_threads,
    map_with_serial_blas,
)


def test_last_thread_to_exit_restores_blas():
    original_counts = get_blas_thread_counts()
    other_context = limit_blas_threads()
    with ThreadPoolExecutor(1) as pool:
        with limit_blas_threads():
            pool.submit(other_context.__enter__).result()
        assert get_blas_thread_counts() == [1] * len(original_counts)
        pool.submit(other_context.__exit__, None, None, None).result()
    assert get_blas_thread_counts() == original_counts


@pytest.mark.parametrize("thread_count", [1, 3])
def test_mapped_function_sees_one_blas_thread(thread_count):
    counts = []
    with threadpool_limits(2):
        map_with_serial_blas(
            lambda _: get_blas_thread_counts(), range(9), thread_count, counts.extend
        )
    assert set(counts) == {1}

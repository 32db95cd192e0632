import numpy as np
import pytest

from densenet_cli.backends.cpu.runtime.plan import ParallelPlan, PlanCache
from densenet_cli.backends.cpu.runtime.tuning import MAX_CACHED_PLAN_BYTES


def create_plan():
    return ParallelPlan(np.dtype(np.float32))


def list_cache_misses(cache, keys, plan_bytes=0):
    """Borrow a plan for each character of `keys`, and return those that needed a new plan."""
    missed_keys = []

    def build_plan():
        missed_keys.append(key)
        plan = create_plan()
        plan.allocator.nbytes = plan_bytes
        return plan

    for key in keys:
        with cache.borrow_plan(key, build_plan):
            pass
    return "".join(missed_keys)


def test_least_recently_used_plan_is_evicted():
    assert list_cache_misses(PlanCache(thread_count=1), "abcdaeab") == "abcdeb"
    assert list_cache_misses(PlanCache(thread_count=2), "abcdaeab") == "abcde"


def test_large_plans_are_evicted_except_newest():
    assert list_cache_misses(PlanCache(thread_count=1), "aaba", MAX_CACHED_PLAN_BYTES + 1) == "aba"
    assert list_cache_misses(PlanCache(thread_count=1), "abaca", MAX_CACHED_PLAN_BYTES) == "abc"


def test_plan_is_discarded_after_exception():
    cache = PlanCache(thread_count=1)
    with pytest.raises(KeyError), cache.borrow_plan("a", create_plan):
        raise KeyError
    assert list_cache_misses(cache, "aa") == "a"

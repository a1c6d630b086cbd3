"""A limit on BLAS's threads lasts only for its call."""

import threading
from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import ThreadpoolController, threadpool_info

from locograd._runtime.common import execute
from tests.runtime.test_interrupts import assert_survives


def test_other_threads_may_limit_blas_afterwards():
    def counts_when_limited_to(count):
        with ThreadpoolController().select(user_api="blas").limit(limits=count):
            return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    with ThreadPoolExecutor(1) as ours, ThreadPoolExecutor(1) as other:
        ours.submit(execute.with_blas_threads, 1, list).result()
        assert list(other.map(counts_when_limited_to, (1, 2))) == [{1}, {2}]


def test_blas_gets_its_threads_back_from_calls_that_overlap():
    pools, has_begun, may_end = ThreadpoolController().select(user_api="blas"), threading.Event(), threading.Event()
    with pools.limit(limits=2), ThreadPoolExecutor(1) as thread:
        before = pools.info()

        def first():
            second = thread.submit(execute.with_blas_threads, 1, lambda: (has_begun.set(), may_end.wait(60)))
            assert has_begun.wait(60)
            return second

        second = execute.with_blas_threads(1, first)
        may_end.set()
        second.result()
        assert pools.info() == before


def test_blas_gets_its_threads_back_wherever_ctrl_c_lands():
    pools = ThreadpoolController().select(user_api="blas")

    def sweep():
        with pools.limit(limits=2):
            assert_survives(lambda: execute.with_blas_threads(1, list), pools.info)

    with ThreadPoolExecutor(1) as thread:  # Ctrl-C inside threadpoolctl may leave a thread as the owner of the limits
        thread.submit(sweep).result()

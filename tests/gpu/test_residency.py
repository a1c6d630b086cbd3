"""Values stay on the device between tasks and when persisted, and spill to the host when its memory is short."""

import pickle
from contextlib import contextmanager

import dask.config
import numpy as np
import pytest

import locograd as lg
from locograd._kernels.cuda import namespace_for
from tests.support import assert_same

pytestmark = pytest.mark.timeout(600)  # the last test waits for NVRTC

X = np.random.default_rng(0).standard_normal((64, 512))


def chain(x, steps=4):
    for _ in range(steps):
        x = (lg.tanh(x) - x.mean(0)).persist() if isinstance(x, lg.Tensor) else np.tanh(x) - x.mean(0)
    return x


def on_device(x):
    return [chunk.device is not None for chunk in (x._node.cached or x._node.payload).arrays.values()]


@contextmanager
def room_for(nbytes, counts):
    """More than is in use now."""
    if counts is None:
        pool = namespace_for("cuda:0").cupy.get_default_memory_pool()
        pool.free_all_blocks()
        pool.set_limit(pool.total_bytes() + nbytes)
        try:
            yield
        finally:
            pool.set_limit(0)
    else:
        from tests.gpu.stand_in.device import MEMORY

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(MEMORY, "total", MEMORY.used + nbytes)
            yield


def test_a_chain_of_persisted_tensors_never_visits_the_host(on_gpu, counts):
    x = chain(lg.tensor(X, chunks={0: 16}), 1)
    if counts is not None:
        counts.clear()
    y = chain(x)
    assert all(on_device(y))
    assert counts is None or counts["down"] == counts["up"] == counts["waits"] == 0
    assert_same(y, chain(X, 5))


def test_a_given_array_goes_up_once(on_gpu, counts):
    x = lg.tensor(X)
    assert [(x * i).sum().item() for i in range(3)] == pytest.approx([i * X.sum() for i in range(3)])
    assert counts is None or counts["bytes up"] == X.nbytes


def test_what_is_on_the_device_can_be_used_anywhere(on_gpu):
    x, expected = chain(lg.tensor(X, chunks={0: 16}), 1), chain(X, 1)
    x.compute()[...] = 0
    assert_same(pickle.loads(pickle.dumps(x)), expected)
    assert_same(x.to_dask().compute(scheduler="sync"), expected)
    assert_same((x + 1).to_dask().compute(scheduler="sync"), expected + 1)
    with dask.config.set({"locograd.device": "cpu"}):
        assert_same(x * 2, 2 * expected)
    assert all(on_device(x))


def test_the_oldest_chunks_spill_beyond_the_limit_and_come_back(on_gpu, monkeypatch):
    monkeypatch.setattr(namespace_for(lg.locales()[0].device).chunks, "limit", 5 * X.nbytes // 2)
    first, *_, last = kept = [(lg.ones(X.shape, chunks={0: 16}) * i).persist() for i in range(1, 6)]
    assert not any(on_device(first)) and all(on_device(last)) and sum(sum(on_device(x)) for x in kept) == 10
    assert_same(first + last, np.full(X.shape, 6.0))
    assert all(on_device(first))


def test_chunks_spill_when_an_allocation_fails(on_gpu, counts):
    while namespace_for("cuda:0").make_room(1 << 60):
        pass  # what earlier tests have left
    shape = (16, 1 << 13)
    with room_for(5 << 19, counts):
        kept = [(lg.ones(shape, chunks={0: 4}) * i).persist() for i in range(6)]
        assert not any(on_device(kept[0])) and all(on_device(kept[-1]))
        assert [x[0, 0].item() for x in kept] == list(range(6))
        with pytest.raises(MemoryError, match="Out of memory"):
            (lg.ones((64, 1 << 16), chunks=-1) * 2).persist()

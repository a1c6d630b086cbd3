"""A worker's arrays reach another whole, however they are split into messages."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest

from locograd._runtime.worker import migration

RANDOM = np.random.default_rng(0)
HELD = {(i, 0): RANDOM.standard_normal(shape) for i, shape in enumerate([(2,), (9, 5), (), (8, 4), (0, 3), (3,)])}
HELD[6, 0] = HELD[1, 0].T


def pulled(monkeypatch, most_messages):
    sizes = []

    async def give(client, names, start):
        if len(sizes) == most_messages:
            return None
        batch = migration.next_batch({name: HELD[name] for name in names}, start)
        sizes.append(sum(array.nbytes for array in batch.arrays.values()))
        return batch

    monkeypatch.setattr(migration, "_BATCH_BYTES", 100)
    monkeypatch.setattr(migration, "_STRETCH_BYTES", 64)
    monkeypatch.setattr(migration.adapter, "peer", lambda *_: SimpleNamespace(locograd_give=give))
    return asyncio.run(migration.pull(None, "source", "client", list(HELD))), sizes


def test_large_arrays_come_in_stretches(monkeypatch):
    arrays, sizes = pulled(monkeypatch, None)
    assert arrays.keys() == HELD.keys() and all(np.array_equal(arrays[name], HELD[name]) for name in HELD)
    assert max(sizes[:-1]) <= 100


def test_an_array_that_is_dropped_on_the_way_is_not_taken_for_whole(monkeypatch):
    with pytest.raises(OSError, match="no longer"):
        pulled(monkeypatch, 3)

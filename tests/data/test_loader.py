"""Which rows a loader gives, and what it reads to give them."""

import gc
from collections import Counter

import numpy as np
import pytest
import xarray as xr
import zarr

import locograd as lg
from locograd._io.zarr.reading import ZarrReader
from locograd._runtime.common import scratch
from tests.support import assert_same


@pytest.fixture
def numbers(tmp_path):
    """Row i holds i, in stored chunks of 10 rows."""
    lg.arange(603, chunks=10).to_zarr(tmp_path, "numbers")
    return lg.from_zarr(tmp_path, "numbers")


@pytest.fixture
def reads(monkeypatch):
    counts, read = Counter(), ZarrReader.read
    monkeypatch.setattr(ZarrReader, "read", lambda self, region: counts.update([region]) or read(self, region))
    return counts


def epoch(loader):
    return [batch[0].compute().tolist() for batch in loader]


def test_without_shuffling_rows_come_in_order_with_a_short_last_batch():
    assert epoch(lg.DataLoader(np.arange(7), batch_size=3)) == [[0, 1, 2], [3, 4, 5], [6]]
    assert epoch(lg.DataLoader(np.arange(7), batch_size=3, drop_last=True)) == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(("batch_size", "lanes"), [(64, 32), (7, 32), (50, 5), (1000, 100)])
def test_an_epoch_gives_each_row_once_and_reads_each_chunk_once(numbers, reads, batch_size, lanes):
    batches = epoch(lg.DataLoader(numbers, batch_size=batch_size, shuffle=True, lanes=lanes))
    assert sorted(row for batch in batches for row in batch) == list(range(603))
    assert {len(batch) for batch in batches[:-1]} <= {batch_size}
    assert len(reads) == 61 and set(reads.values()) == {1}


def test_a_batch_draws_from_the_whole_store_and_few_chunks_stay_open(numbers):
    gc.collect()
    for (rows,) in lg.DataLoader(numbers[:600], batch_size=60, shuffle=True, lanes=6):
        assert np.bincount(rows.compute() // 100).tolist() == [10] * 6
        caches = [cache for leased in scratch._caches.values() for cache, _ in leased["caches"].values()]
        assert sum(len(cache.open_groups) for cache in caches) <= 3 * 6  # what the next batch needs, and one more
    del rows, caches
    assert not scratch._caches


def test_the_order_is_pinned_for_good(numbers):
    loader = lg.DataLoader(numbers[:45], batch_size=9, shuffle=True, seed=5, lanes=2)
    assert [epoch(loader)[0], epoch(loader)[4]] == [
        [0, 8, 4, 1, 27, 23, 21, 22, 24],
        [11, 19, 14, 15, 40, 43, 41, 44, 42],
    ]


def test_the_order_depends_on_neither_the_cluster_nor_the_tensors_chunks(numbers, request):
    expected = epoch(lg.DataLoader(numbers, batch_size=201, shuffle=True))
    request.getfixturevalue("client")
    loader = lg.DataLoader(numbers.rechunk(77), batch_size=201, shuffle=True)
    assert epoch(loader) == expected
    assert next(iter(loader))[0].chunks == ((101, 100),)
    assert epoch(loader) != expected != epoch(lg.DataLoader(numbers, batch_size=201, shuffle=True, seed=1))


def test_inputs_may_be_expressions_in_memory_or_persisted(numbers, anywhere):
    def expressions(m, x):
        pairs = m.stack([x[:-1], x[1:]], 1)
        return x[:-1], (pairs - pairs.mean(0)).reshape(-1, 1, 2), x[::-1][1:] * 2, m.concatenate([x[:300], x[301:]])

    whole = expressions(np, np.arange(603))
    for source in (numbers, lg.tensor(np.arange(603), chunks=100), numbers.persist()):
        for batch in lg.DataLoader(*expressions(lg, source), batch_size=400, shuffle=True):
            rows, *others = lg.compute(*batch)
            for actual, expected in zip(others, whole[1:], strict=True):
                assert_same(actual, expected[rows])


def test_a_value_that_batches_share_is_computed_once(numbers, reads):
    loader = lg.DataLoader(numbers - numbers.mean(), batch_size=100)
    assert epoch(loader)[0][0] == epoch(loader)[0][0] == -301
    assert set(reads.values()) == {3}


def test_a_loader_resumes_from_its_state(numbers):
    first, second = (lg.DataLoader(numbers, batch_size=200, shuffle=True) for _ in range(2))
    epoch(first)
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    assert epoch(second) == epoch(batches)
    with pytest.raises(ValueError, match="batch_size 200"):
        lg.DataLoader(numbers, batch_size=9, shuffle=True).load_state_dict(first.state_dict())


def test_transform_draws_afresh_for_each_batch():
    loader = lg.DataLoader(np.zeros(4), batch_size=2, transform=lambda x: x + lg.random.normal(size=x.shape))
    assert len({value for batch in epoch(loader) for value in batch}) == 4


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ((np.ones((10, 3)), np.ones(9)), {}, r"\(10, 3\) and \(9,\) differ in length; slice them"),
        ((np.ones((0, 3)),), {}, "dataset is empty"),
        ((np.ones(3),), {"drop_last": True}, "drop_last leaves nothing"),
        ((np.ones(3),), {"batch_size": 0}, "batch_size must be"),
    ],
)
def test_bad_inputs_are_refused_by_name(inputs, options, message):
    with pytest.raises(lg.LocogradError, match=message):
        lg.DataLoader(*inputs, **{"batch_size": 4, **options})


def test_open_chunks_that_cannot_fit_are_refused(tmp_path):
    huge = lg.from_zarr(zarr.create_array(tmp_path, shape=(6400, 1 << 30), chunks=(100, 1 << 30), dtype="uint8"))
    for lanes, advice in [(32, "fewer lanes"), (None, "Store fewer rows a chunk")]:
        with pytest.raises(lg.MemoryBudgetError, match=advice):
            next(iter(lg.DataLoader(huge, batch_size=4, shuffle=True, lanes=lanes)))


@pytest.mark.parametrize("dropout", [0, 0.5])
def test_an_input_may_be_the_output_of_attention(dropout):
    x = lg.tensor(np.random.default_rng(0).normal(size=(7, 3, 2)))
    features = lg.nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout)
    for batch, rows in lg.DataLoader(features, np.arange(7), batch_size=4, shuffle=True):
        assert_same(batch, features.compute()[rows.compute()])


def test_a_tuple_of_inputs_is_not_taken_for_rows():
    with pytest.raises(lg.LocogradError, match="an argument of its own"):
        lg.DataLoader((np.ones(5), lg.zeros(5)), batch_size=2)


def test_labelled_inputs_in_different_orders_are_refused_but_shifted_ones_are_paired():
    a = xr.DataArray(np.arange(9.0).reshape(3, 3), {"time": [0, 1, 2], "lat": [0, 30, 60]})
    for b in (a[::-1], a[:, ::-1], a.T):
        with pytest.raises(lg.ShapeError, match="in different orders"):
            lg.DataLoader(a, b, batch_size=3)
        assert_same(next(iter(lg.DataLoader(a, b.reindex_like(a).transpose(*a.dims), batch_size=3)))[1], a.data)
    assert_same(next(iter(lg.DataLoader(a[:-1], a[1:], batch_size=3)))[1], a.data[1:])

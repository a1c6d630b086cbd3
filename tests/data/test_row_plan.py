"""Inputs whose rows are made of other rows: windows, shifted slices, reshapes and concatenations."""

import tracemalloc

import numpy as np
import pytest
import zarr

import locograd as lg
from locograd._data import row_plan as row_plans
from locograd._data.order import ShuffledOrder
from tests.support import assert_same

VALUES = np.random.default_rng(0).normal(size=(60, 2))


def windows(m, x, size, axis=0):
    return (lg if m is lg else np.lib.stride_tricks).sliding_window_view(x, size, axis)


EXPRESSIONS = {
    "pairs": lambda m, x, y: (x[:-1], x[1:]),
    "far pairs": lambda m, x, y: (x[:-25], x[25:], y[::-1][25:]),
    "stack": lambda m, x, y: (m.stack([x[i : i + 55] for i in (0, 2, 4)], 1), x[5:]),
    "windows": lambda m, x, y: (windows(m, x[:-1] * 2, 9), windows(m, x[1:], 9)),
    "windows, split": lambda m, x, y: (windows(m, x, 17)[..., :-1], windows(m, x, 17)[..., 1:]),
    "strided windows": lambda m, x, y: (windows(m, x[::2], 4)[::3], windows(m, x[::-2], 4)[::-3]),
    "windows of windows": lambda m, x, y: (windows(m, windows(m, x + y, 3).sum(-1), 2), windows(m, x, 1)[3:]),
    "windows in a row": lambda m, x, y: (windows(m, x, 2, 1),),
    "reshape": lambda m, x, y: (x[:-4].reshape(14, 4, 2), x[1:-3].reshape(14, 8)),
    "concatenate": lambda m, x, y: (m.concatenate([x, y]), m.concatenate([y[7:] + 1, x[:0], x[::-1], -x[:7]])),
    "windows over a joint": lambda m, x, y: (windows(m, m.concatenate([x[:20], y[30:] * 3]), 5)[::2],),
    "part of a concatenation": lambda m, x, y: (m.concatenate([x, y * 2, x])[65:100],),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    zarr.create_array(folder, name="x", data=VALUES, chunks=(7, 2))
    zarr.create_array(folder, name="y", data=-VALUES[::-1], chunks=(16, 1))
    return folder


def check(name, x, y, **options):
    expected = EXPRESSIONS[name](np, VALUES, -VALUES[::-1])
    seen = []
    for batch in lg.DataLoader(*EXPRESSIONS[name](lg, x, y), lg.arange(len(expected[0])), **options):
        *actual, rows = lg.compute(*batch)
        seen += rows.tolist()
        for values, whole in zip(actual, expected, strict=True):
            assert_same(values, whole[rows])
    assert sorted(seen) == list(range(len(expected[0])))


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_stored_inputs_give_numpys_rows_and_are_never_computed_whole(name, store, several_locales, monkeypatch):
    def refuse(nodes):
        assert all(node.spec.size <= 1 for node in nodes)
        return nodes

    monkeypatch.setattr(row_plans, "persist_nodes", refuse)
    for locales, shuffle in [(1 + 2 * (len(name) % 2), True), (2, False)]:
        several_locales(locales)
        check(name, lg.from_zarr(store, "x"), lg.from_zarr(store, "y"), batch_size=23, shuffle=shuffle, lanes=3)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_inputs_in_memory_give_numpys_rows(name, several_locales):
    several_locales(2)
    check(name, lg.tensor(VALUES, chunks=(11, 2)), lg.tensor(-VALUES[::-1]), batch_size=26, shuffle=True)


def test_a_gradient_reaches_an_input_through_its_windows():
    x = lg.tensor(np.ones(6), requires_grad=True)
    for (batch,) in lg.DataLoader(lg.sliding_window_view(x, 3), batch_size=3, shuffle=True):
        batch.sum().backward()
    assert x.grad.tolist() == [1, 2, 3, 3, 2, 1]


def test_ten_billion_windows_cost_the_client_no_index(tmp_path):
    array = zarr.create_array(tmp_path, shape=(10**10,), chunks=(1 << 22,), dtype="uint8", fill_value=7)
    text = lg.sliding_window_view(lg.from_zarr(array), 65)
    tracemalloc.start()
    try:
        inputs, targets = next(iter(lg.DataLoader(text[:, :-1], text[:, 1:], batch_size=64, shuffle=True, lanes=4)))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20  # an index of one chunk's rows would take 32 MiB
    assert_same(inputs + targets, np.full((64, 64), 14, "uint8"))


def test_a_long_chunk_is_well_shuffled_in_an_order_that_is_pinned_for_good():
    count = 70_001
    rows = ShuffledOrder((0, count), 1, seed=5, epoch=0).batch(0, count)
    assert np.array_equal(np.sort(rows), np.arange(count))
    for other in (np.arange(count), np.roll(rows, 1), ShuffledOrder((0, count), 1, 5, 1).batch(0, count)):
        assert abs(np.corrcoef(rows, other)[0, 1]) < 4 / count**0.5
    assert (
        ShuffledOrder((0, count), 1, 5, 0).batch(3000, 3004).tolist()
        == rows[3000:3004].tolist()
        == [47116, 12527, 54260, 25678]
    )


@pytest.mark.parametrize("make", [lg.random.normal, lambda size, chunks: lg.full(size, 2.0, chunks=chunks)])
def test_a_tensor_that_is_made_in_chunks_is_held_once_and_in_those(make):
    x = make(size=(60, 2), chunks={0: 20})
    plan = row_plans.RowPlan([x[1:]._node, (x[:-1, 0] > 0)._node])
    plan.prepare(budget=0, version=None)
    assert [node.spec.chunks for node in plan._prepared.values() if node.ndim] == [x.chunks]
    rows, values = [58, 3, 21], x.compute()
    batch = next(iter(lg.DataLoader(x[1:], x[:-1, 0] > 0, batch_size=3, indices=rows)))
    np.testing.assert_equal(lg.compute(*batch), (values[1:][rows], values[rows, 0] > 0))


def test_draws_around_a_chunked_tensor_are_held_in_chunks(monkeypatch):
    monkeypatch.setattr(row_plans, "_DRAWN_BYTES", VALUES.nbytes // 4)
    x = lg.random.normal(lg.tensor(VALUES, chunks={0: 20}))
    (plan := row_plans.RowPlan([x._node])).prepare(budget=0, version=None)
    assert {node.spec.chunks[0] for node in plan._prepared.values() if node.ndim} == {(15,) * 4, (20,) * 3}
    assert_same(lg.Tensor(plan.batch(np.array([58, 3]), (2,), [])[0]).compute(), x.compute()[[58, 3]])


@pytest.mark.large
def test_small_workers_hold_a_large_random_input():
    with lg.local_cluster(2, memory_limit="600MB") as client:
        workers, x = set(client.nthreads()), lg.random.normal(size=(16_000_000, 1), chunks={0: 500_000})
        first, is_positive = lg.compute(*next(iter(lg.DataLoader(x, x[:, 0] > 0, batch_size=1000))))
        assert np.array_equal(first[:, 0] > 0, is_positive) and set(client.nthreads()) == workers

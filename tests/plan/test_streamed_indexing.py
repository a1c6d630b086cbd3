"""Sorts, gathers and scatters that stream through shuffles. A tiny budget makes small arrays do so."""

from dataclasses import replace

import numpy as np
import pytest

import locograd as lg
from locograd._ops.indexing import gather, routing, sample_sort, sorting
from locograd._ops.indexing.sorting import stable_order
from locograd._plan import plan_for
from locograd._runtime import dispatch
from locograd._tensor.tensor import node_of
from locograd.nn import functional
from tests.support import assert_same

BUDGET = 64 * 128  # for buckets and batches of 64 elements
UNEVEN = (70, 0, 1, 90, 33, 64, 42, 100)
N = sum(UNEVEN)
AWKWARD = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, 1 + 2**-52, -1.0]
KEYS = {
    "distinct": lambda random, shape: random.normal(size=shape),
    "awkward": lambda random, shape: random.choice(AWKWARD, shape),
    "equal": lambda random, shape: np.ones(shape, "float32"),
    "skewed": lambda random, shape: random.zipf(2.5, shape),
    "falling": lambda random, shape: -np.arange(np.prod(shape)).reshape(shape),
    "beyond floats": lambda random, shape: random.integers(0, 9, shape).astype("uint64") + np.uint64(2**63),
    "bool": lambda random, shape: random.random(shape) < 0.9,
}


@pytest.fixture
def random(pretend):
    pretend(3, budget=BUDGET)
    return np.random.default_rng(0)


def streams(t):
    return any("receive_fragments" in stage.ops for stage in lg.explain(t).stages)


def order_of(array, axis, descending):
    ranks = np.unique(array, return_inverse=True)[1].reshape(array.shape)
    return np.argsort(-ranks if descending else ranks, axis, kind="stable")


def assert_sorts(array, chunks, axis, descending):
    x, order = lg.tensor(array, chunks=chunks), order_of(array, axis, descending)
    results = [function(x, axis, descending=descending) for function in (lg.sort, lg.argsort)]
    values, indices = lg.compute(*results)
    assert_same(indices, order)
    expected = np.take_along_axis(array, order, axis)
    assert_same(values, expected, 0)
    assert_same(np.signbit(values[expected == 0]), np.signbit(expected[expected == 0]))
    return results


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("keys", KEYS)
def test_a_vector_is_sorted_stably(keys, descending, random):
    _, indices = assert_sorts(KEYS[keys](random, (N,)), (UNEVEN,), 0, descending)
    assert streams(indices)


@pytest.mark.parametrize(
    ("chunks", "axis", "descending"),
    [((UNEVEN, (2, 1)), 0, False), (((1, 1), (90, 60), (2,)), 1, True), (((9, 0, 7, 4), (20, 10)), 0, True)],
    ids=["long lines", "three axes", "short lines"],
)
def test_each_line_is_sorted(chunks, axis, descending, random):
    results = assert_sorts(KEYS["awkward"](random, tuple(map(sum, chunks))), chunks, axis, descending)
    assert not lg.explain(*results).gathers


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("keys", KEYS)
def test_long_lines_of_one_chunk_are_sorted_stably(keys, descending):
    assert_sorts(KEYS[keys](np.random.default_rng(0), (2, 2100, 3)), -1, 1, descending)


@pytest.mark.parametrize("edges", [(0, 4, 8, 10), (0, 4, 8, 15), (0, 4, 5, 9), (0, 1, 9)])
def test_each_index_is_routed_to_its_chunk(edges):
    index = np.arange(-2, 17)
    expected = [sum(edge <= i for edge in edges[1:-1]) for i in index]
    assert routing._blocks_of(index, np.array(edges)).tolist() == expected


@pytest.mark.parametrize("descending", [False, True])
def test_a_sort_in_one_chunk_keeps_the_order_of_zeros(descending):
    assert_sorts(KEYS["awkward"](np.random.default_rng(0), (300, 2)), -1, 0, descending)


@pytest.mark.parametrize("keys", KEYS)
def test_the_packed_argsort_is_numpys(keys):
    array = KEYS[keys](np.random.default_rng(0), (5000,))
    for x in (array, array[::-2], array[:0]):
        order, ordered = stable_order(x)
        assert_same(order, np.argsort(x, kind="stable"))
        assert ordered.tobytes() == x[order].tobytes()


@pytest.mark.parametrize("keys", ["equal", "skewed", "falling"])
def test_buckets_are_even_whatever_the_keys(keys, pretend, monkeypatch):
    pretend(2, budget=1000 * 128)
    sizes = []
    monkeypatch.setattr(sample_sort, "stable_order", lambda x: sizes.append(len(x)) or stable_order(x))
    lg.argsort(lg.tensor(KEYS[keys](np.random.default_rng(0), (10_000,)), chunks=2500)).compute()
    assert sum(sizes) == 20_000 and max(sizes) < 1400


@pytest.mark.slow
def test_the_order_is_int64_for_the_kernel_that_reads_it(random, tune):
    tune(compiled=True)
    array = random.normal(size=N)
    assert_same(-lg.argsort(lg.tensor(array, chunks=60), descending=True) * 2, np.argsort(-array) * -2)


@pytest.mark.parametrize("budget", [BUDGET, 1 << 30], ids=["streamed", "in memory"])
def test_a_large_sort_keeps_its_chunks_and_has_two_derivatives(budget, random, pretend, monkeypatch):
    pretend(2, budget=budget)
    monkeypatch.setattr(sorting, "_LARGEST_JOINED", 0)
    array, weights = random.integers(0, 50, N + 1).astype(float), random.normal(size=N + 1)
    x, ranks = lg.tensor(array, chunks=((*UNEVEN, 1),)), np.argsort(np.argsort(array, kind="stable"))
    assert lg.sort(x).chunks == x.chunks
    first = lg.grad(lambda x: (lg.sort(x) ** 3 * weights).sum())
    assert_same(first(x), 3 * array**2 * weights[ranks])
    assert_same(lg.grad(lambda x: first(x).sum())(x), 6 * array * weights[ranks])


def test_topk_of_many_is_a_sort(random, monkeypatch):
    monkeypatch.setattr(sorting, "_LARGEST_JOINED", 100)
    array = KEYS["awkward"](random, (N,))
    _, indices = lg.topk(lg.tensor(array, chunks=(UNEVEN,)), 150)
    assert streams(indices)
    assert_same(indices, order_of(array, 0, True)[:150])


@pytest.mark.slow
def test_rows_are_sorted_by_a_key_on_a_cluster(client, monkeypatch):
    machine_of, random = dispatch.machine_of, np.random.default_rng(0)
    monkeypatch.setattr(dispatch, "machine_of", lambda locales: machine_of(locales)._replace(budget=100 * BUDGET))
    array, weights = random.integers(0, 99, (30_000, 2)).astype(float), random.normal(size=(30_000, 2))
    x, order = lg.tensor(array, chunks=(5000, 2), requires_grad=True), np.argsort(array[:, 0], kind="stable")
    monkeypatch.setattr(sorting, "_LARGEST_JOINED", 0)
    result = x[lg.argsort(x[:, 0])]
    (result * weights).sum().backward()
    assert sum("send_fragments" in stage.ops for stage in lg.explain(result).stages) == 4
    taken, gradient = lg.compute(result, x.grad)
    assert_same(taken, array[order], 0)
    assert_same(gradient[order], weights, 0)


def take_and_gradient(function, array, chunks, index):
    """Checks ``function(x)`` against ``array[index]``, and its gradient against `np.add.at`."""
    x, expected = lg.tensor(array, chunks=chunks), array[index]
    weights, gradient = np.random.default_rng(1).normal(size=expected.shape), np.zeros_like(array)
    np.add.at(gradient, index, weights)
    results = function(x), lg.grad(lambda x: (function(x) * weights).sum())(x)
    assert all(map(streams, results))
    taken, found = lg.compute(*results)
    assert taken.tobytes() == expected.tobytes()
    assert_same(found, gradient)


@pytest.mark.parametrize("targets", [(-N, N), (75, 80)], ids=["anywhere", "in one chunk"])
@pytest.mark.parametrize("columns", [(), ((2, 1),)])
def test_rows_are_gathered(targets, columns, random):
    array, index = random.choice([-0.0, 1, 2, 3], (N, *map(sum, columns))), random.integers(*targets, 500)
    take_and_gradient(lambda x: x[lg.tensor(index, chunks=60)], array, (UNEVEN, *columns), index)


def test_a_middle_axis_is_gathered_by_a_matrix(random):
    array, index = random.normal(size=(2, N, 2)), random.integers(0, N, (30, 8))
    chosen = lg.tensor(index, chunks=(7, 5))
    take_and_gradient(lambda x: lg.take(x, chosen, 1), array, (1, UNEVEN, 2), (slice(None), index))


@pytest.mark.parametrize("index", [3, [3, 1, 3]])
def test_a_few_wide_rows_are_gathered(index, random):
    take_and_gradient(lambda x: x[lg.tensor(index)], random.normal(size=(6, 400)), (1, 300), index)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16"])
def test_narrow_dtypes_are_gathered(dtype, random):
    array, index = random.integers(0, 3, N).astype(dtype), random.integers(0, N, 500).astype("uint16")
    result = lg.tensor(array, chunks=(UNEVEN,))[lg.tensor(index, chunks=60)]
    assert streams(result)
    assert_same(result, array[index], 0)


def test_a_training_step_keeps_a_large_sharded_embedding_in_place(pretend):
    pretend(8, budget=1 << 30)
    table, tokens = lg.zeros((1 << 22, 64), chunks=(1 << 19, 64)), lg.zeros((64, 128), int, chunks=(8, 128))
    job, _, _ = dispatch.prepare([node_of(functional.embedding(tokens, table).sum())], repeated=True)
    assert not job.shuffles


def test_evaluation_keeps_a_sharded_embedding_in_place_too(pretend):
    pretend(8, budget=1 << 30)
    table, tokens = lg.zeros((1 << 22, 64), chunks=(1 << 19, 64)), lg.zeros((64, 128), int, chunks=(8, 128))
    job, _, _ = dispatch.prepare([node_of(functional.embedding(tokens, table).sum())])
    on_resident_state = plan_for(job.key._replace(collectives=True))
    assert job.shuffles and not replace(job, plan=on_resident_state).shuffles


@pytest.mark.parametrize("function", [lg.sort, lambda x: x[lg.argsort(x)]], ids=["sort", "argsort"])
def test_a_sort_in_a_step_or_an_exported_graph_pairs_no_chunks(function, pretend, monkeypatch):
    pretend(2)
    monkeypatch.setattr(sorting, "_LARGEST_JOINED", 0)
    array, weights = np.random.default_rng(0).normal(size=(2, 20 * 7))
    gradient = lg.grad(lambda x: (function(x) ** 2 * weights).sum())(lg.tensor(array, chunks=7))
    job, _, _ = dispatch.prepare([node_of(gradient)], repeated=True)
    assert not job.shuffles and sum(len(work.points) for task in job.plan.tasks for work in task.works) < 20 * 10
    exported = gradient.to_dask()
    assert len(exported.dask) < 20 * 10
    assert_same(exported.compute(scheduler="sync"), 2 * array * weights[np.argsort(np.argsort(array))])


def test_a_scatter_into_one_chunk_is_not_repeated_for_each_chunk_that_reads_it(monkeypatch):
    calls, forward = [], gather.ScatterAddAlong.forward
    monkeypatch.setattr(gather.ScatterAddAlong, "forward", lambda *given: calls.append(0) or forward(*given))
    array = np.random.default_rng(0).normal(size=53)
    assert_same(lg.grad(lambda x: (lg.sort(x) ** 2).sum())(lg.tensor(array, chunks=5)), 2 * array)
    assert len(calls) == 1


@pytest.mark.parametrize("columns", [2, 3])
def test_each_line_gathers_its_own(columns, random):
    array, index = random.normal(size=(N, 3)), random.integers(0, N, (200, 3))
    chosen = lg.tensor(index, chunks=(30, 3))
    take_and_gradient(lambda x: lg.take_along_axis(x, chosen, 0), array, (UNEVEN, columns), (index, np.arange(3)))


def test_points_are_gathered(random):
    array, i, j = random.normal(size=(20, 2, 30)), random.integers(0, 20, 300), random.integers(0, 30, 300)
    chunks = ((3, 0, 9, 8), 1, 11)
    take_and_gradient(lambda x: x[lg.tensor(i, chunks=50), :, j], array, chunks, (i, slice(None), j))


def test_an_embedding_streams(random):
    array, index = random.normal(size=(N, 4)), random.integers(0, N, (40, 5))
    take_and_gradient(lambda x: functional.embedding(lg.tensor(index, chunks=(7, 5)), x), array, (UNEVEN, 4), index)


def test_a_small_table_is_joined_and_not_shuffled(random):
    array, index = random.normal(size=40), random.integers(0, 40, 500)
    x, chosen = lg.tensor(array, chunks=4), lg.tensor(index, chunks=50)
    for result, expected in [
        (x[chosen], array[index]),
        (lg.scatter_add(x, chosen, 1), array + np.bincount(index, minlength=40)),
    ]:
        assert max(stage.chunks for stage in lg.explain(result).stages) == 10
        assert_same(result, expected)


def test_additions_are_in_the_order_of_the_indices(random):
    index, values = random.integers(60, 80, 600), random.normal(size=600) * 10.0 ** random.integers(-9, 9, 600)
    expected = np.zeros(N)
    np.add.at(expected, index, values)
    result = lg.scatter_add(lg.zeros(N, chunks=(UNEVEN,)), index, lg.tensor(values, chunks=70))
    assert_same(result, expected, 0)


def test_a_long_float32_sum_is_accurate_and_read_in_batches(pretend, monkeypatch):
    pretend(2, budget=4000 * 128)
    sizes, batches = [], routing.batches
    monkeypatch.setattr(routing, "batches", lambda count, width: sizes.append(count) or batches(count, width))
    values = lg.full(100_000, 0.1, "float32", chunks=4000)
    result = lg.scatter_add(lg.zeros(8000, "float32", chunks=1000), lg.zeros(100_000, int, chunks=4000), values)
    assert_same(result[:2], np.array([10_000, 0], "float32"), 1e-7)
    assert sum(sizes) == 100_000 and max(sizes) <= 8000


def test_the_last_assignment_wins(random):
    array, index, values = random.normal(size=(N, 2)), random.integers(0, N, 500), random.normal(size=(500, 2))
    x, source = lg.tensor(array, chunks=(UNEVEN, 2)), lg.tensor(values, chunks=(60, 2), requires_grad=True)
    x[lg.tensor(index, chunks=45)] = source
    array[index] = values
    assert streams(x)
    assert_same(x, array, 0)
    x.sum().backward()
    assert_same(source.grad, np.isin(values, array).astype(float))


@pytest.mark.parametrize("bad", [N, -N - 1])
def test_an_index_out_of_range_is_refused(bad, random):
    x, index = lg.ones(N, chunks=(UNEVEN,)), lg.tensor([*range(N), bad], chunks=50)
    for result in (x[index], lg.scatter_add(x, index, 1)):
        assert streams(result)
        with pytest.raises(IndexError, match=f"index {bad} is out of bounds"):
            result.compute()


def test_rising_indices_that_crowd_one_chunk_give_no_huge_chunk():
    x = lg.zeros((1 << 12, 1 << 12), chunks=(1 << 9, -1))
    assert max(x[np.zeros(1 << 12, int)].chunks[0]) == 1 << 9
    assert max(x[lg.zeros(1 << 12, int, chunks=1 << 11)].chunks[0]) == 1 << 9


def test_the_work_of_a_gather_is_linear_in_the_chunks(pretend):
    pretend(2)

    def work(chunks):
        x, index = lg.zeros(chunks << 22, chunks=1 << 22), lg.zeros(chunks << 22, int, chunks=1 << 22)
        return sum(stage.chunks for stage in lg.explain(lg.grad(lambda x: (x[index] ** 2).sum())(x)).stages)

    assert work(60) <= 3.3 * work(20)

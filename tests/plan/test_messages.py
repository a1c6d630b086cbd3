"""Gathers and scatters with small tables: which of them are fused, and that they give what NumPy and PyTorch give."""

import numpy as np
import pytest

import locograd as lg
from locograd._backends.namespace import HOST
from locograd._graph import Place
from locograd._kernels.cpu import messages as kernels
from locograd._ops.indexing.gather import ScatterAdd, Take
from locograd._ops.indexing.messages import _MessageOp
from locograd._plan import plan_for
from locograd._plan.rewrite import messages
from tests.support import assert_same, chunked_at_random

NODES, EDGES = 9, 700

# Each takes the rows at the sources, those at the targets, and the edges' own values.
FORMULAS = {
    "copy": lambda a, b, w: a,
    "weighted": lambda a, b, w: w * a,
    "both ends": lambda a, b, w: (a + b * w - 0.25).clip(0, None),
    "scored": lambda a, b, w: (a * b).sum(-1)[..., None] * w * a,
    "mixed on the edges": lambda a, b, w: (a - b) * (a - b).sum(0) + w,
}


@pytest.fixture(autouse=True)
def small_arrays_count(monkeypatch):
    monkeypatch.setattr(messages, "_FEWEST_PASSING", 1)
    monkeypatch.setattr(_MessageOp, "always_compiled", False)
    monkeypatch.setattr(kernels, "_FEWEST_TAKEN", 1)
    monkeypatch.setattr(kernels, "_CACHED_BYTES", 0)
    plan_for.cache_clear()
    yield
    plan_for.cache_clear()


def graph_of(row, dtype="float64"):
    """Node 0 gets over 256 messages, the last node none, and those to -1 are dropped."""
    random = np.random.default_rng(0)
    sources, targets = random.integers(-NODES, NODES, EDGES), random.integers(-1, NODES - 1, EDGES)
    targets[::2] = 0
    shapes = (NODES, *row), (EDGES, *row[:-1], *[1] * bool(row)), (NODES, *row)
    return sources, targets, *(random.standard_normal(shape).astype(dtype) for shape in shapes)


def ours(formula, row, dtype="float64", seed=0):
    """The result, and its gradients in the nodes' and the edges' values."""
    random, (sources, targets, x, w, cotangent) = np.random.default_rng(seed), graph_of(row, dtype)
    sources, targets = (chunked_at_random(random, ids) for ids in (sources, targets))
    x, w = lg.tensor(x, chunks={0: 4}), lg.tensor(w, chunks={0: 300})
    result, back = lg.vjp(lambda x, w: lg.segment_sum(formula(x[sources], x[targets], w), targets, NODES), x, w)
    return result, *back(lg.tensor(cotangent))


def expected(formula, row, dtype="float64"):
    torch = pytest.importorskip("torch")
    sources, targets, *values = map(torch.tensor, graph_of(row, dtype))
    x, w, cotangent = (value.double().requires_grad_() for value in values)
    sent, kept = formula(x[sources], x[targets], w), targets >= 0
    result = torch.zeros_like(x).index_add(0, targets[kept], sent[kept])
    return [
        t.detach().numpy() for t in (result, *torch.autograd.grad(result, (x, w), cotangent, materialize_grads=True))
    ]


def ops_of(*tensors):
    return {op for stage in lg.explain(*tensors).stages for op in stage.ops}


@pytest.mark.parametrize("row", [(), (5,), (2, 3)])
@pytest.mark.parametrize("name", FORMULAS)
def test_values_and_gradients_are_those_of_pytorch(name, row, pretend):
    pretend(3)
    formula = FORMULAS["weighted" if name == "scored" and not row else name]
    for actual, right in zip(lg.compute(*ours(formula, row, seed=len(name))), expected(formula, row), strict=True):
        assert_same(actual, right, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "row", "tolerance"), [("float32", (2, 23), 1e-4), ("float64", (11,), 1e-10)])
def test_the_kernels_give_the_same(dtype, row, tolerance, pretend, monkeypatch):
    pretend(2)
    monkeypatch.setattr("locograd._plan.codegen.program._SMALLEST_ONE_OFF", 1)
    monkeypatch.setattr("locograd._plan.codegen.program._SMALLEST_KERNEL", 1)
    monkeypatch.setattr("locograd._plan.codegen.program._Compiler._pays", lambda *_: False)  # no other kernels
    formula, before = FORMULAS["both ends" if dtype == "float32" else "weighted"], kernels._compile.cache_info()
    for actual, right in zip(lg.compute(*ours(formula, row, dtype)), expected(formula, row, dtype), strict=True):
        assert_same(actual, right.astype(dtype), tolerance)
    assert kernels._compile.cache_info() != before


@pytest.mark.parametrize("compiled", [False, True])
def test_the_first_of_the_largest_messages_gets_the_gradient(compiled, pretend, monkeypatch):
    pretend(2)
    monkeypatch.setattr(_MessageOp, "always_compiled", compiled)
    sources, targets, x, _, cotangent = graph_of((21,), "float32")
    x, ids = np.round(x) - 9, lg.tensor(targets, chunks=300)  # with ties between different sources
    x[sources[targets == 1][-1], 0] = np.nan
    result, back = lg.vjp(lambda x: lg.segment_max(x[sources] * 2, ids, NODES), lg.tensor(x, chunks={0: 4}))
    (gradient,) = back(lg.tensor(cotangent))
    assert not ops_of(result, gradient) & {"take", "scatter_add", "scatter_points"}
    largest, in_x = np.full_like(x, -np.inf), np.zeros_like(x)
    for node in range(NODES - 1):
        own = sources[targets == node]
        largest[node] = 2 * x[own].max(0)
        in_x[own[x[own].argmax(0)], range(21)] += 2 * cotangent[node]
    assert_same(result, largest, 0)
    assert_same(gradient, in_x, 1e-6)


@pytest.mark.parametrize("name", ["copy", "weighted", "both ends"])
def test_no_message_is_stored(name, pretend):
    pretend(2)
    assert "scatter_messages" in (ops := ops_of(*ours(FORMULAS[name], (5,)))) and not ops & {"take", "scatter_add"}


def test_messages_that_are_stored_anyway_stay_on_their_locale(pretend):
    pretend(2)
    x, sources = lg.ones((10, 8), chunks={0: 5}).persist(), (lg.arange(1000, chunks=500) * 7 % 10).persist()
    assert lg.explain((x[sources] @ lg.ones((8, 8))).sum()).bytes_moved < 2 * x.nbytes


def test_a_table_too_large_for_a_locale_stays_in_its_chunks(pretend):
    pretend(2, budget=1 << 20)
    x, ids = lg.ones((2000, 8), chunks={0: 1000}), lg.arange(4000, chunks=2000) // 2
    assert "scatter_messages" not in ops_of(lg.segment_sum(x[ids], ids, 2000))


@pytest.mark.slow
@pytest.mark.parametrize(("axis", "shape"), [(0, (7, 21)), (1, (3, 7, 2)), (1, (1, 7, 40)), (0, (7,))])
def test_the_kernels_serve_one_chunk_of_a_table_and_add_long_rows_in_float64(axis, shape):
    random = np.random.default_rng(0)
    indices = np.where(random.random((5000, 2)) < 0.9, 4, random.integers(0, 12, (5000, 2)))
    table = tuple((3, 10) if i == axis else (0, length) for i, length in enumerate(shape))
    taken = (*table[:axis], (0, 5000), (0, 2), *table[axis + 1 :])
    x, place = random.random(shape, "float32"), Place(taken, (table, taken[axis : axis + 2]))
    values = kernels.take(Take(axis), HOST, place, x, indices)
    padded = np.pad(x, [(3, 2) if i == axis else (0, 0) for i in range(x.ndim)], constant_values=-0.0)
    assert values.tobytes() == padded.take(indices, axis).tobytes()
    totals = kernels.scatter_add(ScatterAdd(axis, (3, 7, 2)), HOST, Place(table, ()), values, indices)
    counts = np.bincount(indices.ravel())[3:10].reshape(7, *[1] * (x.ndim - 1 - axis))
    np.testing.assert_allclose(totals, x * counts, rtol=2e-6)
    np.testing.assert_array_equal(totals.take(1, axis), (x * counts).astype("float32").take(1, axis))

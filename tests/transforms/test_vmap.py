"""`vmap` and the Jacobians, against loops over the examples and against finite differences."""

import zlib

import numpy as np
import pytest
import xarray as xr

import locograd as lg
from locograd import nn
from locograd._autodiff.batching import graphs
from locograd._graph import topological
from tests.ops.table import ROWS
from tests.support import assert_same, chunked_at_random

RANDOM = np.random.default_rng(0)
X, W = RANDOM.standard_normal((5, 4, 3)), RANDOM.standard_normal((3, 3)) / 2
# In some of their inputs: shapes that depend on values, and ops that have no axis for a batch.
REFUSED = ("index by a mask", "assign by a mask", "knn", "GRU", "LSTM", "sparse product", "map_overlap")


def slopes(f, x):
    """The Jacobian of a NumPy function, by central differences."""
    columns = [(f(x + 1e-6 * unit) - f(x - 1e-6 * unit)) / 2e-6 for unit in np.eye(x.size).reshape(-1, *x.shape)]
    return np.stack(columns, -1).reshape(np.shape(f(x)) + x.shape)


@pytest.mark.large
@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_every_op_and_its_gradient_equal_a_loop_or_are_refused(row, pretend):
    pretend(2)
    random = np.random.default_rng(zlib.crc32(row.name.encode()))
    examples = [row.arrays(random) for _ in range(3)]
    count = len(examples[0])
    floats = tuple(i for i, array in enumerate(examples[0]) if array.dtype.kind == "f")

    def with_gradients(*inputs):
        result = row.function(lg, *inputs)
        if result.dtype.kind != "f" or not floats:
            return [result]
        return [result, *lg.grad(lambda *xs: lg.nansum(lg.sin(row.function(lg, *xs))), floats)(*inputs)]

    for mapped in {tuple(range(count)), (0,), (count - 1,)} if count else ():
        cases = [[each[i] if i in mapped else examples[0][i] for i in range(count)] for each in examples]
        inputs = [np.stack([case[i] for case in cases]) if i in mapped else cases[0][i] for i in range(count)]
        axes = [0 if i in mapped else None for i in range(count)]
        try:
            actual = lg.vmap(with_gradients, axes)(*(chunked_at_random(random, x) for x in inputs))
        except lg.LocogradError as error:
            assert row.name.startswith(REFUSED)
            assert "cannot batch" in str(error) or "placeholders" in str(error)
            continue
        expected = [lg.compute(*with_gradients(*map(lg.tensor, case))) for case in cases]
        for value, column in zip(lg.compute(*actual), zip(*expected, strict=True), strict=True):
            assert_same(value, np.stack(column), 1e-8)


def test_axes_may_differ_within_containers(pretend):
    pretend(2)
    x = chunked_at_random(np.random.default_rng(1), X)

    def f(tree, mode, scale):
        return {"y": getattr(lg, mode)(tree["x"] @ tree["w"]) * scale, "w": tree["w"], "one": 1.0}

    mapped = lg.vmap(f, ({"w": None, "x": 1}, None), {"y": -1, "w": None, "one": 0})
    result = mapped({"x": x, "w": W}, "tanh", scale=np.arange(4.0))
    assert_same(result["y"], np.moveaxis(np.tanh(X @ W), 1, -1) * np.arange(4.0))
    assert result["w"] is W
    assert_same(result["one"], np.ones(4))
    assert_same(
        lg.vmap(lg.vmap(lambda a, b: a[b], (0, None)), (None, 0))(x, np.array([2, 0])), X[:, [2, 0]].swapaxes(0, 1)
    )
    assert lg.vmap(lambda row: row.sum())(np.zeros((0, 3))).compute().shape == (0,)


def test_the_graph_does_not_grow_with_the_batch_and_its_chunks_stay_small(monkeypatch):
    outer = lg.vmap(lambda x: lg.outer(x, x))
    assert len({len(topological([outer(lg.ones((n, 4)))._node])) for n in (3, 3000)}) == 1
    monkeypatch.setattr(graphs, "_LARGEST_CHUNK", 256)
    assert outer(lg.ones((6, 4))).chunks[0] == (2, 2, 2)


def test_gradients_for_each_example_of_a_network(anywhere):
    def loss(w, image, label):
        features = nn.functional.max_pool2d(lg.tanh(nn.functional.conv2d(image[None], w)), 2)
        return nn.functional.cross_entropy(features.reshape(1, -1), label[None])

    random = np.random.default_rng(2)
    w, images, labels = random.normal(size=(2, 1, 2, 2)), random.normal(size=(3, 1, 5, 5)), np.array([7, 0, 3])
    expected = np.stack(
        [lg.grad(loss)(w, lg.tensor(x), lg.tensor(y)).compute() for x, y in zip(images, labels, strict=True)]
    )
    each = lg.vmap(lg.grad(loss), (None, 0, 0))
    assert_same(lg.jit(each)(w, lg.tensor(images, chunks={0: 2}), labels), expected)
    assert_same(lg.grad(lambda w: lg.vmap(loss, (None, 0, 0))(w, images, labels).sum())(w), expected.sum(0))


@pytest.mark.parametrize("length", [3, 18])
def test_a_scan_is_batched_with_its_gradient(length):
    xs = np.random.default_rng(3).normal(size=(2, length, 3))

    def f(w, xs):
        step = lg.checkpoint(lambda c, x: lg.tanh(c @ w + x))
        last, ys = lg.scan(lambda c, x: (step(c, x), c * x), lg.ones(3), xs, reverse=True)
        return last.sum() + ys[1].sum()

    def plain(w, xs):
        c, ys = np.ones(3), []
        for x in xs[::-1]:
            ys, c = [c * x, *ys], np.tanh(c @ w + x)
        return c.sum() + ys[1].sum()

    values, (in_w, in_xs) = lg.vmap(lg.value_and_grad(f, (0, 1)), (None, 0))(W, lg.tensor(xs, chunks={0: 1}))
    assert list(lg.explain(in_w).scans) == [length] * (length > 16)
    values, in_w, in_xs = lg.compute(values, in_w, in_xs)
    assert_same(values, np.array([plain(W, x) for x in xs]))
    assert_same(in_w, np.stack([slopes(lambda w, x=x: plain(w, x), W) for x in xs]), 1e-7)
    assert_same(in_xs, np.stack([slopes(lambda x: plain(W, x), x) for x in xs]), 1e-7)


def test_each_example_draws_as_an_iteration_of_a_scan_does():
    def draw(x):
        return x + lg.random.uniform(size=(2, 3))

    results = []
    for f in (
        lambda x: lg.scan(lambda c, x: (c, draw(x)), 0, x)[1],
        lg.vmap(draw),
        lg.jit(lg.vmap(draw)),
        lg.vmap(lg.jit(draw)),
    ):
        lg.random.seed(5)
        results.append(f(lg.zeros(3, chunks=2)).compute())
    assert len(np.unique(results[0])) == 18
    for result in results[1:]:
        assert_same(result, results[0])


def test_labelled_arrays_are_mapped_by_name_and_aligned():
    a = xr.DataArray(X[:, :, 0], {"site": range(5), "time": range(4)}, ("site", "time"))
    data = xr.Dataset({"a": a, "weight": a.isel(time=0, drop=True)})
    result = lg.vmap(lambda d, b: d.a * d.weight + b, "time", 1)(data, a[:, ::-1])
    xr.testing.assert_allclose(result.copy(data=result.data.compute()), a * data.weight + a)


def test_an_op_of_ones_own_is_batched_by_its_signature():
    def op(labels):
        return type("Norms", (lg.Op,), {"signature": labels, "forward": lambda _, xp, x: (x * x).sum(-1)})()

    assert_same(lg.vmap(op("ik->i"))(X), (X * X).sum(-1))
    assert_same(lg.vmap(op("...k->..."))(X[0]), (X[0] * X[0]).sum(-1))
    with pytest.raises(TypeError, match="cannot batch Norms"):
        lg.vmap(op("k->"))(X[0])


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda: lg.vmap(lg.add)(X, X[0]), r"differ in length: \[5, 4\]"),
        (lambda: lg.vmap(lg.add)(X, 1.0), "has no axis 0"),
        (lambda: lg.vmap(lg.add, (0,))(X, X), "in_axes has"),
        (lambda: lg.vmap(lg.exp, None)(X), "nothing to map"),
        (lambda: lg.vmap(lg.exp, 0, None)(X), "depends on the example"),
        (lambda: lg.vmap(lambda x: x if x.sum() > 0 else -x)(X), "placeholders"),
        (lambda: lg.jacrev(lambda x: x > 0)(X), "bool result"),
    ],
)
def test_mistakes_are_named(call, complaint):
    with pytest.raises(lg.LocogradError, match=complaint):
        call()


@pytest.mark.parametrize("jacobian", [lg.jacrev, lg.jacfwd])
def test_jacobians_of_containers(jacobian, pretend):
    pretend(2)

    def f(p, w):
        return {"y": lg.tanh(p["x"] @ w)[::-1], "total": (p["x"] ** 2).sum()}, ("note", w * 2)

    x = chunked_at_random(np.random.default_rng(4), X[0])
    blocks, (note, doubled) = jacobian(f, (0, 1), has_aux=True)({"x": x}, W)
    assert note == "note" and not doubled.requires_grad and not blocks["y"][1].requires_grad
    assert_same(blocks["y"][0]["x"], slopes(lambda x: np.tanh(x @ W)[::-1], X[0]), 1e-8)
    assert_same(blocks["y"][1], slopes(lambda w: np.tanh(X[0] @ w)[::-1], W), 1e-8)
    assert_same(blocks["total"][0]["x"], 2 * X[0])
    assert_same(blocks["total"][1], np.zeros((3, 3)))
    data = xr.Dataset({"a": ("i", X[0, 0])})
    assert_same(jacobian(lambda d: d * d)(data)["a"]["a"], np.diag(2 * X[0, 0]))


def test_hessians_agree_by_every_route():
    def f(x):
        return lg.linalg.norm(x) ** 3

    x = X[0]
    r = np.linalg.norm(x, axis=1)[:, None, None]
    expected = 3 * (r * np.eye(3) + x[:, :, None] * x[:, None] / r)
    for hessian in (lg.hessian(f), lg.jacfwd(lg.jacfwd(f)), lg.jit(lg.jacfwd(lg.grad(f)))):
        assert_same(lg.vmap(hessian)(lg.tensor(x, chunks=2)), expected)
    assert np.isnan(lg.hessian(lambda x: lg.linalg.norm(x) ** 2)(np.zeros(2)).compute().diagonal()).all()

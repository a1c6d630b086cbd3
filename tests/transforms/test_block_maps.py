"""map_blocks and map_overlap against Dask and NumPy, and their gradients against finite differences."""

import dask.array as da
import numpy as np
import pytest

import locograd as lg
from locograd.testing import check_grad
from tests.support import assert_same, random_chunks

RANDOM = np.random.default_rng(0)
X, Y, W = RANDOM.normal(size=(7, 6)), RANDOM.normal(size=6), RANDOM.normal(size=(6, 2))
CHUNKS = ((3, 2, 2), (4, 2))


@pytest.mark.parametrize(
    ("f", "options"),
    [
        (lambda x, y: (x - x.mean()) * y.sum(), {}),
        (lambda x, y: (x * y).max(keepdims=True), {"chunks": (1, 1)}),
        (lambda x, y: (x * y).sum(1) ** 2, {"drop_axis": 1}),
        (lambda x, y: np.stack([x, x * y], 1), {"new_axis": 1}),
    ],
)
def test_map_blocks_equals_dasks(f, options, request):
    if "new_axis" in options:
        request.getfixturevalue("client")

    def mapped(x, y):
        return lg.map_blocks(f, x, y, **options)

    x, y = lg.tensor(X, chunks=CHUNKS), lg.tensor(Y, chunks=CHUNKS[1:])
    expected = da.map_blocks(f, da.from_array(X, CHUNKS), da.from_array(Y, CHUNKS[1:]), dtype=float, **options)
    assert_same(mapped(x, y), expected.compute(scheduler="sync"))
    check_grad(mapped, x, y)


def test_closed_over_tensors_get_gradients_of_any_order(pretend):
    pretend(3)

    def f(x, w):
        return lg.map_blocks(lambda block, scale: lg.tanh(block @ w) * scale, x, 2.0)

    x, w = lg.tensor(X, chunks=((3, 0, 4), (6,))), lg.tensor(W, chunks=3)
    assert_same(f(x, w), np.tanh(X @ W) * 2)
    check_grad(f, x, w)
    check_grad(lg.grad(lambda x, w: (f(x, w) ** 2).sum(), 1), x, w)


def test_the_function_is_recorded_once_for_each_chunk_shape_and_draws_differ_between_blocks():
    shapes = []

    def noisy(block):
        shapes.append(block.shape)
        return block + lg.random.normal(size=block.shape)

    assert len(set(lg.map_blocks(noisy, lg.zeros(1003, chunks=10)).compute())) == 1003
    assert shapes == [(10,), (3,)]


@pytest.mark.parametrize("boundary", ["wrap", "edge", "reflect", "symmetric", 2.5])
@pytest.mark.parametrize("layouts", [1, pytest.param(3, marks=pytest.mark.large)])
def test_map_overlap_equals_the_function_on_the_padded_whole(boundary, layouts, pretend):
    pretend(3)

    def stencil(u):
        return np.roll(u, 2, 0) * np.roll(u, -1, 1) - u

    def mapped(x):
        return lg.map_overlap(stencil, x, depth={0: (2, 0), 1: 1}, boundary=boundary)

    how = {"mode": boundary} if isinstance(boundary, str) else {"constant_values": boundary}
    for _ in range(layouts):
        x = lg.tensor(X, chunks=random_chunks(RANDOM, X.shape))
        assert_same(mapped(x), stencil(np.pad(X, ((2, 0), (1, 1)), **how))[2:, 1:-1])
        check_grad(mapped, x)
    check_grad(lg.grad(lambda x: (mapped(x) ** 2).sum()), x)


def test_without_a_boundary_or_without_trimming(anywhere):
    x = lg.tensor(X, chunks=CHUNKS)
    expected = da.from_array(X, CHUNKS).map_overlap(lambda u: u - u.mean(), depth=1, boundary="none")
    assert_same(lg.map_overlap(lambda u: u - u.mean(), x, depth=1), expected.compute(scheduler="sync"))
    centred = lg.map_overlap(lambda u: u[2:] - u[:-2], x, depth=(1, 0), boundary="wrap", trim=False)
    assert_same(centred, np.roll(X, -1, 0) - np.roll(X, 1, 0))


def test_only_halos_move(pretend):
    pretend(2)
    x = lg.random.normal(size=(4000, 100), chunks={0: 500}, requires_grad=True)
    smooth = lg.map_overlap(lambda u: u * lg.roll(u, 1, 0), x, depth=(1, 0), boundary="wrap")
    smooth.sum().backward()
    assert 0 < lg.explain(smooth, x.grad).bytes_moved <= 10 * 100 * 8


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: lg.map_blocks(lambda b: b.sum(), x), "keepdims=True"),
        (lambda x: lg.map_blocks(lambda b: b.T, x), "does not fit beside"),
        (lambda x: lg.map_blocks(lambda b: b, x, chunks=(1, 1)), "gives chunks"),
        (lambda x: lg.map_overlap(lambda b: b[1:], x, depth=1), "trim=False"),
    ],
)
def test_bad_maps_are_refused_by_name(call, message):
    with pytest.raises(lg.ShapeError, match=message):
        call(lg.tensor(X, chunks=CHUNKS))


def test_a_last_chunk_may_be_shorter_than_declared():
    assert lg.map_blocks(lambda b: b * 2, lg.arange(5, chunks=2), chunks=(2,)).tolist() == [0, 2, 4, 6, 8]


def test_map_overlap_passes_on_what_is_no_array():
    x = lg.ones(6, chunks=2, dtype="float32")
    assert_same(lg.map_overlap(lambda k, b: b * k, 2.0, x, depth=1), np.full(6, 2, "float32"))


def test_map_overlap_drops_an_axis_only_untrimmed_and_without_depth():
    x, options = lg.tensor(X, chunks=CHUNKS), {"boundary": "wrap", "drop_axis": 1}
    summed = lg.map_overlap(lambda b: b[2:].sum(1), x, depth={0: 1}, trim=False, **options)
    assert_same(summed, np.roll(X.sum(1), -1))
    for how in ({"depth": {0: 1}}, {"depth": 1, "trim": False}):
        with pytest.raises(ValueError, match="drop_axis"):
            lg.map_overlap(lambda b: b.sum(1), x, **how, **options)

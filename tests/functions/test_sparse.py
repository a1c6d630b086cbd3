"""Sparse tensors agree with their dense equals."""

import numpy as np
import pytest
import scipy.sparse

import locograd as lg
from locograd._autodiff.reverse import gradients
from tests.support import assert_same, chunked_at_random

PRODUCTS = {
    "matrix on the right": (lambda a, x: a @ x, (5, 3)),
    "vector on the right": (lambda a, x: a @ x, (5,)),
    "matrix on the left": (lambda a, x: x @ a, (2, 6)),
    "vector on the left": (lambda a, x: x @ a, (6,)),
    "transposed": (lambda a, x: a.T @ x, (6, 4)),
}


def with_derivatives(result, leaves):
    results, wrt = [result], [leaf._node for leaf in leaves]
    for _ in range(2):
        total = sum(lg.sin(item).sum() for item in results[-len(wrt) :])
        results += map(lg.Tensor, gradients(total._node, lg.tensor(1.0)._node, wrt))
    return lg.compute(*results)


@pytest.mark.parametrize("name", PRODUCTS)
@pytest.mark.parametrize("layouts", [1, pytest.param(3, marks=pytest.mark.large)])
def test_products_and_two_orders_of_derivatives(name, layouts, pretend, monkeypatch):
    pretend(3)
    monkeypatch.setattr("locograd._ops.summation._BATCH", 7)
    function, shape = PRODUCTS[name]
    random = np.random.default_rng(0)
    indices = random.integers(0, [[6], [5]], (2, 40))  # more entries than places
    places = (indices[0] * 5 + indices[1])[:, None] == np.arange(30)
    for _ in range(layouts):
        values, x = (chunked_at_random(random, random.standard_normal(s), requires_grad=True) for s in (40, shape))
        sparse = lg.sparse_coo(chunked_at_random(random, indices), values, (6, 5))
        expected = with_derivatives(function((values @ places).reshape(6, 5), x), [values, x])
        for operand in (sparse, sparse.to_dense(chunks=(4, 2))):
            for actual, wanted in zip(with_derivatives(function(operand, x), [values, x]), expected, strict=True):
                assert_same(actual, wanted, 1e-9)


def test_products_follow_the_training_of_the_values(anywhere):
    matrix = scipy.sparse.random_array((30, 20), density=0.2, rng=0)
    values, x = lg.zeros(matrix.nnz, chunks=50, requires_grad=True), np.eye(20)
    sparse, optimizer = lg.sparse_coo(np.stack(matrix.coords), values, matrix.shape), lg.optim.SGD([values], lr=0.25)
    for _ in range(2):
        optimizer.zero_grad()
        ((sparse @ x - matrix @ x) ** 2).sum().backward()
        optimizer.step()
    assert_same(np.ones(30) @ sparse, 0.75 * matrix.sum(0))


def test_other_shapes_and_dtypes():
    cube = lg.sparse_coo([[1, 1, 0], [0, 0, 2], [3, 3, 1]], [1, 2, 4], (2, 3, 4), chunks=2)
    expected = np.zeros((2, 3, 4), int)
    expected[1, 0, 3], expected[0, 2, 1] = 3, 4
    assert_same(cube.to_dense(), expected)
    assert_same(cube.T.to_dense(), expected.T)
    assert repr(cube) == "SparseTensor(shape=(2, 3, 4), dtype=int64, nnz=3)"
    assert_same(lg.sparse_coo([[], []], [], (2, 3)) @ np.ones(3), np.zeros(2))
    halves = lg.sparse_coo(np.zeros((2, 3000), "uint8"), np.ones(3000, "float16"), (1, 1))
    assert_same(halves @ np.float16([1]), np.float16([3000]))


def test_a_huge_result_is_chunked_and_nothing_is_made_dense(pretend):
    pretend(2)
    sparse = lg.sparse_coo([[0, 99_999_999], [5, 7]], [1.0, 2.0], (10**8, 10**6))
    product = sparse @ lg.arange(10**6)
    assert len(product.chunks[0]) > 1
    assert_same(product[-2:], [0.0, 14.0])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: lg.sparse_coo([[0.5], [1]], [1.0], (2, 2)), "must be integers"),
        (lambda: lg.sparse_coo([[0, 1]] * 3, [1.0] * 3, (2, 2)), r"must have shape \(2, nnz\)"),
        (lambda: lg.sparse_coo(np.array([[0], [2]]), [1.0], (2, 2)), "index 2 is out of bounds for axis 1"),
        (lambda: lg.sparse_coo(lg.tensor([[-1], [0]]), [1.0], (2, 2)).to_dense().compute(), "index -1"),
        (lambda: lg.sparse_coo([[0], [1]], [1.0], (2, 3)) @ np.ones(2), "3 != 2"),
        (lambda: lg.ones((2, 2, 2)) @ lg.sparse_coo([[0], [1]], [1.0], (2, 3)), "vector or matrix"),
        (lambda: lg.exp(lg.sparse_coo([[0]], [1.0], (2,))), "to_dense"),
    ],
)
def test_bad_input_is_named(function, cause):
    with pytest.raises(lg.LocogradError, match=cause):
        function()

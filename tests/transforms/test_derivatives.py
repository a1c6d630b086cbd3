"""grad, jvp and the tape."""

import sys

import numpy as np
import pytest

import locograd as lg
from locograd._graph import topological
from tests.support import assert_same

X = np.linspace(-1, 1, 7)


def test_a_second_derivative_where_the_first_is_zero():
    assert lg.grad(lg.grad(lambda x: (lg.exp(x) - 1) ** 2))(0.0).item() == 2


def test_derivatives_nest_to_any_order():
    f = lg.sin
    for expected in (np.cos, lambda x: -np.sin(x), lambda x: -np.cos(x), np.sin):
        f = lg.grad(f)
        assert f(0.3).item() == pytest.approx(expected(0.3))


def test_an_inner_derivative_is_not_confused_with_an_outer_one():
    assert lg.grad(lambda x: x * lg.grad(lambda y: x + y)(x))(1.0).item() == 1
    assert lg.grad(lambda x: lg.grad(lambda y: x * x * y)(2.0))(3.0).item() == 6


def test_a_hessian_vector_product_over_chunks(anywhere):
    def f(x):
        return lg.logsumexp(x)

    p, direction = np.exp(X) / np.exp(X).sum(), np.arange(7.0)
    x, expected = lg.tensor(X, chunks=3), p * direction - p * (p @ direction)
    assert_same(lg.grad(lambda x: lg.grad(f)(x) @ direction)(x), expected)
    assert_same(lg.jvp(lg.grad(f), (x,), (direction,))[1], expected)


def test_argnums_nests_and_keywords():
    def f(scale, parts, *, power):
        return (scale * parts["a"] ** power).sum() + parts["b"][0]

    value, (in_parts, in_scale) = lg.value_and_grad(f, (1, 0))(2.0, {"a": X, "b": (1.0, 5.0)}, power=2)
    assert_same(value, 2 * (X**2).sum() + 1)
    assert_same(in_scale, (X**2).sum())
    assert_same(in_parts["a"], 4 * X)
    assert [part.item() for part in in_parts["b"]] == [1, 0]


def test_a_gradient_needs_a_gradient_only_if_its_inputs_do():
    w = lg.tensor(3.0, requires_grad=True)
    assert not any(t.requires_grad for t in lg.value_and_grad(lambda x: x * x)(2.0))
    with lg.no_grad():
        assert lg.grad(lambda x: x * w)(2.0).item() == 3
    (lg.grad(lambda x: x**3)(w) + lg.grad(lambda x: x * w)(2.0)).backward()
    assert w.grad.item() == 19


def test_jvp_of_several_inputs_and_outputs():
    outputs, slopes = lg.jvp(lambda x, y: (x * y, x.sum(), x > 0), (lg.tensor(X, chunks=2), 2.0), (X**2, 1.0))
    assert_same(outputs[0], 2 * X)
    assert_same(slopes[0], 2 * X**2 + X)
    assert_same(slopes[1], (X**2).sum())
    assert not slopes[2].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lg.grad(lambda x: x)(X), "one floating-point number"),
        (lambda: lg.grad(lambda x: x * 1.0)(2), "int64 argument"),
        (lambda: lg.grad(lambda x: x, 1)(2.0), "argnums is 1"),
        (lambda: lg.jvp(lg.sin, (X,), (X[1:],)), r"\(7,\).*\(6,\)"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(lg.LocogradError, match=message):
        call()


@pytest.mark.parametrize("steps", [600, pytest.param(10_000, marks=pytest.mark.large)])
def test_a_deep_graph_hits_no_recursion_limit(steps, anywhere):
    x = y = lg.tensor([1.0, 2.0], requires_grad=True)
    for _ in range(steps):
        y = y * 1.0001 + 1
    y.sum().backward()
    assert x.tree_height == 1 and y.tree_height > 2 * steps > sys.getrecursionlimit()
    assert_same(x.grad, np.full(2, 1.0001**steps), 1e-9)


def test_a_cotangent_or_tangent_in_one_chunk_takes_the_chunks_of_its_value():
    x, ones = lg.ones((8, 4), chunks=(2, 4)), lg.ones((8, 4))
    (pulled,), (_, pushed) = lg.vjp(lambda x: x.cumsum(0), x)[1](ones), lg.jvp(lambda x: x.cumsum(0), (x,), (ones,))
    for result, expected in [(pulled, range(8, 0, -1)), (pushed, range(1, 9))]:
        assert max(max(node.spec.chunks[0]) for node in topological([result._node]) if node.op.name == "cumsum") < 8
        assert_same(result[:, 0], np.array(expected, float))

"""Ops that users write, and the checks that they get."""

from dataclasses import dataclass

import numpy as np
import pytest

import locograd as lg
from locograd.testing import check_grad, check_op
from tests.support import assert_same

X = np.random.default_rng(0).normal(size=(5, 6))


def weighted_squares(factor):
    """A class that, like one from a notebook, workers cannot import."""

    @dataclass
    class WeightedSquares(lg.Op):
        scale: float
        signature = "...k, k -> ... combine=add"

        def forward(self, xp, x, w):
            return factor * self.scale * (x * x) @ w

        def backward(self, grad, out, x, w):
            grad = factor * self.scale * grad[..., None]
            return 2 * grad * x * w, grad * x * x

    return WeightedSquares


def test_an_own_op_runs_on_chunks_and_is_differentiable_twice(anywhere):
    op = weighted_squares(1)(2.0)
    x = lg.tensor(X, chunks=2)
    assert_same(op(x, X[0]), 2 * X**2 @ X[0])
    assert_same(lg.grad(lambda x: lg.grad(lambda x: op(x, X[0]).sum())(x).sum())(x), np.tile(4 * X[0], (5, 1)))
    check_op(op, X, X[0])


def test_changing_or_redefining_an_op_affects_only_later_calls(anywhere):
    op = weighted_squares(1)(1.0)
    first = op(X, X[0])
    op.scale = 2.0
    for result, times in [(first, 1), (op(X, X[0]), 2), (weighted_squares(3)(1.0)(X, X[0]), 3)]:
        assert_same(result, times * X**2 @ X[0])


def test_offsets_whole_labels_new_labels_and_dtypes():
    class Ends(lg.Op):
        positional = True

        def signature(self, x):
            return f"ik->in whole=k n=2 dtype={'float32' if x.dtype.kind == 'f' else 'int64'}"

        def forward(self, xp, place, x):
            return x[:, [0, -1]] + xp.arange(*place.output[0])[:, None]

    result = Ends()(lg.tensor(X, chunks=2))
    assert_same(result, (X[:, [0, -1]] + np.arange(5)[:, None]).astype("float32"))
    assert lg.explain(result).gathers == ("Ends",)


def op_with(signature, forward, backward=None):
    parts = {"signature": signature, "forward": lambda self, xp, *x: forward(*x)}
    return type("Mine", (lg.Op,), parts | ({"backward": lambda self, *x: backward(*x)} if backward else {}))()


@pytest.mark.parametrize("length", [3, 300])
def test_a_backward_may_use_a_numpy_array(length, anywhere):
    weights, x = np.arange(float(length)), lg.ones(length, chunks=2, requires_grad=True)
    op = op_with("i->", lambda x: x @ weights, lambda grad, out, x: grad * weights)
    lg.checkpoint(op)(x).backward()
    assert_same(x.grad, weights)
    for _ in range(2):
        x.grad = None
        weights += 1
        op(x).backward()
        assert_same(x.grad, weights)


def test_check_op_finds_a_wrong_signature_and_a_wrong_gradient():
    with pytest.raises(AssertionError, match="another result for chunks"):
        check_op(op_with("ik->ik", lambda x: x.cumsum(1)), X)
    with pytest.raises(AssertionError, match="finite differences"):
        check_op(op_with("...->...", np.sin, lambda grad, out, x: grad * out), X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: op_with("ij,j->i", np.dot)(X, X[:, 0]), lg.ShapeError, r"\(5, 6\) and \(5,\)"),
        (lambda: op_with("i->i", np.sin)(X), lg.ShapeError, "do not fit 2 dimensions"),
        (lambda: op_with("ij", np.sin)(X), ValueError, "is no signature"),
        (lambda: op_with("ij->k", np.sin)(X), ValueError, "how long k is"),
        (lambda: op_with("ij->ij", np.ravel)(X).compute(), lg.ShapeError, r"\(30,\).*in Mine, recorded at .*user_op"),
        (lambda: op_with("ij->ij", lambda x: np.negative(x, out=x))(X).compute(), ValueError, "read-only"),
        (lambda: lg.grad(lambda x: op_with("->", np.sin)(x))(1.0), RuntimeError, "Mine has no backward"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_check_grad_copes_with_large_inputs_and_random_draws():
    for size in (1e7, 1e12):
        check_grad(lambda u: (u**2).sum(), np.full(5, size))
        with pytest.raises(AssertionError, match="finite differences"):
            check_grad(lambda u: (u * u.detach()).sum(), np.full(5, size))
    check_grad(lambda u: u * lg.random.uniform(size=3), np.ones(3))


def test_a_backward_may_close_over_a_tensor_except_in_a_recorded_function():
    two, x = lg.tensor(np.full(100, 2.0), chunks=50), lg.ones(100, requires_grad=True)
    op = op_with("i->i", lambda x: 2 * x, lambda grad, out, x: grad * two)
    check_op(op, x)
    lg.checkpoint(op)(x).sum().backward()
    with pytest.raises(lg.LocogradError, match="make other tensors inputs"):
        x.grad.compute()


def test_a_result_is_never_narrowed_to_the_signatures_dtype(anywhere):
    with pytest.raises(TypeError, match="dtype=float64"):
        op_with("i->i", np.sqrt)([2, 3]).compute()
    assert_same(op_with("i->i dtype=float64", np.sqrt)([2, 3]), np.sqrt([2, 3]))
    with pytest.raises(TypeError, match="complex128"):
        op_with("i->i", np.fft.fft)([2.0, 3.0]).compute()


def test_integers_do_not_wrap_but_floats_are_rounded_and_masks_are_kept():
    small = lg.tensor([200, 100], "uint8", chunks=1)
    for op in (op_with("i->", np.sum), op_with("i-> combine=add", np.sum)):
        with pytest.raises(TypeError, match="dtype=uint64"):
            op(small).compute()
    assert_same(op_with("i->i dtype=int64", np.floor)([2.5]), [2])
    assert_same(op_with("i->i", lambda x: x / np.float64(3))(np.float32([1])), np.float32([1 / 3]))
    assert_same(op_with("i->i", np.ma.log)([-1.0, 1.0]), [np.nan, 0])


@pytest.mark.parametrize(
    "backward",
    [
        lambda grad, out, x: grad * np.cos(x.compute()),
        lambda grad, out, x: grad * np.cos(x.detach().compute()),
        lambda grad, out, x: np.cos(x.item()) * grad.item(),
    ],
)
def test_a_backward_that_computes_gives_first_derivatives_and_refuses_second_ones(backward, anywhere):
    op, w = op_with("->", np.sin, backward), lg.tensor(1.0, requires_grad=True)
    op(w).backward()
    for slope in (w.grad, lg.grad(op)(1.0), lg.grad(op)(w)):
        assert_same(slope, np.cos(1.0))
    for second in (
        lambda: lg.grad(lg.grad(op))(1.0),
        lambda: lg.jvp(lg.grad(op), (1.0,), (1.0,)),
        lambda: (lg.grad(op)(w).backward(), w.grad.compute()),
    ):
        with pytest.raises(lg.LocogradError, match=r"Mine\.backward computes its arguments"):
            second()


def test_jvp_needs_only_that_a_backward_does_not_compute_its_gradient():
    assert_same(
        lg.jvp(op_with("->", np.sin, lambda g, _, x: g * np.cos(x.compute())), (1.0,), (2.0,))[1], 2 * np.cos(1)
    )
    with pytest.raises(lg.LocogradError, match="computes its arguments"):
        lg.jvp(op_with("->", np.sin, lambda g, _, x: g.compute() * lg.cos(x)), (1.0,), (2.0,))


def test_a_backward_that_computes_only_a_mask_has_second_derivatives():
    op = op_with("->", lambda x: np.maximum(x, 0) ** 2, lambda grad, _, x: 2 * grad * x * (x > 0).compute())
    assert lg.grad(lg.grad(op))(1.0).item() == 2

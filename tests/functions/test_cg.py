"""Conjugate gradients against a direct solve in NumPy."""

import numpy as np
import pytest

import locograd as lg
from locograd.linalg import cg
from tests.ops.linalg_table import definite
from tests.ops.row import cplx, real
from tests.support import assert_same

RANDOM = np.random.default_rng(0)
A, B = definite(real(5, 5)(RANDOM)), real(5)(RANDOM)


@pytest.mark.parametrize("make", [real, cplx])
def test_the_solution_and_its_gradients(make, pretend):
    pretend(2)
    random = np.random.default_rng(1)
    matrix, right, seed = definite(make(5, 5)(random)), real(5)(random), make(5)(random)
    a, b = (lg.tensor(array, chunks=3, requires_grad=True) for array in (matrix, right))
    x = cg(lambda v: a @ v, b, tol=1e-13)
    x.backward(seed)
    solution, in_b = np.linalg.solve(matrix, right), np.linalg.solve(matrix, seed)
    for found, expected in zip(
        lg.compute(x, a.grad, b.grad), [solution, -np.outer(in_b, solution.conj()), in_b.real], strict=True
    ):
        assert_same(found, expected, 1e-10)


def shifted_total(k, b=B, **options):
    return cg(lambda v: A @ v + k * v, b, tol=1e-13, **options).sum()


def exact(k, order, b=B):
    """The derivative of `shifted_total` of that order, up to the second."""
    return [1, -1, 2][order] * (np.linalg.matrix_power(A + k * np.eye(5), -1 - order) @ b).sum()


def test_second_and_forward_derivatives():
    assert_same(lg.grad(lg.grad(shifted_total))(0.5), exact(0.5, 2), 1e-9)
    assert_same(lg.jvp(shifted_total, (0.5,), (1.0,))[1], exact(0.5, 1), 1e-9)


def test_each_example_of_a_batch_is_a_system_of_its_own():
    ks, bs = np.array([0.0, 1e3, 2.0]), np.array([B, 1e-9 * B[::-1], 0 * B])
    slopes = lg.grad(lambda ks: lg.vmap(shifted_total)(ks, bs).sum())(ks).compute()
    np.testing.assert_allclose(slopes, [exact(k, 1, b) for k, b in zip(ks, bs, strict=True)], rtol=1e-9)


@pytest.mark.large
def test_inside_other_transforms(anywhere):
    ks = np.array([0.5, 3.0])
    assert_same(lg.vmap(lg.grad(shifted_total))(ks), [exact(k, 1) for k in ks], 1e-9)
    assert_same(lg.grad(lambda ks: lg.vmap(shifted_total)(ks).sum())(ks), [exact(k, 1) for k in ks], 1e-9)
    assert_same(lg.hessian(shifted_total)(0.5), exact(0.5, 2), 1e-9)
    jitted = lg.jit(lg.grad(shifted_total))
    for k in ks:
        assert_same(jitted(lg.tensor(k)), exact(k, 1), 1e-9)

    def scanned(ks):
        return lg.scan(lambda total, k: (total + shifted_total(k, maxiter=8), None), lg.tensor(0.0), ks)[0]

    assert_same(lg.grad(scanned)(ks), [exact(k, 1) for k in ks], 1e-9)
    unused = lg.vmap(lambda k: lg.cond(k > 0, lambda: k, lambda: shifted_total(k, maxiter=1)))
    assert_same(unused(ks), ks)


def test_a_field_in_chunks_with_a_stencil_as_the_matrix():
    def screened(u):
        return 5 * u - sum(np.roll(u, shift, axis) for shift in (1, -1) for axis in (0, 1))

    load = real(6, 4)(np.random.default_rng(2)).astype("float32")
    u = cg(screened, lg.tensor(1e-30 * load, chunks=(3, 4)))  # whose squares are zero in float32
    assert u.chunks == ((3, 3), (4,))
    assert_same(screened(u.compute()) * 1e30, load, 1e-5)


def test_zeros_empties_and_nan():
    assert_same(cg(lambda v: A @ v, np.zeros(5, int)), np.zeros(5))
    assert_same(cg(lambda v: v, np.zeros((0, 2))), np.zeros((0, 2)))
    assert_same(cg(lambda v: 4 * v, 2.0), 0.5)
    assert np.isnan(cg(lambda v: A @ v, B * [1, 1, np.inf, 1, 1]).compute()).all()


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: cg(lambda v: A @ v, B, maxiter=2).compute(), "cg did not converge to tol=1e-06 in 2 iterations"),
        (lambda: cg(lambda v: 0 * v, B, maxiter=3).compute(), "positive definite"),
        (lambda: cg(A, B), "must be a function"),
        (lambda: cg(lambda v: v[1:], B), r"gives shape \(4,\)"),
        (lambda: cg(lambda v: v, B, tol=-1), "tol >= 0"),
    ],
)
def test_what_will_not_do_is_named(function, cause):
    with pytest.raises(lg.LocogradError, match=cause):
        function()

"""SciPy's optimizers take tensors from the functions that they call, and its sparse matrices multiply tensors."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import scipy.sparse.linalg

import locograd as lg
from tests.support import assert_same

RANDOM = np.random.default_rng(0)
DENSE = RANDOM.standard_normal((7, 4)) * (RANDOM.uniform(size=(7, 4)) < 0.6)
TARGET = RANDOM.standard_normal(7)
BEST = np.linalg.lstsq(DENSE, TARGET)[0]


def misfit(x):
    return ((lg.tensor(DENSE, chunks=3) @ x - TARGET) ** 2).sum()


@pytest.mark.parametrize("method", ["BFGS", "L-BFGS-B", "CG", "Newton-CG", "TNC", "SLSQP", "trust-constr"])
def test_minimize_takes_a_value_and_its_gradient(method):
    found = scipy.optimize.minimize(lg.value_and_grad(misfit), np.zeros(4), jac=True, method=method, tol=1e-9)
    assert type(found.x) is np.ndarray
    assert_same(found.x, BEST, 1e-4)


def test_minimize_takes_bounds_and_a_separate_or_jitted_gradient():
    expected = scipy.optimize.nnls(DENSE, TARGET)[0]
    options = {"x0": np.ones(4), "bounds": [(0, None)] * 4, "tol": 1e-12}
    assert_same(scipy.optimize.minimize(misfit, jac=lg.grad(misfit), **options).x, expected, 1e-5)
    assert_same(scipy.optimize.minimize(lg.jit(lg.value_and_grad(misfit)), jac=True, **options).x, expected, 1e-5)


def test_minimize_runs_the_forward_pass_once_for_a_value_and_its_gradient(client, tmp_path):
    class Noted(lg.Op):
        signature = "i->i"

        def forward(self, xp, x):
            (tmp_path / str(len(list(tmp_path.iterdir())))).touch()
            return x

        def backward(self, grad, out, x):
            return grad

    found = scipy.optimize.minimize(lg.value_and_grad(lambda x: (Noted()(x) ** 2).sum()), BEST, jac=True)
    assert len(list(tmp_path.iterdir())) == found.nfev


def test_least_squares_takes_residuals_and_their_jacobian():
    matrix = lg.tensor(DENSE, chunks=3)
    found = scipy.optimize.least_squares(lambda x: matrix @ x - TARGET, np.zeros(4), lambda _: matrix)
    assert_same(found.x, BEST, 1e-8)


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "bsr", "dia", "lil", "dok"])
def test_a_sparse_matrix_multiplies_on_either_side(layout, kind, pretend):
    pretend(2)
    sparse = getattr(scipy.sparse, f"{layout}_{kind}")(DENSE)
    left, right = np.arange(14.0).reshape(2, 7), np.arange(4.0)
    x, y = (lg.tensor(array, chunks=3, requires_grad=True) for array in (left, right))
    assert_same(x @ sparse, left @ DENSE)
    assert_same(sparse @ y, DENSE @ right)
    ((x @ sparse).sum() + (sparse @ y) @ TARGET).backward()
    assert_same(x.grad, np.ones((2, 4)) @ DENSE.T)
    assert_same(y.grad, TARGET @ DENSE)


def test_a_sparse_product_is_lazy_and_keeps_the_values_that_it_was_given(anywhere):
    sparse = scipy.sparse.csr_array(DENSE)
    product = sparse @ lg.ones((4, 2), chunks=2)
    second = lg.jvp(lg.grad(lambda x: ((sparse @ x) ** 2).sum()), (BEST,), (np.ones(4),))[1]
    sparse.data[:] = 0
    assert isinstance(product, lg.Tensor)
    assert_same(product, DENSE @ np.ones((4, 2)))
    assert_same(second, 2 * DENSE.T @ DENSE.sum(1))


def test_a_list_of_tensors_is_still_an_array_to_a_sparse_matrix():
    assert_same(scipy.sparse.csr_array(DENSE) @ ([lg.ones(2)] * 4), DENSE @ np.ones((4, 2)))


def test_nothing_else_in_scipy_drops_a_gradient():
    sparse, x = scipy.sparse.csr_array(DENSE), lg.ones(4, requires_grad=True)
    with pytest.raises(lg.ShapeError, match="4 != 3"):
        sparse @ x[:3]
    for call in (
        lambda: sparse * x,
        lambda: sparse @ list(x),
        lambda: scipy.sparse.linalg.aslinearoperator(sparse) @ x,
        lambda: scipy.optimize.least_squares(lambda v: v - x, np.zeros(4)),
    ):
        with pytest.raises(lg.LocogradError, match="gradient"):
            call()

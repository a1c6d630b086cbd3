"""Factorisations at their edges: empty, singular and tied matrices, tall ones in a tree, and large ones in blocks."""

import numpy as np
import pytest
import scipy.linalg

import locograd as lg
from locograd import linalg
from locograd._ops.linalg import qr, triangular
from tests.ops import test_table as battery
from tests.ops.linalg_table import adjoint, definite, heavy, numpy_qr, numpy_svd
from tests.ops.row import Row, cplx, real
from tests.support import assert_same, chunked_at_random


def normal(*shape, make=real):
    return make(*shape)(np.random.default_rng(0))


def parts(result):
    return result if isinstance(result, tuple) else (result,)


def test_every_function_of_numpy_is_there_and_is_dispatched_to():
    assert set(np.linalg.__all__) <= set(linalg.__all__)
    found = np.linalg.svd(lg.tensor(normal(3, 2), requires_grad=True))
    assert found._fields == ("U", "S", "Vh")
    assert all(part.requires_grad for part in found)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0), (0, 0), (0, 2, 2), (0, 4, 2), (2, 0, 0), (2, 2)], ids=str)
@pytest.mark.parametrize("dtype", ["complex64", pytest.param("float32", marks=pytest.mark.large)])
def test_shapes_and_dtypes_are_numpys(shape, dtype):
    a = np.ones(shape, dtype) + np.eye(*shape[-2:], dtype=dtype)
    calls = [("qr",), ("qr", "complete"), ("qr", "r"), ("svd",), ("svd", False), ("svdvals",), ("pinv",)]
    if shape[-1] == shape[-2]:
        calls += [(name,) for name in ("eigh", "eigvalsh", "det", "slogdet", "inv", "cholesky")]
        calls += [("eig",), ("eigvals",)] * (dtype == "complex64")
    x = lg.tensor(a, requires_grad=True)
    ours = [part for name, *rest in calls for part in parts(getattr(linalg, name)(x, *rest))]
    theirs = [part for name, *rest in calls for part in parts(getattr(np.linalg, name)(a, *rest))]
    for found, expected in zip(lg.compute(*ours), theirs, strict=True):
        assert_same(np.abs(found), np.abs(expected), 1e-5)
        assert found.dtype == expected.dtype
    if not a.size:
        sum(abs(part).sum() for part in ours).backward()
        assert_same(x.grad, a)


@pytest.mark.parametrize("make", [real, cplx])
def test_a_tree_of_many_levels_with_leaves_in_each_block(make, monkeypatch, pretend):
    pretend(3)
    monkeypatch.setattr(qr, "_MERGED_BYTES", 1)
    monkeypatch.setattr(qr, "_LEAF_BYTES", 1)
    a = normal(2, 651, 2, make=make)  # the last block has one row
    x = lg.tensor(a, chunks=(2, 130, 1))
    found = [*linalg.qr(x), linalg.qr(x, "r"), *linalg.svd(x, False), linalg.svdvals(x)]
    assert found[0].chunks[1] == found[3].chunks[1] == x.chunks[1]
    expected = [*numpy_qr(a), numpy_qr(a)[1], *numpy_svd(a), numpy_svd(a)[1]]
    for ours, theirs in zip(lg.compute(*found), expected, strict=True):
        assert_same(ours, theirs)


@pytest.mark.parametrize("a", [np.zeros((17, 3)), np.ones((17, 3)), np.eye(17, 3, -14), np.vander(np.arange(49.0), 9)])
def test_the_factors_of_a_degenerate_matrix_are_orthogonal(a):
    x, n = lg.tensor(a, chunks=(4, -1)), a.shape[1]
    q, r, u, s, vh = lg.compute(*linalg.qr(x, "complete"), *linalg.svd(x))
    for square in (q, u, vh):
        assert_same(square.T @ square, np.eye(len(square)), 1e-13)
    for product in (q @ r, u[:, :n] * s @ vh):
        assert abs(product - a).max() <= 1e-14 * abs(a).max()


def test_signs_do_not_depend_on_chunks_where_elements_are_equally_large_or_zero():
    a = np.tile([[1.0, -1.0], [0.0, 0.0], [2.0, 1.0], [1.0, 2.0]], (9, 1))[1:-3]
    results = [lg.compute(*linalg.svd(x), *linalg.qr(x, "complete")) for x in (a, lg.tensor(a, chunks=(9, 1)))]
    for whole, chunked in zip(*results, strict=True):
        assert_same(chunked, whole)


def test_tied_vectors_give_nan_only_if_they_are_used():
    direction = normal(5, 5)
    turn = np.linalg.qr(direction).Q  # so that rounding splits the ties
    a = turn * [5.0, 2.0, 2.0, 0.0, 0.0] @ turn.T
    direction += direction.T
    for vectors, top in [(lambda x: np.linalg.eigh(x)[1], 4), (lambda x: np.linalg.svd(x)[0], 0)]:

        def loss(t, column=top, vectors=vectors):
            return (vectors(a + t * direction)[:, column] @ np.arange(1.0, 6)) ** 2

        slope = lg.grad(loss)
        assert slope(0.0).item() == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, 1e-6)
        assert np.isnan([slope(0.0, 2).item(), slope(0.0, 4 - top).item()]).all()


def test_sums_over_tied_values_have_gradients():
    for values in (linalg.svdvals, linalg.eigvalsh, lambda x: lg.real(linalg.eigvals(x))):
        assert_same(lg.grad(lambda x, values=values: (values(x) ** 2).sum())(3 * np.eye(3)), 6 * np.eye(3))
    turn = np.array([[0.0, 1.0], [-1.0, 0.0]])  # the norm is 2 * sqrt(1 + t * t)
    assert_same(lg.grad(lg.grad(lambda t: linalg.norm(np.eye(2) + t * turn, "nuc")))(0.0), 2.0)


def test_a_loss_at_rest_on_tied_values_has_no_wrong_second_derivative():
    def curvature(loss, a, direction):
        return lg.grad(lg.grad(lambda t: loss(a + t * direction)))(0.0).compute()

    a, shear = np.diag([1.0, 1, 3]), 1 - np.eye(3)
    for values in (linalg.svdvals, linalg.eigvalsh, lambda x: lg.real(linalg.eigvals(x))):
        assert np.isnan(curvature(lambda x, values=values: ((values(x) - 1) ** 2).sum(), a[:2, :2], shear[:2, :2]))
        assert_same(curvature(lambda x, values=values: values(x).max() ** 2, a, shear), 12.0)
        assert_same(lg.jvp(lambda x, values=values: (values(x) ** 2).sum(), (a,), (a,))[1], 22.0)
    assert np.isnan(curvature(lambda x: (linalg.svdvals(x) ** 2).sum(), np.zeros((2, 1)), np.ones((2, 1))))


def test_nor_has_any_other_loss_on_tied_eigenvalues():
    def loss(t):
        return (linalg.eigvals(np.eye(2) + t * (1 - np.eye(2))) ** 2).sum().real

    for outer, inner in [(lg.grad, lg.grad), (lg.jacfwd, lg.grad), (lg.grad, lg.jacfwd), (lg.jacfwd, lg.jacfwd)]:
        assert np.isnan(outer(inner(loss))(0.0).item())
        assert_same(outer(inner(loss))(0.5), 4.0)


def test_the_eigenvalues_of_a_defective_matrix_have_no_wrong_gradient():
    a = np.array([[1.0, 1, 0], [0, 1, 0], [0, 0, 3]])
    assert np.isnan(lg.grad(lambda a: (linalg.eigvals(a) ** 2).sum().real)(a).compute()[1, 0])
    assert_same(lg.grad(lambda a: linalg.eigvals(a).real.max())(a), np.diag([0.0, 0, 1]))
    assert_same(lg.grad(lambda a: (linalg.eigvals(a) ** 2).sum().real)(np.eye(2)), 2 * np.eye(2))


@pytest.mark.parametrize("rank", [3, 2, 1, 0])
def test_the_derivatives_of_a_determinant_at_any_rank(rank):
    a, direction = np.arange(9).reshape(3, 3) ** 2 * (np.arange(3) < rank) * (1 + 2j), normal(3, 3, make=cplx)
    steps = np.arange(-2.0, 2)
    cubic = np.polyfit(steps, [np.linalg.det(a + t * direction).real for t in steps], 3)[::-1]
    derivative = lambda t: lg.real(linalg.det(a + t * direction))  # noqa: E731
    for order, factorial in enumerate([1, 2, 6][: 2 + (rank == 3)], 1):
        derivative = lg.grad(derivative)
        assert_same(derivative(0.0), factorial * cubic[order], 1e-9)


def test_rank_and_condition():
    a = np.array([np.diag([4.0, 1.0, 0.0]), np.diag([4.0, 2.0, 1.0])])
    assert linalg.matrix_rank(a).tolist() == [2, 3]
    assert linalg.matrix_rank(a, 1.5).tolist() == linalg.matrix_rank(a, rtol=[0.3, 0.3]).tolist() == [1, 2]
    assert [linalg.matrix_rank(x).item() for x in ([0, 0], [0, 2], np.zeros((0, 3)))] == [0, 1, 0]
    for p in (None, -2, 1, "fro"):
        assert_same(linalg.cond(a, p), np.linalg.cond(a, p))


def test_multi_dot_takes_the_cheap_order():
    column, row = lg.ones((10**6, 1)), lg.ones((1, 10**6))
    assert lg.explain(linalg.multi_dot([column, row, column])).peak_memory < 10**8


def test_tall_factors_and_their_gradients_never_hold_the_matrix(pretend):
    pretend(2, budget=64 << 20)
    scale = lg.ones(50, requires_grad=True)
    a = lg.random.normal(size=(2_000_000, 50), chunks=(10_000, 50))
    for factor in (linalg.qr(a * scale).Q, linalg.svd(a * scale, False).U):
        scale.grad = None
        (factor**4).sum().backward()
        explanation = lg.explain(scale.grad)
        assert explanation.peak_memory < a.nbytes / 10
        assert explanation.bytes_moved < a.nbytes / 50


def triangular_row(name, *arguments):
    def solve(m, a, b):
        return (linalg if m is lg else scipy.linalg).solve_triangular(heavy(a), b, *arguments)

    return Row(name, solve, (cplx(7, 7), cplx(2, 7, 3)))


BLOCKED = [
    Row("cholesky", lambda m, a: m.linalg.cholesky(definite(a)), (cplx(2, 7, 7),)),
    triangular_row("lower", 0, True),
    triangular_row("upper and unit", 0, False, True),
]


@pytest.mark.parametrize("row", BLOCKED, ids=lambda row: row.name)
@pytest.mark.parametrize("draws", [0, pytest.param(8, marks=pytest.mark.large)])
def test_blocked_values_and_gradients(row, draws, monkeypatch, pretend):
    pretend(3)
    monkeypatch.setattr(triangular, "_LARGEST_GATHERED", 1)
    random = battery.generator(row)
    battery.check(row, random, lambda _, array, **options: lg.tensor(array, chunks=3, **options))
    for _ in range(draws):
        battery.check(row, random, chunked_at_random)


def test_a_blocked_cholesky_reads_one_triangle():
    a = definite(normal(300, 300))
    x = lg.tensor(np.where(np.tri(300, dtype=bool).T, a, np.nan), chunks=100)
    assert linalg.cholesky(x, upper=True).chunks == x.chunks
    assert_same(linalg.cholesky(x, upper=True), adjoint(np.linalg.cholesky(a)))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: linalg.qr(np.ones(3)), "not a matrix"),
        (lambda: linalg.qr(np.eye(2), "raw"), "mode is"),
        (lambda: linalg.eigh(np.eye(2), "X"), "UPLO"),
        (lambda: linalg.eig(np.ones((2, 3))), "not a square"),
        (lambda: linalg.eigvalsh([[np.nan]]).compute(), "NaN"),
        (lambda: linalg.svd(np.full((9, 2), np.inf)).S.compute(), "infinity"),
        (lambda: linalg.pinv(np.eye(2), 0.1, rtol=0.1), "not both"),
        (lambda: linalg.matrix_rank(np.ones((3, 2, 2)), rtol=[0.1, 0.1]), "do not match"),
        (lambda: linalg.cond(np.ones((0, 0))), "empty"),
        (lambda: linalg.tensorinv(np.ones((2, 3, 5))), "equally many"),
        (lambda: linalg.tensorsolve(np.ones((2, 3)), np.ones(2)), "square system"),
        (lambda: linalg.multi_dot([np.eye(2)]), "at least two"),
        (lambda: linalg.outer(np.eye(2), np.ones(2)), "two vectors"),
    ],
)
def test_what_will_not_do_is_named(function, cause):
    with pytest.raises(lg.LocogradError, match=cause):
        function()

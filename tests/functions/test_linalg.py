"""Linear algebra gives NumPy's values, and gradients that finite differences confirm, however it is chunked."""

import zlib

import numpy as np
import pytest
import scipy.linalg

import locograd as lg
from locograd import linalg
from locograd._autodiff.reverse import gradients
from locograd._runtime.dispatch import prepare
from tests.support import assert_same, chunked_at_random


def triangular(space, *arguments, **options):
    return (linalg if space is linalg else scipy.linalg).solve_triangular(*arguments, **options)


def stacked_lstsq(space, a, b):
    if space is linalg:
        return linalg.lstsq(a, b)[0]
    return np.linalg.pinv(a) @ b


def heavy(a):
    """Well conditioned, as is each of its triangles."""
    return a + 2 * a.shape[-1] ** 0.5 * np.eye(a.shape[-1])


def positive(a):
    return a @ a.mT + np.eye(a.shape[-1])


CASES = {
    "solve for a vector": (lambda s, a, b: s.solve(heavy(a), b), (2, 4, 4), (4,)),
    "solve for a stack": (lambda s, a, b: s.solve(heavy(a), b), (4, 4), (2, 3, 4, 2)),
    "solve, broadcast": (lambda s, a, b: s.solve(heavy(a), b), (3, 1, 4, 4), (2, 4, 3)),
    "upper triangle": (lambda s, a, b: triangular(s, heavy(a), b), (4, 4), (4,)),
    "lower triangles": (lambda s, a, b: triangular(s, heavy(a), b, lower=True), (3, 4, 4), (3, 4, 5)),
    "unit triangle": (lambda s, a, b: triangular(s, a, b, "T", True, True), (4, 4), (4, 2)),
    "large upper triangle": (lambda s, a, b: triangular(s, heavy(a), b), (131, 131), (131, 2)),
    "large lower triangle": (lambda s, a, b: triangular(s, a / 20, b, 0, True, True), (131, 131), (131,)),
    "cholesky": (lambda s, a: s.cholesky(positive(a)), (3, 4, 4)),
    "upper cholesky": (lambda s, a: s.cholesky(positive(a), upper=True), (4, 4)),
    "inv": (lambda s, a: s.inv(heavy(a)), (2, 3, 3, 3)),
    "slogdet": (lambda s, a: s.slogdet(a).logabsdet * s.slogdet(a).sign, (5, 3, 3)),
    "tall lstsq": (lambda s, a, b: s.lstsq(a, b)[0], (47, 3), (47,)),
    "lstsq of many columns": (lambda s, a, b: s.lstsq(a, b)[0], (23, 2), (23, 5)),
    "lstsq residuals": (lambda s, a, b: s.lstsq(a, b)[1], (20, 3), (20, 2)),
    "square lstsq": (lambda s, a, b: s.lstsq(heavy(a), b)[0], (3, 3), (3,)),
    "wide lstsq": (lambda s, a, b: s.lstsq(a, b)[0], (3, 6), (3, 2)),
    "lstsq of low rank": (lambda s, a, c, b: s.lstsq(a @ c, b, 1e-10)[0], (30, 2), (2, 4), (30, 2)),
    "wide lstsq of low rank": (lambda s, a, c, b: s.lstsq(a @ c, b, 1e-10)[0], (3, 2), (2, 5), (3,)),
    "stacked lstsq": (stacked_lstsq, (2, 1, 30, 3), (3, 30, 2)),
    "norm of everything": (lambda s, a: s.norm(a, keepdims=True), (2, 3, 4)),
    **{
        f"vector norm {order}": (lambda s, a, order=order: s.norm(a, order, -1), (3, 5))
        for order in (None, 1, 2, 3.5, -2, np.inf, -np.inf)
    },
    **{
        f"matrix norm {order}": (lambda s, a, order=order: s.norm(a, order, (2, 0), True), (3, 2, 5))
        for order in ("fro", "nuc", 1, -1, 2, -2, np.inf, -np.inf)
    },
    "norm of a wide matrix": (lambda s, a: s.norm(a, 2), (2, 4)),
}


def derivatives(function, inputs, cotangent, directions):
    """The result, its gradients, and the Hessian times `directions`."""
    result, wrt, one = function(linalg, *inputs), [x._node for x in inputs], lg.tensor(1.0)._node
    first = [lg.Tensor(node) for node in gradients((result * cotangent).sum()._node, one, wrt)]
    along = sum((grad * direction).sum() for grad, direction in zip(first, directions, strict=True))
    return result, first, [lg.Tensor(node) for node in gradients(along._node, one, wrt)]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("layouts", [1, pytest.param(3, marks=pytest.mark.large)])
def test_values_and_two_orders_of_derivatives(name, layouts, pretend):
    pretend(3)
    function, *shapes = CASES[name]
    random = np.random.default_rng(zlib.crc32(name.encode()))
    arrays, directions = ([random.standard_normal(shape) for shape in shapes] for _ in range(2))
    expected = function(np.linalg, *arrays)
    cotangent = random.standard_normal(np.shape(expected))

    moved = [[a + h * d for a, d in zip(arrays, directions, strict=True)] for h in (1e-6, -1e-6)]
    slope = ((function(np.linalg, *moved[0]) - function(np.linalg, *moved[1])) * cotangent).sum() / 2e-6
    ahead, behind = (
        lg.compute(*derivatives(function, [lg.tensor(a, requires_grad=True) for a in side], cotangent, directions)[1])
        for side in moved
    )
    for _ in range(layouts):
        inputs = [chunked_at_random(random, array, requires_grad=True) for array in arrays]
        result, first, second = derivatives(function, inputs, cotangent, directions)
        value, *rest = lg.compute(result, *first, *second)
        assert_same(value, expected, 1e-10)
        assert sum((g * d).sum() for g, d in zip(rest, directions, strict=False)) == pytest.approx(slope, 1e-6, 1e-7)
        for actual, plus, minus in zip(rest[len(first) :], ahead, behind, strict=True):
            assert_same(actual, (plus - minus) / 2e-6, 1e-6)


@pytest.mark.parametrize("shape", [(9, 3), (3, 3), (2, 5), (0, 2), (4, 0)])
@pytest.mark.parametrize("columns", [(), (2,)])
def test_lstsq_returns_what_numpy_returns(shape, columns):
    random = np.random.default_rng(0)
    a, b = random.standard_normal(shape), random.standard_normal((shape[0], *columns))
    for actual, expected in zip(np.linalg.lstsq(chunked_at_random(random, a), b), np.linalg.lstsq(a, b), strict=True):
        assert_same(actual, expected)


def test_lstsq_is_accurate_where_the_normal_equations_are_not(anywhere):
    a = np.vander(np.linspace(0, 1, 2000), 13)  # its condition number is 7e8
    x = np.random.default_rng(0).standard_normal(13)
    solution, _, rank, _ = linalg.lstsq(lg.tensor(a, chunks=(170, 13)), a @ x)
    assert rank.item() == 13
    assert np.abs(solution.compute() - x).max() < 1e-6


def test_so_are_its_derivatives():
    t = np.arange(-4.0, 5)
    powers, centred = np.vander(2000 + t, 4), np.vander(t, 4)  # the same cubics, with conditions of 1e10 and 40
    powers /= np.linalg.norm(powers, axis=0)

    def fitted(a, b, scale=1.0):
        return a[0] @ linalg.lstsq(lg.tensor(a, chunks={0: 4}) * scale, b)[0]

    weights, b = centred[0] @ np.linalg.pinv(centred), 1 + t
    assert_same(lg.grad(lambda b: fitted(powers, b))(b), weights, 1e-4)
    assert_same(lg.grad(lambda scale: fitted(powers, b, scale))(1.0), -b[0], 1e-4)
    assert_same(lg.grad(lambda b: lg.grad(lambda scale: fitted(powers, b, scale))(1.0))(b), -weights, 1e-4)


def test_lstsq_of_many_float32_rows_keeps_its_rank():
    a = lg.random.normal(size=(400_000, 2), dtype="float32", chunks=(100_000, 2)) * np.float32([1, 0.01])
    solution, _, rank, _ = linalg.lstsq(a, a @ np.float32([1, 2]))
    assert rank.item() == 2
    assert_same(solution, np.float32([1, 2]), 1e-4)


def test_lstsq_and_its_gradient_never_hold_the_matrix(pretend):
    pretend(2, budget=64 << 20)
    scale = lg.ones(50, requires_grad=True)
    a = lg.random.normal(size=(4_000_000, 50), chunks=(10_000, 50))
    solution = linalg.lstsq(a * scale, a[:, 0])[0]
    solution.sum().backward()
    for wanted in (solution, scale.grad):
        explanation = lg.explain(wanted)
        assert explanation.peak_memory < a.nbytes / 20
        assert explanation.bytes_moved < a.nbytes / 100


def test_lstsq_merges_its_triangles_in_a_tree(monkeypatch):
    monkeypatch.setattr("locograd._ops.linalg.qr._MERGED_BYTES", 1)
    random = np.random.default_rng(0)
    a, b = random.standard_normal((301, 2)), random.standard_normal(301)
    solution = linalg.lstsq(lg.tensor(a, chunks=(3, 1)), b)[0]
    steps = [step.name for program in prepare([solution._node])[0].plan.programs for step in program.body]
    assert steps.count("block_qr") == 4
    assert_same(solution, np.linalg.lstsq(a, b)[0])


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: linalg.solve(np.ones((2, 2)), np.ones(2)), "singular"),
        (lambda: linalg.inv(lg.tensor([np.eye(2), np.ones((2, 2))], chunks=1)), "singular"),
        (lambda: linalg.solve_triangular([[1.0, 2.0], [3.0, 0.0]], np.ones(2)), "zero on its diagonal"),
        (lambda: linalg.cholesky(-np.eye(2)), "not positive definite"),
        (lambda: linalg.lstsq([[np.nan], [1.0]], np.ones(2))[0], "NaN"),
    ],
)
def test_a_matrix_that_will_not_do_is_named(function, cause, anywhere):
    with pytest.raises(np.linalg.LinAlgError, match=f"{cause}.*test_linalg.py") as caught:
        function().compute()
    assert isinstance(caught.value, lg.LocogradError)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda: linalg.inv(np.ones((2, 3))), "not a square"),
        (lambda: linalg.cholesky(np.ones(3)), "not a square"),
        (lambda: linalg.solve(np.ones((5, 2, 2)), np.ones((5, 2))), r"b\[\.\.\., None\]"),
        (lambda: linalg.solve(np.ones((5, 2, 2)), np.ones((4, 2, 1))), "do not broadcast"),
        (lambda: linalg.lstsq(np.ones((5, 2)), np.ones(4)), "equally many rows"),
        (lambda: linalg.solve_triangular(np.eye(2), np.ones(2), "X"), "trans"),
        (lambda: linalg.norm(np.ones((2, 2, 2)), 2), "one or two axes"),
        (lambda: linalg.norm(np.ones(2), "fro"), "no order for a vector"),
        (lambda: linalg.norm(np.ones((2, 2)), 3), "no order for a matrix"),
    ],
)
def test_bad_arguments_are_refused_when_recorded(function, cause):
    with pytest.raises(lg.LocogradError, match=cause):
        function()


def test_dtypes_follow_numpy_and_halves_stay_halves():
    a = np.array([[4, 1], [1, 3]])
    assert_same(np.linalg.inv(lg.tensor(a)), np.linalg.inv(a))
    assert_same(np.linalg.solve(lg.tensor(a, "float32"), a[0]), np.array([1.0, 0.0]))
    assert_same(linalg.cholesky(a.astype("float32")), np.linalg.cholesky(a.astype("float32")), 1e-6)
    assert_same(linalg.inv(a.astype("float16")), np.linalg.inv(a).astype("float16"))
    assert_same(linalg.norm(np.float16([300, 400])), np.float16(500))
    assert_same(linalg.norm([0, 2, 3], 0), 2.0)


def test_a_zero_norm_has_a_zero_gradient():
    x = lg.tensor([[0.0, 0.0], [3.0, 4.0]], requires_grad=True)
    linalg.norm(x, axis=1).sum().backward()
    assert_same(x.grad, [[0, 0], [0.6, 0.8]])


def test_a_singular_determinant_spoils_only_a_loss_that_uses_it():
    a = lg.tensor([np.ones((2, 2)), 2 * np.eye(2)], requires_grad=True)
    sign, log = linalg.slogdet(a)
    assert_same(log, [-np.inf, np.log(4)])
    lg.where(sign != 0, log, 0).sum().backward()
    assert_same(a.grad, [np.zeros((2, 2)), np.eye(2) / 2])
    log.sum().backward()
    with pytest.raises(linalg.LinAlgError, match="singular"):
        a.grad.compute()

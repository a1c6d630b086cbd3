"""The kernels for matrix products give what NumPy gives, however their operands lie."""

import itertools

import numpy as np
import pytest

from locograd import nn, optim
from locograd._backends.namespace import HOST
from locograd._kernels import Gathered, PatchedArray
from locograd._kernels.cpu import contract
from locograd._kernels.cpu.gemm import driver, skipping
from locograd._kernels.cpu.gemm.blocking import Operand, blocking_for
from locograd._kernels.cpu.gemm.calls import Call, tabulate
from locograd._ops.linalg.contract import Contract
from locograd.nn import functional as F
from tests.support import plain_step

LAYOUTS = {
    "rows": lambda x: x,
    "columns": np.asfortranarray,
    "framed": lambda x: np.pad(x, 3)[3:-3, 3:-3],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "spaced": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "repeated": lambda x: np.broadcast_to(x[:1], x.shape),
}


def whole_numbers(shape, dtype="float64", seed=0):
    """Their sums are exact in any order."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


@pytest.fixture
def planned(monkeypatch):
    """Sends even small products to the kernel, on any processor, and lists them."""
    calls = []
    monkeypatch.setattr(contract, "_is_thin", lambda *sides: True)
    monkeypatch.setattr(contract, "run_calls", lambda *given: calls.append(given[0]) or driver.run_calls(*given))
    contract._product_for.cache_clear()
    yield calls
    contract._product_for.cache_clear()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("right", LAYOUTS)
def test_a_product_of_any_layout_and_ragged_sides(right, dtype, planned):
    op, random = Contract((0, 1), (1, 2), (0, 2)), np.random.default_rng(0)
    for left in LAYOUTS.values():
        for rows, depth, columns in [(2, 2, 2), (96, 64, 64), (131, 333, 301), random.integers(2, 90, 3)]:
            a, b = left(whole_numbers((rows, depth), dtype)), LAYOUTS[right](whole_numbers((depth, columns), dtype, 1))
            np.testing.assert_array_equal(contract.contract(op, HOST, a, b), a @ b, strict=True)
    assert bool(planned) == (right != "spaced")


@pytest.mark.parametrize(
    ("labels", "is_one_product"),
    [
        ("abk,nk->abn", True),
        ("abm,abn->nm", True),
        ("kab,kn->anb", True),
        ("bak,nk->abn", False),
        ("amk,akn->amn", False),
        ("k,kn->n", False),
    ],
)
def test_axes_are_merged_only_where_their_strides_allow(labels, is_one_product, planned):
    left, right, output = (tuple(map(ord, part)) for part in labels.replace("->", ",").split(","))
    a, b = (whole_numbers([label - 92 for label in side]) for side in (left, right))
    result = contract.contract(Contract(left, right, output), HOST, a, b)
    np.testing.assert_array_equal(result, np.einsum(labels, a, b), strict=True)
    assert bool(planned) == is_one_product


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.slow)])
@pytest.mark.parametrize("adds", [False, True])
def test_any_count_of_columns_fills_its_result_and_nothing_beside(adds, dtype):
    for columns in [*range(1, 130, 3), 577, 1201]:
        left, right = whole_numbers((19, 530), dtype), whole_numbers((530, columns), dtype, 1)
        frame = np.ones((35, pitch := columns + 96), dtype)
        expected = frame.copy()
        expected[8:-8, 48:-48] = left @ right + adds
        sides = Operand(19, *left.strides), 530, Operand(columns, *right.strides[::-1])
        call = Call(blocking_for(*sides, left.dtype), 0, adds, 0, 0, 8 * pitch + 48, pitch)
        driver.run_calls(tabulate([call]), left, frame, frame, right)
        np.testing.assert_array_equal(frame, expected)


@pytest.mark.parametrize("threads", [1, 2])
def test_only_a_training_step_uses_the_kernel(threads, planned, pretend):
    pretend(locales=1, threads=threads)
    model, x, y = nn.Linear(90, 70, bias=False).double(), whole_numbers((100, 90)), whole_numbers((100, 70), seed=1)
    before = model(x).compute(), model.weight.compute()
    assert not planned
    plain_step(model, optim.SGD(model.parameters(), lr=1), x, y, F.mse_loss)
    np.testing.assert_allclose(model.weight.compute(), before[1] - 2 * (before[0] - y).T @ x / y.size, atol=1e-12)
    assert planned


@pytest.fixture
def skipped(planned, monkeypatch):
    """Lets even narrow products skip zeros, on any processor, and lists what that kernel answered."""
    answers, run = [], skipping.run_skipping
    monkeypatch.setattr(contract, "_may_skip", lambda *sides: True)
    monkeypatch.setattr(skipping, "run_skipping", lambda *given: answers.append(run(*given)) or answers[-1])
    return answers


def mostly_zeros(shape, dtype="float32"):
    return np.maximum(np.random.default_rng(2).normal(-1, 1, shape), 0).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.large)])
@pytest.mark.slow
def test_a_product_that_skips_zeros_of_any_layout_and_ragged_sides(dtype, skipped):
    op, random = Contract((0, 1), (1, 2), (0, 2)), np.random.default_rng(0)
    for left, right in itertools.product(
        [name for name in LAYOUTS if name != "spaced"], ["rows", "columns", "framed", "reversed"]
    ):
        for rows, depth, columns in [(96, 128, 64), (131, 333, 301), (1030, 40, 7), random.integers(30, 150, 3)]:
            a = LAYOUTS[left](np.ceil(mostly_zeros((rows, depth), dtype)))
            b = LAYOUTS[right](whole_numbers((depth, columns), dtype))
            np.testing.assert_array_equal(contract.contract(op, HOST, a, b), a @ b, strict=True)
            assert skipped.pop()
    contract.contract(op, HOST, a + 1, b)
    assert not skipped


@pytest.mark.parametrize("flaw", [np.inf, np.nan])
@pytest.mark.parametrize("is_gradient", [False, True])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.slow
def test_only_a_gradients_zeros_hide_what_is_not_finite(side, is_gradient, flaw, skipped):
    op = Contract((0, 1), (1, 2), (0, 2), (is_gradient, False))
    operands = mostly_zeros((70, 150)), whole_numbers((150, 90), "float32")
    operands[side][69, 89] = flaw
    with np.errstate(invalid="ignore"):
        terms = operands[0][:, :, None] * operands[1].astype(float)
        expected = np.where(is_gradient & (operands[0][:, :, None] == 0), 0, terms).sum(1)
        if is_gradient and flaw == np.inf and not side:  # an infinite gradient gives zero against a zero too
            expected = np.where(np.isnan(terms), 0, terms).sum(1)
        np.testing.assert_allclose(contract.contract(op, HOST, *operands), expected, atol=1e-4)
    assert skipped == [not side]


@pytest.mark.parametrize("labels", ["mk,nk->mn", "mk,kn->mn", "nk,abk->abn", "km,kn->mn", "nk,mk->nm"])
@pytest.mark.parametrize("zeros", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_gathered_weight_is_multiplied_in_its_shards(labels, zeros, skipped, monkeypatch):
    monkeypatch.setattr(contract, "_THINNEST_SHARD", 2)
    names = labels.replace("->", ",").split(",")
    operands = [whole_numbers([{"k": 75, "n": 83}.get(name, 9) for name in side], "float32") for side in names[:2]]
    at = "n" in names[1]
    operands[not at] *= mostly_zeros(operands[not at].shape) > 0 if zeros else 1
    expected, weight = np.einsum(labels, *operands), operands[at]
    shards = [((start, 0), weight[start:stop].copy()) for start, stop in [(0, 37), (37, 40), (40, None)]]
    operands[at] = gathered = Gathered(PatchedArray(weight.shape, weight.dtype, shards))
    result = contract.contract(Contract(*(tuple(map(ord, side)) for side in names)), HOST, *operands)
    np.testing.assert_array_equal(result, expected, strict=True)
    assert (gathered._joined is None) == (labels != "nk,mk->nm")  # there it is the left operand


@pytest.mark.parametrize("labels", ["mk,nk->mn", "mk,kn->mn"])
@pytest.mark.parametrize("row", [0, 39])
def test_a_gradients_zeros_hide_a_nan_in_any_shard(labels, row, planned, monkeypatch):
    monkeypatch.setattr(contract, "_THINNEST_SHARD", 2)
    grad, weight = abs(whole_numbers((9, 40), "float32")) + 1, whole_numbers((40, 40), "float32")
    grad[:, row] = 0
    expected, weight[row, row] = np.einsum(labels, grad, weight), np.nan
    gathered = Gathered(PatchedArray(weight.shape, weight.dtype, [((0, 0), weight[:20]), ((20, 0), weight[20:])]))
    op = Contract(*(tuple(map(ord, side)) for side in labels.replace("->", ",").split(",")), (True, False))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(contract.contract(op, HOST, grad, gathered), expected, strict=True)
    assert planned[0].first[0] == 2


@pytest.mark.slow
def test_a_product_that_is_not_thin_only_looks_for_zeros(skipped, monkeypatch):
    monkeypatch.setattr(contract, "_is_thin", lambda *sides: False)
    op, weight = Contract((0, 1), (1, 2), (0, 2)), whole_numbers((60, 50), "float32")
    for left in np.ceil(mostly_zeros((70, 60))), np.ones((70, 60), "float32"):
        expected, before = left @ weight, left.copy()
        np.testing.assert_array_equal(contract.contract(op, HOST, left, weight), expected, strict=True)
        np.testing.assert_array_equal(left, before)
    assert skipped == [True]

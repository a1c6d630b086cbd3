"""Threads that share a kernel give what one thread does, and the same bits whichever of them runs a part."""

import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.special

import locograd as lg
from locograd import nn, optim
from locograd._backends.namespace import HOST
from locograd._kernels import Gathered, PatchedArray
from locograd._kernels.cpu import attention, contract
from locograd._kernels.cpu.fused import sharing
from locograd._kernels.cpu.threads import pool, splitting
from locograd._kernels.splits import Split
from locograd._ops.linalg.contract import Contract
from locograd.nn import functional as F
from tests.kernels.test_products import LAYOUTS, mostly_zeros, whole_numbers
from tests.support import plain_step


@pytest.fixture
def shared(monkeypatch, tune):
    """Shares even the smallest calls, and lists the parts of each."""
    counts = []
    monkeypatch.setattr(sharing, "_SMALLEST_PART", 1)
    monkeypatch.setattr(splitting, "_SMALLEST_PART", 1)
    monkeypatch.setattr(splitting, "_LIGHT_ELEMENTS", 1)
    monkeypatch.setattr(attention, "_FEWEST_SHARED_TERMS", 1)
    monkeypatch.setattr(contract, "_FEWEST_SHARED_TERMS", 1)
    monkeypatch.setattr(contract, "_is_thin", lambda *sides: True)
    prepare = pool._Pool.prepare
    monkeypatch.setattr(pool._Pool, "prepare", lambda self, parts: counts.append(parts) or prepare(self, parts))
    contract._product_for.cache_clear()
    tune(compiled=True)
    yield counts
    contract._product_for.cache_clear()


FUSED = {
    "elementwise": lambda xp, x: x * x + 1,
    "along rows": lambda xp, x: x - (x * x).sum(-1, keepdims=True),
    "across rows": lambda xp, x: (x * x).sum((0, 1)),
    "largest across rows": lambda xp, x: (x - 9).max((0, 1)),
    "for each of the first axis": lambda xp, x: (x * x).sum(1),
    "across and along rows": lambda xp, x: (x * x).sum((0, 2)),
    "shifted": lambda xp, x: (xp.roll(x, 1, 0) * xp.roll(x, 5, 2)).sum((0, 1)),
}


@pytest.mark.parametrize("name", FUSED)
def test_a_fused_kernel_in_parts_gives_numpys_result(name, shared, pretend):
    for threads, shape in (2, (6, 40, 35)), (3, (1, 101, 35)), (5, (43, 47, 35)):
        pretend(locales=1, threads=threads)
        x = whole_numbers(shape, "float32")
        np.testing.assert_array_equal(FUSED[name](lg, lg.tensor(x)).compute(), FUSED[name](np, x), strict=True)
    assert shared


def test_a_row_that_is_reduced_is_never_divided(shared, pretend):
    pretend(locales=1, threads=2)
    x = np.random.default_rng(0).normal(size=(1, 500))
    np.testing.assert_allclose(F.softmax(lg.tensor(x), -1).compute(), scipy.special.softmax(x, -1), rtol=1e-12)


@pytest.mark.parametrize("threads", [2, 3, 4])
def test_a_product_in_blocks_gives_numpys_result(threads, shared):
    op = Contract((0, 1), (1, 2), (0, 2))
    for left, right in ("rows", "rows"), ("columns", "framed"), ("reversed", "columns"):
        for rows, depth, columns in (131, 33, 20), (9, 530, 301), (70, 5, 70):
            a, b = LAYOUTS[left](whole_numbers((rows, depth))), LAYOUTS[right](whole_numbers((depth, columns), seed=1))
            np.testing.assert_array_equal(contract.contract(op, HOST, a, b, threads), a @ b, strict=True)
    assert threads in shared


@pytest.mark.parametrize("labels", ["mk,nk->mn", "mk,kn->mn"])
@pytest.mark.parametrize("zeros", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_threads_share_the_shards_of_a_weight(labels, zeros, shared, monkeypatch):
    monkeypatch.setattr(contract, "_THINNEST_SHARD", 2)
    monkeypatch.setattr(contract, "_may_skip", lambda *sides: zeros)
    x, weight = np.ceil(mostly_zeros((9, 75))), whole_numbers((75, 75), "float32")
    shards = [((start, 0), weight[start:stop].copy()) for start, stop in [(0, 20), (20, 60), (60, None)]]
    op = Contract(*(tuple(map(ord, side)) for side in labels.replace("->", ",").split(",")))
    result = contract.contract(op, HOST, x, Gathered(PatchedArray(weight.shape, weight.dtype, shards)), 3)
    np.testing.assert_array_equal(result, np.einsum(labels, x, weight), strict=True)
    assert set(shared) == {3}


@pytest.mark.parametrize("column", [0, 79])
def test_a_gradients_zeros_hide_a_nan_in_any_block(column, shared):
    grad, weight = abs(whole_numbers((80, 40), "float32")) + 1, whole_numbers((40, 80), "float32")
    grad[:, 7] = 0
    expected, weight[7, column] = grad @ weight, np.nan
    with np.errstate(invalid="ignore"):
        result = contract.contract(Contract((0, 1), (1, 2), (0, 2), (True, False)), HOST, grad, weight, 4)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("kind", ["in place", "after scratch", "own memory", "reversed", "a part of it"])
def test_the_parts_results_are_joined_wherever_they_lie(kind, shared):
    def double(xp, x):
        if kind == "after scratch":
            xp.empty(x.shape, x.dtype).fill(-1)
        room = np.empty_like(x) if kind == "own memory" else xp.empty((len(x), 9 if "part" in kind else 5), x.dtype)
        return np.multiply(x, 2, out=room[::-1] if kind == "reversed" else room[:, -5:])

    x = whole_numbers((7, 5))
    np.testing.assert_array_equal(splitting.SplitKernel(double, [Split((0,), 0)], 3)(HOST, x), 2 * x, strict=True)
    assert shared == [3]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.MaxPool2d(2))
        self.head = nn.Linear(8 * 16, 3)

    def forward(self, x):
        x = self.images(x).reshape(len(x), 2, 4, 16)
        return self.head(F.scaled_dot_product_attention(x, x, x, dropout_p=0.25).reshape(len(x), -1))


def trained(batch):
    lg.random.seed(0)
    model, random = Mixed(), np.random.default_rng(0)
    x, y = random.standard_normal((batch, 2, 8, 8), "float32"), random.standard_normal((batch, 3), "float32")
    plain_step(model, optim.SGD(model.parameters(), lr=0.1), x, y, F.mse_loss)
    return np.concatenate([parameter.compute().ravel() for parameter in model.parameters()])


@pytest.mark.parametrize("batch", [1, 7])
@pytest.mark.slow
def test_a_step_is_that_of_one_thread_and_repeats_without_any_helper(batch, shared, pretend, monkeypatch):
    pretend(locales=1, threads=1)
    alone = trained(batch)
    assert not shared
    pretend(locales=1, threads=3)
    together = trained(batch)
    np.testing.assert_allclose(together, alone, atol=1e-6)
    assert 3 in shared
    idle = pool._Pool()
    monkeypatch.setattr(idle, "prepare", lambda parts: None)
    monkeypatch.setattr(pool, "_pool", lambda: idle)
    np.testing.assert_array_equal(trained(batch), together)


def test_callers_on_several_threads_share_the_helpers(shared):
    op, b = Contract((0, 1), (1, 2), (0, 2)), whole_numbers((30, 50))

    def is_right(seed):
        a = whole_numbers((90, 30), seed=seed)
        sums = pool.run_functions([row.sum for row in a[:3]])
        return (contract.contract(op, HOST, a, b, 3) == a @ b).all() and sums == list(a[:3].sum(1))

    with ThreadPoolExecutor(3) as callers:
        assert all(callers.map(is_right, range(200)))


def on_a_helper(function):
    """The first part waits until the second has begun."""
    has_begun = threading.Event()
    return pool.run_functions([partial(has_begun.wait, 60), lambda: has_begun.set() or function()])[1]


def test_a_helpers_error_reaches_the_caller_and_the_helper_goes_on():
    with pytest.raises(IndexError):
        on_a_helper([].pop)
    assert on_a_helper(threading.current_thread) is not threading.current_thread()


def test_a_helper_has_the_callers_floating_point_settings():
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError):
        on_a_helper(lambda: np.ones(1) / 0)


def test_ctrl_c_does_not_wait_for_a_helper():
    may_end, has_ended = threading.Event(), threading.Event()

    def interrupt():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        may_end.wait(60)
        has_ended.set()

    with pytest.raises(KeyboardInterrupt):
        on_a_helper(interrupt)
    assert pool.run_functions([int, float]) == [0, 0] and not has_ended.is_set()
    may_end.set()
    assert on_a_helper(int) == 0

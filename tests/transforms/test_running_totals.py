"""Running sums and products over chunks that are thin along the scanned axis."""

import numpy as np
import pytest

import locograd as lg
from locograd._ops.reductions import cumulative
from locograd._plan.rewrite import thin_scans
from locograd.testing import check_grad
from tests.support import assert_same


def test_a_running_sum_over_large_thin_chunks_holds_less_than_its_input(pretend):
    pretend(2, budget=256 << 20)
    u = lg.random.uniform(size=(128, 1024, 1024), chunks=(1, -1, -1)).astype("float32")
    assert lg.explain((u.cumsum(0) ** 2).mean()).peak_memory < u.nbytes


@pytest.mark.parametrize("name", ["cumsum", "cumprod"])
@pytest.mark.parametrize(("chunks", "axis"), [(((5,), (1, 2, 0, 1, 1, 2, 1, 1, 1, 1)), 1), (((1,) * 7,), 0)])
def test_grouped_chunks_give_the_same_values_chunks_and_gradients(name, chunks, axis, pretend, monkeypatch):
    pretend(2)
    monkeypatch.setattr(cumulative, "_SMALL_TOTALS", 0)
    monkeypatch.setattr(cumulative, "GROUP_ROWS", 3)
    monkeypatch.setattr(thin_scans, "GROUP_ROWS", 3)
    monkeypatch.setattr(thin_scans, "_GROUPED_CHUNK", 64)
    values = np.random.default_rng(0).normal(size=tuple(map(sum, chunks)))
    x = lg.tensor(values, chunks=chunks)
    result = getattr(lg, name)(x, axis)
    assert result.chunks == x.chunks
    assert_same(result, getattr(np, name)(values, axis))
    check_grad(lambda x: getattr(lg, name)(x, axis), x)


@pytest.mark.parametrize("budget", [1 << 30, 400], ids=["in memory", "through shuffles"])
def test_totals_of_totals_neither_overflow_nor_lose_a_zero(budget, pretend, monkeypatch):
    pretend(2, budget=budget)
    monkeypatch.setattr(cumulative, "_SMALL_TOTALS", 0)
    for module in (cumulative, thin_scans):
        monkeypatch.setattr(module, "GROUP_ROWS", 3)
    values = np.full((30, 2), 2.0)
    values[:8, 0], values[20, 1] = [2.0**600] * 4 + [2.0**-600] * 4, 0
    expected = np.cumprod(np.where(np.isin(values, [0, 2]), values, 1), 0)
    assert_same(lg.tensor(values, chunks=(1, 2)).cumprod(0)[7:], expected[7:], 0)


@pytest.mark.slow
def test_the_work_is_linear_in_the_chunks(pretend):
    pretend(2, budget=128 << 20)

    def explained(count):
        x = lg.random.uniform(size=(count, 1 << 19), chunks=(1, -1))
        return lg.explain((lg.grad(lambda x: (x.cumsum(0) ** 2).sum())(x) ** 2).sum())

    few, many = explained(256), explained(1024)  # fewer have no totals of totals
    assert sum(stage.chunks for stage in many.stages) <= 5 * sum(stage.chunks for stage in few.stages)
    assert many.peak_memory < 128 << 20

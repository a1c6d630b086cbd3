"""Stages of many chunks, which are planned as tables and stored as ranges."""

import pickle

import numpy as np
import pytest

import locograd as lg
from locograd._plan import plan_for
from locograd._plan.cost import bytes_moved, task_memory
from locograd._plan.ranged import Points
from locograd._plan.schedule import tasks
from locograd._runtime.client.session import current_session
from locograd._runtime.dispatch import prepare


def diffused(xp, u, k):
    return u + k * (xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u)


def check_stencil(shape, chunks):
    """The stencil is symmetric, and so its own adjoint."""
    field = np.random.default_rng(0).standard_normal(shape)
    u, k = lg.tensor(field, chunks=chunks, requires_grad=True), lg.tensor(0.1, "float64", requires_grad=True)
    loss, end = (diffused(lg, u, k) ** 2).sum(), diffused(np, field, 0.1)
    loss.backward()
    expected = [(end**2).sum(), 2 * diffused(np, end, 0.1), (2 * end * (end - field) / 0.1).sum()]
    for value, wanted in zip(lg.compute(loss, u.grad, k.grad), expected, strict=True):
        np.testing.assert_allclose(value, wanted, rtol=1e-10, atol=1e-12)


def ranged_works(plan):
    return [work for task in plan.tasks for work in task.works if isinstance(work.points, Points)]


PROGRAMS = {
    "stencil": lambda xp, x, y: diffused(xp, x * 2, 0.1) * y,
    "strided slices": lambda xp, x, y: xp.exp(x)[3:17:2, ::-3] + y[5:12, 1:7],
    "padding": lambda xp, x, y: xp.pad((x * y)[:4], ((9, 2), (0, 3))),
    "partial sums": lambda xp, x, y: (x - x.mean(1, keepdims=True)) * y.max(0),
    "product": lambda xp, x, y: x @ xp.sin(y).T,
    "reshape": lambda xp, x, y: xp.flip(x, 0).reshape(12, 2, 18).sum(1) + xp.concatenate([y[:5], y[-7:]]),
    "running totals": lambda xp, x, y: xp.cumsum(x, 0) * xp.cumsum(y, 1),
    "mask": lambda xp, x, y: (x * y)[np.arange(24) % 5 < 3],
    "whole operand": lambda xp, x, y: x * xp.cumsum(xp.ones(18)),
}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(PROGRAMS)))
def test_tables_give_what_single_points_do_bit_for_bit(seed, name, pretend, monkeypatch):
    random = np.random.default_rng(seed)
    pretend(3, threads=1 + seed % 2, budget=(1 << 30, 30_000)[seed % 3 == 1])
    a, b = random.standard_normal((2, 24, 18))

    def uneven():
        """With empty chunks."""
        return tuple(tuple(np.diff([0, *np.sort(random.integers(0, n, 6)), n, n]).tolist()) for n in a.shape)

    x, y = lg.tensor(a, chunks=uneven()), (lg.tensor(b, chunks=uneven()) * 1).persist()
    outcomes = []
    for fewest in (10**9, 1):
        monkeypatch.setattr(tasks, "_FEWEST_RANGED", fewest)
        plan_for.cache_clear()
        result = PROGRAMS[name](lg, x, y)
        plan = prepare([result._node])[0].plan
        assert bool(ranged_works(plan)) == (fewest == 1)
        outcomes.append((result.compute().tolist(), bytes_moved(plan), max(load.own for load in task_memory(plan))))
    plan_for.cache_clear()
    assert outcomes[0] == outcomes[1]
    np.testing.assert_allclose(outcomes[1][0], PROGRAMS[name](np, a, b), rtol=1e-12, atol=1e-12)


def test_a_stencil_of_many_chunks_has_numpys_value_and_gradients(pretend):
    pretend(2)
    check_stencil((41, 30), (2, 3))


@pytest.mark.large
def test_a_stencil_of_100_000_chunks_runs_on_a_cluster(client):
    check_stencil((500, 800), (2, 2))


def test_small_chunks_of_the_client_share_futures_that_any_later_plan_can_use(client):
    field = np.random.default_rng(0).standard_normal((60, 40))
    x = lg.tensor(field, chunks=(3, 4))
    np.testing.assert_array_equal((-x[:30]).compute(), -field[:30])
    np.testing.assert_array_equal(lg.flip(x.T, 1).compute(), field.T[:, ::-1])
    [held] = prepare([(-x)._node])[0].inputs()
    assert len({future.key for future, _ in held.copies_on(current_session()).futures.values()}) <= 4


def test_training_steps_over_many_chunks_stay_resident_and_right(client):
    field = np.random.default_rng(0).standard_normal((160, 4))
    u = lg.tensor(field, chunks=(2, 4), requires_grad=True)
    optimizer = lg.optim.SGD([u], lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        (diffused(lg, u, 0.1) ** 2).sum().backward()
        optimizer.step()
        field = field - 0.2 * diffused(np, diffused(np, field, 0.1), 0.1)
    assert len(set(prepare([(u * 2)._node])[0].inputs()[0].addresses.values())) == 2
    np.testing.assert_allclose(u.compute(), field, rtol=1e-10, atol=1e-12)


def test_what_is_sent_does_not_grow_with_regular_chunks(pretend):
    pretend(2)

    def size(chunks):
        u = lg.random.uniform(size=(4 * chunks, 4), chunks=(4, 4))
        plan = prepare([diffused(lg, u, 0.1).sum()._node])[0].plan
        return len(pickle.dumps((plan.tasks, plan.programs)))

    assert size(8000) < 1.05 * size(800)


def test_a_training_step_is_expanded_once_and_other_work_is_not_kept(pretend):
    pretend(2)
    node = lg.roll(lg.random.uniform(size=400, chunks=2), 1, 0)._node
    for repeated in (False, True):
        work = ranged_works(prepare([node], repeated=repeated)[0].plan)[-1]
        packed = pickle.dumps(work)
        assert (next(iter(work.points)) is next(iter(work.points))) == repeated
        assert pickle.dumps(work) == packed


def test_a_slice_of_a_vast_grid_plans_only_its_own_chunks(pretend):
    pretend(2)
    x = lg.ones((30_000, 30_000), chunks=1)
    part = lg.roll(x + x, 1, 0)[100:110, 20_000:20_010]
    assert max(stage.chunks for stage in lg.explain(part).stages) == 100
    np.testing.assert_array_equal(part.compute(), np.full((10, 10), 2))

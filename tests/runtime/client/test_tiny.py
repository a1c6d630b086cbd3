"""Tiny graphs stay on the client although a cluster is open, and jitted ones skip their graph."""

from contextlib import contextmanager

import dask
import numpy as np
import pytest

import locograd as lg
from locograd._runtime import dispatch
from locograd._runtime.client.runners.direct import DirectPlan
from locograd._transforms.jitting.recording import Recording

TIMES = np.linspace(0, 2, 50)


@pytest.fixture(autouse=True)
def _default_limit():
    with dask.config.set({"locograd.client-limit": "1MiB"}):
        yield


@pytest.fixture
def sent(client, monkeypatch):
    """Has an item for each computation that has gone to the workers."""
    jobs = []
    for name in ("run_resident", "run_as_task_graph"):
        run = getattr(dispatch, name)
        monkeypatch.setattr(dispatch, name, lambda job, *rest, run=run: jobs.append(1) or run(job, *rest))
    return jobs


@contextmanager
def without_graphs():
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Recording, "_record")
        yield


def misfit(p, times):
    return ((p[0] * lg.exp(-p[1] * times) + p[2]) ** 2).mean()


def by_hand(p):
    decay = np.exp(-p[1] * TIMES)
    error = p[0] * decay + p[2]
    return (error**2).mean(), 2 * np.mean(error * [decay, -p[0] * TIMES * decay, np.ones(50)], 1)


@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit])
@pytest.mark.parametrize("times", [lambda: lg.tensor(TIMES), lambda: lg.linspace(0, 2, 50)])
def test_a_tiny_gradient_stays_on_the_client(sent, wrap, times):
    both, times = wrap(lg.value_and_grad(misfit)), times()
    for p in np.random.default_rng(0).random((3, 3)):
        for found, expected in zip(lg.compute(*both(p, times)), by_hand(p), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-12)
    assert not sent


def test_backward_and_loops_stay_too(sent):
    rate = lg.tensor(0.99, "float64", requires_grad=True)
    end = lg.scan(lambda x, _: (x * rate, None), np.float64(1), length=40)[0]
    end.backward()
    assert (end.item(), rate.grad.item()) == pytest.approx((0.99**40, 40 * 0.99**39))
    assert lg.while_loop(lambda x: x < 100, lambda x: 2 * x, 1).item() == 128
    assert lg.explain(rate * 2).locales == 1
    assert not sent


@pytest.mark.parametrize("keeps", ["rows", "states for a gradient"])
def test_a_scan_of_tiny_blocks_piles_nothing_large_up_on_the_client(client, monkeypatch, keeps):
    here, run = [], dispatch.run_in_process
    monkeypatch.setattr(dispatch, "run_in_process", lambda job, *rest: here.append(1) or run(job, *rest))
    monkeypatch.setattr(dispatch, "is_tiny", lambda *_: True)  # so that a short scan shows it

    def total(rate):
        end, rows = lg.scan(lambda x, _: (x * rate, x), lg.ones(10, "float64"), length=48)
        return (rows if keeps == "rows" else end).sum()

    result = (total if keeps == "rows" else lg.grad(total))(lg.tensor(1.0, "float64"))
    with dask.config.set({"locograd.client-limit": 200}):
        dispatch.finish_loops([result._node], may_stay=True)
    assert not here
    monkeypatch.undo()
    assert result.item() == 480


def test_draws_are_those_of_the_workers(sent):
    here = lg.random.normal(size=5).compute()
    lg.random.seed(0)
    with dask.config.set({"locograd.client-limit": 0}):
        np.testing.assert_array_equal(lg.random.normal(size=5).compute(), here)
    assert len(sent) == 1


class Magnitude(lg.Op):
    signature = "...->..."

    def forward(self, xp, x):
        return xp.abs(x)


@pytest.mark.parametrize("wrap", [lambda f: f, lg.jit, lg.checkpoint])
@pytest.mark.parametrize(
    "f",
    [
        lambda x: x.rechunk(2).sum(),
        lambda x: x.to(lg.locales()[1]).sum(),
        lambda x: (x[:, None] * lg.arange(100_000)).sum(),
        lambda x: lg.map_blocks(lambda block: block + 1, x).sum(),
        lambda x: Magnitude()(x).sum(),
    ],
    ids=["chunked", "placed", "large inside", "block map", "user's op"],
)
def test_what_asks_for_a_worker_gets_one(sent, wrap, f):
    wrap(f)(lg.tensor(np.ones(4))).compute()
    assert sent


def test_stores_and_persisted_tensors_are_the_workers(sent, tmp_path):
    held = lg.arange(4.0).persist()
    assert len(sent) == 1
    assert lg.jit(lg.sum)(held).item() == 6 and len(sent) == 2
    np.save(tmp_path / "x.npy", np.arange(4.0))
    assert lg.from_npy(tmp_path / "x.npy").sum().item() == 6 and len(sent) == 3


def test_the_limit_holds_for_a_function_that_has_been_called(sent):
    double = lg.jit(lambda x: 2 * x)
    assert double(np.ones(2)).tolist() == [2, 2] and not sent
    with dask.config.set({"locograd.client-limit": 8}):
        assert double(np.ones(2)).tolist() == [2, 2] and sent
    with dask.config.set({"locograd.client-limit": "lots"}), pytest.raises(ValueError, match="client-limit is a size"):
        double(np.ones(2))


def test_a_direct_call_tells_apart_inputs_that_were_once_the_same():
    x, y, f = lg.tensor(TIMES), lg.tensor(2 * TIMES), lg.jit(lambda a, b: a - b)
    with without_graphs():
        np.testing.assert_array_equal(f(x, x.detach()).compute(), 0 * TIMES)
        np.testing.assert_array_equal(f(x, y).compute(), -TIMES)


def test_a_direct_call_may_pass_an_input_on():
    with without_graphs():
        twice, same = lg.jit(lambda x: (2 * x, x.detach()))(TIMES)
    np.testing.assert_array_equal(lg.compute(twice, same), [2 * TIMES, TIMES])


def test_a_lazy_argument_of_a_large_call_goes_with_it(sent):
    scale = lg.tensor(2.0) + 1
    assert lg.jit(lambda x: (x * lg.ones(10, chunks=5)).sum())(scale).item() == 30
    assert len(sent) == 1 and not scale._node.is_known


def test_a_direct_call_draws_writes_and_differentiates_as_the_plain_one():
    def outcome(wrap):
        lg.random.seed(0)
        weight, total = lg.tensor(TIMES, requires_grad=True), lg.tensor(np.zeros(50))

        def step(scale):
            noise = lg.random.normal(size=50)
            total[...] += lg.roll(noise, 1)
            weight.grad = None
            (scale * weight * noise).sum().backward()
            return noise[3]

        step = wrap(step)
        return [step(scale).item() for scale in (1.0, 2.0, 3.0)], total.tolist(), weight.grad.tolist()

    assert outcome(lg.jit) == outcome(lambda f: f)


def test_a_direct_call_names_the_line_of_an_error(monkeypatch):
    runs, run = [], DirectPlan.run
    monkeypatch.setattr(DirectPlan, "run", lambda *arguments: runs.append(1) or run(*arguments))
    pick = lg.jit(lambda x, i: lg.exp(x)[i] + 1)
    assert pick(np.zeros(3), np.array([1])).tolist() == [2]
    with pytest.raises(IndexError, match=r"recorded at .*test_tiny\.py"):
        pick(np.zeros(3), np.array([7]))
    assert len(runs) == 2


def test_results_share_nothing_with_the_callers_arrays():
    given, same = np.ones(3), lg.jit(lambda x: x.reshape(3, 1))
    result = same(given)
    given[:] = 2
    result.compute()[:] = 3
    assert result.tolist() == [[1]] * 3

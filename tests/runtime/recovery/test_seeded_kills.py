"""Workers are killed at seeded moments of five kinds of work, and each run gives the uninterrupted result.

A victim ends itself as it begins a seeded one of the chunks that it computes, or up to 2 ms later. So each kill
lands within the run; the test also checks that the run itself noticed it.
"""

import os
import signal
import threading
import time
import warnings

import dask
import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._runtime.client.session import session_of
from locograd._runtime.common import execute
from locograd._runtime.common.progress_counter import count_chunks
from locograd._runtime.worker import single_point
from tests.runtime.faults import network, table
from tests.support import eventually, plain_step, values_of


def plain_loop(store):
    (model, optimizer), (inputs, labels) = network(), table(288)
    batches = zip(np.split(inputs, 12), np.split(labels, 12), strict=True)
    losses = [plain_step(model, optimizer, lg.tensor(x, chunks={0: 8}), y).item() for x, y in batches]
    return [losses, *values_of(model).values()]


def lbfgs(store):
    x, y = lg.persist(lg.from_zarr(store, "x", chunks={0: 80}), lg.from_zarr(store, "y", chunks={0: 80}))
    weight = lg.zeros(64, dtype="float64", requires_grad=True)
    optimizer = optim.LBFGS([weight], max_iter=4, history_size=3, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        (loss := lg.logaddexp(0, -(2 * (y % 2) - 1) * (x @ weight)).mean()).backward()
        return loss

    optimizer.step(closure)
    return [weight.compute()]


def long_scan(store):
    def diffuse(u, _):
        return u + rate * (lg.roll(u, 1) - u), None

    rate = lg.tensor(0.3, dtype="float64", requires_grad=True)
    start = lg.tensor(np.random.default_rng(0).normal(size=96), chunks=32, requires_grad=True)
    end, _ = lg.scan(diffuse, start, length=96)
    (loss := (end**2).sum()).backward()
    return lg.compute(loss, rate.grad, start.grad)


def streamed_gradient(store):
    weight = lg.tensor(np.linspace(-1, 1, 64), requires_grad=True)
    (loss := (lg.tanh(lg.from_zarr(store, "x") @ weight) ** 2).sum()).backward()
    return lg.compute(loss, weight.grad)


def trainer(store):
    model, optimizer = network()
    loader = lg.DataLoader(lg.from_zarr(store, "x"), lg.from_zarr(store, "y"), batch_size=48, shuffle=True)
    history = lg.Trainer(model, optimizer, nn.functional.cross_entropy, progress=False).fit(loader, epochs=2)
    return [history.losses, *values_of(model).values()]


WORKLOADS = [plain_loop, lbfgs, long_scan, streamed_gradient, trainer]


def count_work(fatal=None, delay=0.0, note=None):
    """On a worker: returns how many chunks it has begun, and starts a new count that ends the process at `fatal`."""

    def die():
        note.write_text(repr(time.time()))
        os.kill(os.getpid(), signal.SIGKILL)

    def counted(points):
        for point in count_chunks(points):
            counted.calls += 1
            if counted.calls == fatal:
                threading.Timer(delay, die).start() if delay else die()
            yield point

    calls, counted.calls = getattr(execute.count_chunks, "calls", 0), 0
    execute.count_chunks = single_point.count_chunks = counted
    return calls


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kills")
    for name, values in zip("xy", table(240), strict=True):
        lg.tensor(values, chunks={0: 20}).to_zarr(folder, name)
    return folder


def trials(client, workload, store, seeds, folder):
    """Returns how many of the runs replayed steps."""
    session, replays = session_of(client), 0
    client.run(count_work)
    expected, work = workload(store), client.run(count_work)
    counts = {locale.name: work[locale.address] for locale in lg.locales() if work[locale.address]}
    for seed in seeds:
        eventually(lambda: len(lg.locales()) == 3, seconds=60)
        random, note = np.random.default_rng([seed, WORKLOADS.index(workload)]), folder / f"death {seed}"
        victim = random.choice([locale for locale in lg.locales() if locale.name in counts])
        fatal = random.integers(counts[victim.name]) + 1
        delay = random.uniform(0, 0.002) * (fatal < 0.7 * counts[victim.name] and random.random() < 0.5)
        client.run(count_work, fatal, delay, note, workers=[victim.address])
        settings = {"locograd.spare-every": str(random.choice(["0s", "20ms", "1h"]))}
        with dask.config.set(settings), warnings.catch_warnings(record=True, action="always") as caught:
            began, results, ended = time.time(), workload(store), time.time()
        assert victim.address not in session.addresses, f"seed {seed}: the run did not meet the death"
        assert began < float(note.read_text()) < ended
        for result, wanted in zip(results, expected, strict=True):
            np.testing.assert_allclose(result, wanted, rtol=1e-9, atol=1e-11, err_msg=f"seed {seed}")
        replays += any("replaying" in str(warning.message) for warning in caught)
    return replays


@pytest.mark.slow
@pytest.mark.parametrize("workload", [lbfgs, long_scan])  # other files kill a worker under the other three
def test_one_kill_gives_the_uninterrupted_result(workload, three, store, tmp_path):
    trials(three, workload, store, [1], tmp_path)


@pytest.mark.large
@pytest.mark.timeout(300)
@pytest.mark.parametrize("first", [0, 10, 20, 30])
@pytest.mark.parametrize("workload", WORKLOADS)
def test_200_kills_give_the_uninterrupted_result(workload, first, three, store, tmp_path):
    began, replays = time.monotonic(), trials(three, workload, store, range(first, first + 10), tmp_path)
    print(f"\n{workload.__name__}: 10 kills, {replays} of them replayed, in {time.monotonic() - began:.0f} s", end="")
    assert replays or workload is streamed_gradient  # which keeps no state

"""Fixtures: one shared cluster of real processes, and a planner that pretends to have several locales."""

import logging
import signal

import dask
import pytest
from distributed import Client, LocalCluster
from hypothesis import settings

import locograd as lg
from locograd import _placement
from locograd._plan import plan_for, program
from locograd._plan.key import Machine
from locograd._runtime import dispatch
from locograd._runtime.locales import Locale
from locograd._train import loader

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _seeded():
    lg.random.seed(0)


@pytest.fixture(autouse=True)
def _no_bars(monkeypatch):
    """What a test prints must not depend on how busy the machine is."""
    monkeypatch.setattr("locograd._progress._DELAY", float("inf"))


@pytest.fixture(scope="session")
def shared_cluster():
    """Made as a user would make their own, not by `lg.local_cluster`."""
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=logging.CRITICAL,
    ) as cluster:
        yield cluster


@pytest.fixture
def client(shared_cluster):
    # A client that a test closes inside this block would stay Dask's default scheduler.
    with dask.config.set(scheduler=None), Client(shared_cluster) as connected:
        yield connected


@pytest.fixture(params=["in process", "on a cluster"])
def anywhere(request):
    if request.param == "on a cluster":
        request.getfixturevalue("client")


@pytest.fixture
def pretend(monkeypatch):
    """Plans for several locales but runs in this process, checking that no task uses another locale's piece."""

    def checked_plan(key):
        plan = plan_for(key)
        ready = set(plan.given)
        for task in plan.tasks:
            assert all(plan.pieces[piece].locale == task.locale for piece in task.takes)
            assert ready >= set(task.takes)
            ready.update(task.gives)
        return plan

    def start(locales=3, threads=1, budget=1 << 30):
        machine = Machine(tuple(map(str, range(locales))), threads, budget)
        monkeypatch.setattr(dispatch, "machine_of", lambda _: machine)
        monkeypatch.setattr(dispatch, "plan_for", checked_plan)

    return start


@pytest.fixture
def tune(monkeypatch):
    """Makes the planner compile, or tile, even the smallest arrays."""

    def start(*, compiled=False, tiled=False):
        if compiled:
            monkeypatch.setattr(program, "_SMALLEST_KERNEL", 1)
            monkeypatch.setattr(program, "_SMALLEST_ONE_OFF", 1)
        if tiled:
            monkeypatch.setattr(program, "_TILE_BYTES", 1)
        plan_for.cache_clear()

    yield start
    plan_for.cache_clear()


@pytest.fixture
def several_locales(monkeypatch, pretend):
    """Like `pretend`, and the loader and `lg.locales()` see those locales too."""

    def start(count, memory=2 << 30):
        locales = [Locale(str(i), "", "", _memory=memory) for i in range(count)]
        pretend(count, budget=locales[0]._budget)
        for module in (_placement, loader):
            monkeypatch.setattr(module, "current_locales", lambda **_: locales)
        return locales

    return start

"""Fixtures: one shared cluster of real processes, and a planner that pretends to have several locales."""

import gc
import logging
import os
import signal

import dask
import pytest
from distributed import Client, LocalCluster
from distributed.utils import get_mp_context

import locograd as lg
from locograd._data import loader
from locograd._plan import plan_for
from locograd._plan.codegen import program
from locograd._plan.key import Machine
from locograd._plan.ranged import Points
from locograd._plan.schedule import tables, tasks
from locograd._runtime import dispatch
from locograd._runtime.client.cluster import _QUIET
from locograd._runtime.common.locales import Locale
from locograd._tensor import placement
from tests.support import eventually

_ON_LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": logging.CRITICAL}

# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


# The tests' arrays are tiny, and those that open a cluster mean it to compute. So do the processes that they start.
os.environ["DASK_LOCOGRAD__CLIENT_LIMIT"] = "0"
dask.config.set({"locograd.client-limit": 0})


def pytest_itemcollected(item):
    """The Makefile looks for these tests only in their own places, to spare the collection of all others."""
    for marker, place in {"peers": "_peers.py", "stand_in": "/tests/gpu/", "install": "/tests/examples/"}.items():
        assert not item.get_closest_marker(marker) or place in item.path.as_posix(), f"{item.nodeid} is not in {place}"


def pytest_collection_finish():
    """Or each full collection would walk over all modules and tests again."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seeded():
    lg.random.seed(0)


@pytest.fixture(autouse=True)
def _no_bars(monkeypatch):
    """What a test prints must not depend on how busy the machine is."""
    monkeypatch.setattr("locograd._base.progress._DELAY", float("inf"))


@pytest.fixture(autouse=True)
def _users_programs_get_the_defaults(request, monkeypatch):
    if request.path.parent.name in ("docs", "examples"):
        monkeypatch.delenv("DASK_LOCOGRAD__CLIENT_LIMIT")


@pytest.fixture(autouse=True)
def _scans_keep_their_chunks(monkeypatch):
    """The tests' states are so small that no scan would ever exchange a halo."""
    monkeypatch.setattr("locograd._runtime.client.loop_layout._LARGEST_RECUT", 0)


@pytest.fixture(scope="session")
def shared_cluster():
    """Made as a user would make their own, not by `lg.local_cluster`. It is quiet, for it idles through most tests."""
    with dask.config.set(_QUIET):
        cluster = LocalCluster(n_workers=2, threads_per_worker=1, **_ON_LOOPBACK)
    with cluster:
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


@pytest.fixture(params=["as ranges", "with collectives"])
def as_at_scale(request, monkeypatch, pretend):
    """Like `pretend`, and plans a few chunks as it would thousands, or one-off work as it would a resident step.

    `start` returns a list, which has a number for each plan: how many of its tasks were made that way.
    """

    def start(locales=3, **options):
        pretend(locales, **options)
        checked_plan, counts = dispatch.plan_for, []

        def plan_as_ranges(key):
            plan = checked_plan(key)
            counts.append(sum(any(isinstance(work.points, Points) for work in task.works) for task in plan.tasks))
            return plan

        def plan_with_collectives(key):
            plan = checked_plan(key._replace(collectives=True))
            counts.append(sum(task.collective is not None for task in plan.tasks))
            return plan

        monkeypatch.setattr(dispatch, "plan_for", plan_as_ranges if is_ranged else plan_with_collectives)
        plan_for.cache_clear()
        return counts

    if is_ranged := request.param == "as ranges":
        monkeypatch.setattr(tasks, "_FEWEST_RANGED", 1)
        monkeypatch.setattr(tasks, "_MOST_POINTS", 4)
        monkeypatch.setattr(tables, "_POINTS_AT_ONCE", 8)
    yield start
    plan_for.cache_clear()


@pytest.fixture
def several_locales(monkeypatch, pretend):
    """Like `pretend`, and the loader and `lg.locales()` see those locales too."""

    def start(count, memory=2 << 30):
        locales = [Locale(str(i), "", "", _memory=memory) for i in range(count)]
        pretend(count, budget=locales[0]._budget)
        for module in (placement, loader):
            monkeypatch.setattr(module, "current_locales", lambda **_: locales)
        return locales

    return start


@pytest.fixture(scope="module")
def mortal_cluster():
    """Real processes for tests to kill. Its nannies start another worker for each that dies."""
    settings = {
        "distributed.worker.multiprocessing-method": "forkserver",
        "distributed.deploy.lost-worker-timeout": "10m",  # on a busy machine, it would close a nanny in mid-restart
    }
    with dask.config.set(settings | _QUIET):
        # Workers are forked with these already imported, which would otherwise be most of each test's time.
        get_mp_context().set_forkserver_preload(
            ["locograd", "numba", "dask.array", "scipy.linalg", "distributed.nanny"]
        )
        with LocalCluster(n_workers=3, threads_per_worker=1, **_ON_LOOPBACK) as cluster:
            yield cluster


@pytest.fixture
def three(mortal_cluster):
    """A client of that cluster, which has three workers again."""
    mortal_cluster.scale(3)
    eventually(lambda: len(mortal_cluster.scheduler.running) == 3, seconds=60)
    with Client(mortal_cluster) as client:
        yield client


@pytest.fixture
def torch():
    """A fixture, so that the tests against PyTorch can be collected without it."""
    import torch

    torch.manual_seed(0)
    return torch

"""GPU locales exchange by NCCL. With one real GPU, two workers share it, and each tells NCCL of another host."""

import os
import signal
import time

import dask.config
import numpy as np
import psutil
import pytest

import locograd as lg
from locograd._backends.cuda import CupyNamespace, count_gpus
from locograd._backends.cuda.nccl import Communicator, NcclError
from locograd._runtime.client.runners import resident
from locograd._runtime.client.session import session_of
from tests.gpu.test_cluster import LABELS, X, assert_trains_as_the_cpu_does, expected, network  # noqa: F401
from tests.support import assert_same, eventually, plain_step, values_of

pytestmark = pytest.mark.timeout(400)  # workers start, and build every kernel

SEEN = []  # on a worker


def watch(dask_worker):
    """Notes NCCL's calls. The worker is reached by name, as this module's globals would be pickled by value."""
    from tests.gpu.test_nccl import SEEN

    enqueue, abort = Communicator.enqueue, Communicator.abort
    Communicator.enqueue = lambda *given: SEEN.extend(call.name for call in given[1]) or enqueue(*given)
    Communicator.abort = lambda communicator: abort(communicator) or SEEN.append("abort")


def seen():
    from tests.gpu.test_nccl import SEEN

    taken, SEEN[:] = set(SEEN), []
    return taken


def dask_setup(worker):
    """As a preload script, where there is one GPU."""
    os.environ["NCCL_HOSTID"] = f"host-{os.getpid()}"
    CupyNamespace.bus_id = lambda xp: str(os.getpid())


def listening():
    return {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}


def fail_to_join():
    def fail(*arguments):
        raise NcclError("no route")

    Communicator.join = fail


def never_join():
    Communicator.join = lambda *arguments: time.sleep(3)


def die_instead_of_sending():
    Communicator.enqueue = lambda *arguments: os.kill(os.getpid(), signal.SIGKILL)


@pytest.fixture
def two_gpus(cuda):
    settings = {"distributed.worker.preload": [__name__]} if count_gpus() == 1 else {}
    with dask.config.set(settings), lg.local_cluster(2, device="cuda") as client:
        client.run(watch)
        yield client


def test_it_is_the_default_and_is_aborted_when_a_peer_dies(expected, two_gpus):  # noqa: F811
    first, second = lg.locales()
    weights = values_of(assert_trains_as_the_cpu_does(expected))
    for names in two_gpus.run(seen).values():
        assert names >= {"ReduceScatter", "AllGather"}
    assert set().union(*two_gpus.run(listening).values()) <= {"127.0.0.1", "::1"}
    for name, value in values_of(assert_trains_as_the_cpu_does(expected)).items():
        assert_same(value, weights[name], 0)

    # Statistics are all-reduced. A maximum, and rows that do not divide evenly, are sent.
    def uneven():
        lg.random.seed(0)
        model = lg.nn.Sequential(lg.nn.Linear(256, 161), lg.nn.BatchNorm1d(161), lg.nn.Linear(161, 10))
        optimizer, x = lg.optim.SGD(model.parameters(), lr=0.1), lg.tensor(X, chunks={0: 32})
        return [plain_step(model, optimizer, x / x.max(0), lg.tensor(LABELS, chunks=32)).item() for _ in range(3)]

    losses = uneven()
    assert all(names >= {"AllReduce", "Send", "Recv"} for names in two_gpus.run(seen).values())
    session_of(two_gpus).group.destroy()
    eventually(lambda: "abort" in two_gpus.run(seen)[first.address])
    with dask.config.set({"locograd.nccl": False}):
        assert losses == pytest.approx(uneven(), rel=1e-4)
    assert not set().union(*two_gpus.run(seen).values()) - {"abort"}
    session_of(two_gpus).group.destroy()

    model, optimizer = network()
    batch = lg.tensor(X, chunks={0: 32}), lg.tensor(LABELS, chunks=32)
    for _ in range(2):
        plain_step(model, optimizer, *batch).item()
    two_gpus.run(die_instead_of_sending, workers=[second.address])
    with pytest.warns(UserWarning, match="a worker was lost"):
        assert plain_step(model, optimizer, *batch).item() == pytest.approx(expected[1][2], rel=1e-4)
    eventually(lambda: "abort" in two_gpus.run(seen, workers=[first.address])[first.address])


def test_if_it_cannot_start_the_host_is_used(expected, two_gpus, monkeypatch):  # noqa: F811
    two_gpus.run(fail_to_join, workers=[lg.locales()[1].address])
    with pytest.warns(UserWarning, match=r"NCCL could not start \(no route\)"):
        assert_trains_as_the_cpu_does(expected)
    eventually(lambda: "abort" in two_gpus.run(seen)[lg.locales()[0].address])
    two_gpus.run(never_join)
    session_of(two_gpus).group.destroy()
    monkeypatch.setattr(resident, "seconds", lambda name: 0.5)
    with pytest.warns(UserWarning, match="has not connected in 0.5 s"):
        assert_trains_as_the_cpu_does(expected)


@pytest.mark.parametrize(
    ("protocol", "is_asked_for", "calls"), [("tcp", False, 2), ("tls", False, 0), ("tls", True, 2)]
)
def test_under_tls_it_is_used_only_if_asked_for(protocol, is_asked_for, calls):
    group, verbs = object.__new__(resident.ProcessGroup), []
    group.addresses = [f"{protocol}://127.0.0.1:{port}" for port in (1, 2)]
    group.locales = [lg.Locale("", at, "127.0.0.1", "cuda:0", _gpu=at) for at in group.addresses]
    group._call = lambda verb, *arguments: verbs.append(verb) or np.zeros(2)
    group._join_nccl(is_asked_for)
    assert len(verbs) == calls

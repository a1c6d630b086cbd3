"""Ways to end a worker, and a small run to end it in."""

import os
import signal
import time

import numpy as np

import locograd as lg
from locograd import nn, optim
from locograd._runtime.client.session import session_of
from locograd._runtime.recovery.recorder import recorder_of
from tests.support import eventually


def pid_of(client, locale):
    return client.run(os.getpid, workers=[locale.address])[locale.address]


def kill(client, locale):
    os.kill(pid_of(client, locale), signal.SIGKILL)
    eventually(lambda: locale.address not in client.scheduler_info()["workers"])


def fatal(pid, number):
    """The identity, as an op that sends a signal to the process `pid` if it runs there."""

    class Fatal(lg.Op):
        signature = "i->i"

        def forward(self, xp, x):
            if os.getpid() == pid:
                os.kill(pid, number)
            return x

    return Fatal()


def die_at_call(owner, name, count, note):
    """On a worker: end this process at the `count`-th call of a method from now, and write the time to `note`."""
    method, calls = getattr(owner, name), iter(range(count, 0, -1))

    def counted(*arguments, **options):
        if next(calls, None) == 1:
            note.write_text(repr(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)
        return method(*arguments, **options)

    setattr(owner, name, counted)


def lose(client, *ranks):
    """As when these workers restart at their old addresses."""
    session = session_of(client)
    recorder = recorder_of(session)
    eventually(lambda: not (recorder._thread and recorder._thread.is_alive()))
    for address in [lg.locales()[rank].address for rank in ranks]:
        names = [name for each in session._copies.values() for (_, at), name in each.items() if at == address]
        session.call("release", {address: (names,)})
        session._note_restart(address)


def retire(client, locale):
    client.retire_workers([locale.address])
    forget(client.cluster, locale)


def forget(cluster, locale):
    """Close one worker as `cluster.scale` does when it shrinks, which does not retire it first."""
    del cluster.worker_spec[int(locale.name)]
    cluster.sync(cluster._correct_state)


def network():
    """Its first weight is large enough for each locale to hold a slice of it and of its moments."""
    lg.random.seed(1)
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 10)).astype("float64")
    return model, optim.Adam(model.parameters(), lr=0.01)


def table(rows=48):
    random = np.random.default_rng(0)
    return random.normal(size=(rows, 64)), random.integers(0, 10, rows)

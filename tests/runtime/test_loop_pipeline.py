"""The blocks of a long scan go to the workers several in a message, and still fail and recover one by one."""

import os
import signal

import numpy as np
import pytest

import locograd as lg
from locograd._runtime.client import pipeline
from locograd._runtime.client.runners.resident import ProcessGroup
from locograd._runtime.transport.control import ClientControl
from tests.support import assert_same


@pytest.fixture(autouse=True)
def _however_busy_the_machine(monkeypatch):
    monkeypatch.setattr(pipeline, "_SECONDS_IN_A_MESSAGE", 1e3)


def decay(rate, xs):
    return lg.scan(lambda u, x: (u * rate + x, None), lg.zeros(4, chunks=2), xs)[0].sum()


def check_decay(steps, chunks=None):
    xs, powers = np.random.default_rng(0).normal(size=steps), np.arange(steps)[::-1]
    results = lg.compute(*lg.value_and_grad(decay)(0.999, lg.tensor(xs, chunks=chunks)))
    np.testing.assert_allclose(results, [4 * xs @ 0.999**powers, 4 * xs @ (powers * 0.999 ** (powers - 1))], rtol=1e-9)


def test_a_message_holds_many_blocks(client, monkeypatch):
    messages = []
    for owner, name in (ClientControl, "send"), (ProcessGroup, "_by_scheduler"):
        send = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments, send=send: messages.append(1) or send(*arguments))
    check_decay(32 * 100)
    assert len(messages) < 2 * 100 / 6


def test_an_error_in_a_late_block_names_its_line_and_leaves_the_cluster_usable(client):
    table, indices = lg.arange(3.0), np.zeros(16 * 30, int)

    def total():
        return lg.scan(lambda c, i: (c + table[i] + 1, None), 0.0, lg.tensor(indices))[0]

    indices[16 * 20] = 7
    with pytest.raises(IndexError, match=r"test_loop_pipeline\.py"):
        total().item()
    indices[:] = 0
    assert_same(total(), np.float64(len(indices)))


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:.*replaying")
@pytest.mark.parametrize("chunks", [None, 500])
@pytest.mark.parametrize("moment", [20, 70, 130, 190])
def test_a_worker_dies_with_many_blocks_under_way(moment, chunks, three, monkeypatch):
    pid, submit, calls = min(three.run(os.getpid).values()), pipeline.Pipeline.submit, []
    groups = set()

    def submit_and_kill(self, *arguments):
        calls.append(1)
        if len(calls) == moment:
            os.kill(pid, signal.SIGKILL)
        kept = submit(self, *arguments)
        groups.update(running[1] for execution, _ in self._running if (running := execution.running()))
        return kept

    monkeypatch.setattr(pipeline.Pipeline, "submit", submit_and_kill)
    check_decay(32 * 100, chunks)
    assert len(calls) >= moment and len(groups) <= 4

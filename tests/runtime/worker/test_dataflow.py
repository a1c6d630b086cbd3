"""A step's messages overlap its programs: seen from the order of events on one locale, whose peer is always late."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._backends.namespace import HOST
from locograd._ops.linalg.contract import Contract
from locograd._plan.codegen import program
from locograd._plan.key import Arrangement
from locograd._plan.local import local_plans
from locograd._plan.schedule import collectives
from locograd._runtime import dispatch
from locograd._runtime.worker.dataflow import Dataflow
from tests.support import plain_step

WIDTHS = (200, 220, 240, 260)  # each weight is large enough for its update to be shared
LAYER_OF = {columns: layer for layer, columns in enumerate(WIDTHS[:-1])}


class LatePeer:
    """Stands in for an `Exchange`. It answers only when it is waited for, and then only the oldest round."""

    rank = 0

    def __init__(self, events, in_order):
        self.events, self.in_order, self.unanswered, self.posted = events, in_order, {}, []

    def note(self, verb, shapes):
        self.events += [f"{verb} {LAYER_OF[s[1]]}" for s in shapes if len(s) == 2 and min(s) > 99]

    def post(self, tag, round):
        self.note("send", [array.shape for send in round.sends for array in send.arrays])
        self.posted.append(tag)
        assert not self.in_order or self.posted == sorted(self.posted)
        if round.receives:
            self.unanswered[tag] = round

    def wait(self):
        round = self.unanswered.pop(next(iter(self.unanswered)))
        self.note("receive", [shape for receive in round.receives for shape, _ in receive.specs])

    def collect(self, tag, round):
        arrays = [[np.ones(*spec) for spec in receive.specs] for receive in round.receives]
        return None if tag in self.unanswered else arrays

    def poll(self):
        return False

    def check(self):
        pass


def leaving_in_place(runner, jobs, job, *rest):
    """As on a cluster, the next plan finds each chunk on the locale that made it."""
    jobs.append(job)
    execution = runner(job, *rest)
    for array, (edges, pieces) in zip(execution.kept, job.plan.results[job.fetched :], strict=True):
        array.arrangement = Arrangement(edges, tuple(str(job.plan.pieces[piece].locale) for piece in pieces))
    return execution


@pytest.fixture
def events_of(pretend, tune, monkeypatch):
    """Of the second step of training, on the first of two locales. `x` stands for a matrix product."""
    monkeypatch.setattr(collectives, "_BUCKET_BYTES", 1 << 17)
    monkeypatch.setattr(program, "_SMALLEST_KERNEL", 1 << 60)
    monkeypatch.setattr(program, "_LARGE_STEP", 1 << 60)
    tune()
    pretend(locales=2)

    def run(chunk, in_order=False):
        jobs, events, runner, product = [], [], dispatch.run_in_process, Contract.forward
        monkeypatch.setattr(dispatch, "run_in_process", partial(leaving_in_place, runner, jobs))
        monkeypatch.setattr(Contract, "forward", lambda *operands: events.append("x") or product(*operands))
        model = nn.Sequential(*(m for pair in pairwise(WIDTHS) for m in (nn.Linear(*pair), nn.Tanh())))
        optimizer, x = optim.SGD(model.parameters(), lr=0.1), lg.ones((8, WIDTHS[0]), "float32", chunks={0: chunk})
        plain_step(model, optimizer, x, np.zeros(8, int))
        plain_step(model, optimizer, x, np.zeros(8, int))
        plan, payloads = jobs[-1].plan, jobs[-1].payloads
        pieces = {piece: np.ones(plan.pieces[piece].shape, plan.pieces[piece].dtype) for piece in plan.given}
        events.clear()
        flow = Dataflow(local_plans(plan)[0], hosts=(0, 1))
        flow.run(pieces, dict(enumerate(payloads)), LatePeer(events, in_order), HOST)
        assert all(piece in pieces for result in flow.results for piece in result)
        return ", ".join(events)

    return run


@pytest.mark.parametrize("in_order", [False, True])
def test_a_layer_waits_only_for_its_own_weight_and_its_gradient_leaves_at_once(events_of, in_order):
    gathering = "send 0, send 1, send 2, receive 0, x, receive 1, x, receive 2, x"
    reducing = "x, send 2, x, x, send 1, x, x, send 0, receive 2, receive 1, receive 0"
    assert events_of(chunk=4, in_order=in_order) == f"{gathering}, {reducing}"


def test_of_several_chunks_the_first_overlaps_the_weights_and_the_last_the_gradients(events_of):
    events = events_of(chunk=2)
    assert "receive 0, x, receive 1, x, receive 2, x" in events and "x, send 2, x, x, send 1, x, x, send 0" in events

"""Loops written by hand stay flat, or say why they do not."""

import gc

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._graph import node, topological
from locograd._plan import plan_for
from locograd.optim import _update
from tests.support import assert_same, plain_step


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reads_the_loss", "chunks", "anywhere"),
    [
        (False, 40, "in process"),
        (True, None, "in process"),
        (False, 40, "on a cluster"),
        pytest.param(True, None, "on a cluster", marks=pytest.mark.large),
    ],
    indirect=["anywhere"],
)
def test_hand_written_descent_stays_flat(reads_the_loss, chunks, anywhere, request):
    target = np.linspace(0, 1, 100)
    w, b = lg.zeros(100, chunks=chunks, requires_grad=True), lg.tensor(1.0, requires_grad=True)

    def after(steps):
        """The largest graph behind a leaf, the plans made so far, and the nodes alive."""
        largest = 0
        for _ in range(steps):
            loss = ((w - target) ** 2).sum() + b * b
            loss.backward()
            assert not reads_the_loss or loss.item() > 0
            with lg.no_grad():
                for leaf in (w, b):
                    leaf -= 0.01 * leaf.grad
                    leaf.grad = None
            largest = max(largest, len(topological([w._node, b._node])))
        gc.collect()
        return largest, plan_for.cache_info().misses, sum(type(item) is node.Node for item in gc.get_objects())

    early, late = after(30), after(50)
    assert late[0] <= early[0] and late[1] == early[1] and late[2] <= early[2] + early[0]
    assert_same(w, target * (1 - 0.98**80))
    if "client" in request.fixturenames:
        assert len(request.getfixturevalue("shared_cluster").scheduler.tasks) < 150


def test_accumulated_gradients_stay_shallow():
    w = lg.tensor(1.0, requires_grad=True)
    for step in range(300):
        (w * step).backward()
    assert w.grad._node.depth < 80 and w.grad.item() == sum(range(300))


def test_a_graph_that_keeps_growing_warns_once(monkeypatch):
    monkeypatch.setattr(node, "_DEEPEST_GRAPH", 50)
    total = lg.zeros(())
    with pytest.warns(UserWarning, match="over 50 ops") as caught:
        for _ in range(100):
            total += 1
    assert [warning.filename for warning in caught] == [__file__]


def test_keeping_many_old_parameters_alive_warns_once(monkeypatch):
    gc.collect()
    monkeypatch.setattr(_update, "_MOST_OLD_VALUES", len(_update._OLD_VALUES) + 10)
    model, outputs = nn.Linear(2, 2), []
    optimizer = optim.SGD(model.parameters())
    with pytest.warns(UserWarning, match="earlier steps are being kept alive") as caught:
        for _ in range(20):
            outputs.append(model(np.ones(2)))
            plain_step(model, optimizer, np.ones((1, 2)), [0])
    assert len(caught) == 1

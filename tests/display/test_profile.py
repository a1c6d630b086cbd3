"""A profile charges each op's time to the op, the direction and the locale, under every runner."""

import time

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._runtime import dispatch
from locograd._runtime.client import stopwatch
from tests.support import assert_same, plain_step


def costs_of(profile, op):
    return {row.locale: row for row in profile.rows if row.op == op}


def test_training_steps_are_charged_to_each_locale_and_give_the_same_losses(anywhere):
    def train():
        lg.random.seed(0)
        model = nn.Linear(3, 2)
        optimizer, x = optim.SGD(model.parameters()), lg.tensor(np.ones((8, 3)), chunks={0: 4})
        return [plain_step(model, optimizer, x, np.zeros(8, int)).item() for _ in range(3)]

    with lg.profile() as p:
        losses = train()
    rows = p.rows
    assert losses == train() and p.rows == rows and not stopwatch._TOTALS
    products = costs_of(p, "contract")
    assert set(products) == {locale.name for locale in lg.locales()}
    assert all(row.forward > 0 and row.backward > 0 for row in products.values())
    assert costs_of(p, "optimizer step") and not any(row.backward for row in costs_of(p, "optimizer step").values())
    assert str(p).split()[:4] == ["op", "locale", "forward", "ms"] and len(p.table(2).splitlines()) == 4


def test_one_off_work_is_counted_by_its_chunks(anywhere):
    calls = []
    for chunks in (4, 2):
        with lg.profile() as p:
            assert "nothing was computed" in str(p)
            assert_same(lg.exp(lg.tensor(np.arange(8.0), chunks=chunks)), np.exp(np.arange(8.0)))
        assert len(costs_of(p, "exp")) == len(lg.locales()) and not any(row.backward for row in p.rows)
        calls.append(sum(row.calls for row in p.rows))
    assert calls[1] == 2 * calls[0]


def test_seconds_are_those_of_the_calls(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(time, "perf_counter", lambda: next(ticks) / 4)
    with lg.profile() as p:
        lg.grad(lambda x: lg.tanh(x).sum())(lg.tensor(np.ones(4))).compute()
    assert all(row.forward + row.backward == row.calls / 4 for row in p.rows)
    assert sum(row.forward for row in costs_of(p, "tanh").values()) == 0.25 < sum(row.backward for row in p.rows)


def test_the_backward_pass_of_a_loop_counts_as_backward():
    w = lg.tensor(np.eye(2), requires_grad=True)
    with lg.profile() as p:
        lg.scan(lambda h, _: (lg.tanh(h @ w), None), lg.ones(2), length=40)[0].sum().backward()
        w.grad.compute()
    assert sum(row.forward for row in p.rows) > 0 < sum(row.backward for row in p.rows)


@pytest.mark.parametrize("length", [3, 20])
def test_rows_are_named_after_what_was_recorded(length):
    w = lg.ones((4, 4), chunks=2, requires_grad=True)
    with lg.profile() as p:
        state = lg.scan(lambda h, _: (lg.tanh(h @ w), None), lg.ones((4, 4)), length=length)[0]
        lg.logsumexp(lg.checkpoint(lg.exp)(state)).backward()
        w.grad.compute()
    names = {row.op for row in p.rows}
    assert {"scan", "checkpoint", "logsumexp"} <= names
    assert not names & {"member", "from_one", "call", "loop", "pullback"}
    assert not any(row.forward for row in p.rows if row.op == "gradient")


def test_outside_a_profile_the_plan_holds_no_stopwatch():
    node = lg.exp(lg.tensor(np.ones(3)))._node
    plain = dispatch.prepare([node])[0].plan
    with lg.profile():
        assert dispatch.prepare([node])[0].plan is not plain
        with pytest.raises(lg.LocogradError, match="do not nest"), lg.profile():
            pass
    assert dispatch.prepare([node])[0].plan is plain

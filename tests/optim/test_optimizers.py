"""Optimizers against their formulas in NumPy, and their state."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd.optim import _update
from tests.support import assert_same

START = np.linspace(-1, 2, 7)


def descend(optimizer, w, steps):
    for _ in range(steps):
        optimizer.zero_grad()
        (w**4 / 4).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("chunks", [None, 3])
def test_adamw_and_sgd_follow_their_formulas(chunks, anywhere):
    a, b = (lg.tensor(START, chunks=chunks, requires_grad=True) for _ in range(2))
    descend(optim.AdamW([a], lr=0.1, weight_decay=0.2), a, 4)
    descend(optim.SGD([b], lr=0.05, momentum=0.9), b, 4)
    adam, sgd, mean, square, velocity = START, START, 0, 0, 0
    for step in range(1, 5):
        mean, square = 0.9 * mean + 0.1 * adam**3, 0.999 * square + 0.001 * adam**6
        adam = 0.98 * adam - 0.1 * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.999**step)) + 1e-8)
        velocity = 0.9 * velocity + sgd**3
        sgd = sgd - 0.05 * velocity
    assert_same(a, adam)
    assert_same(b, sgd)
    assert a.chunks == lg.tensor(START, chunks=chunks).chunks


def test_a_state_dict_resumes_exactly():
    w = lg.tensor(START, requires_grad=True)
    optimizer = optim.Adam([w], lr=0.1)
    descend(optimizer, w, 3)
    twin, state = lg.tensor(w, requires_grad=True), optimizer.state_dict()
    descend(optimizer, w, 3)
    resumed = optim.Adam([twin])
    resumed.load_state_dict(state)
    descend(resumed, twin, 3)
    assert_same(twin, w.compute(), 0)
    assert (resumed.step_count, resumed.lr) == (6, 0.1)


@pytest.mark.parametrize("dtype", ["float64", lg.bfloat16], ids=["float64", "bfloat16"])
@pytest.mark.parametrize("kind", [optim.SGD, optim.AdamW, optim.Muon, optim.LBFGS, optim.NoOp])
def test_a_step_does_not_move_the_random_numbers(kind, dtype):
    w = lg.ones((2, 2), dtype, requires_grad=True)
    optimizer = kind([w], lr=0.1, **{"max_iter": 1} if kind is optim.LBFGS else {})

    def closure():
        optimizer.zero_grad()
        (loss := (w * w).sum()).backward()
        return loss

    def draws(between):
        lg.random.seed(1)
        return [(lg.random.uniform().item(), between())[0] for _ in range(3)]

    expected = draws(lambda: None)
    assert draws(lambda: optimizer.step(closure)) == expected
    assert len(set(expected)) == optimizer.step_count == 3


def test_a_loop_with_dropout_is_the_same_when_chunked_retried_or_resumed(monkeypatch, tmp_path):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    def train(chunks=None, is_retried=False, is_resumed=False):
        lg.random.seed(1)
        w = lg.tensor(START, chunks=chunks, requires_grad=True)
        optimizer = optim.Adam([w], lr=0.1)
        for _ in range(3):
            optimizer.zero_grad()
            (nn.functional.dropout(w) ** 2).sum().backward()
            if is_retried:
                with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                    patch.setattr(_update.Update, "wait", interrupted)
                    optimizer.step()
            optimizer.step()
            if is_resumed:
                lg.save(optimizer.state_dict(), tmp_path / "state")
                optimizer = optim.Adam([w])
                optimizer.load_state_dict(lg.load(tmp_path / "state"))
        return w.compute()

    expected = train()
    assert len(set(abs(expected - START).round(3))) > 3  # each step had a mask of its own
    for options in ({"chunks": ((2, 0, 5),)}, {"is_retried": True}, {"is_resumed": True}):
        assert_same(train(**options), expected)


def test_groups_have_their_own_options_and_a_parameter_without_a_gradient_stays():
    a, b, idle = (lg.tensor(1.0, requires_grad=True) for _ in range(3))
    optimizer = optim.SGD([{"params": [a, idle]}, {"params": b, "lr": 0.5}], lr=0.25, weight_decay=1)
    (a + b).backward()
    optimizer.step()
    assert (a.item(), b.item(), idle.item()) == (0.5, 0, 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: optim.SGD([]), "no parameters"),
        (lambda w: optim.SGD(w), "list of tensors"),
        (lambda w: optim.SGD([w * 2]), "trains leaves"),
        (lambda w: optim.SGD([w, w]), "twice"),
        (lambda w: optim.Adam([w], lr=-1), "lr must not be negative"),
        (lambda w: optim.Adam([w], betas=(0.9, 1)), "betas"),
    ],
)
def test_bad_arguments_are_refused_by_name(make, message):
    with pytest.raises(lg.LocogradError, match=message):
        make(lg.ones(2, requires_grad=True))


def test_a_step_without_gradients_changes_nothing():
    w = lg.ones(2, requires_grad=True)
    optim.Adam([w]).step()
    assert_same(w, np.ones(2))


def test_the_state_of_a_half_precision_parameter_is_float32():
    w = lg.ones((), lg.bfloat16, requires_grad=True)
    optimizer = optim.Adam([w])
    for gradient in (1.0, 0.0):
        w.grad = gradient
        optimizer.step()
    assert w.compute().dtype == lg.bfloat16
    assert_same(optimizer.state[w]["exp_avg_sq"], np.float32(0.001 * 0.999), 1e-9)


def test_retain_graph_keeps_a_loss_differentiable_after_a_step():
    w = lg.tensor(3.0, requires_grad=True)
    loss = w * w
    loss.backward(retain_graph=True)
    optim.SGD([w], lr=1).step()
    loss.backward()
    assert w.grad.item() == 12

"""Muon against its formulas in NumPy; optimizers that step as one; clipping."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._plan import plan_for
from locograd._runtime import dispatch
from tests.support import assert_same, plain_step, values_of

X, LABELS = np.random.default_rng(0).normal(size=(7, 4)), np.arange(7) % 2


def muon_in_numpy(w, gradient_at, steps, lr, b=0.95, decay=0.1):
    m = 0
    for _ in range(steps):
        g = gradient_at(w)
        m = b * m + (1 - b) * g
        u = (1 - b) * g + b * m
        is_tall = w.shape[0] > w.shape[1]
        x = (u.T if is_tall else u) / np.linalg.norm(u)
        for _ in range(5):
            a = x @ x.T
            x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
        w = (1 - lr * decay) * w - lr * 0.2 * np.sqrt(max(w.shape)) * (x.T if is_tall else x)
    return w


@pytest.mark.parametrize(("shape", "chunks"), [((3, 5), None), ((5, 3), ((2, 3), (3,))), ((4, 4), ((1, 3), (3, 1)))])
def test_muon_follows_its_formulas_whole_or_chunked(shape, chunks, pretend):
    pretend(2)
    start = np.random.default_rng(0).normal(size=shape)
    w = lg.tensor(start, chunks=chunks, requires_grad=True)
    optimizer = optim.Muon([w], 0.1)
    for _ in range(10):
        optimizer.zero_grad()
        (w**4 / 4).sum().backward()
        optimizer.step()
    assert_same(w, muon_in_numpy(start, lambda w: w**3, 10, 0.1), 1e-9)


def test_muon_only_decays_a_matrix_whose_gradient_is_zero_and_refuses_a_vector():
    w = lg.ones((2, 3), requires_grad=True)
    w.grad = np.zeros((2, 3))
    optim.Muon([w], 0.5).step()
    assert_same(w, np.full((2, 3), 0.95))
    with pytest.raises(lg.ShapeError, match=r"matrices, not a tensor of shape \(3,\)"):
        optim.Muon([lg.ones(3, requires_grad=True)])


class Tied(nn.Module):
    def __init__(self):
        self.position = nn.Parameter(np.zeros((5, 4)))
        self.embed, self.block, self.head = nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False)
        self.head.weight = self.embed.weight
        self.late = nn.Linear(4, 4, bias=False)


def test_muon_adamw_gives_only_hidden_matrices_to_muon_unless_told_otherwise():
    optimizer = optim.muon_adamw(Tied())
    assert optimizer.split == {
        "Muon": ["block.weight", "late.weight"],
        "AdamW": ["position", "embed.weight", "block.bias"],
    }
    muon, adamw = optimizer.param_groups
    assert (muon["lr"], adamw["lr"], adamw["betas"], adamw["weight_decay"]) == (0.02, 3e-4, (0.9, 0.95), 0.01)
    assert "\n  late.weight\nAdamW(3 tensors, lr=0.0003" in repr(optimizer)
    assert optim.muon_adamw(Tied(), muon="head.*", adamw=["b*", "late.weight"]).split["Muon"] == ["embed.weight"]
    assert optim.muon_adamw(nn.Linear(2, 2)).split["Muon"] == []
    with pytest.raises(lg.LocogradError, match="no parameter is called 'tail'"):
        optim.muon_adamw(Tied(), adamw="tail")


def two_layers():
    lg.random.seed(0)
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)).astype("float64")


def test_a_composite_equals_its_optimizers_and_resumes_from_its_state(anywhere):
    def parts(model):
        first, *others = model.parameters()
        return optim.Muon([first], 0.1), optim.RAdam(others, 0.1)

    apart, together, resumed = two_layers(), two_layers(), two_layers()
    optimizers, composite = parts(apart), optim.Composite(*parts(together))
    for step in range(4):
        if step == 2:
            weights, state = together.state_dict(), composite.state_dict()
        plain_step(together, composite, X, LABELS)
        optimizers[1].zero_grad()
        plain_step(apart, optimizers[0], X, LABELS)
        optimizers[1].step()
    successor = optim.Composite(*parts(resumed))
    resumed.load_state_dict(weights)
    successor.load_state_dict(state)
    for _ in range(2):
        plain_step(resumed, successor, X, LABELS)
    assert [item.step_count for item in (composite, successor, *successor.optimizers)] == [4] * 4
    np.testing.assert_equal(values_of(resumed), values_of(together))
    for actual, expected in zip(values_of(together).values(), values_of(apart).values(), strict=True):
        assert_same(actual, expected)


@pytest.mark.slow
def test_a_matrix_whose_update_is_spread_over_workers_trains_as_on_one(request):
    def train():
        lg.random.seed(0)
        model = nn.Sequential(nn.Linear(4, 256), nn.Linear(256, 131), nn.Linear(131, 2)).astype("float64")
        options = {"accumulate": 2, "clip_grad_norm": 0.1, "progress": False}
        trainer = lg.Trainer(model, optim.muon_adamw(model), nn.functional.cross_entropy, **options)
        trainer.fit(lg.DataLoader(X[:6], LABELS[:6], batch_size=3), epochs=3)
        return model[1].weight.compute()

    expected = train()
    request.getfixturevalue("client")
    assert_same(train(), expected, 1e-8)


def test_a_composite_fails_whole_and_shares_no_parameter():
    model = two_layers()
    composite = optim.muon_adamw(model)
    with pytest.raises(lg.LocogradError, match="label 2"):
        plain_step(model, composite, X, LABELS + 1)
    assert (composite.step_count, composite.state) == (0, {})
    with pytest.raises(lg.LocogradError, match="two of the Composite's"):
        optim.Composite(composite, optim.SGD(model.parameters()))


def test_noop_and_frozen_parameters_stay_as_they_are():
    model, before = two_layers(), values_of(two_layers())
    trainer = lg.Trainer(model, optim.NoOp(), nn.functional.cross_entropy, progress=False)
    assert len(set(trainer.fit(lg.DataLoader(X, LABELS, batch_size=7), steps=2).losses)) == 1
    assert trainer.optimizer.step_count == 2
    model[0].requires_grad_(False)
    plain_step(model, optim.muon_adamw(model), X, LABELS)
    assert [name for name, value in values_of(model).items() if (value == before[name]).all()] == ["0.weight", "0.bias"]


@pytest.mark.parametrize("order", [2, 1, np.inf])
def test_the_clipping_norm_is_global_and_comes_with_the_step(order, anywhere, monkeypatch):
    values = np.arange(-3.0, 7)
    a, b = lg.tensor(values[:7], chunks=((2, 0, 5),), requires_grad=True), lg.tensor(values[7:], requires_grad=True)
    runs, prepare = [], dispatch.prepare
    monkeypatch.setattr(dispatch, "prepare", lambda *given, **options: runs.append(1) or prepare(*given, **options))
    loss = ((a * a).sum() + (b * b).sum()) / 2
    loss.backward()
    norm = nn.utils.clip_grad_norm_([a, b, a], 2.0, order)
    optim.SGD([a, b], lr=1).step()
    assert norm.item() == pytest.approx(np.linalg.norm(values, order)) and loss.item() == 52.5 and len(runs) == 1
    assert_same(lg.concatenate([a, b]), values * (1 - 2 / (np.linalg.norm(values, order) + 1e-6)))


def test_clipping_leaves_small_gradients_and_can_refuse_infinite_ones():
    w = lg.zeros(2, requires_grad=True)
    assert nn.utils.clip_grad_norm_(w, 1).item() == 0
    w.grad = [3.0, -4.0]
    assert nn.utils.clip_grad_norm_(w, 6).item() == 5 and w.grad.tolist() == [3, -4]
    nn.utils.clip_grad_value_(w, 3.5)
    assert w.grad.tolist() == [3, -3.5]
    w.grad = [np.inf, 0]
    with pytest.raises(lg.LocogradError, match="norm is inf"):
        nn.utils.clip_grad_norm_(w, 1, error_if_nonfinite=True)


def test_neither_a_cycle_of_rate_and_momentum_nor_radams_switch_plans_anew():
    model = two_layers()
    optimizer = optim.RAdam(model.parameters())
    scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
    for step in range(10):
        if step == 2:
            misses = plan_for.cache_info().misses
        plain_step(model, optimizer, X, LABELS)
        scheduler.step()
    assert plan_for.cache_info().misses == misses
    with pytest.raises(lg.LocogradError, match="all of its 10 total_steps"):
        scheduler.step()

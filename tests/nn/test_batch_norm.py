"""BatchNorm's statistics are global, and its buffers cost no extra work or history."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._graph import topological
from locograd._runtime import dispatch
from locograd._tensor import evaluation
from locograd.nn import functional
from tests.support import assert_same, plain_step, values_of

RANDOM = np.random.default_rng(0)
X, LABELS = RANDOM.normal(3, 2, (23, 3)), RANDOM.integers(0, 3, 23)


def deep(blocks):
    """The first layer's statistics depend on no parameter."""
    return nn.Sequential(*(layer for _ in range(blocks) for layer in (nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Tanh())))


@pytest.fixture
def extra_runs(monkeypatch):
    """The runs other than an optimizer's steps."""
    runs, start = [], evaluation.start
    monkeypatch.setattr(evaluation, "start", lambda *given, **options: runs.append(1) or start(*given, **options))
    return runs


def test_statistics_are_those_of_all_chunks(anywhere):
    layer = nn.BatchNorm1d(1, eps=1e-30).double()
    values = np.array([[0.0], [2], [4], [10]])
    x = lg.tensor(values, chunks=((3, 1), (1,)))
    assert_same(layer(x), (values - 4) / np.sqrt(14))
    state = values_of(layer)
    assert state["running_mean"].item() == pytest.approx(0.4)
    assert state["running_var"].item() == pytest.approx(0.9 + 0.1 * 56 / 3) == pytest.approx(2.7667, abs=1e-4)
    assert_same(layer.eval()(x), (values - 0.4) / np.sqrt(0.9 + 0.1 * 56 / 3))
    assert layer.num_batches_tracked.item() == 1


@pytest.mark.parametrize(("dtype", "each"), [("float32", 2), ("float64", 3)])
def test_a_layer_costs_one_exchange_each_way_and_in_float64_one_more(pretend, dtype, each):
    def exchanges(blocks):
        model, x = deep(blocks).astype(dtype), lg.tensor(X, dtype, chunks={0: 12}, requires_grad=True)
        lg.square(model(x)).sum().backward()
        results = [x.grad, *model.buffers()]
        return len(dispatch.prepare([], [each._node for each in results], repeated=True)[0].plan.collectives)

    pretend(2)
    assert exchanges(5) - exchanges(2) == 3 * each


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("offset", [0, 1e4, 1234567.8])
def test_a_large_offset_costs_float32_no_accuracy(tune, compiled, offset):
    random = np.random.default_rng(1)
    values = (offset + random.normal(size=(20_001, 16))).astype("float32")
    values[:, 0] = offset
    seed, exact = random.normal(size=values.shape).astype("float32"), values.astype(float)
    spread = np.sqrt(exact.var(0) + 1e-5)
    expected = (exact - exact.mean(0)) / spread
    slope = (seed - seed.mean(0, float) - expected * (seed * expected).mean(0)) / spread
    tune(compiled=compiled)
    layer, x = nn.BatchNorm1d(16, momentum=1.0), lg.tensor(values, chunks={0: 15_000}, requires_grad=True)
    (result := layer(x)).backward(seed)
    found = lg.compute(result, x.grad, layer.running_var)
    for ours, wanted in zip(found, (expected, slope, exact.var(0, ddof=1)), strict=True):
        assert_same(ours, wanted.astype("float32"), 2e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_second_derivatives_are_those_of_the_plain_formula(dtype):
    def plain(x):
        return (x - x.mean(0)) / lg.sqrt(x.var(0) + 1e-5)

    def curvature(normalise, dtype):
        slope = lg.grad(lambda x: (lg.sin(normalise(x)) * LABELS[:, None].astype(dtype)).sum())
        return lg.grad(lambda x: lg.square(slope(x) + x).sum())(lg.tensor(X, dtype, chunks={0: 9})).compute()

    found = curvature(lambda x: functional.batch_norm(x, None, None, training=True), dtype)
    assert_same(found, curvature(plain, "float64").astype(dtype), 1e-5 if dtype == "float32" else 1e-11)


def test_a_changing_momentum_needs_no_new_plan():
    layer, plans = nn.BatchNorm1d(3).double(), set()
    for layer.momentum in (0.1, 0.2, 0.7):
        layer.reset_running_stats()
        layer(X)
        plans.add(id(dispatch.prepare([layer.running_mean._node])[0].plan))
        assert_same(layer.running_mean, layer.momentum * X.mean(0))
    assert len(plans) == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_a_step_computes_a_deep_networks_buffers_in_its_one_run(frozen, extra_runs):
    model = nn.Sequential(deep(8).requires_grad_(not frozen), nn.Linear(3, 3))
    optimizer = optim.SGD(model.parameters())
    for _ in range(3):
        plain_step(model, optimizer, X, LABELS)
        assert max(len(topological([t._node])) for name, t in model.state_dict().items() if "num_" not in name) <= 3
    assert not extra_runs


def test_without_steps_the_buffers_are_computed_together_now_and_then(extra_runs):
    model, sizes = deep(6).double(), []
    for _ in range(40):
        model(X)
        sizes.append(len(topological([buffer._node for buffer in model.buffers()])))
    assert 1 <= len(extra_runs) <= 3 and max(sizes) < 20 * sizes[0]
    assert_same(model[0].running_mean, X.mean(0) * (1 - 0.9**40))


def test_the_trainer_gives_the_plain_loops_buffers_and_keeps_no_history(anywhere):
    models = [deep(2).double() for _ in range(2)]
    models[1].load_state_dict(models[0].state_dict())
    optimizers = [optim.SGD(model.parameters(), lr=0.1) for model in models]
    for _ in range(2):
        for start in range(0, 23, 10):
            plain_step(models[0], optimizers[0], X[start : start + 10], LABELS[start : start + 10])
    loader = lg.DataLoader(X, LABELS, batch_size=10)
    trainer = lg.Trainer(models[1], optimizers[1], functional.cross_entropy, progress=False)
    trainer.fit(loader, epochs=2, validation=lg.DataLoader(X, LABELS, batch_size=23))
    assert max(buffer._node.depth for buffer in models[1].buffers()) == 1
    for ours, expected in zip(*(values_of(model).values() for model in models), strict=True):
        assert_same(ours, expected)


def test_a_checkpointed_layer_is_updated_once():
    layer, x = nn.BatchNorm1d(3).double(), lg.tensor(X, chunks={0: 9})
    (lg.checkpoint(layer)(x) ** 3).sum().backward()
    optim.SGD(layer.parameters()).step()
    assert_same(layer.running_mean, 0.1 * X.mean(0))


def test_what_cannot_be_normalised_is_refused_and_changes_nothing():
    layer = nn.BatchNorm1d(3)
    before = values_of(layer)
    for x, complaint in ((X[:1], "one value for each channel"), (X[:, :2], "has 2 channels"), (X[0], "is not")):
        with pytest.raises(lg.ShapeError, match=complaint):
            layer(x)
    with pytest.raises(lg.LocogradError, match="changes a buffer"):
        lg.scan(lambda x, _: (layer(x), None), lg.tensor(X, "float32"), length=2)
    for name, value in values_of(layer).items():
        assert_same(value, before[name], 0)

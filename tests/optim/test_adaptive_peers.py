"""The adaptive optimizers and averaged models against PyTorch's: their values, and states that cross both ways."""

from inspect import signature

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from tests.support import assert_same, plain_step, values_of

pytestmark = pytest.mark.peers

RANDOM = np.random.default_rng(0)
X, LABELS, START = RANDOM.normal(size=(23, 4)), RANDOM.integers(0, 3, 23), RANDOM.normal(size=(5, 3))
CASES = [
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "momentum": 0.5, "centered": True, "weight_decay": 0.1, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.3, "weight_decay": 0.1, "maximize": True}),
    ("Adadelta", {"rho": 0.5, "weight_decay": 0.1, "maximize": True}),
    ("Adamax", {"betas": (0.5, 0.6), "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    ("NAdam", {"weight_decay": 0.1, "momentum_decay": 0.5}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True}),
]


@pytest.fixture
def torch(torch):
    """NAdam's scalar state has the default dtype."""
    torch.set_default_dtype(torch.float64)
    yield torch
    torch.set_default_dtype(torch.float32)


def descend(optimizer, steps):
    (w,) = optimizer.param_groups[0]["params"]
    for _ in range(steps):
        optimizer.zero_grad()
        (abs(w) ** 4).sum().backward()
        optimizer.step()


@pytest.mark.parametrize("name", sorted(dict(CASES)))
def test_the_arguments_and_defaults_are_pytorchs(name, torch):
    ours, theirs = (
        [(p.name, p.default) for p in signature(getattr(package, name)).parameters.values() if p.name not in out]
        for package, out in ((optim, ["hints"]), (torch.optim, ["foreach", "fused", "capturable", "differentiable"]))
    )
    assert ours == theirs


@pytest.mark.parametrize("start", [START, START + 1j * START[::-1]], ids=["real", "complex"])
@pytest.mark.parametrize(("name", "options"), CASES)
def test_a_run_follows_pytorchs_and_their_states_cross(name, options, start, torch, pretend):
    pretend(2)
    w, v = lg.tensor(start, chunks=((2, 0, 3), (1, 2)), requires_grad=True), torch.tensor(start, requires_grad=True)
    ours, theirs = getattr(optim, name)([w], **options), getattr(torch.optim, name)([v], **options)
    for _ in range(2):
        descend(ours, 5)
        descend(theirs, 5)
        assert_same(w, v.detach().numpy(), 1e-10)
        own, other = ours.state_dict(), theirs.state_dict()
        own["state"][0] = {key: torch.tensor(np.asarray(value)) for key, value in own["state"][0].items()}
        own["state"][0]["step"] = own["state"][0]["step"].double()
        assert own["state"][0].keys() == other["state"][0].keys()
        for key, value in own["state"][0].items():
            assert_same(value.numpy(), other["state"][0][key].numpy(), 1e-10)
        ours, theirs = getattr(optim, name)([w]), getattr(torch.optim, name)([v])
        ours.load_state_dict(other)
        theirs.load_state_dict(own)


def twins(torch):
    ours, theirs = (
        layers.Sequential(layers.Linear(4, 6), layers.Tanh(), layers.BatchNorm1d(6), layers.Linear(6, 3)).double()
        for layers in (nn, torch.nn)
    )
    ours.load_state_dict(theirs.state_dict())
    return ours.shard({"0.weight": ((1, 5), (3, 1))}), theirs


def assert_same_state(ours, theirs):
    found, expected = values_of(ours), theirs.state_dict()
    assert list(found) == list(expected)
    for name, value in found.items():
        assert_same(value, expected[name].numpy(), 1e-10)


def in_place(averages, others, count):
    for average, other in zip(averages, others, strict=True):
        average += (other - average) / int(count + 2)


@pytest.mark.parametrize(
    "options",
    [
        lambda _: {},
        lambda _: {"use_buffers": True},
        lambda swa: {"multi_avg_fn": swa.get_ema_multi_avg_fn(0.75), "use_buffers": True},
        lambda swa: {"multi_avg_fn": swa.get_swa_multi_avg_fn()},
        lambda swa: {"avg_fn": swa.get_ema_avg_fn()},
        lambda _: {"avg_fn": lambda average, other, count: average + (other - average) / count, "use_buffers": True},
        lambda _: {"multi_avg_fn": in_place},
    ],
)
def test_an_averaged_model_and_its_batch_statistics_are_pytorchs(options, torch, pretend):
    pretend(2)
    batches = [(lg.tensor(X, chunks={0: (3, 0, 13, 7)}), LABELS), (torch.tensor(X), torch.tensor(LABELS))]
    averages = []
    for library, model, (x, labels) in zip((lg, torch), twins(torch), batches, strict=True):
        swa, optimizer = library.optim.swa_utils, library.optim.SGD(model.parameters(), 0.5)
        averages.append(swa.AveragedModel(model, **options(swa)))
        for _ in range(5):
            plain_step(model, optimizer, x, labels, library.nn.functional.cross_entropy)
            averages[-1].update_parameters(model)
    ours, theirs = averages
    assert_same_state(ours, theirs)
    optim.swa_utils.update_bn(lg.DataLoader(X, LABELS, batch_size=10), ours.eval())
    torch.optim.swa_utils.update_bn(torch.tensor(X).split(10), theirs.eval())
    assert_same_state(ours, theirs)
    assert_same(ours(X), theirs(torch.tensor(X)).detach().numpy(), 1e-10)

"""Optimizers, schedules, clipping and accumulation against PyTorch, in float64 on unevenly chunked batches."""

import json

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from tests.support import assert_same

pytestmark = pytest.mark.peers

X, LABELS = np.random.default_rng(0).normal(size=(23, 4)), np.random.default_rng(1).integers(0, 4, 23)


def twins(torch):
    """The first bias is frozen, and the last two layers share their weight."""
    models = []
    for layers in (nn, torch.nn):
        model = layers.Sequential(layers.Linear(4, 4), layers.Tanh(), layers.Linear(4, 4), layers.Linear(4, 4))
        model[3].weight = model[2].weight
        model[0].bias.requires_grad_(False)
        models.append(model)
    ours, theirs = models[0].astype("float64"), models[1].double()
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def groups_of(model):
    first, *others = model.parameters()
    return [{"params": [first], "lr": 0.03}, {"params": others}]


def assert_same_weights(ours, theirs):
    for actual, expected in zip(lg.compute(*ours.parameters()), theirs.parameters(), strict=True):
        assert_same(actual, expected.detach().numpy(), 1e-10)


def train_both(torch, make_optimizer, make_scheduler=None):
    ours, theirs = twins(torch)
    sides = [
        (lg, ours, lg.tensor(X, chunks={0: (3, 0, 13, 7)}), LABELS),
        (torch, theirs, torch.tensor(X), torch.tensor(LABELS)),
    ]
    for library, model, x, labels in sides:
        optimizer = make_optimizer(library.optim, groups_of(model))
        scheduler = make_scheduler and make_scheduler(library.optim.lr_scheduler, optimizer)
        for step in range(10):
            optimizer.zero_grad()
            library.nn.functional.cross_entropy(model(x), labels).backward()
            optimizer.step()
            if scheduler:
                scheduler.step(*[FIGURES[step]] * ("Plateau" in type(scheduler).__name__))
            if scheduler and library is lg and step == 4:  # go on with a new one, from JSON
                states = optimizer.state_dict(), json.loads(json.dumps(scheduler.state_dict(), allow_nan=False))
                optimizer = make_optimizer(optim, groups_of(model))
                scheduler = make_scheduler(optim.lr_scheduler, optimizer)
                optimizer.load_state_dict(states[0])
                scheduler.load_state_dict(states[1])
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"weight_decay": 0.1, "maximize": True, "foreach": False}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3}),
        ("SGD", {"momentum": 0.8, "nesterov": True}),
        ("Adam", {"weight_decay": 0.1, "amsgrad": True, "betas": (0.5, 0.5)}),
        ("Adam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "fused": True}),
        ("AdamW", {"maximize": True}),
        ("RAdam", {"weight_decay": 0.1, "eps": 1e-3}),
        ("RAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "maximize": True, "betas": (0.8, 0.9)}),
    ],
)
def test_ten_steps_of_an_optimizer(name, options, torch, pretend):
    pretend(3)
    train_both(torch, lambda package, groups: getattr(package, name)(groups, lr=0.1, **options))


FIGURES = [5, 4, 4, 4.1, 3.9, 3.9, 4, 4, 2, 2]
SCHEDULES = [
    lambda s, o: s.StepLR(o, 3, 0.5),
    lambda s, o: s.MultiStepLR(o, [2, 7, 7], 0.5),
    lambda s, o: s.ExponentialLR(o, 0.8),
    lambda s, o: s.ConstantLR(o, 0.25, 6),
    lambda s, o: s.LinearLR(o),
    lambda s, o: s.LinearLR(o, 1.0, 0.0, 8),
    lambda s, o: s.CosineAnnealingLR(o, 10),
    lambda s, o: s.CosineAnnealingLR(o, 3, 0.01),
    lambda s, o: s.LambdaLR(o, [lambda n: 1 / (1 + n), lambda n: 0.9**n]),
    lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1, total_iters=3), s.CosineAnnealingLR(o, 7)], [3]),
    lambda s, o: s.OneCycleLR(o, [0.1, 0.2], total_steps=10),
    lambda s, o: s.OneCycleLR(o, 0.1, None, 2, 6, 0.35, "linear", three_phase=True),
    lambda s, o: s.ReduceLROnPlateau(o, factor=0.5, patience=1, threshold=0.05, cooldown=1),
    lambda s, o: s.ReduceLROnPlateau(o, "max", patience=1, threshold_mode="abs", min_lr=[0.01, 0.002]),
]


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("name", "options"), [("SGD", {"momentum": 0.5}), ("Adam", {})])
def test_ten_steps_of_a_schedule(schedule, name, options, torch, pretend):
    pretend(3)
    train_both(torch, lambda package, groups: getattr(package, name)(groups, lr=0.1, **options), schedule)


def test_clipping_accumulation_and_metrics_are_global(torch, anywhere):
    ours, theirs = twins(torch)
    peer, losses, norms, accuracies = torch.optim.AdamW(groups_of(theirs), 0.1), [], [], []
    x, labels = torch.tensor(X), torch.tensor(LABELS)
    for _ in range(5):
        accuracies.append(0)
        for rows in (slice(0, 15), slice(15, 23)):
            peer.zero_grad()
            logits = theirs(x[rows])
            (loss := torch.nn.functional.cross_entropy(logits, labels[rows])).backward()
            norms.append(torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.25).item())
            peer.step()
            losses.append(loss.item())
            accuracies[-1] += (logits.argmax(1) == labels[rows]).sum().item() / 23
    options = {"accumulate": 3, "clip_grad_norm": 0.25, "metrics": [lg.metrics.Accuracy()], "progress": False}
    trainer = lg.Trainer(ours, optim.AdamW(groups_of(ours), 0.1), nn.functional.cross_entropy, **options)
    history = trainer.fit(lg.DataLoader(X, LABELS, batch_size=5), epochs=5)
    assert max(norms) > 0.25
    assert_same(np.array(history.losses), losses)
    assert [figures["accuracy"] for figures in history.epochs] == pytest.approx(accuracies)
    assert_same_weights(ours, theirs)


@pytest.mark.parametrize("shape", [(8, 16), (16, 8)])
def test_muon_moves_as_pytorchs_does_in_bfloat16(shape, torch):
    start = np.random.default_rng(0).normal(size=shape)
    ours, theirs = lg.tensor(start, requires_grad=True), torch.tensor(start, requires_grad=True)
    peer = torch.optim.Muon([theirs], 0.02, adjust_lr_fn="match_rms_adamw")
    for w, optimizer in ((ours, optim.Muon([ours], 0.02)), (theirs, peer)):
        for _ in range(10):
            optimizer.zero_grad()
            (w**4).sum().backward()
            optimizer.step()
    expected = theirs.detach().numpy()
    assert np.linalg.norm(ours.compute() - expected) < 0.03 * np.linalg.norm(expected - start)

"""The rates and momenta of schedules against PyTorch's, alone, combined and resumed."""

import json

import numpy as np
import pytest

import locograd as lg

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler")]


def swa(schedules, *arguments, **options):
    import torch

    library = lg if schedules is lg.optim.lr_scheduler else torch
    return library.optim.swa_utils.SWALR(*arguments, **options)


SINGLE = {
    "step": lambda s, o, **k: s.StepLR(o, 4, 0.5, **k),
    "milestones": lambda s, o, **k: s.MultiStepLR(o, [0, 4, 8, 8], 0.5, **k),
    "exponential": lambda s, o, **k: s.ExponentialLR(o, 0.9, **k),
    "constant": lambda s, o, **k: s.ConstantLR(o, 0.5, 8, **k),
    "linear": lambda s, o, **k: s.LinearLR(o, 0.1, total_iters=12, **k),
    "cosine": lambda s, o, **k: s.CosineAnnealingLR(o, 12, 0.001, **k),
    "polynomial": lambda s, o, **k: s.PolynomialLR(o, 13, 2.5, **k),
    "multiplicative": lambda s, o, **k: s.MultiplicativeLR(o, [lambda n: 0.9, lambda n: 1 - 1 / (n + 2)], **k),
    "restarts": lambda s, o, **k: s.CosineAnnealingWarmRestarts(o, 4, **k),
    "longer restarts": lambda s, o, **k: s.CosineAnnealingWarmRestarts(o, 2, 2, 0.001, **k),
    "cyclic": lambda s, o, **k: s.CyclicLR(o, [0.01, 0.02], 0.2, 3, **k),
    "halving": lambda s, o, **k: s.CyclicLR(o, 0.01, [0.1, 0.2], 2, 5, "triangular2", **k),
    "exp_range": lambda s, o, **k: s.CyclicLR(o, 0.01, 0.1, 4, 0, "exp_range", 0.9, cycle_momentum=False, **k),
    "by cycle": lambda s, o, **k: s.CyclicLR(o, 0.01, 0.1, 3, scale_fn=lambda n: 1 / n, **k),
    "by call": lambda s, o, **k: s.CyclicLR(o, 0, 1, 3, scale_fn=lambda n: 0.9**n, scale_mode="iterations", **k),
    "swa": lambda s, o, **k: swa(s, o, [0.05, 0.01], **k),
    "linear swa": lambda s, o, **k: swa(s, o, 0.05, 9, "linear", **k),
    "sudden swa": lambda s, o, **k: swa(s, o, 0.05, 0, **k),
}
COMBINED = {
    "chain": lambda s, o: s.ChainedScheduler([s.ConstantLR(o, 0.1, 3), s.ExponentialLR(o, 0.9), s.LinearLR(o)]),
    "chained cosine": lambda s, o: s.ChainedScheduler([s.LinearLR(o), s.CosineAnnealingLR(o, 40)], o),
    "chain in a sequence": lambda s, o: s.SequentialLR(
        o, [s.ChainedScheduler([s.LinearLR(o), s.StepLR(o, 2)]), s.PolynomialLR(o, 9)], [10]
    ),
    "sequence in a chain": lambda s, o: s.ChainedScheduler([warmed_up("step")(s, o), s.ExponentialLR(o, 0.9)]),
}


def warmed_up(name, **options):
    return lambda s, o: s.SequentialLR(o, [s.LinearLR(o, 0.1, 0.8, 4), SINGLE[name](s, o)], [5], **options)


ALL = SINGLE | COMBINED | {f"warm-up, {name}": warmed_up(name) for name in SINGLE if name != "milestones"}


def optimizer_of(library, name="SGD"):
    first, second = (library.tensor(1.0, requires_grad=True) for _ in range(2))
    return getattr(library.optim, name)([{"params": [first], "lr": 0.03}, {"params": [second]}], lr=0.1)


def follow(scheduler, calls):
    seen = []
    for _ in range(calls):
        groups = scheduler.optimizer.param_groups
        seen.append([[group["lr"], *group.get("betas", [group.get("momentum")])] for group in groups])
        scheduler.step()
    return seen


@pytest.mark.parametrize("name", ALL)
def test_a_schedule_is_pytorchs_and_resumes_from_json(name, torch):
    for kind in ("SGD", "Adam"):
        expected = follow(ALL[name](torch.optim.lr_scheduler, optimizer_of(torch, kind)), 30)
        seen, states = [], None
        for calls in (3, 5, 22):
            scheduler = ALL[name](lg.optim.lr_scheduler, optimizer := optimizer_of(lg, kind))
            if states:
                optimizer.load_state_dict(states[0])
                scheduler.load_state_dict(states[1])
            seen += follow(scheduler, calls)
            states = json.loads(json.dumps([optimizer.state_dict(), scheduler.state_dict()], allow_nan=False))
        np.testing.assert_allclose(seen, expected, rtol=1e-11, atol=1e-15)


@pytest.mark.parametrize("name", [*SINGLE, "sequence"])
def test_last_epoch_goes_on_as_pytorchs_uninterrupted_schedule(name, torch):
    make = SINGLE.get(name) or (lambda s, o, **k: warmed_up("cosine", **k)(s, o))
    expected = follow(make(torch.optim.lr_scheduler, optimizer_of(torch)), 20)
    optimizer = optimizer_of(lg)
    seen = follow(make(lg.optim.lr_scheduler, optimizer), 8)
    seen += follow(make(lg.optim.lr_scheduler, optimizer, last_epoch=7), 12)
    np.testing.assert_allclose(seen, expected, rtol=1e-11, atol=1e-15)


@pytest.mark.parametrize("name", ["restarts", "longer restarts"])
def test_warm_restarts_take_fractions_of_epochs(name, torch):
    ours, theirs = (SINGLE[name](library.optim.lr_scheduler, optimizer_of(library)) for library in (lg, torch))
    for epoch in (0, 0.25, 1.75, 2, None, 6, 13.5, None, 26, None, 0.5):
        ours.step(epoch)
        theirs.step(epoch)
        assert ours.get_last_lr() == pytest.approx(theirs.get_last_lr(), rel=1e-12)
        assert ours.last_epoch == theirs.last_epoch

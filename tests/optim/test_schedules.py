"""Combined schedules, the schedules that a trainer steps, and bad arguments."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd.optim import lr_scheduler as schedules
from locograd.optim.swa_utils import SWALR


def sgd():
    return optim.SGD([lg.ones(1, requires_grad=True)], 1.0)


def rates_of(scheduler, calls):
    return [(scheduler.get_last_lr()[0], scheduler.step())[0] for _ in range(calls)]


def test_a_chain_within_a_sequence_starts_as_it_does_alone():
    optimizer = sgd()
    chains = [
        schedules.ChainedScheduler([schedules.ConstantLR(optimizer, 0.25, 1), schedules.ExponentialLR(optimizer, 0.5)])
        for _ in range(2)
    ]
    assert rates_of(schedules.SequentialLR(optimizer, chains, [3]), 6) == [0.25, 0.5, 0.25] * 2


def test_halving_cycles_outlast_the_range_of_a_float():
    assert rates_of(schedules.CyclicLR(sgd(), 0.5, 1, 1, mode="triangular2"), 2200)[-1] == 0.5


def test_a_trainer_steps_a_chain_with_a_cycle_after_each_step():
    model = nn.Linear(1, 1)
    optimizer = optim.SGD(model.parameters())
    chain = schedules.ChainedScheduler([schedules.CyclicLR(optimizer, 0, 0.4, 4), schedules.StepLR(optimizer, 3, 0.5)])
    trainer = lg.Trainer(model, optimizer, nn.MSELoss(), scheduler=chain, progress=False)
    trainer.fit(lg.DataLoader(*np.ones((2, 3, 1), "float32"), batch_size=1), epochs=1)
    assert optimizer.lr == pytest.approx(0.15)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda o: schedules.ChainedScheduler([]), "at least one"),
        (lambda o: schedules.ChainedScheduler([o]), "not a SGD"),
        (lambda o: schedules.ChainedScheduler([schedules.ReduceLROnPlateau(o)]), "no loss"),
        (lambda o: schedules.ChainedScheduler([schedules.LinearLR(o), schedules.LinearLR(sgd())]), "own optimizer"),
        (lambda o: schedules.CosineAnnealingWarmRestarts(o, 0), "T_0"),
        (lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 1.5), "T_mult"),
        (lambda o: schedules.CosineAnnealingWarmRestarts(o, 2, 2).step(np.inf), "finite"),
        (lambda o: schedules.CyclicLR(o, 0, 1, 0), "step_size_up"),
        (lambda o: schedules.CyclicLR(o, 0, 1, mode="sine"), "sine"),
        (lambda o: schedules.CyclicLR(optim.NoOp(), 0, 1), "no momentum"),
        (lambda o: schedules.MultiplicativeLR(o, 0.9), "function"),
        (lambda o: schedules.PolynomialLR(o, 0), "total_iters"),
        (lambda o: SWALR(o, [0.1, 0.2]), "2 values"),
        (lambda o: SWALR(o, 0.1, -1), "anneal_epochs"),
    ],
)
def test_bad_arguments_are_refused_by_name(make, message):
    with pytest.raises(lg.LocogradError, match=message):
        make(sgd())

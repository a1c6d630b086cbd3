"""A run with a list of optimizers, and of their schedulers."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, ReduceLROnPlateau, StepLR
from tests.train.regression import loader, network


def parts(longest=5):
    model = network()
    optimizers = [optim.SGD(model[0].parameters(), 0.05, momentum=0.5), optim.Adam(model[3].parameters(), 0.02)]
    plateau = ReduceLROnPlateau(optimizers[1], patience=0, threshold=0.9, factor=0.5)
    return model, optimizers, [CosineAnnealingLR(optimizers[0], longest), plateau]


def trainer_of(longest=5, **options):
    model, optimizers, schedulers = parts(longest)
    return lg.Trainer(model, optimizers, nn.MSELoss(), scheduler=schedulers, progress=False, **options)


@pytest.mark.parametrize("jit", [pytest.param(False, marks=pytest.mark.large), True])
def test_a_resumed_run_steps_them_all_as_a_plain_loop_does(jit, tmp_path):
    (model, optimizers, (cosine, plateau)), losses = parts(), []
    for _ in range(4):
        total = 0
        for x, y in loader(5):
            model.zero_grad()
            (loss := nn.functional.mse_loss(model(x), y)).backward()
            for optimizer in optimizers:
                optimizer.step()
            losses.append(float(loss))
            total += losses[-1] * len(x) / 23
        cosine.step()
        plateau.step(total)
    trainer_of(checkpoint=tmp_path, jit=jit).fit(loader(5), steps=12)
    trainer = trainer_of(checkpoint=tmp_path, jit=jit)
    np.testing.assert_allclose(trainer.fit(loader(5), epochs=4).losses, losses, rtol=1e-12)
    assert trainer.scheduler[1].get_last_lr() == plateau.get_last_lr() == [0.0025]


def test_a_changed_schedule_is_named_and_then_followed(tmp_path):
    trainer_of(checkpoint=tmp_path).fit(loader(23), epochs=2)
    with pytest.raises(lg.CheckpointError, match=r"CosineAnnealingLR 0\.T_max is 5 there and 4 here"):
        trainer_of(4, checkpoint=tmp_path).fit(loader(23), epochs=2)
    trainer = trainer_of(4, checkpoint=tmp_path, allow_changes=True)
    trainer.fit(loader(23), epochs=2)
    assert trainer.scheduler[0].get_last_lr() == [pytest.approx(0.025)]


def test_schedulers_that_do_not_belong_together_are_refused():
    _, optimizers, (cosine, _) = parts()
    cases = {
        "some of these count steps": [cosine, OneCycleLR(optimizers[1], 0.1, total_steps=9)],
        "listed twice": [cosine, cosine],
        "not a scheduler of this run's": [cosine, StepLR(parts()[1][0], 1)],
    }
    for message, schedulers in cases.items():
        with pytest.raises(ValueError, match=message):
            lg.Trainer(network(), optimizers, nn.MSELoss(), scheduler=schedulers)

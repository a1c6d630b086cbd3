"""A replay does not call callbacks again, so the log repeats the changes that they made."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from locograd._train.recovery.replay_log import ReplayLog
from tests.support import assert_same
from tests.train.regression import trainer_of


def replay(trainer, hook, look):
    """What `look` gives after `hook`, and after going back and passing that point without calling it."""
    log, state, hyperparameters = ReplayLog(trainer), trainer.state_dict(), trainer._hyperparameters()
    with log.watching((0, 2)):
        hook()
    first = look()
    trainer._rewind(state)
    hyperparameters.restore()
    gone_back = look()
    trainer._rewind(state)
    with log.watching((0, 2)):
        pass
    return first, gone_back, look()


@pytest.mark.parametrize("hook", [lambda: lg.random.seed(7), lambda: lg.random.normal(size=3)])
def test_the_draws_after_a_callback_that_seeds_or_draws_are_the_same(hook):
    first, gone_back, again = replay(trainer_of(), hook, lambda: np.asarray(lg.random.normal(size=3)))
    assert not np.array_equal(gone_back, first)
    assert_same(again, first, 0)


@pytest.mark.parametrize("value", [0.25, np.float32(0.25), np.int64(3), np.False_])
@pytest.mark.parametrize("part", ["model", "loss"])
def test_a_number_on_the_model_or_the_loss_is_undone_and_set_again(part, value):
    trainer = trainer_of()
    trainer.loss = nn.MSELoss()
    owner = getattr(trainer, part)
    owner.strength = 1.0
    assert replay(trainer, lambda: setattr(owner, "strength", value), lambda: owner.strength) == (value, 1.0, value)

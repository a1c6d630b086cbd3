"""A run that goes back to its checkpoint does not call callbacks again, but repeats the changes that they made."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from locograd._runtime.client.session import session_of
from locograd._runtime.recovery.recorder import recorder_of
from locograd._train.hook_log import HookLog
from tests.runtime.faults import lose
from tests.support import assert_same, eventually, values_of
from tests.train.regression import Recorder, loader, trainer_of
from tests.train.runs import is_saving


def go_back(trainer, hook, look):
    """What `look` gives after `hook`, after going back, and after passing that point again."""
    callback, calls = lg.callbacks.Callback(), []
    callback.on_epoch_begin = lambda run: calls.append(hook())
    trainer.callbacks.append(callback)
    log, state = HookLog(trainer), trainer.state_dict()
    log.mark(state)
    log.call("on_epoch_begin")
    first = look()
    assert log.rewind(state)
    gone_back = look()
    assert log.rewind(state) and log.is_catching_up
    log.call("on_epoch_begin")
    assert len(calls) == 1 and not log.is_catching_up
    return first, gone_back, look()


@pytest.mark.parametrize("hook", [lambda: lg.random.seed(7), lambda: lg.random.normal(size=3)])
def test_the_draws_after_a_callback_that_seeds_or_draws_are_the_same(hook):
    first, gone_back, again = go_back(trainer_of(), hook, lambda: np.asarray(lg.random.normal(size=3)))
    assert not np.array_equal(gone_back, first)
    assert_same(again, first, 0)


@pytest.mark.parametrize("value", [0.25, np.float32(0.25), np.int64(3), np.False_])
@pytest.mark.parametrize("part", ["model", "loss"])
def test_a_number_on_the_model_or_the_loss_is_undone_and_set_again(part, value):
    trainer = trainer_of()
    trainer.loss = nn.MSELoss()
    owner = getattr(trainer, part)
    owner.strength = 1.0
    assert go_back(trainer, lambda: setattr(owner, "strength", value), lambda: owner.strength) == (value, 1.0, value)


@pytest.mark.parametrize(
    ("clips", "jit"),
    [([7], False), *(pytest.param(*case, marks=pytest.mark.faults) for case in [([7], True), (range(99), False)])],
)
def test_a_run_that_loses_its_replica_goes_back_to_its_checkpoint(clips, jit, client, tmp_path):
    def fitted(loses, **options):
        rates, called, kept = iter(np.linspace(0.05, 0.01, 12)), [], []  # which no checkpoint holds

        class Meddler(lg.callbacks.Callback):
            def on_step_end(self, run):
                called.append(run.step_count)
                if len(clips) == 1:
                    run.optimizer.lr = float(next(rates))
                    kept.extend([run.model[0].weight.detach()] * (run.step_count == 8))
                if run.step_count in clips:
                    with lg.no_grad():
                        run.model[0].weight.copy_(lg.clip(run.model[0].weight, -0.3, 0.3))
                if loses and len(called) == 9:
                    eventually(lambda: not is_saving())
                    recorder_of(session_of(client)).replicate()
                    lose(client, 0, 1)

        callbacks = [Meddler(), Recorder(), lg.callbacks.EarlyStopping(patience=9, min_delta=99)]
        trainer = trainer_of(0.2, callbacks=callbacks, jit=jit, **options)
        trainer.fit(loader(12), epochs=6)
        return trainer, called, kept

    with pytest.warns(match="after step 9.*from its checkpoint of step 5"):
        ours, called, kept = fitted(True, checkpoint=tmp_path, checkpoint_every=5)
    theirs, _, expected = fitted(False)
    again = [] if len(clips) == 1 else [6, 7, 8, 9]  # the log does not keep the weights of every step
    assert called == [*range(1, 10), *again, 10, 11, 12]
    assert ours.callbacks[1].heard == theirs.callbacks[1].heard
    np.testing.assert_allclose(ours.history.losses, theirs.history.losses, rtol=1e-10)
    recorder_of(session_of(client)).replicate()
    lose(client, 0)  # what callbacks kept is covered by replicas again
    for name, value in values_of(theirs.model).items():
        assert_same(values_of(ours.model)[name], value, 1e-10)
    for tensor, equal in zip(kept, expected, strict=True):
        assert_same(tensor, np.asarray(equal), 1e-10)

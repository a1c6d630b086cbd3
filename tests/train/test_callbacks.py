"""Callbacks, timing and history, under the trainer and under a loop of the user's."""

import numpy as np
import pytest

import locograd as lg
from locograd import optim
from locograd._base import progress
from locograd._train.history import Timing
from locograd.callbacks import Callback, EarlyStopping, ProgressBar, Summary
from locograd.nn.functional import mse_loss
from tests.support import assert_same, values_of
from tests.train.regression import Recorder, X, Y, loader, network, trainer_of


def own_loop(steps, targets=Y, **options):
    """The steps that a trainer takes on `loader(12)`."""
    model = network()
    loop = lg.TrainingLoop(optim.Adam(model.parameters(), 0.05), steps, steps_per_epoch=2, model=model, **options)
    for step in loop:
        rows = slice(step % 2 * 12, step % 2 * 12 + 12)
        output = model(X[rows])
        loop.step(mse_loss(output, targets[rows]), output, targets[rows])
    return loop


def fitted(steps, **options):
    trainer = trainer_of(**options)
    trainer.fit(loader(12), steps=steps or 99)
    return trainer


@pytest.mark.parametrize("run", [fitted, own_loop])
def test_hooks_come_in_order_and_a_short_last_epoch_counts(run):
    recorder = Recorder()
    assert len(run(3, callbacks=[recorder]).history.epochs) == 2
    assert recorder.heard == [
        ("train_begin", 0, 0),
        *(("epoch_begin", 0, 0), ("step_end", 1, 0), ("step_end", 2, 0), ("epoch_end", 2, 0)),
        *(("epoch_begin", 2, 1), ("step_end", 3, 1), ("epoch_end", 3, 1)),
        ("train_end", 3, 1),
    ]


@pytest.mark.parametrize("run", [fitted, own_loop])
def test_a_callback_stops_an_unbounded_run_at_its_step(run):
    class Stopping(Callback):
        def on_step_end(self, run):
            if run.step_count == 5:
                run.stop()

    stopped = run(None, callbacks=[Stopping()])
    assert (stopped.optimizer.step_count, stopped.epoch, stopped.step_in_epoch) == (5, 2, 1)
    assert stopped.last_loss == stopped.history.losses[4] and stopped.elapsed >= stopped.timing.total > 0


def test_only_a_callback_that_acts_on_steps_makes_the_trainer_wait(anywhere):
    class Watching(Callback):
        def __init__(self):
            self.ahead = []

        def on_step_end(self, run):
            self.ahead.append(run.optimizer.step_count - run.step_count)

    class Logging(Watching):
        waits = False

    for callback, ahead in ((Watching(), [0, 0, 0]), (Logging(), [1, 1, 0])):
        trainer_of(callbacks=[callback, EarlyStopping(), ProgressBar()]).fit(loader(8), epochs=1)
        assert callback.ahead == ahead


def test_a_run_loaded_from_a_finished_one_closes_its_progress_bar():
    first, second = (trainer_of(callbacks=[ProgressBar()]) for _ in range(2))
    first.fit(loader(12), steps=1)
    second.load_state_dict(first.state_dict())
    second.fit(loader(12), steps=2)
    assert not progress._open


def test_a_rate_set_by_a_callback_takes_effect_at_the_next_step():
    class Freezing(Callback):
        def on_step_end(self, run):
            run.optimizer.lr = 0.05 if run.step_count < 3 else 0

    losses = trainer_of(callbacks=[Freezing()]).fit(loader(23), steps=5).losses
    assert losses[2] > losses[3] == losses[4]


def test_early_stopping_goes_back_to_the_best_weights_and_stays_stopped(anywhere):
    validation, stopping = lg.DataLoader(X, 0.3 * Y, batch_size=23), EarlyStopping(patience=2)
    trainer = trainer_of(callbacks=[stopping])
    scores = [figures["val_loss"] for figures in trainer.fit(loader(23), epochs=50, validation=validation).epochs]
    assert 0 < stopping.best_epoch == np.argmin(scores) == len(scores) - 3
    assert trainer.evaluate(validation)["loss"] == pytest.approx(min(scores), rel=1e-12)
    assert len(trainer.fit(loader(23), epochs=50, validation=validation).epochs) == len(scores)


def test_early_stopping_names_a_figure_that_does_not_exist():
    recorder = Recorder()
    with pytest.raises(lg.LocogradError, match="watches 'val_accuracy', but an epoch has only loss"):
        fitted(2, callbacks=[EarlyStopping("val_accuracy"), recorder])
    assert recorder.heard[-1] == ("train_abort", 2, 0)


def test_a_loop_of_ones_own_equals_the_trainer(anywhere, capsys):
    def options():
        return {"clip_grad_norm": 0.5, "metrics": [lg.metrics.Loss(name="mean")]}

    loop = own_loop(4, batch_size=12, sequence_length=10, callbacks=[Summary()], **options())
    trainer = fitted(4, **options())
    assert_same(np.array(loop.history.losses), trainer.history.losses)
    assert loop.history.epochs[1]["mean"] == pytest.approx(trainer.history.epochs[1]["mean"])
    assert trainer.history.epochs[1]["mean"] == pytest.approx(np.average(loop.history.losses[2:], weights=[12, 11]))
    assert all(parameter.grad is None for parameter in loop.model.parameters())
    assert loop.timing.count == loop.timing.device.count == 4 and 0 < loop.timing.device.total < loop.timing.total
    assert loop.timing.tokens_per_second == pytest.approx(480 / loop.timing.total)
    assert trainer.timing.samples_per_second == pytest.approx(46 / trainer.timing.total)
    assert "training 38 of Sequential's 38 parameters with Adam\n4 steps in 2 epochs" in capsys.readouterr().out


def test_a_loss_that_is_not_finite_stops_a_loop_with_the_last_good_weights():
    class Keeping(Callback):
        def on_train_abort(self, run):
            self.run = run

    keeping = Keeping()
    with pytest.raises(lg.LocogradError, match="the loss is nan at step 2"):
        own_loop(4, np.where(np.arange(23)[:, None] == 20, np.nan, Y), callbacks=[keeping])
    np.testing.assert_equal(values_of(keeping.run.model), values_of(own_loop(1).model))


def test_a_loop_wants_one_step_a_turn_and_a_batch_for_its_metrics():
    w = lg.ones((), requires_grad=True)
    loop = lg.TrainingLoop(optim.SGD([w]), 3, metrics=[lg.metrics.Accuracy()])
    with pytest.raises(lg.LocogradError, match="once in each turn"):
        loop.step(w * w)
    with pytest.raises(lg.LocogradError, match=r"must call loop\.step"):
        list(loop)
    with pytest.raises(lg.LocogradError, match="'accuracy' needs the batch"):
        for _ in loop:
            loop.step(w * w)


def test_timing_summarises_its_steps():
    timing = Timing()
    assert np.isnan(timing.median) and timing.samples_per_second is None
    for seconds in [*range(100, 0, -1), 101]:
        timing._add_step(seconds, seconds / 2, 51, 0)
    assert (timing.count, timing.mean, timing.min, timing.median, timing.p95, timing.last) == (101, 51, 1, 51, 96, 101)
    assert (timing.device.median, timing.samples_per_second, timing.tokens_per_second) == (25.5, 1, None)


def test_the_history_plots_steps_and_each_figure_with_its_validation(monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    history = trainer_of(metrics=[lg.metrics.Accuracy()]).fit(loader(12), epochs=2, validation=loader(23))
    steps, _, accuracy = history.plot().axes
    assert list(steps.lines[0].get_ydata()) == history.losses
    assert list(accuracy.lines[1].get_ydata()) == [figures["val_accuracy"] for figures in history.epochs]


def test_early_stopping_starts_afresh_with_each_new_run():
    validation, shared = lg.DataLoader(X, 0.3 * Y, batch_size=23), EarlyStopping(patience=2)
    trainer_of(callbacks=[shared]).fit(loader(23), epochs=50, validation=validation)
    second, alone = (trainer_of(callbacks=[stopping]) for stopping in (shared, EarlyStopping(patience=2)))
    assert second.fit(loader(12), epochs=3) == alone.fit(loader(12), epochs=3)
    np.testing.assert_equal(values_of(second.model), values_of(alone.model))

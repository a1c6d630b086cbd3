"""What metrics, callbacks and schedules keep, and which way they go, without their being told."""

from collections import defaultdict, deque
from dataclasses import dataclass

import numpy as np
import pytest

import locograd as lg
from locograd import optim
from locograd.callbacks import Callback, EarlyStopping
from locograd.metrics import Loss, Metric
from locograd.nn.functional import l1_loss
from locograd.optim import lr_scheduler
from tests.support import values_of
from tests.train.regression import X, Y, loader, network, trainer_of
from tests.train.runs import At


class R2(Metric):
    name = "r2"

    def __init__(self):
        self.reset()

    def reset(self):
        self.sums, self.targets = defaultdict(float), []

    def update(self, output, target):
        for column in range(2):
            self.sums[column] += ((output - target)[:, column] ** 2).sum()
        self.targets.append(target * 1)

    def compute(self):
        targets = lg.concatenate(self.targets)
        return float(1 - sum(self.sums.values()) / ((targets - targets.mean(0)) ** 2).sum())


@dataclass
class Mean:
    total: float = 0.0


class Notes(Callback):
    def __init__(self, label):
        self.label, self.begun, self.mean = label, [], Mean()

    def on_train_begin(self, run):
        self.run, self.losses, self.recent = run, [], deque(maxlen=2)

    def on_epoch_begin(self, run):
        self.begun.append(run.epoch)
        run.optimizer.lr *= 0.5

    def on_step_end(self, run):
        self.losses.append((run.step_count, run.last_loss))
        self.recent.append(np.full(2, run.step_count))
        self.mean.total += run.last_loss


def interrupt():
    raise KeyboardInterrupt


def test_metrics_and_callbacks_resumed_within_an_epoch_end_as_without_a_stop(tmp_path, anywhere):
    def run(label, *callbacks, **options):
        trainer = trainer_of(metrics=[R2()], callbacks=[Notes(label), *callbacks], **options)
        trainer.fit(loader(8), epochs=2)
        return trainer

    with pytest.raises(KeyboardInterrupt):
        run("first", At({5: interrupt}), checkpoint=tmp_path, checkpoint_every=4)
    resumed, whole = run("second", checkpoint=tmp_path), run("whole")
    assert resumed.history == whole.history and resumed.timing.count == 2
    ours, theirs = resumed.callbacks[0], whole.callbacks[0]
    assert (ours.label, ours.run, ours.begun) == ("second", resumed, [0, 1])
    assert (ours.losses, ours.mean) == (theirs.losses, theirs.mean)
    np.testing.assert_equal(list(ours.recent), [[5, 5], [6, 6]])


def test_a_failed_step_leaves_nothing_in_a_metrics_containers():
    failing, sound = (trainer_of(metrics=[R2()]) for _ in range(2))
    with pytest.raises(lg.LocogradError, match="nan at step 2"):
        failing.fit(lg.DataLoader(X, np.where(np.arange(23)[:, None] == 9, np.nan, Y), batch_size=8), epochs=1)
    assert failing.fit(loader(8), epochs=1) == sound.fit(loader(8), epochs=1)


def test_a_callback_that_collects_what_cannot_be_saved_is_refused(tmp_path):
    class Collecting(Callback):
        def __init__(self):
            self.means = []

        def on_step_end(self, run):
            self.means.append(Mean(run.last_loss))

    with pytest.raises(lg.CheckpointError, match=r"Collecting collects objects in means.*write state_dict"):
        trainer_of(callbacks=[Collecting()], checkpoint=tmp_path).fit(loader(23), epochs=1)


@pytest.mark.parametrize("metric", [R2(), Loss(lambda output, target: (output * target).mean(), "r2")])
def test_early_stopping_never_guesses_which_way_a_figure_should_go(metric):
    trainer = trainer_of(metrics=[metric], callbacks=[EarlyStopping("val_r2")])
    with pytest.raises(lg.LocogradError, match="whether 'val_r2' should rise or fall: pass mode='max'"):
        trainer.fit(loader(23), epochs=2, validation=loader(23))
    assert trainer.step_count == 0


def test_early_stopping_goes_the_way_that_the_metric_or_the_user_says():
    rising = R2()
    rising.name, rising.higher_is_better = "fit", True
    callbacks = [EarlyStopping("fit"), EarlyStopping("r2", mode="max"), EarlyStopping("l1_loss")]
    trainer_of(metrics=[rising, R2(), Loss(l1_loss)], callbacks=callbacks).fit(loader(23), epochs=3)
    assert [callback.best_epoch for callback in callbacks] == [2, 2, 2]


def test_a_runs_checkpoint_gives_the_weights_that_fit_ended_with_and_resumes_from_the_last(tmp_path, anywhere):
    def run(path, epochs):
        trainer = trainer_of(callbacks=[EarlyStopping(patience=9)], checkpoint=path)
        trainer.fit(loader(23), epochs=epochs, validation=lg.DataLoader(X, -Y, batch_size=23))
        return trainer

    first, model = run(tmp_path, 2), network()
    assert first.callbacks[0].best_epoch == 0
    model.load(tmp_path)
    np.testing.assert_equal(values_of(model), values_of(first.model))
    by_hand = trainer_of(callbacks=[EarlyStopping(patience=9)])
    by_hand.load_state_dict(lg.load(tmp_path))
    losses = by_hand.fit(loader(23), epochs=3).losses
    whole = run(None, 3).history
    assert run(tmp_path, 3).history == whole and losses == whole.losses


def test_a_subclass_of_early_stopping_keeps_its_own_list_too(tmp_path):
    class Noting(EarlyStopping):
        def on_train_begin(self, run):
            super().on_train_begin(run)
            self.steps = []

        def on_step_end(self, run):
            self.steps.append(run.step_count)

    for steps in (1, 2):
        trainer_of(callbacks=[noting := Noting()], checkpoint=tmp_path).fit(loader(8), steps=steps)
    assert noting.steps == [1, 2]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("in_sequence", [False, True])
def test_one_cycle_is_stepped_each_step(in_sequence):
    def schedule(optimizer):
        cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        return lr_scheduler.SequentialLR(optimizer, [cycle], []) if in_sequence else cycle

    default, told = trainer_of(schedule=schedule), trainer_of(schedule=schedule, scheduler_interval="step")
    assert default.fit(loader(8), epochs=2) == told.fit(loader(8), epochs=2)
    assert default.scheduler.last_epoch == 6


def test_a_loop_without_epochs_steps_its_schedule_each_step():
    w = lg.ones((), requires_grad=True)
    optimizer = optim.SGD([w], 1.0)
    scheduler = lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in (loop := lg.TrainingLoop(optimizer, 3, scheduler=scheduler)):
        loop.step(w * 1)
    assert w.item() == 1 - 1 - 0.5 - 0.25
    with pytest.raises(lg.LocogradError, match="no epoch ends"):
        lg.TrainingLoop(optimizer, 3, scheduler=scheduler, scheduler_interval="epoch")


def test_a_state_loaded_by_hand_keeps_what_the_epochs_beginning_set():
    class Dropping(Callback):
        def on_epoch_begin(self, run):
            run.model[2].p += 0.25

    first, resumed = (trainer_of(callbacks=[Dropping()]) for _ in range(2))
    first.fit(loader(8), steps=1)
    resumed.load_state_dict(first.state_dict())
    losses = resumed.fit(loader(8), steps=4).losses
    whole = trainer_of(callbacks=[Dropping()])
    assert losses == whole.fit(loader(8), steps=4).losses and resumed.model[2].p == 0.5

"""Logs, best checkpoints and averaged weights, which are the same however a run is interrupted."""

import csv
import os
from functools import partial

import dask
import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._train.jitted.repeater import Repeater
from locograd.callbacks import EMA, Callback, CSVLogger, ModelCheckpoint, TensorBoardLogger
from locograd.callbacks._events import read_events
from tests.runtime.faults import kill
from tests.support import assert_same, values_of
from tests.train.regression import loader, network, trainer_of
from tests.train.runs import ANYWHERE, At


class Score(Callback):
    """Adds a figure to each epoch."""

    def __init__(self, values=(3.0, 5.0, float("nan"), 5.0, 4.0, 6.0), name="score"):
        self.values, self.name = values, name

    def on_epoch_end(self, run):
        run.history.epochs[-1][self.name] = self.values[run.epoch]


class Weights(Callback):
    def __init__(self):
        self.seen = []

    def on_step_end(self, run):
        self.seen.append(values_of(run.model))


def rows_of(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))


def events_in(folder):
    (path,) = (each for each in folder.glob("*tfevents*") if each.stat().st_size)
    return dict(events := list(read_events(path.read_bytes()))), len(events)


def logged_run(folder, *callbacks, **options):
    """The loggers come before the callback that adds a figure."""
    logs = CSVLogger(folder / "log.csv"), CSVLogger(folder / "steps.csv", interval="step"), TensorBoardLogger(folder)
    best = ModelCheckpoint(folder / "best", "score", keep=2, mode="max")
    return trainer_of(0.2, callbacks=[EMA(0.8), *logs, Score(), best, *callbacks], **options)


def assert_same_outputs(folder, trainer, expected_folder, expected, tolerance=0):
    for name in ("log.csv", "steps.csv"):
        ours, theirs = rows_of(folder / name), rows_of(expected_folder / name)
        assert ours[0] == theirs[0]
        np.testing.assert_allclose(np.array(ours[1:], float), np.array(theirs[1:], float), rtol=tolerance)
    (ours, count), (theirs, expected_count) = events_in(folder), events_in(expected_folder)
    assert (ours.keys(), count) == (theirs.keys(), expected_count)
    assert sorted(os.listdir(folder / "best")) == sorted(os.listdir(expected_folder / "best"))
    states = [
        [run.callbacks[0].averages, *(lg.load(p)["model"] for p in run.callbacks[5].paths)]
        for run in (trainer, expected)
    ]
    for ours, theirs in zip(*states, strict=True):
        for name, value in theirs.items():
            np.testing.assert_allclose(ours[name].compute(), value.compute(), rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    trainer = logged_run(folder := tmp_path_factory.mktemp("undisturbed"), Weights())
    trainer.fit(loader(6, shuffle=True), epochs=6)
    return folder, trainer


def test_the_logs_hold_the_history(undisturbed):
    folder, trainer = undisturbed
    epochs = [[str(n), repr(e["loss"]), repr(e["score"])] for n, e in enumerate(trainer.history.epochs, 1)]
    assert rows_of(folder / "log.csv") == [["epoch", "loss", "score"], *epochs]
    assert rows_of(folder / "steps.csv")[1:] == [[str(n), repr(x)] for n, x in enumerate(trainer.history.losses, 1)]


def test_the_logs_are_up_to_date_while_the_run_goes_on(tmp_path):
    seen = []

    def look():
        seen.append((rows_of(tmp_path / "log.csv"), len(rows_of(tmp_path / "steps.csv")), events_in(tmp_path)[1]))

    logged_run(tmp_path, At({9: look})).fit(loader(6), epochs=3)
    assert seen == [(rows_of(tmp_path / "log.csv")[:3], 1 + 9, 2 + 9 + 2 * 2)]


def test_the_best_epochs_are_kept_and_load_into_a_model(undisturbed):
    folder, trainer = undisturbed
    best, model = trainer.callbacks[5], network()
    assert [path.name for path in best.paths] == ["epoch-0006-step-000024", "epoch-0002-step-000008"]
    assert (sorted((folder / "best").iterdir()), best.best, best.best_path) == (sorted(best.paths), 6, best.paths[0])
    model.load(best.paths[1])
    np.testing.assert_equal(values_of(model), trainer.callbacks[6].seen[7])


def average_of(weights, decay):
    average = weights[0]
    for values in weights[1:]:
        average = {name: decay * average[name] + (1 - decay) * values[name] for name in average}
    return average


def test_the_average_follows_each_step_and_stands_in_for_the_weights(undisturbed):
    _, trainer = undisturbed
    ema, seen = trainer.callbacks[0], trainer.callbacks[6].seen
    with ema.average_parameters():
        within = values_of(trainer.model)
    for name, value in average_of(seen, 0.8).items():
        assert_same(ema.averages[name].compute(), value, 1e-14)
        assert_same(within[name], value, 1e-14)
    np.testing.assert_equal(values_of(trainer.model), seen[-1])


@pytest.mark.parametrize("kind", [pytest.param(partial(optim.LBFGS, max_iter=1), marks=pytest.mark.large), optim.SGD])
def test_the_average_covers_any_optimizer_and_weights_that_thaw(kind):
    model, ema, weights = network(), EMA(0.5), Weights()
    model[0].bias.requires_grad = kind is not optim.SGD
    thaw = At({2: lambda: setattr(model[0].bias, "requires_grad", True)})
    options = {"callbacks": [ema, weights, thaw], "accumulate": 2, "progress": False}
    lg.Trainer(model, kind(model.parameters(), 0.1), nn.MSELoss(), **options).fit(loader(6), epochs=2)
    for name, value in average_of(weights.seen, 0.5).items():
        assert_same(ema.averages[name].compute(), value, 1e-14)


def test_a_decay_that_a_callback_changed_is_resumed(tmp_path):
    def fit(steps, **options):
        ema = EMA(0.2)
        trainer_of(callbacks=[ema, At({1: lambda: setattr(ema, "decay", 0.9)})], **options).fit(loader(23), steps=steps)
        return ema.averages["0.weight"].compute()

    fit(2, checkpoint=tmp_path)
    assert_same(fit(3, checkpoint=tmp_path), fit(3))


def test_a_failed_step_leaves_the_average_as_it_was():
    ema, weights = EMA(0.5), Weights()
    batches = [(np.full((2, 3), value), np.ones((2, 2))) for value in (1.0, 2.0, np.inf)]
    with pytest.raises(lg.LocogradError, match="at step 3"):
        trainer_of(callbacks=[ema, weights]).fit(batches, epochs=1)
    assert_same(ema.averages["0.weight"].compute(), average_of(weights.seen, 0.5)["0.weight"], 1e-14)


@pytest.mark.parametrize("anywhere", ANYWHERE, indirect=True)
def test_jit_repeats_steps_that_log_and_average(undisturbed, anywhere, tmp_path, monkeypatch):
    repeats, add = [], Repeater._add
    monkeypatch.setattr(Repeater, "_add", lambda *arguments: repeats.append(1) or add(*arguments))
    trainer = logged_run(tmp_path, jit=True)
    trainer.fit(loader(6, shuffle=True), epochs=6)
    assert len(repeats) >= 10
    assert_same_outputs(tmp_path, trainer, *undisturbed, 1e-10)


@pytest.mark.parametrize("last_step", [pytest.param(9, marks=pytest.mark.large), 24])
def test_a_resumed_run_leaves_what_an_uninterrupted_one_does(last_step, undisturbed, tmp_path):
    """The last save is of step 7 or 21. The files then get the torn ends that a kill may leave."""

    class Die(Callback):
        def on_step_end(self, run):
            assert run.step_count != last_step or last_step == 24

        def on_epoch_end(self, run):
            assert run.step_count != last_step

    options = {"checkpoint": tmp_path / "run", "checkpoint_every": 7}
    with pytest.raises(AssertionError):
        logged_run(tmp_path, Die(), **options).fit(loader(6, shuffle=True), epochs=6)
    before = events_in(tmp_path)[0]
    for path in (tmp_path / "log.csv", *tmp_path.glob("*tfevents*")):
        path.write_bytes(path.read_bytes() + b"7,0.1" * 4)
    trainer = logged_run(tmp_path, **options)
    trainer.fit(loader(6, shuffle=True), epochs=6)
    assert trainer.timing.count == 24 - last_step // 7 * 7
    assert_same_outputs(tmp_path, trainer, *undisturbed)
    assert list(events_in(tmp_path)[0].items())[:6] == list(before.items())[:6]  # with their times


@pytest.mark.parametrize("goes_back", [False, True])
@pytest.mark.large
def test_a_lost_worker_changes_none_of_them(goes_back, undisturbed, three, tmp_path, monkeypatch):
    if goes_back:
        monkeypatch.setattr("locograd._train.recovery._LONGEST_DETOUR", 0)
    victim, options = lg.locales()[0], {"checkpoint": tmp_path / "run", "checkpoint_every": 7}
    trainer = logged_run(tmp_path, At({13: lambda: kill(three, victim)}), **options)
    trainer.model.shard({"0.weight": {0: 2}})
    said = "from its checkpoint of step 7" if goes_back else "replaying"
    with dask.config.set({"locograd.spare-every": None}), pytest.warns(match=said):
        trainer.fit(loader(6, shuffle=True), epochs=6)
    assert_same_outputs(tmp_path, trainer, *undisturbed, 1e-10)


def test_a_short_epoch_is_replaced_when_the_run_goes_on(tmp_path):
    trainer = logged_run(tmp_path)
    for steps in (6, 9):
        history = trainer.fit(loader(6), steps=steps)
    assert [float(row[1]) for row in rows_of(tmp_path / "log.csv")[1:]] == [e["loss"] for e in history.epochs]
    assert events_in(tmp_path)[1] == 2 + 9 + 3 * 2


def test_a_new_run_sets_aside_what_an_earlier_one_left(tmp_path):
    logged_run(tmp_path).fit(loader(12), epochs=2)
    rows = rows_of(tmp_path / "log.csv")
    logged_run(tmp_path).fit(loader(23), epochs=1)
    assert [rows_of(path) for path in tmp_path.glob("earlier-*/log.csv")] == [rows]
    assert len(list(tmp_path.glob("earlier-*/*tfevents*"))) == 1
    assert sorted(os.listdir(tmp_path / "best")) == ["earlier-1", "epoch-0001-step-000001"]
    assert len(os.listdir(tmp_path / "best/earlier-1")) == 2


@pytest.mark.large
def test_a_run_that_is_under_way_does_not_take_another_runs_log_for_its_own(tmp_path):
    logged_run(tmp_path).fit(loader(12), epochs=2)
    rows, trainer = rows_of(tmp_path / "log.csv"), trainer_of()
    trainer.fit(loader(23), epochs=1)
    trainer.callbacks += [CSVLogger(tmp_path / "log.csv"), TensorBoardLogger(tmp_path)]
    trainer.fit(loader(23), epochs=3)
    assert (rows_of(tmp_path / "earlier-1/log.csv"), len(rows_of(tmp_path / "log.csv"))) == (rows, 1 + 3)
    assert (events_in(tmp_path / "earlier-2")[1], events_in(tmp_path)[1]) == (2 + 4 + 2 * 2, 2 + 3 + 3)


def test_a_file_that_is_no_log_is_left_alone(tmp_path):
    (path := tmp_path / "data.csv").write_text("x,y\n1,2\n")
    with pytest.raises(ValueError, match="is not a log"):
        trainer_of(callbacks=[CSVLogger(path)]).fit(loader(23), epochs=1)
    assert path.read_text() == "x,y\n1,2\n"


def test_text_stays_text(tmp_path):
    notes = Score(['=1+1, "a"\nb', -1.5, lg.tensor([2.0])], "@note")
    trainer_of(callbacks=[notes, CSVLogger(tmp_path / "a.csv"), TensorBoardLogger(tmp_path)]).fit(loader(23), epochs=3)
    assert [row[2] for row in rows_of(tmp_path / "a.csv")] == ["'@note", '\'=1+1, "a"\nb', "-1.5", "2.0"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: EMA(1.5), "between 0 and 1"),
        (lambda: EMA().averages, "no averages yet"),
        (lambda: ModelCheckpoint("best", keep=0), "at least 1"),
        (lambda: TensorBoardLogger("memory://logs"), "local or shared disk"),
        (lambda: CSVLogger("log.csv", interval="batch"), "'epoch' or 'step'"),
    ],
)
def test_bad_options_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()

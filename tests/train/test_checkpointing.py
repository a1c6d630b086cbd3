"""`Trainer(checkpoint=)`: when it saves, what it resumes, and what it refuses."""

import dask
import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._io.checkpoint import BackgroundWriter
from tests.support import assert_same, values_of
from tests.train import runs
from tests.train.regression import loader, network, trainer_of


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("every", "stop", "resumes_at"), [(3, 8, 6), pytest.param(1, 7, 6, marks=pytest.mark.large), (None, 11, 8)]
)
def test_a_run_started_again_ends_as_if_it_had_never_stopped(every, stop, resumes_at, tmp_path):
    options = {"checkpoint": tmp_path, "checkpoint_every": every}
    with pytest.raises(KeyboardInterrupt):
        runs.fitted(runs.trainer_of(runs.At({stop: interrupt}), **options), **runs.SMALL)
    resumed = runs.fitted(runs.trainer_of(seed=99, **options), **runs.SMALL)
    assert resumed.timing.count == 16 - resumes_at
    runs.assert_ends_as(resumed, runs.outcome_of(runs.fitted(runs.trainer_of(), **runs.SMALL)))


@pytest.mark.parametrize(("every", "expected"), [(None, [5, 10, 12]), (4, [4, 8, 12]), (5, [5, 10, 12]), (99, [12])])
def test_it_saves_when_due_and_at_the_end(every, expected, tmp_path, monkeypatch):
    steps, save = [], BackgroundWriter.start
    monkeypatch.setattr(
        BackgroundWriter, "start", lambda w, state: steps.append(state["position"]["steps"]) or save(w, state)
    )
    trainer = trainer_of(checkpoint=tmp_path, checkpoint_every=every)
    trainer.fit(loader(5), steps=12)
    trainer.fit(loader(5), steps=12)
    assert steps == expected


def test_a_finished_run_says_so_and_its_checkpoint_gives_the_model(tmp_path, capsys):
    first = trainer_of(checkpoint=tmp_path)
    first.fit(loader(5), epochs=2)
    again = trainer_of(checkpoint=tmp_path, callbacks=[lg.callbacks.ProgressBar()])
    assert again.fit(loader(5), epochs=2) == first.history
    assert "nothing left to do" in capsys.readouterr().err
    model = network()
    model.load(tmp_path)
    for loaded in (again.model, model):
        assert_same(loaded[0].weight, values_of(first.model)["0.weight"], 0)


def test_a_state_that_was_saved_by_hand_resumes_as_a_checkpoint(tmp_path):
    first = trainer_of()
    first.fit(loader(5), steps=3)
    lg.save(first.state_dict(), tmp_path)
    resumed = trainer_of(checkpoint=tmp_path)
    assert resumed.fit(loader(5), steps=6) == first.fit(loader(5), steps=6) and resumed.timing.count == 3


def test_parameters_outside_the_model_are_resumed_too(tmp_path):
    def train(steps, path):
        model, scale = network(), lg.ones((), requires_grad=True)
        optimizer = optim.Adam([*model.parameters(), scale], 0.05)
        trainer = lg.Trainer(
            model, optimizer, lambda y, t: ((scale * y - t) ** 2).mean(), checkpoint=path, progress=False
        )
        return trainer.fit(loader(5), steps=steps).losses

    train(3, tmp_path)
    assert train(8, tmp_path) == train(8, None)


def test_what_a_callback_froze_or_set_is_resumed_too(tmp_path):
    class Adjust(lg.callbacks.Callback):
        def on_step_end(self, run):
            if run.step_count == 2:
                run.model[0].weight.requires_grad, run.model[2].p = False, np.float64(0.8)

    def train(steps, path):
        return trainer_of(checkpoint=path, callbacks=[Adjust()]).fit(loader(5), steps=steps).losses

    train(3, tmp_path)
    train(5, tmp_path)
    assert train(8, tmp_path) == train(8, None) != trainer_of().fit(loader(5), steps=8).losses


def other(*layers, kind=optim.Adam):
    model = nn.Sequential(*layers).astype("float64")
    return lambda path: lg.Trainer(model, kind(model.parameters()), nn.functional.mse_loss, checkpoint=path)


@pytest.mark.parametrize(
    ("make", "batch_size", "named"),
    [
        (lambda: other(nn.Linear(3, 7), nn.ReLU(), nn.Dropout(), nn.Linear(7, 2)), 5, r"0.weight is of shape \(6, 3\)"),
        (lambda: other(nn.Linear(3, 6), nn.ReLU(), nn.Linear(6, 2)), 5, "3.weight is .* there and missing here"),
        (lambda: other(nn.Linear(3, 6), nn.Tanh(), nn.Dropout(), nn.Linear(6, 2)), 5, "layer 1 is ReLU there"),
        (lambda: other(*network(), kind=optim.SGD), 5, "the optimizer is Adam there and SGD here"),
        (lambda: other(*network()), 4, "batch_size is 5 there and 4 here"),
        (
            lambda: lambda path: trainer_of(checkpoint=path, metrics=[lg.metrics.Accuracy()]),
            5,
            "metric 0 is missing there",
        ),
    ],
)
def test_another_runs_checkpoint_is_refused_by_name_and_left_alone(make, batch_size, named, tmp_path):
    losses = trainer_of(checkpoint=tmp_path).fit(loader(5), steps=3).losses
    trainer = make()(tmp_path)
    before = values_of(trainer.model)
    with pytest.raises(lg.CheckpointError, match=f"{tmp_path} is another run's.*{named}"):
        trainer.fit(loader(batch_size), steps=9)
    np.testing.assert_equal(values_of(trainer.model), before)
    assert trainer_of(checkpoint=tmp_path).fit(loader(5), steps=3).losses == losses


def test_the_totals_of_one_metric_are_not_loaded_into_another(tmp_path):
    trainer_of(checkpoint=tmp_path, metrics=[lg.metrics.Loss(nn.functional.l1_loss)]).fit(loader(5), steps=3)
    with pytest.raises(lg.CheckpointError, match="metric 0 is l1_loss there and accuracy here"):
        trainer_of(checkpoint=tmp_path, metrics=[lg.metrics.Accuracy()]).fit(loader(5), steps=4)


def test_saved_weights_and_a_live_runs_checkpoint_are_refused(tmp_path):
    network().save(tmp_path / "weights")
    with pytest.raises(lg.CheckpointError, match="not a trainer's"):
        trainer_of(checkpoint=tmp_path / "weights").fit(loader(5), steps=1)
    rival = runs.At({1: lambda: trainer_of(checkpoint=tmp_path / "run").fit(loader(5), steps=1)})
    with pytest.raises(lg.CheckpointError, match=str(tmp_path / "run")):
        trainer_of(checkpoint=tmp_path / "run", callbacks=[rival]).fit(loader(5), steps=2)


def test_options_that_make_no_sense_are_refused(tmp_path):
    with pytest.raises(ValueError, match="pass checkpoint too"):
        trainer_of(checkpoint_every=5)
    with pytest.raises(ValueError, match="checkpoint_every must be"):
        trainer_of(checkpoint=tmp_path, checkpoint_every=0)
    with dask.config.set({"locograd.spare-every": "often"}), pytest.raises(ValueError, match="spare-every is a time"):
        trainer_of().fit(loader(5), steps=1)

"""Accumulation, clipping, schedules and the run's state."""

import json
from functools import partial

import dask.array
import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._graph import topological
from locograd._ops.movement.halos import SlidingWindows
from locograd._plan import plan_for
from locograd._tensor.random_stream import STREAM
from locograd._train import inference
from locograd.nn.functional import mse_loss
from locograd.optim import lr_scheduler
from tests.support import assert_same, values_of
from tests.train.regression import X, Y, loader, network, trainer_of


def assert_same_weights(one, other, tolerance=1e-11):
    for actual, expected in zip(values_of(one).values(), values_of(other).values(), strict=True):
        assert_same(actual, expected, tolerance)


def test_accumulated_batches_equal_large_ones_with_a_short_last_group(anywhere):
    metrics = lambda: [lg.metrics.Loss(lambda output, target: abs(output - target).mean(), "error")]  # noqa: E731
    small, large = (trainer_of(accumulate=n, clip_grad_norm=0.5, metrics=metrics()) for n in (3, 1))
    histories = small.fit(loader(5), epochs=2), large.fit(loader(15), epochs=2)  # 23 rows: 5+5+5, then 5+3
    assert len(histories[0].losses) == small.optimizer.step_count == 4
    assert_same(np.array(histories[0].losses), histories[1].losses)
    assert histories[0].epochs == [pytest.approx(figures, rel=1e-12) for figures in histories[1].epochs]
    assert_same_weights(small.model, large.model)


def test_accumulation_clipping_and_a_schedule_equal_the_plain_loop_with_dropout(pretend):
    pretend(2)
    model = network(dropout=0.4)
    optimizer, losses = optim.Adam(model.parameters(), 0.05), []
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
    for _ in range(2):
        for group in ([(0, 5), (5, 10)], [(10, 15), (15, 20)], [(20, 23)]):
            optimizer.zero_grad()
            losses.append(0.0)
            for start, stop in group:
                loss = mse_loss(model(X[start:stop]), Y[start:stop]) * ((stop - start) / (group[-1][1] - group[0][0]))
                loss.backward()
                losses[-1] += loss.item()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            scheduler.step()
            STREAM.next_step()  # a run numbers its draws by step

    class Drawing(lg.callbacks.Callback):
        def on_step_end(self, run):
            lg.random.normal(size=3)

    trainer = trainer_of(
        0.4,
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6),
        scheduler_interval="step",
        accumulate=2,
        clip_grad_norm=0.5,
        callbacks=[Drawing()],
    )
    assert_same(np.array(trainer.fit(loader(5), epochs=2, validation=loader(23)).losses), losses)
    assert_same_weights(trainer.model, model)


def test_an_epochs_schedule_moves_only_after_whole_epochs_and_plans_nothing_new():
    trainer = trainer_of(schedule=lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5))
    trainer.fit(loader(8), steps=8)
    assert trainer.optimizer.lr == 0.05 / 4
    misses = plan_for.cache_info().misses
    trainer.fit(loader(8), epochs=5)
    assert trainer.optimizer.lr == 0.05 / 32 and plan_for.cache_info().misses == misses


def test_a_plateau_is_judged_by_the_validation_loss():
    def run(**options):
        trainer = trainer_of(schedule=lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0))
        return trainer, trainer.fit(loader(23), epochs=3, **options).epochs

    trainer, epochs = run(validation=lg.DataLoader(X, -Y, batch_size=23))
    assert epochs[0]["val_loss"] < epochs[1]["val_loss"] < epochs[2]["val_loss"]
    assert trainer.scheduler.best == epochs[0]["val_loss"] and trainer.optimizer.lr == pytest.approx(0.05 / 100)
    trainer, epochs = run()
    assert trainer.scheduler.best == epochs[2]["loss"] and trainer.optimizer.lr == 0.05


@pytest.mark.parametrize("row", [11, 17])
def test_a_failing_batch_undoes_its_whole_group_with_the_schedule_and_the_metrics(row, anywhere):
    def new():
        trainer = trainer_of(
            schedule=lambda optimizer: lr_scheduler.StepLR(optimizer, 1, 0.5),
            scheduler_interval="step",
            accumulate=2,
            metrics=[lg.metrics.Accuracy()],
        )
        trainer.loss = nn.functional.cross_entropy
        return trainer

    labels = Y.argmax(1)
    failing, sound = new(), new()
    with pytest.raises(lg.LocogradError, match="label 7"):
        failing.fit(lg.DataLoader(X, np.where(np.arange(23) == row, 7, labels), batch_size=5), epochs=1)
    assert (failing.step_count, failing.optimizer.lr, failing.scheduler.last_epoch) == (1, 0.025, 1)
    histories = [run.fit(lg.DataLoader(X, labels, batch_size=5), epochs=1) for run in (failing, sound)]
    assert histories[0] == histories[1]
    assert_same_weights(failing.model, sound.model, 0)


def through_json(state):
    """As a file would keep it."""
    arrays = []

    def stored(tensor):
        arrays.append(tensor.compute())
        return {"tensor": len(arrays) - 1}

    text = json.dumps(state, default=stored, allow_nan=False)
    return json.loads(text, object_hook=lambda item: lg.tensor(arrays[item["tensor"]]) if "tensor" in item else item)


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_run_goes_on_from_its_state_in_the_middle_of_an_epoch(precision):
    def new():
        return trainer_of(
            0.3,
            lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 9),
            scheduler_interval="step",
            metrics=[lg.metrics.Accuracy(), lg.metrics.Loss()],
            callbacks=[lg.callbacks.EarlyStopping(patience=9)],
            precision=precision,
        )

    class Saving(lg.callbacks.Callback):
        def on_step_end(self, run):
            if run.step_count == 4:
                self.state = through_json(run.state_dict())

    whole, saving = new(), Saving()
    whole.callbacks.append(saving)
    whole.fit(loader(8, shuffle=True), epochs=3)
    resumed = new()
    lg.random.seed(99)
    resumed.load_state_dict(saving.state)
    assert (resumed.step_count, resumed.epoch, resumed.step_in_epoch, resumed.callbacks[0].best_epoch) == (4, 1, 1, 0)
    assert resumed.fit(loader(8, shuffle=True), epochs=3) == whole.history
    assert_same_weights(resumed.model, whole.model, 0)


def test_a_state_that_does_not_fit_changes_nothing():
    other, trainer = trainer_of(), trainer_of()
    other.optimizer = optim.SGD(other.model.parameters())
    other.fit(loader(8), steps=2)
    with pytest.raises(lg.LocogradError, match="not the state of Adam"):
        trainer.load_state_dict(other.state_dict())
    with pytest.raises(lg.LocogradError, match="the state has a scheduler, and this run has none"):
        trainer.load_state_dict(trainer_of(schedule=lr_scheduler.LinearLR).state_dict())
    assert trainer.step_count == 0
    assert_same_weights(trainer.model, network(), 0)


def test_the_trainer_drives_lbfgs_as_a_closure_does():
    model = network()
    optimizer = optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := mse_loss(model(X), Y)).backward()
        return loss

    expected = [optimizer.step(closure).item() for _ in range(2)]
    twin = network()
    trainer = lg.Trainer(twin, optim.LBFGS(twin.parameters(), max_iter=3), mse_loss, accumulate=2, progress=False)
    assert_same(np.array(trainer.fit(loader(12), epochs=2).losses), expected, 1e-9)
    assert_same_weights(twin, model, 1e-9)


def test_predict_rechunks_rows_until_the_widest_activation_is_small(monkeypatch):
    trainer = trainer_of()
    whole = trainer.predict(X)
    monkeypatch.setattr(inference, "_LARGEST_ACTIVATION", 4 * 6 * 8)  # four rows of the hidden layer
    rechunked = trainer.predict(lg.tensor(X, chunks={0: (3, 20)}))
    assert whole.chunks[0] == (23,) and rechunked.chunks[0] == (3, 4, 4, 4, 4, 4)
    assert_same(rechunked, whole.compute())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"accumulate": 0}, "accumulate must be an integer of at least 1"),
        ({"clip_grad_norm": -1}, "clip_grad_norm must be positive"),
        ({"scheduler_interval": "batch"}, "'epoch' or 'step'"),
        ({"precision": "float8"}, "precision is None"),
        ({"callbacks": [lg.callbacks.Summary]}, "wants an instance of Callback"),
        ({"metrics": [lg.metrics.Accuracy()] * 2}, "names that differ"),
        ({"schedule": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, "max")}, "mode must be 'min'"),
        ({"schedule": lambda _: lr_scheduler.LinearLR(optim.NoOp())}, "not a scheduler of this run's optimizer"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(lg.LocogradError, match=message):
        trainer_of(**options)


def test_a_run_that_could_learn_nothing_is_refused_by_name():
    with pytest.raises(lg.LocogradError, match="the dataset is empty"):
        trainer_of().fit(lg.DataLoader(X[:0], Y[:0], batch_size=4), epochs=1)
    with pytest.raises(lg.LocogradError, match="the optimizer got no parameters"):
        optim.Adam(nn.ReLU().parameters())
    with pytest.raises(lg.LocogradError, match="none of the optimizer's parameters"):
        lg.Trainer(network(), optim.SGD(network().parameters()), mse_loss, progress=False).fit(loader(8), steps=1)


@pytest.mark.parametrize("loss", ["mse", nn.MSELoss])
def test_a_loss_that_is_a_name_or_a_class_is_refused(loss):
    with pytest.raises(lg.LocogradError, match=r"an instance such as nn\.MSELoss"):
        lg.Trainer(network(), optim.NoOp(), loss)


def test_the_state_at_the_end_of_a_linear_cycle_loads():
    def new():
        cycle = partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=4, pct_start=0.5, anneal_strategy="linear")
        return trainer_of(schedule=cycle, scheduler_interval="step")

    ended, resumed = new(), new()
    ended.fit(loader(12), steps=4)
    resumed.load_state_dict(ended.state_dict())
    assert (resumed.step_count, resumed.optimizer.lr) == (4, pytest.approx(0.1 / 25 / 1e4))


def test_a_frozen_parameter_may_be_infinite():
    model = network()
    model.mask = nn.Parameter([0, -np.inf], requires_grad=False)
    trainer = lg.Trainer(model, optim.Adam(model.parameters(), 0.05), mse_loss, progress=False)
    assert trainer.fit(loader(12), epochs=1) == trainer_of().fit(loader(12), epochs=1)


@pytest.mark.parametrize(
    "expression",
    [lambda w: w / 2, lambda w: w[::2] - w[::2].mean(1, keepdims=True), lambda w: (w / 2)[1:], lambda w: w[::-3] / 2],
)
def test_predict_rechunks_windows_before_the_arithmetic_on_them(expression, monkeypatch):
    model, series = nn.Linear(8, 1).double(), np.random.default_rng(0).normal(size=100)
    inputs = expression(lg.sliding_window_view(series, 8))
    monkeypatch.setattr(inference, "_LARGEST_ACTIVATION", 20 * 8 * 8)
    output = lg.Trainer(model, optim.NoOp(), mse_loss).predict(inputs)
    matrices = [node for node in topological([output._node]) if node.ndim == 2]
    assert [type(node.op) for node in matrices if max(node.spec.chunks[0]) > 20] == [SlidingWindows]  # only a view
    assert_same(output, model(inputs).compute())


def test_predict_rechunks_a_dask_array_too(monkeypatch):
    monkeypatch.setattr(inference, "_LARGEST_ACTIVATION", 12 * 6 * 8)
    assert trainer_of().predict(dask.array.from_array(X)).chunks[0] == (12, 11)


def test_an_optimizers_own_step_is_never_passed_over():
    class Projected(optim.SGD):
        def step(self):
            super().step()

    model = network()
    for use in (partial(lg.Trainer, model, loss=mse_loss), lg.TrainingLoop, optim.Composite):
        with pytest.raises(lg.LocogradError, match="never call the step that Projected defines"):
            use(Projected(model.parameters()))

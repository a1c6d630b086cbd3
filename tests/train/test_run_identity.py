"""A checkpoint knows its run: a script that differs is refused, unless it says to go on with its new settings."""

import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import zarr

import locograd as lg
from locograd import nn, optim
from locograd.nn.functional import l1_loss, mse_loss
from locograd.optim.lr_scheduler import CosineAnnealingLR
from tests.support import assert_same, values_of
from tests.train.regression import X, Y, network


def script(path, epochs=1, *, x=X, y=Y, lr=0.05, decay=0.0, loss=mse_loss, dropout=0.0, cycle=None, **others):
    model, steps, validation = network(dropout), others.pop("steps", None), others.pop("validation", None)
    optimizer = optim.SGD(model.parameters(), lr, weight_decay=decay)
    loader = lg.DataLoader(x, y, **{"batch_size": 12, **others.pop("loader", {})})
    scheduler = cycle and CosineAnnealingLR(optimizer, cycle)
    trainer = lg.Trainer(model, optimizer, loss, scheduler=scheduler, checkpoint=path, progress=False, **others)
    trainer.fit(loader, epochs=epochs, steps=steps, validation=validation)
    return trainer


def scaled(factor):
    return lambda output, target: factor * mse_loss(output, target)


def configured(**options):
    config = SimpleNamespace(**options)
    return lambda output, target: config.factor * mse_loss(output, target)


def without(fold, data, size=2):
    return lg.concatenate([data[: fold * size], data[(fold + 1) * size :]])


ONE_VALUE = np.where(np.arange(23)[:, None] == 5, X + 1e-3, X)
CHANGES = {
    "fold": ({"x": X[:20], "y": Y[:20]}, {"x": X[3:], "y": Y[3:]}, "tensor 0 of the data has other rows or values"),
    "one row": ({}, {"x": ONE_VALUE}, "tensor 0 of the data has other"),
    "targets": ({}, {"y": Y[::-1]}, "tensor 1 of the data has other"),
    "rate": ({}, {"lr": 0.1}, "the optimizer's lr is 0.05 there and 0.1 here"),
    "loss": ({}, {"loss": l1_loss}, "the loss is mse_loss there and l1_loss here"),
    "reduction": ({"loss": nn.MSELoss()}, {"loss": nn.MSELoss(reduction="sum")}, "reduction is 'mean' there and 'sum'"),
    "closure": ({"loss": scaled(1)}, {"loss": scaled(2)}, "the loss's factor is 1 there and 2 here"),
    "code": ({"loss": lambda o, t: (o - t).mean()}, {"loss": lambda o, t: (o + t).mean()}, "the loss's code"),
    "weights": (*({"loss": partial(mse_loss, weight=np.array([1, w]))} for w in (2, 3)), r"weight is \[1, 2\] there"),
    "schedule": ({"cycle": 4}, {"cycle": 8}, "the scheduler's T_max is 4 there and 8 here"),
    "batches": ({}, {"loader": {"batch_size": 8}}, "the loader's batch_size is 12 there and 8 here"),
    "transform": ({}, {"loader": {"transform": lambda x, y: (-x, y)}}, "the loader's transform is None there"),
    "validation": (*({"validation": lg.DataLoader(x, Y, batch_size=23)} for x in (X, -X)), "of the validation data"),
    "dropout": ({}, {"dropout": 0.5}, "model.2.p is 0 there and 0.5 here"),
    "accumulate": ({}, {"accumulate": 2}, "accumulate is 1 there and 2 here"),
    "precision": ({}, {"precision": "float16"}, "precision is None there and float16 here"),
}
COMMON = ("fold", "one row", "rate", "loss", "closure")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.large] * (name not in COMMON)) for name in CHANGES]
)
def test_a_script_that_differs_is_refused_with_the_difference_and_the_ways_on(name, tmp_path):
    first, second, named = CHANGES[name]
    script(tmp_path, **first)
    committed = (tmp_path / "zarr.json").read_bytes()
    with pytest.raises(lg.CheckpointError, match=f"{named}.*another path.*allow_changes=True"):
        script(tmp_path, **second)
    assert (tmp_path / "zarr.json").read_bytes() == committed
    assert script(tmp_path, 2, **second, allow_changes=True).timing.count > 0
    assert script(tmp_path, 2, **second).timing.count == 0


def test_new_settings_take_effect_from_where_the_run_stood(tmp_path):
    plain = script(None)
    plain.loss, plain.optimizer.lr, plain.optimizer.param_groups[0]["weight_decay"] = l1_loss, 0.2, 0.1
    plain.fit(lg.DataLoader(X, Y, batch_size=12), epochs=2)
    script(tmp_path)
    changed = script(tmp_path, 2, loss=l1_loss, lr=0.2, decay=0.1, allow_changes=True)
    assert changed.history == plain.history


def test_a_new_schedule_stands_where_it_would_have_stood(tmp_path):
    script(tmp_path, 2, cycle=2)
    assert script(tmp_path, 3, cycle=6, allow_changes=True).optimizer.lr == pytest.approx(0.05 / 2)


def test_a_schedule_may_grow_with_the_run_but_not_otherwise(tmp_path):
    script(tmp_path, 2, cycle=2)
    for others in ({"cycle": 1}, {"cycle": 4, "lr": 0.1}, {"cycle": 4, "loss": scaled(2)}):
        with pytest.raises(lg.CheckpointError, match="another run's"):
            script(tmp_path, 4, **others)
    longer = script(tmp_path, 3, cycle=6)
    assert longer.timing.count == 2 and longer.optimizer.lr == pytest.approx(0.05 / 2)


class Thinning(lg.callbacks.Callback):
    def on_epoch_begin(self, run):
        if run.epoch == 1:
            run.model[2].p = 0.25


def test_a_notebook_may_give_what_it_has_trained_to_a_new_trainer(tmp_path):
    def first_cell():
        optimizer = optim.SGD((model := network(0.5)).parameters(), 0.05)
        return model, optimizer, CosineAnnealingLR(optimizer, 8)

    def second_cell(path, epochs, model, optimizer, scheduler):
        options = {"scheduler": scheduler, "callbacks": [Thinning()], "checkpoint": path, "progress": False}
        return lg.Trainer(model, optimizer, mse_loss, **options).fit(lg.DataLoader(X, Y, batch_size=23), epochs=epochs)

    made = first_cell()
    for epochs in (2, 3, 4):
        second_cell(tmp_path, epochs, *made)
    made[1].lr = 0.3
    with pytest.raises(lg.CheckpointError, match=r"lr is 0\.05 there and 0\.3 here"):
        second_cell(tmp_path, 5, *made)
    assert second_cell(tmp_path, 5, *first_cell()).losses == second_cell(None, 5, *first_cell()).losses


def test_only_those_attributes_of_a_model_count_that_it_uses(tmp_path):
    class Model(nn.Module):
        def __init__(self, scale, workers):
            super().__init__()
            self.layers, self.scale, self.workers = network(), scale, workers

        def forward(self, x):
            return self.scale * self.layers(x)

    def run(model, epochs):
        trainer = lg.Trainer(model, optim.SGD(model.parameters(), 0.05), mse_loss, checkpoint=tmp_path, progress=False)
        return trainer.fit(lg.DataLoader(X, Y, batch_size=23), epochs=epochs)

    run(Model(1, workers=2), 1)
    assert run(Model(1, workers=8), 2).timing.count == 1
    with pytest.raises(lg.CheckpointError, match="scale is 1 there and 2 here"):
        run(Model(2, workers=2), 3)


def test_persisted_data_may_be_rounded_as_other_chunks_round_it(tmp_path):
    def standardised(rows):
        x = lg.tensor((X + 2000).astype("float32")).rechunk((rows, 3))
        return ((x - x.mean(0)) / x.std(0)).persist()

    first, second = standardised(23), standardised(5)
    assert not np.array_equal(first, second)
    script(tmp_path, x=first)
    assert script(tmp_path, 2, x=second).timing.count == 2
    with pytest.raises(lg.CheckpointError, match="has other rows"):
        script(tmp_path, 3, x=second[::-1].persist())


def test_another_place_chunking_or_cluster_and_more_epochs_are_no_difference(tmp_path, request):
    def run(path, store, chunks, epochs):
        x = lg.from_zarr(tmp_path / store).rechunk(chunks)
        loss = configured(factor=2, epochs=epochs)
        return script(path, epochs, x=x - x.mean(0), loss=loss, cycle=4, loader={"shuffle": True, "seed": 3})

    zarr.create_array(tmp_path / "here", data=X, chunks=(4, 3))
    expected = run(None, "here", 23, 2).history.losses
    run(tmp_path / "run", "here", 23, 1)
    shutil.move(tmp_path / "here", tmp_path / "there")
    request.getfixturevalue("client")
    resumed = run(tmp_path / "run", "there", (5, 2), 2)
    assert resumed.timing.count == 2
    assert_same(np.array(resumed.history.losses), expected)
    with pytest.raises(lg.CheckpointError, match="tensor 0 of the data has other"):
        script(tmp_path / "run", 3, x=X)


class Counting(zarr.storage.WrapperStore):
    read = 0

    async def get(self, key, *arguments, **options):
        Counting.read += key.startswith("c/")
        return await super().get(key, *arguments, **options)


def test_neighbouring_folds_of_a_large_store_are_told_apart_without_a_pass_over_it(tmp_path):
    store = zarr.storage.LocalStore(tmp_path / "data")
    zarr.create_array(store, data=np.random.default_rng(0).normal(size=(400, 5)), chunks=(2, 5))
    data = lg.from_zarr(zarr.open_array(Counting(store)))

    def run(fold):
        rows = without(fold, data)
        return script(tmp_path / "run", steps=1, x=rows[:, :3], y=rows[:, 3:], loader={"batch_size": 2})

    run(100)
    Counting.read = 0
    with pytest.raises(lg.CheckpointError, match="has other rows"):
        run(101)
    assert 0 < Counting.read <= 40  # of 200 chunks
    assert run(100).timing.count == 0


def test_a_script_of_two_stages_can_be_run_again(tmp_path):
    def run(path, last):
        trainer = script(path)
        trainer.fit(lg.DataLoader(X[:16], -Y[:16], batch_size=4), steps=last)
        return trainer

    run(tmp_path, 5)
    np.testing.assert_equal(values_of(run(tmp_path, 8).model), values_of(run(None, 8).model))
    with pytest.raises(lg.CheckpointError, match="the data"):
        script(tmp_path, 9)


def test_one_trainer_does_not_pass_over_a_second_fold(tmp_path):
    with pytest.raises(lg.CheckpointError, match="tensor 1 of the data"):
        script(tmp_path).fit(lg.DataLoader(X, -Y, batch_size=12), epochs=1)


def test_weights_are_not_saved_over_a_runs_checkpoint(tmp_path):
    trainer = script(tmp_path / "run")
    own = {"model": trainer.model.state_dict(), "optimizer": trainer.optimizer.state_dict()}
    for _ in range(2):
        lg.save(own, tmp_path / "own")
        trainer.model.save(tmp_path / "weights")
    for save, path in ((trainer.model.save, "run"), (partial(lg.save, own), "run"), (trainer.model.save, "own")):
        with pytest.raises(lg.CheckpointError, match=r"holds the checkpoint of a run.*another path"):
            save(tmp_path / path)
    assert script(tmp_path / "run", 2).timing.count == 2

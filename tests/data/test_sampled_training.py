"""Training on a split with weights: on a cluster, jitted, resumed, and with a worker lost."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._data import random_split
from tests.runtime.faults import kill
from tests.support import assert_same
from tests.train.runs import At

TRAIN, HELD_OUT = random_split(120, [0.8, 0.2])
WEIGHTS = np.arange(120) % 5


@pytest.fixture
def script(tmp_path):
    x = np.random.default_rng(0).normal(size=(120, 3))
    for name, values in {"x": x, "y": x.sum(1, keepdims=True)}.items():
        lg.tensor(values, chunks={0: 30}).to_zarr(tmp_path / "data", name)

    def fit(steps=12, *, held_out=HELD_OUT, indices=TRAIN, weights=WEIGHTS, **options):
        lg.random.seed(0)
        model, data = nn.Linear(3, 1).astype("float64"), [lg.from_zarr(tmp_path / "data", name) for name in "xy"]
        trainer = lg.Trainer(model, optim.SGD(model.parameters(), 0.05), nn.MSELoss(), progress=False, **options)
        loader = lg.DataLoader(*data, batch_size=12, shuffle=True, indices=indices, weights=weights)
        history = trainer.fit(loader, steps=steps, validation=lg.DataLoader(*data, batch_size=16, indices=held_out))
        assert_same(np.array(history.epochs[-1]["val_loss"]), ((model(x) - data[1]).compute()[held_out] ** 2).mean())
        return np.array(history.losses)

    return fit


def test_a_jitted_run_that_is_resumed_on_a_cluster_ends_as_a_plain_one(script, tmp_path, request):
    expected = script()
    script(3, checkpoint=tmp_path / "run")
    request.getfixturevalue("client")
    assert_same(script(checkpoint=tmp_path / "run", jit=True), expected)


def test_a_checkpoint_notices_other_indices_and_weights(script, tmp_path):
    script(1, checkpoint=tmp_path / "run")
    for change, message in [
        ({"indices": np.r_[TRAIN[:-1], HELD_OUT[0]]}, "the data has other indices"),
        ({"weights": WEIGHTS + 1}, "the data has other weights"),
        ({"weights": None}, "the data has other weights"),
        ({"held_out": HELD_OUT[1:]}, "the validation data has other indices"),
    ]:
        with pytest.raises(lg.CheckpointError, match=message):
            script(checkpoint=tmp_path / "run", **change)


@pytest.mark.large
@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("options", [{}, {"weights": None}])
def test_a_lost_worker_changes_no_batch(script, request, jit, options):
    expected = script(30, **options)
    client = request.getfixturevalue("three")
    with pytest.warns(match="a worker was lost"):
        assert_same(
            script(30, jit=jit, callbacks=[At({5: lambda: kill(client, lg.locales()[0])})], **options), expected
        )

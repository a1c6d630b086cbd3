"""A run that commit b975b73 saved in the middle of its second epoch goes on as it would have there.

That commit wrote `mid-epoch.checkpoint` by ``fit(..., steps=9)``, and `mid-epoch.json` by ``fit(..., epochs=3)``
without a stop. Neither can be made again by later code, whose default order differs.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import zarr

import locograd as lg
from locograd import nn, optim
from tests.support import assert_same, values_of

HERE = Path(__file__).parent
ROWS = np.arange(144)
X = np.stack([np.sin(ROWS), np.cos(3 * ROWS), ROWS / 144], 1).round(6)
Y = (X[:, :1] * X[:, 1:2] + X[:, 2:]).round(6)


def trainer_and_loader(folder, checkpoint):
    """48 stored chunks are more than the 32 that were open at once."""
    if not (folder / "x").exists():
        zarr.create_array(folder / "x", data=X, chunks=(3, 3))
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Dropout(0.25), nn.Linear(4, 1)).astype("float64")
    optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
    trainer = lg.Trainer(model, optimizer, nn.functional.mse_loss, checkpoint=checkpoint, progress=False)
    return trainer, lg.DataLoader(lg.from_zarr(folder / "x"), Y, batch_size=24, shuffle=True)


def assert_ended_as_without_a_stop(trainer):
    expected = json.loads((HERE / "mid-epoch.json").read_text())
    assert_same(np.array(trainer.history.losses), expected["losses"])
    for name, value in values_of(trainer.model).items():
        assert_same(value, expected["weights"][name])


@pytest.fixture
def checkpoint(tmp_path):
    lg.random.seed(77)  # not the run's
    return shutil.copytree(HERE / "mid-epoch.checkpoint", tmp_path / "run")


def test_it_resumes_to_the_same_weights(checkpoint, tmp_path, anywhere):
    trainer, loader = trainer_and_loader(tmp_path, checkpoint)
    trainer.fit(loader, epochs=3)
    assert_ended_as_without_a_stop(trainer)


def test_it_keeps_its_order_when_saved_and_resumed_again(checkpoint, tmp_path):
    for steps in (10, 12, 15, 18):  # 12 is the end of an epoch
        lg.random.seed(steps)
        trainer, loader = trainer_and_loader(tmp_path, checkpoint)
        trainer.fit(loader, steps=steps)
    assert_ended_as_without_a_stop(trainer)


def test_it_keeps_its_order_when_loaded_by_hand(checkpoint, tmp_path):
    trainer, loader = trainer_and_loader(tmp_path, None)
    trainer.load_state_dict(lg.load(checkpoint))
    trainer.fit(loader, epochs=3)
    assert_ended_as_without_a_stop(trainer)

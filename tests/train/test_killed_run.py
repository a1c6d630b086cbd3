"""A run on sampled and augmented images is killed, and then resumed. As a script, it is the run that is killed."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import locograd as lg
from locograd import augment, nn, optim
from locograd.callbacks import EMA, CSVLogger, ModelCheckpoint, TensorBoardLogger
from tests.support import eventually
from tests.train.runs import At, is_saving
from tests.train.test_run_outputs import Score, assert_same_outputs

ROWS = 36


def write_data(folder):
    random = np.random.default_rng(0)
    for row in range(ROWS):
        (path := folder / "images" / str(row % 3) / f"{row}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 100 * (row % 3) + 50, (5, 6, 3), np.uint8)).save(path)
    pq.write_table(pa.table({"weight": random.random(ROWS)}), folder / "weights.parquet", row_group_size=10)


def transform(images, labels):
    return augment.mixup(augment.random_crop(augment.random_horizontal_flip(images), 4, 1), labels, num_classes=3)


def fitted(data, folder, *callbacks, **options):
    lg.random.seed(0)
    images, labels, _ = lg.from_images(data / "images", 4)
    weights = lg.from_parquet(data / "weights.parquet")[:, 0]
    train, held_out = lg.random_split(ROWS, [2 / 3, 1 / 3])
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 4), nn.Tanh(), nn.Linear(4, 3)).astype("float64")
    optimizers = [optim.NAdam(model[1].parameters()), optim.Shampoo(model[3].parameters(), update_freq=3)]
    logs = CSVLogger(folder / "log.csv"), CSVLogger(folder / "steps.csv", interval="step"), TensorBoardLogger(folder)
    trainer = lg.Trainer(
        model,
        optimizers,
        nn.CrossEntropyLoss(),
        metrics=[lg.metrics.F1("macro"), lg.metrics.AUROC("micro")],
        callbacks=[EMA(0.8), *logs, Score(), ModelCheckpoint(folder / "best", keep=2), *callbacks],
        scheduler=[optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in optimizers],
        progress=False,
        **options,
    )
    loader = lg.DataLoader(images / 255, labels, batch_size=4, indices=train, weights=weights, transform=transform)
    trainer.fit(loader, epochs=4, validation=lg.DataLoader(images / 255, labels, batch_size=5, indices=held_out))
    return trainer


@pytest.mark.large
@pytest.mark.parametrize(("anywhere", "jit"), [("in process", False), ("on a cluster", True)], indirect=["anywhere"])
def test_a_killed_run_ends_as_an_uninterrupted_one(anywhere, jit, tmp_path):
    write_data(tmp_path)
    killed = subprocess.run([sys.executable, "-m", __name__, tmp_path], cwd=Path(__file__).parents[2], check=False)
    assert killed.returncode == -signal.SIGKILL
    trainer = fitted(tmp_path, tmp_path / "killed", checkpoint=tmp_path / "run", checkpoint_every=5, jit=jit)
    assert trainer.timing.count == 24 - 10
    assert_same_outputs(tmp_path / "killed", trainer, tmp_path / "whole", fitted(tmp_path, tmp_path / "whole"), 1e-9)


if __name__ == "__main__":
    data = Path(sys.argv[1])
    saved = At({14: lambda: eventually(lambda: not is_saving(), 60)})
    die = At({14: lambda: os.kill(os.getpid(), signal.SIGKILL)})
    fitted(data, data / "killed", saved, die, checkpoint=data / "run", checkpoint_every=5)

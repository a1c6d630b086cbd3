"""The mlp's training step from zarr: on all rows, on a random split, and with weights that balance skewed classes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import locograd as lg
from benchmarks.harness import Round, race, report_ratio
from benchmarks.models import Workload, loss_of
from locograd._data import random_split

EPOCH = 30  # steps, on all rows
STEPS = 120  # of a round: four epochs of all rows, or five of the split
ROUNDS = 5
GOAL = 1.3


def choices(rows: int) -> dict[str, dict[str, Any]]:
    """The weights are for ten sorted classes, each half as large as the one before."""
    train, _ = random_split(rows, [0.8, 0.2])
    classes = np.minimum(-np.log2(1 - np.arange(rows) / rows), 9).astype(int)
    weights = 1 / np.bincount(classes)[classes]
    return {
        "all rows": {},
        "a split": {"indices": train},
        "weights": {"weights": weights},
        "a split with weights": {"indices": train, "weights": weights},
    }


def training(workload: Workload, options: dict[str, Any]) -> Round:
    inputs, labels = (lg.from_zarr(workload.folder / "data.zarr", name) for name in ("inputs", "labels"))
    size, model = workload.network.batch, workload.network.build(lg.nn)
    loader = lg.DataLoader(inputs.astype("float32") / 255, labels, batch_size=size, shuffle=True, seed=0, **options)
    model.load_state_dict(workload.weights())
    # The model must not change: products skip ReLU's zeros, whose number would depend on the rows that trained it.
    optimizer = lg.optim.AdamW(model.parameters(), lr=0.0)
    trainer = lg.Trainer(model, optimizer, partial(loss_of, lg.nn), progress=False)

    def one_round() -> list[float]:
        trainer.fit(loader, steps=trainer.step_count + STEPS)
        return []  # other rows give other losses

    return one_round


@contextmanager
def _on_two_locales(workload: Workload, options: dict[str, Any]) -> Iterator[Round]:
    with lg.local_cluster(2):
        yield training(workload, options)


def run(name: str, folder: Path) -> None:
    workload = Workload("mlp", folder)
    workload.prepare(EPOCH)
    chosen = choices(EPOCH * workload.network.batch)
    contenders = {label: partial(_on_two_locales, workload, options) for label, options in chosen.items()}
    timings = race(dict(contenders), rounds=ROUNDS, units=STEPS, tolerance=0)
    plain = timings.pop("all rows")
    for label, timing in timings.items():
        report_ratio(f"time of {label} over all rows", timing, plain)
    print(f"  the goal is under {GOAL:g}")

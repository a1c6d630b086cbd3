"""A recommender with a large embedding table and sparse updates, against DDP and against a table a tenth the size."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import locograd as lg
from benchmarks.harness import Round, race, report_ratio
from benchmarks.models import CHECKED
from benchmarks.torch_peers import in_two_processes

ROWS, WIDTH = 2_000_000, 64
BATCH, FIELDS = 1024, 8  # each field of an example is a row of the table
STEPS = 1000  # of an epoch, which is a round
ROUNDS = 5


def recommender(nn: Any, rows: int) -> Any:
    table = nn.Embedding(rows, WIDTH, sparse=True)
    return nn.Sequential(table, nn.Flatten(), nn.Linear(FIELDS * WIDTH, 128), nn.ReLU(), nn.Linear(128, 1))


def optimizers(optim: Any, model: Any) -> list[Any]:
    table, *others = model.parameters()
    return [optim.SparseAdam([table]), optim.Adam(others, fused=True)]


def loader_of(folder: Path) -> lg.DataLoader:
    ids, clicks = (lg.from_zarr(folder / "data.zarr", name) for name in ("ids", "clicks"))
    return lg.DataLoader(ids, clicks, batch_size=BATCH, shuffle=True, seed=0)


def prepare(folder: Path, rows: int) -> None:
    """Uniform ids are the worst for the caches, and for an update: hardly any repeat in a batch."""
    random = np.random.default_rng(0)
    ids = random.integers(0, rows, (STEPS * BATCH, FIELDS))
    for name, array in {"ids": ids, "clicks": (ids[:, :1] % 2).astype("float32")}.items():
        lg.tensor(array, chunks={0: 16 * BATCH}).to_zarr(folder / "data.zarr", name)
    lg.random.seed(0)
    recommender(lg.nn, rows).save(folder / "weights.npz")
    ids, clicks = zip(*(lg.compute(*batch) for batch in loader_of(folder)), strict=True)
    np.savez(folder / "batches.npz", ids=ids, clicks=clicks)


@contextmanager
def ours(folder: Path, rows: int) -> Iterator[Round]:
    with lg.local_cluster(2):
        model, loader = recommender(lg.nn, rows), loader_of(folder)
        model.load(folder / "weights.npz")
        trainer = lg.Trainer(model, optimizers(lg.optim, model), lg.nn.BCEWithLogitsLoss(), progress=False)
        checked = CHECKED if rows == ROWS else 0
        yield lambda: trainer.fit(loader, steps=trainer.step_count + STEPS).losses[:checked]


def _ddp_rank(folder: Path, rank: int) -> Round:
    import torch

    model, loss_of = recommender(torch.nn, ROWS), torch.nn.BCEWithLogitsLoss()
    model.load_state_dict({name: torch.from_numpy(array) for name, array in np.load(folder / "weights.npz").items()})
    model, own = torch.nn.parallel.DistributedDataParallel(model), optimizers(torch.optim, model)
    with np.load(folder / "batches.npz") as data:
        batches = list(zip(*(torch.tensor(data[name][:, rank::2]) for name in ("ids", "clicks")), strict=True))

    def one_round() -> list[float]:
        losses = []
        for ids, clicks in batches:
            model.zero_grad()
            (loss := loss_of(model(ids), clicks)).backward()
            for optimizer in own:
                optimizer.step()
            losses.append(loss.item())
        return losses[:CHECKED]

    return one_round


def run(name: str, folder: Path) -> None:
    large, small = folder / "large", folder / "small"
    prepare(large, ROWS)
    prepare(small, ROWS // 10)
    contenders = {
        "PyTorch DDP": partial(in_two_processes, folder, partial(_ddp_rank, large)),
        "Trainer": partial(ours, large, ROWS),
        "Trainer, a tenth of the rows": partial(ours, small, ROWS // 10),
    }
    peer, whole, tenth = race(dict(contenders), rounds=ROUNDS, units=STEPS, tolerance=1e-4).values()
    report_ratio("speed-up over DDP", peer, whole)
    report_ratio("time over that with a tenth of the rows", whole, tenth)

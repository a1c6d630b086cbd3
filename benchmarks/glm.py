"""The glm workloads: the loss and gradient of a logistic regression, in memory and streamed from zarr."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import numpy as np
import zarr
from distributed import wait

import locograd as lg
from benchmarks.harness import Contender, Round, race, report_ratio

ROWS, FEATURES, CHUNKS = 4_194_304, 128, 64
WEIGHTS = np.linspace(-0.1, 0.1, FEATURES, dtype="float32")


def write_store(store: Path, rows: int = ROWS, chunk_rows: int = ROWS // CHUNKS) -> None:
    random = np.random.default_rng(0)
    x = zarr.create_array(store, name="x", shape=(rows, FEATURES), chunks=(chunk_rows, FEATURES), dtype="float32")
    y = zarr.create_array(store, name="y", shape=(rows,), chunks=(chunk_rows,), dtype="float32")
    for start in range(0, rows, chunk_rows):
        block = random.standard_normal((chunk_rows, FEATURES), "float32")
        x[start : start + chunk_rows], y[start : start + chunk_rows] = block, block[:, 0] > 0


def loss_and_gradient(x: lg.Tensor, y: lg.Tensor) -> list[float]:
    w = lg.tensor(WEIGHTS, requires_grad=True)
    z = x @ w
    loss = (lg.logaddexp(0, z) - y * z).mean()
    loss.backward()
    value, gradient = lg.compute(loss, w.grad)
    return [value, *gradient]


@contextmanager
def ours(store: Path, in_memory: bool) -> Iterator[Round]:
    with lg.local_cluster(2):
        x, y = lg.from_zarr(store, "x"), lg.from_zarr(store, "y")
        yield partial(loss_and_gradient, *(lg.persist(x, y) if in_memory else (x, y)))


@contextmanager
def by_hand(store: Path, in_memory: bool) -> Iterator[Round]:
    with lg.local_cluster(2):
        x, y = da.from_zarr(store, "x"), da.from_zarr(store, "y")
        if in_memory:
            x, y = dask.persist(x, y)
            wait([x, y])

        def one_round() -> list[float]:
            z = x @ WEIGHTS
            value, gradient = dask.compute((da.logaddexp(0, z) - y * z).mean(), (1 / (1 + da.exp(-z)) - y) @ x / ROWS)
            return [value, *gradient]

        yield one_round


@contextmanager
def only_reading(store: Path) -> Iterator[Round]:
    with lg.local_cluster(2):
        corners = [
            da.from_zarr(store, name).map_blocks(lambda block: block[:1].copy(), dtype="float32") for name in "xy"
        ]

        def one_round() -> list[float]:
            dask.compute(*corners)
            return []

        yield one_round


@contextmanager
def pytorch(store: Path) -> Iterator[Round]:
    import torch

    torch.set_num_threads(2)
    x, y = (torch.from_numpy(zarr.open_array(store, path=name)[:]) for name in "xy")

    def one_round() -> list[float]:
        w = torch.tensor(WEIGHTS, requires_grad=True)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(x @ w, y)
        loss.backward()
        return [loss.item(), *w.grad.tolist()]

    yield one_round


def run(name: str, folder: Path) -> None:
    store, in_memory = folder / "glm.zarr", name == "glm"
    write_store(store)
    contenders: dict[str, Contender] = {
        "locograd": partial(ours, store, in_memory),
        "hand-written dask.array": partial(by_hand, store, in_memory),
    }
    if in_memory:
        contenders["PyTorch, 2 threads"] = partial(pytorch, store)
    else:
        contenders["dask.array, only reading"] = partial(only_reading, store)
    locograd, written, third = race(contenders, rounds=9 if in_memory else 5, units=1, tolerance=2e-3).values()
    report_ratio("speed-up over dask.array", written, locograd)
    if in_memory:
        report_ratio("speed-up over PyTorch", third, locograd)
    else:
        report_ratio("time over only reading", locograd, third)

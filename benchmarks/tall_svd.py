"""The tall-svd workload: all three factors of a tall matrix that is held on two workers, against dask.array."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import wait

import locograd as lg
from benchmarks.harness import Contender, Round, race, report_ratio

SHAPES = [(1_000_000, 32), (320_000, 100), (64_000, 500)]  # 256 MB each
CHUNKS = 16


def matrix(shape: tuple[int, int]) -> np.ndarray[Any, Any]:
    """Its columns have different sizes, so that the singular vectors are well defined."""
    return np.random.default_rng(0).standard_normal(shape) * np.linspace(1, 3, shape[1])


def summary(u: Any, s: Any, vh: Any) -> list[Any]:
    """Numbers that need every element of the factors, whatever their signs."""
    return [s / s[0], abs(u).sum(0) / len(u) ** 0.5, abs(vh).max(1)]


@contextmanager
def ours(shape: tuple[int, int]) -> Iterator[Round]:
    with lg.local_cluster(2):
        a = lg.tensor(matrix(shape), chunks={0: shape[0] // CHUNKS}).persist()
        yield lambda: np.concatenate(lg.compute(*summary(*lg.linalg.svd(a, full_matrices=False)))).tolist()


@contextmanager
def with_dask(shape: tuple[int, int]) -> Iterator[Round]:
    with lg.local_cluster(2) as client:
        blocks = client.scatter(np.split(matrix(shape), CHUNKS))
        a = da.concatenate([da.from_delayed(x, (shape[0] // CHUNKS, shape[1]), float) for x in blocks]).persist()
        wait(a)
        yield lambda: np.concatenate(dask.compute(*summary(*da.linalg.svd(a, coerce_signs=False)))).tolist()


def run(name: str, folder: Path) -> None:
    for shape in SHAPES:
        print(f" {shape[0]:,} by {shape[1]}")
        contenders: dict[str, Contender] = {"locograd": partial(ours, shape), "dask.array": partial(with_dask, shape)}
        locograd, theirs = race(contenders, rounds=3, units=1, tolerance=1e-8).values()
        report_ratio("speed-up over dask.array", theirs, locograd)

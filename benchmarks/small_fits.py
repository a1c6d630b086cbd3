"""``jit(vmap(grad(f)))`` over 100,000 fits of a decay to 32 points each, against JAX's."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import locograd as lg
from benchmarks.harness import Round, race, report_ratio

FITS, POINTS, CALLS = 100_000, 32, 10
TIMES = np.linspace(0, 3, POINTS, dtype="float32")


def _misfit(xp: Any, p: Any, observed: Any) -> Any:
    return ((p[0] * xp.exp(-p[1] * TIMES) + p[2] - observed) ** 2).mean()


def _data() -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    return random.random((FITS, 3), "float32"), random.random((FITS, POINTS), "float32")


def _round(gradients: Any, *inputs: Any) -> list[float]:
    """Each call's result comes to the caller as a NumPy array."""
    results = [np.asarray(gradients(*inputs)) for _ in range(CALLS)]
    return list(results[-1][::1000].ravel().tolist())


@contextmanager
def _locograd() -> Iterator[Round]:
    with lg.local_cluster(2):
        inputs = lg.persist(*(lg.tensor(array, chunks={0: FITS // 2}) for array in _data()))
        yield partial(_round, lg.jit(lg.vmap(lg.grad(partial(_misfit, lg)))), *inputs)


@contextmanager
def _jax() -> Iterator[Round]:
    import jax

    yield partial(_round, jax.jit(jax.vmap(jax.grad(partial(_misfit, jax.numpy)))), *map(jax.device_put, _data()))


def run(name: str, folder: Path) -> None:
    timings = race({"JAX jit": _jax, "locograd, two workers": _locograd}, rounds=3, units=CALLS, tolerance=1e-4)
    report_ratio("locograd / JAX; the goal is at most 1", timings["locograd, two workers"], timings["JAX jit"])

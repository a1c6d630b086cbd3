"""The wave workload: the gradient of a seismic misfit in the velocity, through many short steps of a scan."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import locograd as lg
from benchmarks.harness import Contender, Round, first_round, race, report_ratio

SHOTS, SIZE, STEPS, SPONGE = 4, 80, 300, 6
CUTS = {"cut by shot": {0: SHOTS // 2}, "cut in space": {1: SIZE // 2}}


def experiment() -> tuple[Any, Any, Any, Any]:
    """The velocity in cells a step, where each shot is, its amplitude at each step, and the damping at the edges."""
    z, x = np.mgrid[:SIZE, :SIZE] / SIZE
    sources = np.zeros((SHOTS, SIZE, SIZE))
    sources[range(SHOTS), np.linspace(SPONGE, SIZE - SPONGE - 1, SHOTS).astype(int), SPONGE] = 1
    phase = (np.pi * (np.arange(STEPS) / 16 - 1.2)) ** 2
    inward = np.minimum(np.arange(SIZE), np.arange(SIZE)[::-1])
    damping = 0.3 * np.maximum(1 - np.minimum.outer(inward, inward) / SPONGE, 0) ** 2
    velocity = 0.5 + 0.07 * np.exp(-((x - 0.5) ** 2 + (z - 0.4) ** 2) / 0.012)
    return velocity, sources, (1 - 2 * phase) * np.exp(-phase), damping


def misfit(xp: Any, scan: Any, velocity: Any, sources: Any, ricker: Any, damping: Any) -> Any:
    courant = velocity**2

    def step(fields: tuple[Any, Any], amplitude: Any) -> tuple[tuple[Any, Any], Any]:
        before, now = fields
        laplacian = xp.roll(now, 1, 1) + xp.roll(now, -1, 1) + xp.roll(now, 1, 2) + xp.roll(now, -1, 2) - 4 * now
        after = (2 * now - (1 - damping) * before + courant * laplacian + amplitude * sources) / (1 + damping)
        return (now, after), after[:, SPONGE:-SPONGE, -SPONGE - 1]

    traces = scan(step, (xp.zeros_like(sources), xp.zeros_like(sources)), ricker)[1]
    return (traces**2).sum()


def _numbers(value: Any, gradient: Any) -> list[float]:
    return [float(value), *np.asarray(gradient)[::8, ::8].ravel()]


@contextmanager
def ours(chunks: dict[int, int], locales: int = 2) -> Iterator[Round]:
    velocity, sources, ricker, damping = experiment()
    both = lg.value_and_grad(partial(misfit, lg, lg.scan))
    with lg.local_cluster(locales):
        given = lg.tensor(sources, chunks=chunks), lg.tensor(ricker), lg.tensor(damping)
        yield lambda: _numbers(*lg.compute(*both(velocity, *given)))


@contextmanager
def with_jax() -> Iterator[Round]:
    import jax
    import jax.numpy as jnp

    jax.config.update("jax_enable_x64", True)
    both = jax.jit(jax.value_and_grad(partial(misfit, jnp, jax.lax.scan)))
    given = list(map(jnp.asarray, experiment()))
    yield lambda: _numbers(*both(*given))


@contextmanager
def _with_cache_in(folder: Path, contender: Contender) -> Iterator[Round]:
    os.environ["XDG_CACHE_HOME"] = str(folder)
    with contender() as one_round:
        yield one_round


def run(name: str, folder: Path) -> None:
    contenders: dict[str, Contender] = {
        cut: partial(_with_cache_in, folder / cut, partial(ours, chunks)) for cut, chunks in CUTS.items()
    }
    for cut, contender in contenders.items():
        cold, warm = first_round(contender), first_round(contender)
        print(f"  first call, {cut:14}{cold:6.2f} s with an empty kernel cache, {warm:.2f} s with a full one")
    print(f"  first call, {'JAX jit':14}{first_round(with_jax):6.2f} s", flush=True)
    timings = race({"JAX jit": with_jax, **contenders}, rounds=7, units=1, tolerance=1e-9)
    for cut in CUTS:
        report_ratio(f"{cut}: speed-up over JAX", timings["JAX jit"], timings[cut])

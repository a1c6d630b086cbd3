"""The spectral workload: the gradient of a reaction and diffusion's end state in its two coefficients.

Each step takes the reaction on the grid, and the diffusion exactly, between a 2-D transform and its inverse.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import locograd as lg
from benchmarks.harness import Contender, Round, race, report_ratio

SIZE, STEPS, DIFFUSION, REACTION = 2048, 32, 0.05, 0.1


def field() -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).uniform(-1, 1, (SIZE, SIZE)).astype("float32")


def squared_wavenumbers() -> np.ndarray[Any, Any]:
    return (4 * np.pi**2 * (np.fft.fftfreq(SIZE)[:, None] ** 2 + np.fft.rfftfreq(SIZE) ** 2)).astype("float32")


def loss_of(xp: Any, scan: Any, start: Any, squares: Any, diffusion: Any, reaction: Any) -> Any:
    """Of the Allen-Cahn equation."""
    decay = xp.exp(-diffusion * squares)

    def step(u: Any, _: None) -> tuple[Any, None]:
        return xp.fft.irfft2(decay * xp.fft.rfft2(u + reaction * (u - u * u * u))), None

    end, _ = scan(step, start, length=STEPS)
    return (end**2).mean()


def loss_and_gradient(start: lg.Tensor, squares: lg.Tensor) -> list[float]:
    coefficients = [lg.tensor(value, "float32", requires_grad=True) for value in (DIFFUSION, REACTION)]
    loss = loss_of(lg, lg.scan, start, squares, *coefficients)
    loss.backward()
    return [float(value) for value in lg.compute(loss, *(coefficient.grad for coefficient in coefficients))]


@contextmanager
def ours() -> Iterator[Round]:
    with lg.local_cluster(2):
        start = lg.tensor(field(), chunks=(SIZE // 2, SIZE)).persist()
        squares = lg.tensor(squared_wavenumbers(), chunks=lg.fft.rfft2(start).chunks).persist()
        yield lambda: loss_and_gradient(start, squares)


@contextmanager
def with_jax() -> Iterator[Round]:
    import jax
    import jax.numpy as jnp

    compiled = jax.jit(jax.value_and_grad(lambda *inputs: loss_of(jnp, jax.lax.scan, *inputs), (2, 3)))
    inputs = [jnp.asarray(value, "float32") for value in (field(), squared_wavenumbers(), DIFFUSION, REACTION)]
    yield lambda: [float(value) for value in jax.tree.leaves(compiled(*inputs))]


def run(name: str, folder: Path) -> None:
    contenders: dict[str, Contender] = {"locograd": ours, "JAX jit": with_jax}
    locograd, jax = race(contenders, rounds=5, units=1, tolerance=1e-4).values()
    report_ratio("speed-up over JAX", jax, locograd)

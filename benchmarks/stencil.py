"""The stencil workload: the gradient of a diffusion's end state in its coefficient."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

import locograd as lg
from benchmarks.harness import Contender, Round, race, report_ratio

SIZE, STEPS, COEFFICIENT = 2048, 64, 0.1


def field() -> np.ndarray[Any, Any]:
    return np.random.default_rng(0).standard_normal((SIZE, SIZE), "float32")


def diffused(xp: Any, u: Any, k: Any) -> Any:
    return u + k * (xp.roll(u, 1, 0) + xp.roll(u, -1, 0) + xp.roll(u, 1, 1) + xp.roll(u, -1, 1) - 4 * u)


def loss_and_gradient(start: lg.Tensor) -> list[float]:
    k = lg.tensor(COEFFICIENT, "float32", requires_grad=True)
    end, _ = lg.scan(lambda u, _: (diffused(lg, u, k), None), start, length=STEPS)
    loss = (end**2).mean()
    loss.backward()
    return [float(value) for value in lg.compute(loss, k.grad)]


@contextmanager
def ours() -> Iterator[Round]:
    with lg.local_cluster(2):
        start = lg.tensor(field(), chunks=(SIZE // 2, SIZE)).persist()
        yield lambda: loss_and_gradient(start)


@contextmanager
def with_jax() -> Iterator[Round]:
    import jax
    import jax.numpy as jnp

    def loss(k: Any, start: Any) -> Any:
        end, _ = jax.lax.scan(lambda u, _: (diffused(jnp, u, k), None), start, length=STEPS)
        return jnp.mean(end**2)

    compiled, start = jax.jit(jax.value_and_grad(loss)), jnp.asarray(field())
    yield lambda: [float(value) for value in compiled(jnp.float32(COEFFICIENT), start)]


@contextmanager
def pytorch() -> Iterator[Round]:
    import torch

    torch.set_num_threads(2)
    start = torch.from_numpy(field())

    def one_round() -> list[float]:
        u, k = start, torch.tensor(COEFFICIENT, requires_grad=True)
        for _ in range(STEPS):
            u = diffused(torch, u, k)
        loss = (u**2).mean()
        return [loss.item(), torch.autograd.grad(loss, k)[0].item()]

    yield one_round


def run(name: str, folder: Path) -> None:
    contenders: dict[str, Contender] = {"locograd": ours, "JAX jit": with_jax, "PyTorch, 2 threads": pytorch}
    locograd, jax, torch = race(contenders, rounds=5, units=1, tolerance=1e-3).values()
    report_ratio("speed-up over JAX", jax, locograd)
    report_ratio("speed-up over PyTorch", torch, locograd)

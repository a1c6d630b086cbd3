"""Training steps against PyTorch and JAX, from the same weights and batches."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import locograd as lg
from benchmarks import torch_peers
from benchmarks.harness import Contender, Round, first_round, race, report_ratio
from benchmarks.models import CHECKED, STEPS, Workload, loss_of

ROUNDS = 5


def training(
    workload: Workload, plain: bool = False, steps: int = STEPS, jit: bool = False, precision: str | None = None
) -> Round:
    model, loader = workload.network.build(lg.nn), workload.loader()
    model.load_state_dict(workload.weights())
    optimizer = lg.optim.AdamW(model.parameters())
    trainer = lg.Trainer(model, optimizer, partial(loss_of, lg.nn), progress=False, jit=jit, precision=precision)

    def with_trainer() -> list[float]:
        return trainer.fit(loader, steps=optimizer.step_count + steps).losses[:CHECKED]

    def plain_loop() -> list[float]:
        losses = []
        for inputs, labels in islice(loader, steps):
            optimizer.zero_grad()
            loss = loss_of(lg.nn, model(inputs), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses[:CHECKED]

    return plain_loop if plain else with_trainer


@contextmanager
def ours(workload: Workload, locales: int, plain: bool, steps: int = STEPS, jit: bool = False) -> Iterator[Round]:
    with lg.local_cluster(locales):
        yield training(workload, plain, steps, jit)


def with_jax(workload: Workload) -> AbstractContextManager[Round]:
    from benchmarks import jax_peer  # only its own process should load JAX

    return jax_peer.training(workload)


@contextmanager
def blas_floor(workload: Workload) -> Iterator[Round]:
    """A step's arithmetic, at the pace of a large product shared evenly by two cores. Attention is left out."""
    products = workload.network.products
    # Each product has two more in the backward pass, but the data needs no gradient.
    terms = 3 * np.prod(products, 1).sum() - (0 if workload.network.is_text else np.prod(products[0]))
    left, right = np.ones((terms // 2 // 1024**2, 1024), "float32"), np.ones((1024, 1024), "float32")
    out = np.empty_like(left)

    def one_round() -> list[float]:
        for _ in range(STEPS):
            np.matmul(left, right, out=out)
        return []

    with threadpool_limits(1):
        yield one_round


def run(name: str, folder: Path) -> None:
    workload = Workload(name, folder)
    workload.prepare()
    steps = workload.network.steps
    contenders: dict[str, Contender] = {
        "PyTorch, 2 threads": partial(torch_peers.one_process, workload, False),
        "PyTorch DDP, 2 processes": partial(torch_peers.ddp, workload),
        "Trainer, 2 locales": partial(ours, workload, 2, False, steps),
        "Trainer with jit, 2 locales": partial(ours, workload, 2, False, steps, True),
    }
    if workload.network.products:
        contenders |= {
            "plain loop, 2 locales": partial(ours, workload, 2, True),
            "Trainer, 1 locale": partial(ours, workload, 1, False),
            "torch.compile, 2 threads": partial(torch_peers.one_process, workload, True),
            "JAX jit": partial(with_jax, workload),
            "BLAS floor": partial(blas_floor, workload),
        }
    # DDP's BatchNorm sees only half of each batch, so its losses are not quite those of the others.
    tolerance = 2e-2 if name in ("resnet", "separable", "strided") else 2e-3
    eager, ddp, trainer, jitted, *others = race(contenders, rounds=ROUNDS, units=steps, tolerance=tolerance).values()
    report_ratio("speed-up of Trainer over DDP", ddp, trainer)
    report_ratio("the same with jit", ddp, jitted)
    report_ratio("speed-up over one PyTorch process", eager, trainer)
    if others:
        plain, alone, compiled, jax, floor = others
        report_ratio("speed-up over torch.compile", compiled, trainer)
        report_ratio("speed-up over JAX", jax, trainer)
        report_ratio("time of Trainer over the BLAS floor", trainer, floor)
        report_ratio("time of the plain loop over Trainer's", plain, trainer)
        report_ratio("speed-up of two locales over one", alone, trainer)


@contextmanager
def _with_caches_in(folder: Path, contender: Contender) -> Iterator[Round]:
    for variable in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ[variable] = str(folder / variable)
    with contender() as one_round:
        yield one_round


@contextmanager
def _from_scratch(workload: Workload) -> Iterator[Round]:
    """Making the optimizer is timed too, since the workers then begin to import the compiler."""
    with lg.local_cluster(2):
        yield lambda: training(workload, steps=1)()


def first_step(name: str, folder: Path) -> None:
    """From a running cluster to the first loss of gpt."""
    workload = Workload("gpt", folder)
    workload.prepare()
    trainer, compiled = partial(_from_scratch, workload), partial(torch_peers.one_process, workload, True, 1)
    peer, cold, warm = (first_round(partial(_with_caches_in, folder, item)) for item in (compiled, trainer, trainer))
    print(f"  torch.compile, cold cache {peer:14.1f} s")
    for label, seconds in (("cold", cold), ("warm", warm)):
        print(f"  Trainer, {label} cache {seconds:20.1f} s  ({seconds / peer:.2f} of that)", flush=True)

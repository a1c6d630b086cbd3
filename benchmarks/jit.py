"""The client's CPU time for a training step of a 24-block transformer, with and without `jit`.

The client is a process of its own, and all of its threads count: recording, planning, messages, replies, the log and
the history. The scheduler and two workers run in other processes. The blocks are narrow, since the client's work does
not depend on their width.
"""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from distributed import Client

import locograd as lg
from locograd import nn

BLOCKS, WIDTH, CONTEXT, BATCH = 24, 8, 4, 4
WARM_UP, FEW, MANY = 4, 10, 350  # steps
GOAL = 1.0  # ms


def _parts() -> tuple[nn.Module, lg.optim.Optimizer, lg.DataLoader]:
    lg.random.seed(0)
    blocks = (nn.TransformerBlock(WIDTH, 2) for _ in range(BLOCKS))
    model = nn.Sequential(nn.Embedding(16, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 16))
    text = np.random.default_rng(0).integers(0, 16, (BATCH * (WARM_UP + FEW + MANY), CONTEXT + 1))
    loader = lg.DataLoader(text[:, :-1], text[:, 1:], batch_size=BATCH, shuffle=True, seed=0)
    return model, lg.optim.AdamW(model.parameters()), loader


def _loss(logits: lg.Tensor, labels: lg.Tensor) -> lg.Tensor:
    return nn.functional.cross_entropy(logits.reshape(-1, 16), labels.reshape(-1))


def _trainer() -> Callable[[int], list[float]]:
    model, optimizer, loader = _parts()
    trainer = lg.Trainer(model, optimizer, _loss, jit=True, progress=False)
    return lambda steps: trainer.fit(loader, steps=trainer.step_count + steps).losses


def _plain_loop(jit: bool) -> Callable[[int], list[float]]:
    model, optimizer, loader = _parts()
    batches, losses = iter(loader), list[float]()

    def loss_of(text: lg.Tensor, labels: lg.Tensor) -> lg.Tensor:
        return _loss(model(text), labels)

    function: Any = lg.jit(loss_of) if jit else loss_of

    def take(steps: int) -> list[float]:
        for _ in range(steps):
            optimizer.zero_grad()
            loss = function(*next(batches))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return take


def _cpu_of(take: Callable[[int], list[float]], steps: int) -> float:
    began = time.process_time()
    take(steps)
    return (time.process_time() - began) * 1000


def _measure(address: str) -> None:
    with Client(address):
        jitted = _trainer()
        jitted(WARM_UP)
        # A call of `fit` begins with an ordinary step, and ends with a check of the weights and a replica.
        short, long = _cpu_of(jitted, FEW), _cpu_of(jitted, MANY)
        step = (long - short) / (MANY - FEW)
        print(f"  {'Trainer(jit=True)':22}{step:7.2f} ms of the client's CPU a step; the goal is {GOAL:g} ms")
        print(f"  {'':22}{long / MANY:7.2f} ms with the start and the end of a fit of {MANY} steps", flush=True)
        for name, jit in (("plain loop, lg.jit", True), ("plain loop", False)):
            take = _plain_loop(jit)
            take(WARM_UP)
            cost = _cpu_of(take, FEW) / FEW
            np.testing.assert_allclose(take(0), jitted(0)[: WARM_UP + FEW], rtol=1e-3, err_msg=name)
            print(f"  {name:22}{cost:7.2f} ms, or {cost / step:.0f} times as much", flush=True)


def run(name: str, folder: Path) -> None:
    with lg.local_cluster(2) as client, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_measure, client.scheduler.address).result()

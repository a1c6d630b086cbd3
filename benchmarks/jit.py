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
WARM_UP, FEW, MANY = 4, 10, 400  # steps
GOAL = 1.0  # ms


def _parts() -> tuple[nn.Module, lg.optim.Optimizer, lg.DataLoader]:
    lg.random.seed(0)
    blocks = (nn.TransformerBlock(WIDTH, 2) for _ in range(BLOCKS))
    model = nn.Sequential(nn.Embedding(16, WIDTH), *blocks, nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 16))
    text = np.random.default_rng(0).integers(0, 16, (BATCH * (WARM_UP + MANY), CONTEXT + 1))
    loader = lg.DataLoader(text[:, :-1], text[:, 1:], batch_size=BATCH, shuffle=True, seed=0)
    return model, lg.optim.AdamW(model.parameters()), loader


def _loss(logits: lg.Tensor, labels: lg.Tensor) -> lg.Tensor:
    return nn.functional.cross_entropy(logits.reshape(-1, 16), labels.reshape(-1))


def _trainer(jit: bool) -> Callable[[int], list[float]]:
    model, optimizer, loader = _parts()
    trainer = lg.Trainer(model, optimizer, _loss, jit=jit, progress=False)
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


def _measure(address: str) -> None:
    contenders = {
        "plain loop": (_plain_loop, False, FEW),
        "plain loop, lg.jit": (_plain_loop, True, FEW),
        "Trainer": (_trainer, False, FEW),
        "Trainer(jit=True)": (_trainer, True, MANY),
    }
    expected, cost = None, {}
    with Client(address):
        for name, (make, jit, steps) in contenders.items():
            take = make(jit)
            take(WARM_UP)
            cpu, wall = time.process_time(), time.perf_counter()
            losses = take(steps)[: WARM_UP + FEW]
            cost[name], wall = (time.process_time() - cpu) * 1000 / steps, (time.perf_counter() - wall) * 1000 / steps
            np.testing.assert_allclose(losses, expected := expected or losses, rtol=1e-3, err_msg=name)
            print(
                f"  {name:24}{cost[name]:7.2f} ms of the client's CPU a step, in {wall:.0f} ms; {steps} steps",
                flush=True,
            )
    print(f"  lg.jit saves a factor of {cost['plain loop'] / cost['plain loop, lg.jit']:.1f}", end=", ")
    print(f"and Trainer(jit=True) of {cost['Trainer'] / cost['Trainer(jit=True)']:.0f}; its goal is {GOAL:g} ms")


def run(name: str, folder: Path) -> None:
    with lg.local_cluster(2) as client, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        process.submit(_measure, client.scheduler.address).result()

"""PyTorch's training steps: DDP, one process, and ``torch.compile``."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Round
from benchmarks.models import CHECKED, STEPS, Workload, loss_of

_Settle = Callable[[int], None]


def loaded(workload: Workload, rank: int = 0, ranks: int = 1) -> tuple[Any, list[tuple[Any, Any]]]:
    """The model, and a rank's share of each batch."""
    import torch

    network = workload.network
    model = network.build(torch.nn)
    model.load_state_dict({name: torch.tensor(array) for name, array in workload.weights().items()})
    # The U-Net's volumes are slower with their channels last.
    layout = torch.channels_last if len(network.row) == 3 else torch.contiguous_format
    dtype = torch.int64 if network.is_text else torch.float32
    return model.to(memory_format=layout), [
        (
            torch.tensor(inputs[rank::ranks]).to(dtype).contiguous(memory_format=layout),
            torch.tensor(labels[rank::ranks]).long(),
        )
        for inputs, labels in workload.batches()
    ]


def _training(model: Any, batches: list[tuple[Any, Any]], compiled: bool = False) -> Round:
    import torch

    def loss_on(inputs: Any, labels: Any) -> Any:
        return loss_of(torch.nn, model(inputs), labels)

    optimizer, function = (
        torch.optim.AdamW(model.parameters(), fused=True),
        torch.compile(loss_on) if compiled else loss_on,
    )

    def one_round() -> list[float]:
        losses = []
        for batch in batches:
            optimizer.zero_grad()
            loss = function(*batch)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses[:CHECKED]

    return one_round


@contextmanager
def one_process(workload: Workload, compiled: bool, steps: int = STEPS) -> Iterator[Round]:
    import torch

    torch.set_num_threads(2)
    model, batches = loaded(workload)
    yield _training(model, batches[:steps], compiled)


def _ddp_training(workload: Workload, options: Any, rank: int) -> Round:
    import torch

    model, batches = loaded(workload, rank, 2)
    return _training(torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, **options), batches)


def ddp(workload: Workload, settle: _Settle | None = None, **options: Any) -> AbstractContextManager[Round]:
    """`options` are those of `DistributedDataParallel`."""
    return in_two_processes(workload.folder, partial(_ddp_training, workload, options), settle)


def _serve_rank(
    folder: Path, training: Callable[[int], Round], settle: _Settle | None, rank: int, line: Connection
) -> None:
    import torch

    if settle:
        settle(rank)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/rendezvous", rank=rank, world_size=2)
    one_round = training(rank)
    while line.recv():
        line.send(one_round())
    torch.distributed.destroy_process_group()


@contextmanager
def in_two_processes(folder: Path, training: Callable[[int], Round], settle: _Settle | None = None) -> Iterator[Round]:
    """Each process calls `settle` with its rank, joins the group, and then calls `training` with it."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(2)]
    ranks = [
        context.Process(target=_serve_rank, args=(folder, training, settle, rank, pipes[rank][1])) for rank in range(2)
    ]
    for process, (_, far_end) in zip(ranks, pipes, strict=True):
        process.start()
        far_end.close()

    def one_round() -> list[float]:
        for line, _ in pipes:
            line.send(True)
        return list(np.mean([line.recv() for line, _ in pipes], axis=0))

    try:
        yield one_round
    finally:
        for line, _ in pipes:
            line.send(False)
        for process in ranks:
            process.join()

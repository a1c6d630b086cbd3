"""PyTorch's training steps: DDP, one process, and ``torch.compile``."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from benchmarks.harness import Round
from benchmarks.models import CHECKED, STEPS, Workload, loss_of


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


def _ddp_rank(
    workload: Workload, rank: int, line: Connection, settle: Callable[[int], None] | None, options: Any
) -> None:
    import torch

    if settle:
        settle(rank)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{workload.folder}/rendezvous", rank=rank, world_size=2)
    model, batches = loaded(workload, rank, 2)
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, **options)
    one_round = _training(model, batches)
    while line.recv():
        line.send(one_round())
    torch.distributed.destroy_process_group()


@contextmanager
def ddp(workload: Workload, settle: Callable[[int], None] | None = None, **options: Any) -> Iterator[Round]:
    """Each process first calls `settle` with its rank. `options` are those of `DistributedDataParallel`."""
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(2)]
    ranks = [
        context.Process(target=_ddp_rank, args=(workload, rank, pipes[rank][1], settle, options)) for rank in range(2)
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

"""The mlp and cnn workloads: training steps against PyTorch DDP, from the same weights and batches."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import locograd as lg
from benchmarks.harness import Contender, Round, race, report_ratio

ROUNDS, STEPS = 7, 32
CHECKED = 8  # float32 runs drift apart, so only the first losses are compared


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    row: tuple[int, ...]
    folder: Path

    def model(self, nn: Any) -> Any:
        if self.name == "mlp":
            return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
        return nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
        )

    def loader(self) -> lg.DataLoader:
        images, labels = (lg.from_zarr(self.folder / "data.zarr", name) for name in ("images", "labels"))
        return lg.DataLoader(images.astype("float32") / 255, labels, batch_size=self.batch, shuffle=True)

    def prepare(self) -> None:
        """A store of one round's rows, initial weights, and the first epoch's batches ready-made for the peer."""
        random, rows = np.random.default_rng(0), self.batch * STEPS
        arrays = {"images": random.integers(0, 256, (rows, *self.row), "uint8"), "labels": random.integers(0, 10, rows)}
        for name, array in arrays.items():
            lg.tensor(array, chunks={0: 1024}).to_zarr(self.folder / "data.zarr", name)
        lg.random.seed(0)
        np.savez(self.folder / "weights.npz", **{k: v.compute() for k, v in self.model(lg.nn).state_dict().items()})
        images, labels = zip(*(lg.compute(*batch) for batch in self.loader()), strict=True)
        np.savez(self.folder / "batches.npz", images=images, labels=labels)


@contextmanager
def ours(workload: Workload, locales: int, plain: bool) -> Iterator[Round]:
    with lg.local_cluster(locales):
        model, loader = workload.model(lg.nn), workload.loader()
        model.load_state_dict(dict(np.load(workload.folder / "weights.npz")))
        optimizer = lg.optim.AdamW(model.parameters())
        trainer = lg.Trainer(model, optimizer, lg.nn.functional.cross_entropy, progress=False)

        def with_trainer() -> list[float]:
            return trainer.fit(loader, steps=optimizer.step_count + STEPS).losses[:CHECKED]

        def plain_loop() -> list[float]:
            losses = []
            for images, labels in islice(loader, STEPS):
                optimizer.zero_grad()
                loss = lg.nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            return losses[:CHECKED]

        yield plain_loop if plain else with_trainer


def _ddp_rank(workload: Workload, rank: int, line: Connection) -> None:
    import torch

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{workload.folder}/rendezvous", rank=rank, world_size=2)
    model = workload.model(torch.nn)
    model.load_state_dict({name: torch.tensor(a) for name, a in np.load(workload.folder / "weights.npz").items()})
    layout = torch.channels_last if workload.name == "cnn" else torch.contiguous_format
    parallel = torch.nn.parallel.DistributedDataParallel(model.to(memory_format=layout), gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(parallel.parameters(), fused=True)
    with np.load(workload.folder / "batches.npz") as data:
        batches = [
            (torch.tensor(images[rank::2]).contiguous(memory_format=layout), torch.tensor(labels[rank::2]))
            for images, labels in zip(data["images"], data["labels"], strict=True)
        ]
    while line.recv():
        losses = []
        for images, labels in batches:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(parallel(images), labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        line.send(losses[:CHECKED])
    torch.distributed.destroy_process_group()


@contextmanager
def ddp(workload: Workload) -> Iterator[Round]:
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe() for _ in range(2)]
    ranks = [context.Process(target=_ddp_rank, args=(workload, rank, pipes[rank][1])) for rank in range(2)]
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


def run(name: str, folder: Path) -> None:
    workload = Workload(name, *{"mlp": (512, (784,)), "cnn": (256, (1, 28, 28))}[name], folder)
    workload.prepare()
    contenders: dict[str, Contender] = {
        "PyTorch DDP, 2 processes": partial(ddp, workload),
        "Trainer, 2 locales": partial(ours, workload, 2, False),
        "plain loop, 2 locales": partial(ours, workload, 2, True),
        "Trainer, 1 locale": partial(ours, workload, 1, False),
    }
    peer, trainer, plain, alone = race(contenders, rounds=ROUNDS, units=STEPS, tolerance=2e-3).values()
    report_ratio("speed-up of Trainer over DDP", peer, trainer)
    report_ratio("time of the plain loop over Trainer's", plain, trainer)
    report_ratio("speed-up of two locales over one", alone, trainer)

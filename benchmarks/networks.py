"""The mlp, cnn and gpt workloads: training steps against PyTorch DDP, from the same weights and batches."""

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
CONTEXT, WIDTH, HEADS, BLOCKS = 128, 128, 4, 4  # of gpt


def torch_block(nn: Any) -> Any:
    """`TransformerBlock` as fast PyTorch code writes it: one projection, and flash attention."""

    class Block(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.attention_norm, self.feed_forward_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
            self.attention = nn.MultiheadAttention(WIDTH, HEADS)  # only for its parameters
            self.feed_forward = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH))

        def forward(self, x: Any) -> Any:
            weight, bias = self.attention.in_proj_weight, self.attention.in_proj_bias
            parts = nn.functional.linear(self.attention_norm(x), weight, bias).split(WIDTH, 2)
            heads = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in parts)
            mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + self.attention.out_proj(mixed.transpose(1, 2).flatten(2))
            return x + self.feed_forward(self.feed_forward_norm(x))

    return Block()


def gpt(nn: Any) -> Any:
    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.tokens = nn.ByteEmbedding(WIDTH) if nn is lg.nn else nn.Embedding(256, WIDTH)
            self.positions = nn.Embedding(CONTEXT, WIDTH)
            blocks = (nn.TransformerBlock(WIDTH, HEADS) if nn is lg.nn else torch_block(nn) for _ in range(BLOCKS))
            self.blocks = nn.Sequential(*blocks)
            self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256)

        def forward(self, text: Any) -> Any:
            return self.head(self.norm(self.blocks(self.tokens(text) + self.positions.weight)))

    return Model()


def loss_of(nn: Any, logits: Any, labels: Any) -> Any:
    if logits.ndim > 2:
        logits, labels = logits.reshape(-1, logits.shape[-1]), labels.reshape(-1)
    return nn.functional.cross_entropy(logits, labels)


@dataclass(frozen=True)
class Workload:
    name: str
    batch: int
    row: tuple[int, ...]
    folder: Path

    def model(self, nn: Any) -> Any:
        if self.name == "gpt":
            return gpt(nn)
        if self.name == "mlp":
            return nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
        return nn.Sequential(
            *(nn.Conv2d(1, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
        )

    def loader(self) -> lg.DataLoader:
        inputs, labels = (lg.from_zarr(self.folder / "data.zarr", name) for name in ("inputs", "labels"))
        if self.name != "gpt":
            inputs = inputs.astype("float32") / 255
        return lg.DataLoader(inputs, labels, batch_size=self.batch, shuffle=True)

    def prepare(self) -> None:
        """A store of one round's rows, initial weights, and the first epoch's batches ready-made for the peer."""
        random, rows = np.random.default_rng(0), self.batch * STEPS
        arrays = {"inputs": random.integers(0, 256, (rows, *self.row), "uint8"), "labels": random.integers(0, 10, rows)}
        if self.name == "gpt":
            arrays["labels"] = np.roll(arrays["inputs"], -1, 1)
        for name, array in arrays.items():
            lg.tensor(array, chunks={0: min(1024, rows // 8)}).to_zarr(self.folder / "data.zarr", name)
        lg.random.seed(0)
        np.savez(self.folder / "weights.npz", **{k: v.compute() for k, v in self.model(lg.nn).state_dict().items()})
        inputs, labels = zip(*(lg.compute(*batch) for batch in self.loader()), strict=True)
        np.savez(self.folder / "batches.npz", inputs=inputs, labels=labels)


@contextmanager
def ours(workload: Workload, locales: int, plain: bool) -> Iterator[Round]:
    with lg.local_cluster(locales):
        model, loader = workload.model(lg.nn), workload.loader()
        model.load_state_dict(dict(np.load(workload.folder / "weights.npz")))
        optimizer = lg.optim.AdamW(model.parameters())
        trainer = lg.Trainer(model, optimizer, partial(loss_of, lg.nn), progress=False)

        def with_trainer() -> list[float]:
            return trainer.fit(loader, steps=optimizer.step_count + STEPS).losses[:CHECKED]

        def plain_loop() -> list[float]:
            losses = []
            for inputs, labels in islice(loader, STEPS):
                optimizer.zero_grad()
                loss = loss_of(lg.nn, model(inputs), labels)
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
        dtype = torch.int64 if workload.name == "gpt" else torch.float32
        batches = [
            (
                torch.tensor(inputs[rank::2]).to(dtype).contiguous(memory_format=layout),
                torch.tensor(labels[rank::2]).long(),
            )
            for inputs, labels in zip(data["inputs"], data["labels"], strict=True)
        ]
    while line.recv():
        losses = []
        for inputs, labels in batches:
            optimizer.zero_grad()
            loss = loss_of(torch.nn, parallel(inputs), labels)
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
    batch, row = {"mlp": (512, (784,)), "cnn": (256, (1, 28, 28)), "gpt": (16, (CONTEXT,))}[name]
    workload = Workload(name, batch, row, folder)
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

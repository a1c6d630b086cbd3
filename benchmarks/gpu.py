"""Training steps in bfloat16 on one GPU against PyTorch, from the same weights and batches."""

import argparse
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import locograd as lg
from benchmarks.harness import Contender, Round, race, report_ratio
from benchmarks.models import CHECKED, Workload, loss_of
from benchmarks.torch_peers import loaded
from locograd._backends.cuda import count_gpus

ROUNDS = 5
BATCHES = 120  # of an epoch
EPOCHS = {"mlp": 6, "gpt": 2, "resnet": 2}  # of a round, which so takes about a second


@contextmanager
def with_torch(workload: Workload, compiled: bool) -> Iterator[Round]:
    """Its batches wait on the GPU, ready-made."""
    import torch

    torch.backends.cudnn.benchmark = True
    model, batches = loaded(workload)
    batches = [(inputs.cuda(), labels.cuda()) for inputs, labels in batches]
    optimizer = torch.optim.AdamW(model.cuda().parameters(), fused=True)

    def loss_on(inputs: Any, labels: Any) -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            return loss_of(torch.nn, model(inputs), labels)

    function = torch.compile(loss_on, mode="reduce-overhead") if compiled else loss_on  # that mode has CUDA graphs

    def one_round() -> list[float]:
        losses = []
        for inputs, labels in batches * EPOCHS[workload.name]:
            optimizer.zero_grad()
            loss = function(inputs, labels)
            loss.backward()
            optimizer.step()
            losses.append(loss.detach().clone())  # reading it now would make the host wait
        return torch.stack(losses).tolist()[:CHECKED]

    yield one_round


@contextmanager
def ours(workload: Workload, jit: bool, persisted: bool) -> Iterator[Round]:
    """Its loader shuffles rows that are `persisted` on the GPU, or else reads them from the store in each epoch."""
    with lg.local_cluster(1, device="cuda"):
        model, loader = workload.network.build(lg.nn), workload.loader(persisted)
        model.load_state_dict(workload.weights())
        optimizer, steps = lg.optim.AdamW(model.parameters()), BATCHES * EPOCHS[workload.name]
        trainer = lg.Trainer(model, optimizer, partial(loss_of, lg.nn), precision="bfloat16", jit=jit, progress=False)
        checked = CHECKED if persisted else 0  # a store's rows come in another order than the peers'
        yield lambda: trainer.fit(loader, steps=optimizer.step_count + steps).losses[:checked]


def run(name: str, folder: Path) -> None:
    workload = Workload(name, folder)
    workload.prepare(BATCHES, persisted=True)
    contenders: dict[str, Contender] = {
        "PyTorch eager": partial(with_torch, workload, False),
        "torch.compile": partial(with_torch, workload, True),
        "Trainer, jit": partial(ours, workload, True, True),
        "Trainer, jit, from zarr": partial(ours, workload, True, False),
        "Trainer": partial(ours, workload, False, True),
    }
    timings = race(contenders, rounds=ROUNDS, units=BATCHES * EPOCHS[name], tolerance=2e-2)
    eager, compiled, jitted, stored, plain = timings.values()
    report_ratio("speed-up of jit over PyTorch eager", eager, jitted)
    report_ratio("from zarr", eager, stored)
    report_ratio("without jit", eager, plain)
    report_ratio("speed-up of jit over torch.compile", compiled, jitted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="|".join(EPOCHS))
    names = parser.parse_args().workloads or list(EPOCHS)
    if unknown := set(names) - set(EPOCHS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    count_gpus()
    for name in names:
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            run(name, Path(folder))


if __name__ == "__main__":
    main()

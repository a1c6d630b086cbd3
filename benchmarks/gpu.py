"""Training steps on one GPU against eager PyTorch, from the same weights and batches."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import locograd as lg
from benchmarks.harness import Contender, Round, race, report_ratio
from benchmarks.models import CHECKED, STEPS, Workload, loss_of
from benchmarks.torch_peers import loaded
from locograd._backends.cuda import count_gpus

ROUNDS = 5


@contextmanager
def eager(workload: Workload) -> Iterator[Round]:
    """Its batches wait in pinned memory, so it is spared the reading that locograd does."""
    import torch

    model, batches = loaded(workload)
    batches = [(inputs.pin_memory(), labels.pin_memory()) for inputs, labels in batches]
    optimizer = torch.optim.AdamW(model.cuda().parameters(), fused=True)

    def one_round() -> list[float]:
        losses = []
        for inputs, labels in batches:
            optimizer.zero_grad()
            loss = loss_of(torch.nn, model(inputs.cuda(non_blocking=True)), labels.cuda(non_blocking=True))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return losses[:CHECKED]

    yield one_round


@contextmanager
def ours(workload: Workload) -> Iterator[Round]:
    with lg.local_cluster(1, device="cuda"):
        model, loader = workload.network.build(lg.nn), workload.loader()
        model.load_state_dict(workload.weights())
        optimizer = lg.optim.AdamW(model.parameters())
        trainer = lg.Trainer(model, optimizer, partial(loss_of, lg.nn), progress=False)
        yield lambda: trainer.fit(loader, steps=optimizer.step_count + STEPS).losses[:CHECKED]


def main() -> None:
    count_gpus()
    for name in ("mlp", "gpt"):
        print(name, flush=True)
        with tempfile.TemporaryDirectory() as folder:
            workload = Workload(name, Path(folder))
            workload.prepare()
            contenders: dict[str, Contender] = {
                "PyTorch eager, 1 GPU": partial(eager, workload),
                "Trainer, 1 GPU": partial(ours, workload),
            }
            peer, trainer = race(contenders, rounds=ROUNDS, units=STEPS, tolerance=2e-3).values()
            report_ratio("speed-up of Trainer over PyTorch eager", peer, trainer)


if __name__ == "__main__":
    main()

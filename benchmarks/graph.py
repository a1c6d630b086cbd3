"""A message-passing network that classifies the nodes of one large graph, against DDP and one PyTorch process."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import locograd as lg
from benchmarks.harness import Contender, Round, race, report_ratio
from benchmarks.torch_peers import in_two_processes

NODES, EDGES, WIDTH, CLASSES = 40_000, 400_000, 64, 16
STEPS, ROUNDS = 6, 5


class Graph(NamedTuple):
    """How a library moves rows between the nodes and the edges."""

    at_sources: Callable[[Any], Any]
    at_targets: Callable[[Any], Any]
    total: Callable[[Any], Any]  # of the edges into each node
    weights: Any  # a column, of the edges
    degrees: Any  # a column, of the nodes


def network(nn: Any) -> Any:
    """Three kinds of layer: weighted sums as in GCN, messages made of both ends as in EdgeConv, and SAGE's means."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.convolved, self.sent, self.received, self.own, self.neighbours = (
                nn.Linear(WIDTH, WIDTH) for _ in range(5)
            )
            self.head = nn.Linear(WIDTH, CLASSES)

        def forward(self, x: Any, graph: Graph) -> Any:
            relu = nn.functional.relu
            x = relu(graph.total(graph.weights * graph.at_sources(self.convolved(x))))
            messages = relu(graph.at_sources(self.sent(x)) + graph.at_targets(self.received(x)))
            x = x + graph.total(messages) / graph.degrees
            x = relu(self.own(x) + self.neighbours(graph.total(graph.at_sources(x)) / graph.degrees))
            return self.head(x)

    return Model()


def prepare(folder: Path) -> None:
    """Edges come in no order, and join any two nodes, which is the worst for the caches."""
    random = np.random.default_rng(0)
    sources, targets = random.integers(0, NODES, (2, EDGES))
    degrees = np.maximum(np.bincount(targets, minlength=NODES), 1).astype("float32")[:, None]
    features = random.standard_normal((NODES, WIDTH), "float32")
    weights, labels = (degrees[sources] * degrees[targets]) ** -0.5, features[:, :CLASSES].argmax(1)
    arrays = {"sources": sources, "targets": targets, "weights": weights, "degrees": degrees}
    np.savez(folder / "graph.npz", features=features, labels=labels, **arrays)
    lg.random.seed(0)
    network(lg.nn).save(folder / "weights.npz")


def _steps(nn: Any, model: Any, optimizer: Any, features: Any, graph: Graph, labels: Any) -> Round:
    def one_round() -> list[float]:
        losses = []
        for _ in range(STEPS):
            optimizer.zero_grad()
            (loss := nn.functional.cross_entropy(model(features, graph), labels)).backward()
            optimizer.step()
            losses.append(loss.item())
        return losses

    return one_round


def training(folder: Path) -> Round:
    """Nodes and edges are in one chunk for each of two locales."""
    with np.load(folder / "graph.npz") as arrays:
        data = {name: lg.tensor(array, chunks={0: len(array) // 2}).persist() for name, array in arrays.items()}
    sources, targets, model = data["sources"], data["targets"], network(lg.nn)
    total = partial(lg.segment_sum, segment_ids=targets, num_segments=NODES)
    graph = Graph(lambda x: x[sources], lambda x: x[targets], total, data["weights"], data["degrees"])
    model.load(folder / "weights.npz")
    return _steps(lg.nn, model, lg.optim.AdamW(model.parameters(), 0.01), data["features"], graph, data["labels"])


@contextmanager
def ours(folder: Path) -> Iterator[Round]:
    with lg.local_cluster(2):
        yield training(folder)


def _all_rows(x: Any) -> Any:
    """The rows of both ranks, with a gradient."""
    import torch

    class AllGather(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, own: Any) -> Any:
            whole = own.new_empty(NODES, WIDTH)
            torch.distributed.all_gather_single(whole, own.contiguous())
            return whole

        @staticmethod
        def backward(context: Any, grad: Any) -> Any:
            torch.distributed.all_reduce(grad)
            return grad.chunk(2)[torch.distributed.get_rank()]

    return AllGather.apply(x)


def _torch_training(folder: Path, ranks: int, rank: int) -> Round:
    """A rank has its share of the nodes and all the edges into them, so only the sources' rows are exchanged."""
    import torch

    with np.load(folder / "graph.npz") as arrays:
        data = {name: torch.tensor(array) for name, array in arrays.items()}
    count, model = NODES // ranks, network(torch.nn)
    features, degrees, labels = (data[name].chunk(ranks)[rank] for name in ("features", "degrees", "labels"))
    is_own = data["targets"] // count == rank
    sources, targets = data["sources"][is_own], data["targets"][is_own] - rank * count
    spread = targets[:, None].expand(-1, WIDTH)
    graph = Graph(
        lambda x: (_all_rows(x) if ranks > 1 else x).index_select(0, sources),
        lambda x: x.index_select(0, targets),
        lambda messages: messages.new_zeros(count, WIDTH).scatter_add_(0, spread, messages),  # as PyG does
        data["weights"][is_own],
        degrees,
    )
    model.load_state_dict({name: torch.tensor(array) for name, array in np.load(folder / "weights.npz").items()})
    model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True) if ranks > 1 else model
    return _steps(torch.nn, model, torch.optim.AdamW(model.parameters(), 0.01, fused=True), features, graph, labels)


@contextmanager
def one_process(folder: Path) -> Iterator[Round]:
    import torch

    torch.set_num_threads(2)
    yield _torch_training(folder, 1, 0)


def run(name: str, folder: Path) -> None:
    prepare(folder)
    contenders: dict[str, Contender] = {
        "PyTorch, 2 threads": partial(one_process, folder),
        "PyTorch DDP, 2 processes": partial(in_two_processes, folder, partial(_torch_training, folder, 2)),
        "plain loop, 2 locales": partial(ours, folder),
    }
    eager, ddp, loop = race(contenders, rounds=ROUNDS, units=STEPS, tolerance=1e-4).values()
    report_ratio("speed-up over DDP", ddp, loop)
    report_ratio("speed-up over one PyTorch process", eager, loop)

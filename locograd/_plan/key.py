"""The key of the plan cache: a graph's structure, separated from the values that it is run with."""

from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

from locograd._base.chunks import Edges
from locograd._graph import Node, topological
from locograd._graph.form import Form
from locograd._graph.node import Origin


class Arrangement(NamedTuple):
    """The chunks in which a computed value is actually held, and where, which need not be as its spec says.

    `homes` has the name of each chunk's locale, in C order; None if any locale can be given any chunk.
    """

    edges: tuple[Edges, ...]
    homes: tuple[str, ...] | None


class Machine(NamedTuple):
    """What the planner knows of the cluster."""

    names: tuple[str, ...]
    threads: int  # of the smallest locale, like `budget`
    budget: int  # bytes
    only_gpus: bool = False
    tf32: bool = False  # whether those may round the operands of float32 products
    in_process: bool = False  # whether there is no cluster

    def locale(self, name: str) -> int:
        """The locale called `name`, or the one that has taken over its role."""
        return self.names.index(name) if name in self.names else sum(name.encode()) % len(self.names)


# A node's form, its inputs' positions, whether it is tracked, and the arrangement of its known value.
Entry = tuple[Form, tuple[int, ...], bool, Arrangement | None]


class Structure(NamedTuple):
    """A graph without its values, in topological order. It is hashable."""

    entries: tuple[Entry, ...]
    outputs: tuple[int, ...]


class PlanKey(NamedTuple):
    structure: Structure
    machine: Machine
    repeated: bool  # a training step: worth compiling for, and its large results are spread over the locales
    collectives: bool = False  # whether the runner can carry them out; if not, the plan has only transfers
    shuffles: bool = True  # whether the runner has scratch files for them


class Description(NamedTuple):
    """A graph's structure, with the run-time value and the user's source line of each of its entries."""

    structure: Structure
    payloads: list[Any]
    origins: list[Origin]


def describe(outputs: Sequence[Node]) -> Description:
    known: dict[Node, Any] = {}

    def inputs_of(node: Node) -> Sequence[Node]:
        if node.cached is None or not node.is_known:
            return node.inputs
        known[node] = node.cached
        return node.inputs if node.tracked else ()  # a gradient may yet need its inputs

    nodes = topological(outputs, inputs_of)
    position = dict(zip(nodes, count())).__getitem__
    payloads = [known.get(node, node.payload) for node in nodes]
    entries = [
        (
            node.form,
            tuple(map(position, node.inputs)) if payload is None or node.tracked else (),
            node.tracked,
            getattr(payload, "arrangement", None),
        )
        for node, payload in zip(nodes, payloads, strict=True)
    ]
    structure = Structure(tuple(entries), tuple(map(position, outputs)))
    return Description(structure, payloads, [node.origin for node in nodes])

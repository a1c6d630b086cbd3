"""How a logged computation is run again. It names no plan and no worker, so it suits whichever workers remain."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from locograd._graph import Node, topological
from locograd._graph.node import Origin
from locograd._ops.sources import input_node
from locograd._plan.key import Structure
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.job import Job

Compute: TypeAlias = Callable[[Sequence[Node], bool], list[DistributedArray]]  # nodes, and whether they are a step's
Numbers: TypeAlias = tuple[int, ...]  # of a computation's kept results


class Needs(NamedTuple):
    """The positions of the inputs and of the arguments that some results depend on."""

    inputs: Sequence[int]
    arguments: Sequence[int]


class Recipe(Protocol):
    """Inputs are a computation's distributed arrays, and arguments its other payloads. Those not needed are None."""

    def needs(self, numbers: Numbers) -> Needs: ...

    def run(self, compute: Compute, inputs: list[Any], arguments: list[Any], numbers: Numbers) -> list[Any]: ...


class GraphRecipe:
    """A graph's structure, which all the steps that share a plan share too. What it fetched or wrote is not redone."""

    def __init__(self, job: Job) -> None:
        self.structure, self.fetched = job.key.structure, job.fetched
        self._origins, self._repeated = job.origins, job.key.repeated
        entries = self.structure.entries
        slots = [slot for slot in range(len(entries)) if job.payloads[slot] is not None]
        self.input_slots = [slot for slot in slots if isinstance(job.payloads[slot], DistributedArray)]
        self.argument_slots = [slot for slot in slots if not isinstance(job.payloads[slot], DistributedArray)]
        specs = [entries[slot][0].spec for slot in self.argument_slots]
        self.objects = [at for at, spec in enumerate(specs) if spec.dtype == object]  # among the arguments
        self.argument_bytes = sum(spec.nbytes for spec in specs)
        self._needs: dict[Numbers, Needs] = {}

    def needs(self, numbers: Numbers) -> Needs:
        if (needs := self._needs.get(numbers)) is None:
            used = set(topological(self._positions(numbers), lambda slot: self.structure.entries[slot][1]))
            sides = self.input_slots, self.argument_slots
            needs = Needs(*([at for at, slot in enumerate(slots) if slot in used] for slots in sides))
            self._needs = {numbers: needs}  # consecutive steps are mostly asked for the same
        return needs

    def run(self, compute: Compute, inputs: list[Any], arguments: list[Any], numbers: Numbers) -> list[Any]:
        payloads: list[Any] = [None] * len(self.structure.entries)
        for slot, payload in zip([*self.input_slots, *self.argument_slots], [*inputs, *arguments], strict=True):
            payloads[slot] = payload
        return compute(nodes_of(self.structure, payloads, self._origins, self._positions(numbers)), self._repeated)

    def _positions(self, numbers: Numbers) -> list[int]:
        return [self.structure.outputs[self.fetched + number] for number in numbers]


class FunctionRecipe(NamedTuple):
    """Several steps, which a function takes again. It is given all of the `whole` inputs and arguments."""

    function: Callable[[list[DistributedArray], list[Any]], list[DistributedArray]]
    whole: Needs

    def needs(self, numbers: Numbers) -> Needs:
        return self.whole

    def run(self, compute: Compute, inputs: list[Any], arguments: list[Any], numbers: Numbers) -> list[Any]:
        results = self.function(inputs, arguments)
        return [results[number] for number in numbers]


def nodes_of(
    structure: Structure, payloads: Sequence[Any], origins: Sequence[Origin], outputs: Sequence[int]
) -> list[Node]:
    """The inverse of `describe`: new nodes for the entries at the positions `outputs`."""
    nodes: list[Node] = []
    for (form, sources, tracked, _), payload, origin in zip(structure.entries, payloads, origins, strict=False):
        if isinstance(payload, DistributedArray) and not tracked:  # its form may be that of the op which made it
            nodes.append(input_node(payload, form.spec))
        else:
            nodes.append(Node(form, tuple(nodes[source] for source in sources), tracked, origin, payload))
    return [nodes[position] for position in outputs]

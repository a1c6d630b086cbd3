"""Cuts a graph into stages: the ops that can run chunk by chunk with no exchange between them.

A root is a node whose chunks must exist as such: an output, a reduction over a cut axis, or a value
that some op needs in other chunks. Each root pulls in every producer that can be computed for the
same chunks. Roots that share work, and do not wait for each other, then become one stage.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from locograd._chunks import Edges, edges_of, even_sizes
from locograd._graph import Label, Node, Window, topological
from locograd._ops.elementwise import Elementwise
from locograd._plan.grid import Extent, Grid, View, reduced
from locograd._plan.key import PlanKey
from locograd._plan.merge import members, merged_in_order

_SMALLEST_SPREAD = 1 << 15  # elements; below this a message costs more than the work it shares


class Use(NamedTuple):
    """A node computed on a grid, with the label, if any, that follows each dimension."""

    node: Node
    grid: Grid
    labels: tuple[Label | None, ...]

    def dim_of(self, label: Label | None) -> int | None:
        return self.labels.index(label) if label is not None and label in self.labels else None

    @property
    def view(self) -> View:
        output = self.node.form.signature.output
        return tuple(Extent(n, self.dim_of(label)) for n, label in zip(self.node.shape, output, strict=True))

    def view_of_input(self, position: int) -> View:
        form, source = self.node.form, self.node.inputs[position].spec
        view = []
        for i, (length, axis) in enumerate(zip(source.shape, form.signature.inputs[position], strict=True)):
            if not isinstance(axis, Window):
                view.append(Extent(length, self.dim_of(axis)))
            elif axis.label in self.labels or source.cuts(i):
                view.append(Extent(length, self.dim_of(axis.label), axis, form.lengths[axis.label]))
            else:
                view.append(Extent(length))
        return tuple(view)


class Fetched(NamedTuple):
    """A value that a stage is given: an input of the plan, or an export of an earlier stage."""

    node: Node
    view: View
    export: Use | None


@dataclass(eq=False)
class Stage:
    grid: Grid
    operands: dict[Use, list[Use | Fetched]] = field(default_factory=dict)  # in running order
    fetched: dict[Fetched, None] = field(default_factory=dict)
    exports: list[Use] = field(default_factory=list)


def partition(outputs: Sequence[Node], key: PlanKey) -> list[Stage]:
    """The stages, each after those it fetches from."""
    order = topological(outputs)
    cones = _Cones(order, outputs, _spread_cuts(order, outputs, key))
    groups = merged_in_order(cones.waits_for, cones.shared_work())
    position = {node: i for i, node in enumerate(order)}
    builder = _Builder(cones, position, key.machine.budget * len(key.machine.names) // 2)
    return [builder.stage([cones.roots[root] for root in group]) for group in groups]


def _spread_cuts(order: Sequence[Node], outputs: Sequence[Node], key: PlanKey) -> dict[Node, Edges]:
    """Cuts for the large, replicated results of a training step.

    Each locale then sums only its slice of a gradient and updates only its slice of the state.
    """
    count = len(key.machine.names)
    if not key.repeated or count == 1:
        return {}
    from_cut: set[Node] = set()
    for node in order:
        if node.spec.is_cut or any(source in from_cut for source in node.inputs):
            from_cut.add(node)
    return {
        node: edges_of(even_sizes(node.shape[0], count))
        for node in outputs
        if node in from_cut
        and isinstance(node.inputs[0].op, Elementwise)
        and not (node.spec.is_cut or node.spec.locales)
        and node.spec.size >= _SMALLEST_SPREAD
        and node.shape[0] > 1
    }


class _Cones:
    """The roots and what each pulls in. Sets of roots are bit masks; a root waits only for later ones."""

    def __init__(self, order: Sequence[Node], outputs: Sequence[Node], spread: dict[Node, Edges]) -> None:
        self.roots: list[Use] = []
        self.waits_for: list[set[int]] = []
        self.operands: dict[Use, list[Use | Fetched]] = {}
        self._pulled_by: dict[Use, int] = defaultdict(int)
        self._grids: dict[object, Grid] = {}

        requests: dict[Node, list[tuple[Use, int]]] = defaultdict(list)
        wanted = set(outputs)
        for node in reversed(order):
            for use in self._resolve(node, requests.pop(node, []), node in wanted, spread.get(node)):
                self.operands[use] = [use] * len(node.inputs)  # each is set when its node is reached
                for position, source in enumerate(node.inputs):
                    requests[source].append((use, position))

    def shared_work(self) -> list[int]:
        """The sets of roots that share work, the most work first."""
        work: dict[int, int] = defaultdict(int)
        for use, roots in self._pulled_by.items():
            if roots & (roots - 1) and not use.node.op.cheap:
                work[roots] += use.node.spec.nbytes + sum(source.spec.nbytes for source in use.node.inputs)
        return sorted(work, key=lambda roots: -work[roots])

    def _resolve(
        self, node: Node, requests: Sequence[tuple[Use, int]], is_output: bool, spread: Edges | None
    ) -> list[Use]:
        """Decides how each consumer gets `node`, and gives the uses in which it is computed."""
        views = [consumer.view_of_input(position) for consumer, position in requests]
        pulls = [self._pull(node, consumer.grid, view) for (consumer, _), view in zip(requests, views, strict=True)]
        root = None
        if node.payload is None and (is_output or None in pulls):
            root = self._root(node, spread)
            if not node.op.cheap:
                pulls = [None] * len(pulls)  # it exists anyway
        for (consumer, position), view, pull in zip(requests, views, pulls, strict=True):
            self.operands[consumer][position] = pull or Fetched(node, view, root)
            if pull:
                self._pulled_by[pull] |= self._pulled_by[consumer]
            elif root:
                for waiting in members(self._pulled_by[consumer]):
                    self.waits_for[waiting].add(len(self.roots) - 1)
        return [use for use in dict.fromkeys([root, *pulls]) if use]

    def _root(self, node: Node, spread: Edges | None) -> Use:
        cuts: dict[Label, Edges] = {0: spread} if spread else node.form.cuts
        labels = sorted(cuts, key=lambda label: reduced(cuts[label]))
        shape = (tuple(reduced(cuts[label]) for label in labels), node.spec.locales)
        root = Use(node, self._grids.setdefault(shape, Grid(*shape)), tuple(labels))
        self._pulled_by[root] |= 1 << len(self.roots)
        self.roots.append(root)
        self.waits_for.append(set())
        return root

    @staticmethod
    def _pull(node: Node, grid: Grid, view: View) -> Use | None:
        """The use that computes exactly `view` of `node` at each point of `grid`, if that is sensible."""
        form = node.form
        if node.payload is not None or form.is_partial or node.spec.locales not in (None, grid.locales):
            return None
        labels: list[Label | None] = [None] * len(grid.dims)
        for axis, (extent, label) in enumerate(zip(view, form.signature.output, strict=True)):
            if extent.window or (extent.dim is None and node.spec.cuts(axis)):
                return None
            if extent.dim is None:
                continue
            dim = grid.dims[extent.dim]
            if label is None or form.lengths[label] % dim[-1]:
                return None
            if reduced(node.spec.edges[axis]) != dim and (node.spec.cuts(axis) or node.op.loads):
                return None
            labels[extent.dim] = label
        # Without some dimension, it would be computed again for every point along it.
        return Use(node, grid, tuple(labels)) if node.op.cheap or None not in labels else None


class _Builder:
    """Makes stages in order. Work shared with an earlier one is kept while there is room, else repeated."""

    def __init__(self, cones: _Cones, position: dict[Node, int], room: int) -> None:
        self._cones, self._position, self._room = cones, position, room
        self._computed_in: dict[Use, Stage] = {}
        self._kept: set[Use] = set()

    def stage(self, roots: list[Use]) -> Stage:
        stage = Stage(roots[0].grid, exports=list(roots))
        operands: dict[Use, list[Use | Fetched]] = {}
        pending = list(roots)
        while pending:
            use = pending.pop()
            if use not in operands:
                operands[use] = [self._kept_or_same(operand) for operand in self._cones.operands[use]]
                pending += [operand for operand in operands[use] if isinstance(operand, Use)]
        for use in sorted(operands, key=lambda use: self._position[use.node]):
            stage.operands[use] = operands[use]
            stage.fetched.update({operand: None for operand in operands[use] if isinstance(operand, Fetched)})
            if not use.node.op.cheap:
                self._computed_in[use] = stage
        return stage

    def _kept_or_same(self, operand: Use | Fetched) -> Use | Fetched:
        if isinstance(operand, Fetched) or operand not in self._computed_in:
            return operand
        if operand not in self._kept:
            if operand.node.spec.nbytes > self._room:
                return operand
            self._room -= operand.node.spec.nbytes
            self._kept.add(operand)
            self._computed_in[operand].exports.append(operand)
        return Fetched(operand.node, operand.view, operand)

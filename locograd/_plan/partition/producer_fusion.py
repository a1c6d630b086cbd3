"""Producer fusion: finds the *roots* of a graph, and the producers that each can compute within its own chunks.

A root is a node whose chunks must be materialised: an output, a reduction over a chunked axis, or a value that some op
needs in other chunks.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from locograd._base.chunks import Edges, region_size
from locograd._graph import Label, Node, Spec, Window
from locograd._plan.grid import Grid, View, as_proportions, region_at
from locograd._plan.partition.merge import set_bits
from locograd._plan.partition.stage import Fetched, Use

_WIDEST_FAN_IN = 16
_SMALL = 1 << 12  # elements


class ProducerFusion:
    """The roots, and the producers fused into each. Sets of roots are bit masks; a root waits only for later ones."""

    def __init__(
        self, order: Sequence[Node], outputs: Sequence[Node], spread: dict[Node, Edges], repeated: bool
    ) -> None:
        self._repeated = repeated
        self.roots: list[Use] = []
        self.waits_for: list[set[int]] = []
        self.collects: dict[int, set[Use]] = defaultdict(set)  # roots of which it needs very many chunks at once
        self.operands: dict[Use, list[Use | Fetched]] = {}
        self._pulled_by: dict[Use, int] = defaultdict(int)
        self._grids: dict[object, Grid] = {}

        self._halo_axes = {
            (spec.ndim, axis)
            for node in order
            for spec, axis, _, windowed in _axes_of(node)
            if windowed and spec.splits(axis)
        }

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
            if not node.op.cheap:  # it exists anyway, but a stage of its own would cost more than a small value does
                is_small = self._repeated and root.grid.is_replicated and node.spec.size <= _SMALL
                pulls = [pull if is_small and pull == root else None for pull in pulls]
        for (consumer, position), view, pull in zip(requests, views, pulls, strict=True):
            self.operands[consumer][position] = pull or Fetched(node, view, root)
            if pull:
                self._pulled_by[pull] |= self._pulled_by[consumer]
            elif root:
                for waiting in set_bits(self._pulled_by[consumer]):
                    self.waits_for[waiting].add(len(self.roots) - 1)
                    if _collects(consumer.grid, view, root):
                        self.collects[waiting].add(root)
        return [use for use in dict.fromkeys([root, *pulls]) if use]

    def _has_halos(self, node: Node, label: Label) -> bool:
        """Whether some op in the graph has a window on an axis in this position. All stages must run in one order."""
        largest = max(_axes_of(node), key=lambda found: (found[2] == label, found[0].size), default=None)
        return largest is not None and (largest[0].ndim, largest[1]) in self._halo_axes

    def _root(self, node: Node, spread: Edges | None) -> Use:
        splits: dict[Label, Edges] = {0: spread} if spread else node.form.splits
        # The fewest chunks wait for their neighbours if axes with halos run fastest, and of them the coarsest.
        labels = sorted(
            splits, key=lambda label: (self._has_halos(node, label), -len(splits[label]), as_proportions(splits[label]))
        )
        shape = (tuple(as_proportions(splits[label]) for label in labels), node.spec.locales)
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
        if grid.locales and node.op.uses_all_locales:
            return None
        labels: list[Label | None] = [None] * len(grid.dims)
        for axis, (extent, label) in enumerate(zip(view, form.signature.output, strict=True)):
            if extent.window or (extent.dim is None and node.spec.splits(axis)):
                return None
            if extent.dim is None:
                continue
            dim = grid.dims[extent.dim]
            if label is None or form.lengths[label] % dim[-1]:
                return None
            if as_proportions(node.spec.edges[axis]) != dim and not _can_rechunk(node, axis):
                return None
            labels[extent.dim] = label
        # Without some dimension, it would be computed again for every point along it.
        return Use(node, grid, tuple(labels)) if node.op.cheap or None not in labels else None


def _axes_of(node: Node) -> Iterator[tuple[Spec, int, Label | None, bool]]:
    """For each axis of its inputs and its result: the spec, the axis, its label, and whether it has a window."""
    signature = node.form.signature
    for source, axes in zip((*node.inputs, node), (*signature.inputs, signature.output), strict=False):
        for axis, item in enumerate(axes):
            yield source.spec, axis, item.label if isinstance(item, Window) else item, isinstance(item, Window)


def _collects(grid: Grid, view: View, root: Use) -> bool:
    """Whether a point needs so many chunks of `root` that it waits for them as for a reduction."""
    chunks, taken = root.grid.points, region_size(region_at(view, grid.spot((0,) * len(grid.dims))))
    return chunks > 1 and taken * chunks >= root.node.spec.size * min(chunks, _WIDEST_FAN_IN)


def _can_rechunk(node: Node, axis: int) -> bool:
    """Whether `node` can be computed in other chunks along `axis` than its own, at no extra cost."""
    if node.op.reads_storage or node.op.fixed_chunks:
        return False
    label = node.form.signature.output[axis]
    axes = [item for axes in node.form.signature.inputs for item in axes]
    # Windows fetch whatever range is needed.
    only_windows = label not in axes and any(isinstance(item, Window) and item.label == label for item in axes)
    is_scattered = label not in axes and node.form.signature.combine  # each part would go through all the values
    return only_windows or not (node.spec.splits(axis) or is_scattered)

"""Traces the batch axis through a recorded loss, by the labels of the ops' signatures, to the sums over it."""

from collections.abc import Collection, Sequence
from typing import Any

from locograd._graph import Node, topological
from locograd._graph.bundle import Member
from locograd._ops.movement.shape import Reshape
from locograd._train.aggregation.formula import FORMULA_OPS
from locograd._train.aggregation.patterns import function_of, is_sum, strip_views

_LARGEST_SUM = 1 << 16  # elements, which the client fetches with each step
_DEEPEST_GUESS = 24  # ops on arrays below the loss; what lies deeper is taken for a model's output


def loss_subgraph(loss: Node, batch: set[Node], weights: Collection[Node] | None) -> list[Node]:
    """The nodes between `batch` and `loss`, in order. Given `weights`, all other input arrays join `batch`."""
    if weights is None:
        return topological([loss], lambda node: () if node in batch or node.owner else node.inputs)
    depths = {loss: 0}

    def inputs_of(node: Node) -> Sequence[Node]:
        if node in batch or node.owner or node in weights:
            return ()
        is_array = node.spec.size > 1
        if (is_array and depths[node] > _DEEPEST_GUESS) or (node.ndim and (not node.inputs or node.op.reads_storage)):
            batch.add(node)
            return ()
        depths.update(dict.fromkeys(node.inputs, depths[node] + is_array))
        return node.inputs

    return topological([loss], inputs_of)


class BatchAxes:
    """Classifies the nodes of a `loss_subgraph` by what became of the batch's rows, which start on the first axis.

    Attributes
    ----------
    axes : dict
        For each value that still has rows, the axes that may hold them.
    sums : set
        The sums over all rows.
    aggregated : set
        Those, and the values without rows that are made from them.
    opaque : set
        The values that lost their rows in some other way, as in a maximum or in `scan`, and those made from them.
        Such a value may be a sum all the same, so it must stay with whatever divides it.
    """

    def __init__(self, nodes: Sequence[Node], batch: Collection[Node], weights: Collection[Node] | None) -> None:
        self.axes: dict[Node, set[int]] = {}
        self.sums: set[Node] = set()
        self.aggregated: set[Node] = set()
        self.opaque: set[Node] = set()
        partly_opaque: set[Node] = set()
        self.batch, self._is_guessing = batch, weights is not None
        for node in nodes:
            if node.owner or node in (weights or ()):
                continue
            if node in self.batch:
                self.axes[node] = {0}
            elif not self.axes.keys().isdisjoint(node.inputs):
                if axes := self._output_axes(node):
                    self.axes[node] = axes
                elif self._lies_along_weights(node):
                    continue
                elif is_sum(node) and node.spec.size <= _LARGEST_SUM:
                    self.sums.add(node)
                    self.aggregated.add(node)
                else:
                    self.opaque.add(node)
            elif self.opaque.isdisjoint(node.inputs) and partly_opaque.isdisjoint(node.inputs):
                if not self.aggregated.isdisjoint(node.inputs):
                    (self.aggregated if _fits_a_formula(node) else self.opaque).add(node)
            elif not self.aggregated.isdisjoint(node.inputs) and _keeps_its_terms(node):
                self.aggregated.add(node)
                partly_opaque.add(node)
            else:
                self.opaque.add(node)

    def summed_lengths(self, total: Node) -> set[int]:
        return {source.shape[axis] for source in total.inputs for axis in self.axes.get(source, ())}

    def _output_axes(self, node: Node) -> set[int]:
        op, signature = node.op, node.form.signature
        found, guessed, of_weights = set[int](), set[int](), self._labels_of_weights(node)
        for source, labels in zip(node.inputs, signature.inputs, strict=True):
            for axis in self.axes.get(source, ()):
                label, length = getattr(labels[axis], "label", labels[axis]), source.shape[axis]
                if label in of_weights:
                    continue
                if label is not None and label in signature.output and not isinstance(op, Reshape):
                    found.add(signature.output.index(label))
                elif op.reduces:
                    continue
                elif isinstance(op, Member):
                    guessed.update(range(node.ndim))
                elif node.shape[: axis + 1] == source.shape[: axis + 1] or (
                    node.ndim == source.ndim and not isinstance(op, Reshape)
                ):
                    guessed.add(axis)
                else:
                    guessed.update([i for i, n in enumerate(node.shape) if n == length] or range(node.ndim))
        return found or guessed

    def _labels_of_weights(self, node: Node) -> set[Any]:
        """An array that is aligned with a weight, such as its prior mean, is no batch."""
        if not self._is_guessing:
            return set()
        inputs = zip(node.inputs, node.form.signature.inputs, strict=True)
        return {
            label
            for source, labels in inputs
            if source.tracked and source not in self.axes and source not in self.aggregated
            for label, length in zip(labels, source.shape, strict=True)
            if label is not None and length > 1
        }

    def _lies_along_weights(self, node: Node) -> bool:
        inputs, of_weights = zip(node.inputs, node.form.signature.inputs, strict=True), self._labels_of_weights(node)
        return all(labels[axis] in of_weights for source, labels in inputs for axis in self.axes.get(source, ()))


def _fits_a_formula(node: Node) -> bool:
    is_known = node.op.identity or isinstance(node.op, FORMULA_OPS)
    return is_known and all(x.spec.size <= _LARGEST_SUM for x in (node, *node.inputs))


def _keeps_its_terms(node: Node) -> bool:
    return _fits_a_formula(node) and (function_of(node) in ("add", "subtract") or strip_views(node) is not node)

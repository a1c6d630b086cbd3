"""Splits a recorded loss into its sums over the batch's rows and a formula of them."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from locograd._base.dtypes import INEXACT
from locograd._base.errors import LocaleLostError
from locograd._graph import Node, topological
from locograd._ops.movement.shape import Reshape
from locograd._ops.movement.slicing import Slice
from locograd._tensor.tensor import Tensor
from locograd._train.aggregation.batch_axes import BatchAxes, loss_subgraph
from locograd._train.aggregation.factoring import Factor, without_factors
from locograd._train.aggregation.formula import Instruction, Leaf, LossParts, encode, instruction_for
from locograd._train.aggregation.patterns import function_of, is_mean, is_sum, number_in, strip_views
from locograd._train.aggregation.probe import is_tripled, record_on_tripled_batch
from locograd._train.aggregation.totals import unsplit_parts
from locograd._transforms.pytrees import tree_leaves

_MOST_STRUCTURES = 16
_LEAST_GROWTH = 2.2  # of a count, at three times the rows; n + 1 passes, and a counter of calls does not


class BatchTensors(NamedTuple):
    """What a loss was called on: `arguments` are the model's output for `inputs`, and then the targets.

    Where the inputs are not known, `weights` are: any other array is taken for an input.
    """

    rows: int
    arguments: Sequence[Any]
    inputs: Sequence[Any] = ()
    weights: Collection[Node] | None = None


class LossDecomposer:
    """Splits the losses of a run into `LossParts`, and caches the result by the graph's structure.

    The 4 in ``total / 4`` may be ``len(x)`` or a constant. Where that matters, it calls the loss again on more rows.
    A loss that cannot be split, such as a loop over the rows, is one sum if its value grew, and else a mean.
    """

    def __init__(self) -> None:
        self._kinds: dict[Any, list[str] | str] = {}  # of the numbers, or of the whole loss
        self._cache: dict[Any, tuple[str, list[int], bool]] = {}  # by the graph's structure: steps repeat it

    def __deepcopy__(self, memo: dict[int, Any]) -> "LossDecomposer":
        """What it has learnt holds for a copy of its metric too."""
        return self

    def parts(self, loss: Tensor, function: Callable[..., Any] | None, tensors: BatchTensors) -> LossParts:
        """`loss` is ``function(*tensors.arguments)``, if the function is known."""
        rows, arguments, inputs, weights = tensors
        if _is_zero(loss._node):
            return unsplit_parts(loss._node, 0)
        given = _array_nodes([*inputs, *arguments[1:]])
        length = given[0].shape[0] if given else rows
        batch = {*given, *(node for node in _array_nodes(arguments[:1]) if node.shape[0] == length)}
        nodes = loss_subgraph(loss._node, batch, weights)
        places = {node: place for place, node in enumerate(nodes)}
        structure = tuple([(n.form, n.origin, n.tracked, n in batch, *map(places.get, n.inputs)) for n in nodes])
        if known := self._cache.get(structure):
            return LossParts(known[0], tuple([nodes[place] for place in known[1]]), rows, known[2])
        split = _Decomposition(nodes, batch, weights)
        key = (split.instructions(), tuple(node.origin for node in split.order))
        if (kinds := self._kinds.get(key)) is None:
            is_probed = function is not None and (length == 1 or split.is_in_doubt())
            kinds = self._kinds[key] = _probe_kinds(split, function, tensors) if is_probed else split.guessed_kinds()
        if isinstance(kinds, str):
            return unsplit_parts(loss._node, rows, kinds)
        formula = encode(split.instructions(kinds))
        if len(self._cache) >= _MOST_STRUCTURES:
            self._cache.clear()
        if all(leaf in places for leaf in split.leaves):
            self._cache[structure] = formula, [places[leaf] for leaf in split.leaves], split.needs_guard
        return LossParts(formula, tuple(split.leaves), rows, split.needs_guard)


def _probe_kinds(split: "_Decomposition", function: Any, tensors: BatchTensors) -> list[str] | str:
    loss = split.order[-1]
    try:
        tripled, batch = record_on_tripled_batch(function, tensors.arguments, split.rows.axes)
        batch.update(split.rows.batch)
        larger = _Decomposition(loss_subgraph(tripled._node, batch, tensors.weights), batch, tensors.weights)
        if loss in split.rows.opaque or len(larger.leaves) != len(split.leaves):
            return Leaf.SUM if is_tripled(loss, tripled._node) else Leaf.MEAN
    except LocaleLostError:
        raise
    except Exception:  # it takes only batches of one size
        return split.guessed_kinds()
    return split.kinds_compared_with(larger)


def _is_zero(loss: Node) -> bool:
    """``output.sum() * 0`` is how a function says that none of a batch's rows count."""
    loss = strip_views(loss)
    return any(number_in(node) == 0 for node in (loss.inputs if function_of(loss) == "multiply" else [loss]))


def _array_nodes(trees: Sequence[Any]) -> list[Node]:
    return [item._node for item in tree_leaves(tuple(trees)) if isinstance(item, Tensor) and item.ndim]


class _Decomposition:
    """The formula and the leaves of one recorded loss, with guesses at which of its numbers count rows."""

    def __init__(self, nodes: Sequence[Node], batch: Collection[Node], weights: Collection[Node] | None) -> None:
        self.rows = BatchAxes(nodes, batch, weights)
        self._counts: set[Node] = set()  # of means
        self._divisors: set[Node] = set()
        self._under_sums: set[Node] = set()  # divisors of a sum, or of its terms
        self._divided: set[Node] = set()  # sums that are one side of a ratio
        self._means: set[Node] = set()
        self._factored: dict[Node, tuple[Node, list[Factor]]] = {}
        self._inputs: dict[Node, Sequence[Node]] = {}
        self.needs_guard = False
        self.order = topological(nodes[-1:], self._expand)
        self.leaves = [
            self._factored[node][0] if node in self._factored else node
            for node in self.order
            if node in self._factored or not self._inputs[node]
        ]
        # The leaves that may be counts: numbers, and sums of arrays that were made in the batch's shape.
        lengths = self._lengths(self._factored)
        others = (node for node in self.order if not (self._inputs[node] or node in self._factored))
        self._numbers = [
            node
            for node in others
            if node not in self._counts and (number_in(node) is not None or _is_shaped_count(node, lengths))
        ]

    def _expand(self, node: Node) -> Sequence[Node]:
        inputs: Sequence[Node] = ()
        if node in self.rows.sums:
            factors: list[Factor] = []
            self._factored[node] = (without_factors(self.rows, node, factors, node in self._means, 0), factors)
            inputs = [factor for _, factor in factors]
            for divisors in (self._divisors, self._under_sums):
                divisors.update(strip_views(factor) for name, factor in factors if name == "divide")
        elif node in self.rows.aggregated or self._may_hold_a_count(node):
            inputs = node.inputs
            if function_of(node) == "divide":
                self._note_ratio(node, *map(strip_views, inputs))
        self._inputs[node] = inputs
        return inputs

    def _note_ratio(self, ratio: Node, above: Node, below: Node) -> None:
        self._divisors.add(below)
        if above in self.rows.sums and is_mean(ratio):
            self._counts.add(below)
            self._means.add(above)
            self._divided.add(above)
        elif above in self.rows.sums and below in self.rows.sums:
            self._divided.update((above, below))
            self.needs_guard |= below.dtype in INEXACT or function_of(strip_views(above.inputs[0])) != "where"
        elif above in self.rows.sums:
            self._under_sums.add(below)

    def _may_hold_a_count(self, node: Node) -> bool:
        """A penalty's sum over many weights stays one leaf."""
        if node.owner or node.spec.size != 1 or node in self.rows.axes or is_mean(node):
            return False
        if node in self.rows.opaque or not self.rows.axes.keys().isdisjoint(node.inputs):
            return False
        if (function := function_of(node)) in ("add", "subtract"):
            return any(source.payload is not None for source in node.inputs)
        return function is not None or node.op.identity or isinstance(node.op, Reshape)

    def instructions(self, kinds: Sequence[str] = ()) -> tuple[Instruction, ...]:
        """The formula, given the `kinds` of the numbers; by default none is a count."""
        instructions: list[Instruction] = []
        slots: dict[Node, int] = {}
        kind_of = dict(zip(self._numbers, kinds, strict=False))

        def add(item: Instruction) -> int:
            instructions.append(item)
            return len(instructions) - 1

        for node in self.order:
            inputs = tuple(slots[source] for source in self._inputs[node])
            if node in self._factored:
                slot = add((Leaf.SUM, ("float64", node.shape), ()))
                for (function, _), factor in zip(self._factored[node][1], inputs, strict=True):
                    slot = add((function, (), (slot, add(("Reshape", ((),), (factor,))))))
            elif not inputs:
                kind = Leaf.SUM if node in self._counts else kind_of.get(node, Leaf.MEAN)
                slot = add((kind, (node.dtype.name, node.shape), ()))
            else:
                slot = inputs[0] if (item := instruction_for(node, inputs)) is None else add(item)
                if not node.tracked and node.dtype in INEXACT and any(source.tracked for source in node.inputs):
                    slot = add(("detach", (), (slot,)))
            slots[node] = slot
        return tuple(instructions)

    def is_in_doubt(self) -> bool:
        if self._lengths_picked_from() or self.order[-1] in self.rows.opaque:
            return True
        if self._undivided_sums():
            return bool(self._numbers)
        return any(_kind_among(_magnitude(node), self._lengths(self._factored)) != Leaf.MEAN for node in self._numbers)

    def guessed_kinds(self) -> list[str]:
        """A number is taken for a count if it is that of the rows, or of the elements, of a sum that has no other."""
        lengths, kinds = self._lengths(self._undivided_sums()), []
        if lengths:  # the terms of a loop over the rows do not show how many there are
            lengths.update(self._lengths_picked_from())
        for node in self._numbers:
            kind = _kind_among(_magnitude(node), lengths)
            is_divisor = kind != Leaf.SUM and node in self._under_sums and node.payload is not None
            kinds.append(Leaf.DIVISOR if is_divisor else kind)
        return kinds

    def kinds_compared_with(self, larger: "_Decomposition") -> list[str]:
        """What the same loss on more rows shows. Numbers that the model recorded are the same nodes in both."""
        kinds = self.guessed_kinds()
        twins = dict(zip(self.leaves, larger.leaves, strict=True))
        for i, node in enumerate(self._numbers):
            before, after = abs(_magnitude(node)), abs(_magnitude(twins[node]))
            if not before:
                kinds[i] = Leaf.SUM if node in self._divisors else Leaf.MEAN
            elif twins[node] is not node:
                has_grown, has_shrunk = after / before > _LEAST_GROWTH, 0 < after / before < 1 / _LEAST_GROWTH
                kinds[i] = Leaf.SUM if has_grown else Leaf.RECIPROCAL if has_shrunk else Leaf.MEAN
        return kinds

    def _lengths_picked_from(self) -> set[int]:
        """Of the arrays from which single rows are taken."""
        axes = self.rows.axes
        return {
            node.inputs[0].shape[op.axis]
            for node in axes
            if isinstance(op := node.op, Slice) and op.length == 1 and op.axis in axes.get(node.inputs[0], ())
        }

    def _undivided_sums(self) -> list[Node]:
        return [total for total in self._factored if total not in self._divided]

    def _lengths(self, sums: Collection[Node]) -> set[int]:
        elements = {max(x.spec.size for x in total.inputs) // max(total.spec.size, 1) for total in sums}
        return elements.union(*map(self.rows.summed_lengths, sums))


def _is_shaped_count(node: Node, lengths: set[int]) -> bool:
    is_a_total = node.op.linear and is_sum(node) and not node.tracked
    return is_a_total and not lengths.isdisjoint(node.inputs[0].shape)


def _magnitude(node: Node) -> float:
    """A number's value; for a sum, how many elements it has."""
    return node.inputs[0].spec.size if (number := number_in(node)) is None else number


def _kind_among(number: float, lengths: Collection[int]) -> str:
    """Half a mean is often written as a division by twice the count."""
    counts = [*lengths, *(2 * length for length in lengths if length > 1)]
    if any(math.isclose(number, count, rel_tol=1e-6) for count in counts):
        return Leaf.SUM
    return Leaf.RECIPROCAL if any(math.isclose(number * count, 1, rel_tol=1e-6) for count in counts) else Leaf.MEAN

"""Rewrites gathers from, and scatters into, tables that are small beside the rows that pass, as in a graph network.

Such a table goes whole to each locale. A sum of an elementwise formula of its rows becomes one op.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

from locograd._autodiff.deferred import expand_bundles
from locograd._base.dtypes import COMPLEXES, INT64
from locograd._graph import KERNEL_FLOATS, KERNEL_NUMBERS, Node, Spec, apply, topological
from locograd._kernels import can_compile
from locograd._ops.indexing.gather import ScatterAdd, Take
from locograd._ops.indexing.messages import Message, ScatterMessages, SumMessages
from locograd._ops.indexing.points import ScatterPoints
from locograd._ops.layout import Rechunk, layout_like, rechunk_axis, unchunk_axis
from locograd._ops.math.elementwise import Elementwise
from locograd._ops.movement.rechunking import joined_sizes
from locograd._ops.movement.shape import Broadcast
from locograd._ops.reductions.reduce import Reduce
from locograd._plan.key import PlanKey

_FEWEST_PASSING = 1 << 18  # elements; with fewer, none of this matters
_ONCE = 8  # times as many, if the work is not repeated: it must pay for compiling
_TABLES_IN_BUDGET = 16
_LARGEST_TABLE = 16 << 20  # bytes, if the budget is not a real one
_LONGEST_FORMULA = 48  # nodes
_LONGEST_SUM = 2048  # terms, which the kernel adds in their own precision


def pass_messages(outputs: Sequence[Node], order: Sequence[Node], key: PlanKey) -> list[Node] | None:
    """`outputs` rewritten, or None if there is nothing to do. `order` has their graph in topological order."""
    rewriter = _Rewriter(key)
    if not any(rewriter.has_small_table(node) and (_table_of(node).is_chunked or _is_of_rows(node)) for node in order):
        return None
    sums = {} if key.machine.only_gpus else rewriter.fusable_sums(outputs, order)
    wholes = {node for node in order if rewriter.has_small_table(node) and _is_better_whole(node)}
    new: dict[Node, Node] = {}

    def rebuild(node: Node, inputs: tuple[Node, ...]) -> Node:
        if node in sums:
            new[node] = layout_like(rewriter.fused(node, sums[node], new.__getitem__), node.spec)
        elif node in wholes and isinstance(op := node.op, Take):
            new[node] = layout_like(apply(op, unchunk_axis(inputs[0], op.axis), inputs[1]), node.spec)
        elif node in wholes and isinstance(op := node.op, ScatterAdd):
            new[node] = layout_like(apply(ScatterAdd(op.axis, (sum(op.chunks),)), *inputs), node.spec)
        elif node in wholes and isinstance(op := node.op, ScatterPoints):
            new[node] = layout_like(apply(ScatterPoints(op.combine, (node.shape[:1],)), *inputs), node.spec)
        else:
            new[node] = Node(node.form, inputs, False, node.origin, node.payload)
        return new[node]

    return expand_bundles(outputs, rebuild) if sums or wholes else None


def _table_of(node: Node) -> Spec:
    return node.inputs[0].spec if isinstance(node.op, Take) else node.spec


def _axis_of(node: Node) -> int:
    return node.op.axis if isinstance(node.op, Take | ScatterAdd) else 0


def _passing(node: Node) -> Spec:
    """What a gather takes, or a scatter adds."""
    return node.spec if isinstance(node.op, Take) else node.inputs[0].spec


def _is_better_whole(node: Node) -> bool:
    """Otherwise each chunk of the table would make a partial result for all the indices, or go through all values."""
    return _table_of(node).splits(_axis_of(node)) and (isinstance(node.op, Take) or node.inputs[1].spec.is_chunked)


def _is_of_rows(node: Node) -> bool:
    return _axis_of(node) == 0 and node.inputs[1].ndim == 1 and _can_be_messages(_passing(node))


def _can_be_messages(spec: Spec) -> bool:
    is_plain = spec.ndim <= 3 and spec.shape[0] > 1 and not spec.locales
    return is_plain and not any(map(spec.splits, range(1, spec.ndim))) and spec.dtype in KERNEL_NUMBERS


def _before_rechunking(x: Node) -> Node:
    while isinstance(x.op, Rechunk) and not x.inputs[0].spec.locales:
        x = x.inputs[0]
    return x


class _Rewriter:
    def __init__(self, key: PlanKey) -> None:
        self._largest = key.machine.budget // _TABLES_IN_BUDGET if key.shuffles else _LARGEST_TABLE
        self._largest //= key.machine.threads
        self._fewest = _FEWEST_PASSING * (1 if key.repeated else _ONCE)
        self._workers = len(key.machine.names) * key.machine.threads

    def has_small_table(self, node: Node) -> bool:
        """A sparse table's lookups are of subclasses, which have rules of their own."""
        is_plain = type(node.op) in (Take, ScatterAdd, ScatterPoints) and len(node.inputs) == 2
        if not is_plain or any(x.spec.locales for x in (node, *node.inputs)):
            return False
        table, passing = _table_of(node), _passing(node)
        return passing.size >= max(table.size, self._fewest) and table.nbytes <= self._largest

    def fusable_sums(self, outputs: Sequence[Node], order: Sequence[Node]) -> dict[Node, list[Node]]:
        """The scatters and sums to fuse, each with the nodes that make its messages, and that nothing else needs."""
        readers: dict[Node, list[Node]] = defaultdict(list)
        gathered: set[Node] = set()
        for node in order:
            for x in node.inputs:
                readers[x].append(node)
            if self._is_gather(node) or (_is_map(node) and any(x in gathered for x in node.inputs)):
                gathered.add(node)
        sums = [node for node in order if self._is_sum(node) and node.inputs[0] in gathered]
        # What has some other reader is stored anyway.
        fusing, inner, kept = set(sums), set(), set(outputs)
        for node in reversed(order):
            is_own = all(reader in fusing and _reads_as_messages(reader, node) for reader in readers[node])
            if node in gathered and node not in kept and is_own:
                inner.add(node)
                if _is_map(node):
                    fusing.add(node)

        def producers(node: Node) -> list[Node]:
            return [x for x in node.inputs if x in inner] if node in fusing else []

        found = {node: topological(producers(node), producers) for node in sums}
        return {
            node: nodes
            for node, nodes in found.items()
            if len(nodes) <= _LONGEST_FORMULA and any(isinstance(x.op, Take) for x in nodes)
        }

    def _is_gather(self, node: Node) -> bool:
        return isinstance(node.op, Take) and self.has_small_table(node) and _is_of_rows(node)

    def _is_sum(self, node: Node) -> bool:
        if isinstance(op := node.op, Reduce):
            x = node.inputs[0].spec
            is_of_rows = op.combine == "add" and x.ndim > 1 and op.axes == (x.ndim - 1,)
            return is_of_rows and x.shape[-1] <= _LONGEST_SUM and x.dtype in KERNEL_FLOATS and _can_be_messages(x)
        return not isinstance(op, Take) and self.has_small_table(node) and _is_of_rows(node)

    def fused(self, node: Node, producers: Sequence[Node], new: Callable[[Node], Node]) -> Node:
        """The one op for a sum and its `producers`. `new` gives what has become of an earlier node."""
        messages, gathers = node.inputs[0], [x for x in producers if isinstance(x.op, Take)]
        maps = [x for x in producers if x not in gathers]
        others = list(dict.fromkeys(x for each in maps for x in each.inputs if x not in producers))
        targets = [] if isinstance(node.op, Reduce) else [node]
        vectors = [_before_rechunking(x.inputs[1]) for x in (*targets, *gathers)]
        indices = list(dict.fromkeys(vectors))
        lookups = (*[None] * len(others), *map(indices.index, vectors[len(targets) :]))

        number = {x: i for i, x in enumerate([*others, *gathers])}
        formula: list[tuple[Elementwise, tuple[int, ...]]] = []
        for x in maps:
            if isinstance(x.op, Elementwise):
                formula.append((x.op, tuple(number[operand] for operand in x.inputs)))
            number[x] = len(lookups) + len(formula) - 1 if isinstance(x.op, Elementwise) else number[x.inputs[0]]
        message = Message(len(indices), lookups, tuple(formula), messages.shape[1:], messages.dtype)

        others = [x.inputs[0] if isinstance(x.op, Broadcast) else x for x in map(_before_rechunking, others)]
        sizes = messages.spec.chunks[0]
        if targets:  # each chunk of the edges gives a whole table to add up
            edges = messages.shape[0]
            held = INT64.itemsize + sum(x.spec.nbytes for x in (*indices, *others) if x.shape[:1] == (edges,)) // edges
            sizes = joined_sizes(sizes, min(-(-edges // self._workers), self._largest // held))
        inputs = [
            *(rechunk_axis(new(x), 0, sizes) for x in indices),
            *(rechunk_axis(new(x), 0, sizes) if message.is_per_edge(x.shape) else new(x) for x in others),
            *(new(x.inputs[0]) for x in gathers),
        ]
        combine = node.form.signature.combine or "add"
        return apply(ScatterMessages(message, node.shape[0], combine) if targets else SumMessages(message), *inputs)


def _is_map(node: Node) -> bool:
    dtypes = [x.dtype for x in node.inputs]
    if any(x.spec.locales for x in (node, *node.inputs)) or not COMPLEXES.isdisjoint([node.dtype, *dtypes]):
        return False
    return isinstance(node.op, Rechunk) or (type(node.op) is Elementwise and can_compile(node.op, dtypes))


def _reads_as_messages(reader: Node, x: Node) -> bool:
    """Whether `x` is neither broadcast by `reader`, nor its indices."""
    return x.shape == reader.shape if _is_map(reader) else x is reader.inputs[0]

"""Batches one op. Most need no rule of their own, since a signature shows where an op can take another axis."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import singledispatch
from math import prod
from typing import Any

from locograd._base.chunks import Shape
from locograd._base.dtypes import INT64
from locograd._graph import Axis, Label, Node, Op, Signature, Spec, Window, apply
from locograd._ops.blocks import replace_at
from locograd._ops.composite import Composite
from locograd._ops.indexing.gather import ScatterAdd, ScatterAddAlong, Take, TakeAlong
from locograd._ops.indexing.points import ScatterPoints, TakePoints
from locograd._ops.layout import Rechunk, layout_like, rechunk_axis
from locograd._ops.linalg.contract import Contract
from locograd._ops.linalg.dense import Solve
from locograd._ops.linalg.sparse import SparseProduct
from locograd._ops.linalg.triangular import SolveTriangular
from locograd._ops.math.elementwise import Elementwise, add, call, cast, multiply
from locograd._ops.movement.overwrite import Overwrite
from locograd._ops.movement.patches.ops import ExtractPatches, MergePatches
from locograd._ops.movement.shape import Broadcast, Reshape, Transpose, along_axis, broadcast, move_axes, reshape
from locograd._ops.nn.convolution import ConvInputGrad, Convolve, ConvWeightGrad
from locograd._ops.nn.pooling import PoolSpread, PoolTake, PoolWinners
from locograd._ops.random import KEY_STEPS, LOW, MULTIPLIERS, ROUNDS, UINT64, RandomBits
from locograd._ops.reductions.scaled import Ldexp
from locograd._ops.sources import iota, literal

# These are told where their chunks lie, but ignore that along the axes that have plain labels.
_FOLDABLE = (Convolve, ConvInputGrad, PoolWinners, PoolTake, PoolSpread, SparseProduct)


@dataclass(frozen=True)
class Batch:
    """The batch's axis, by the lengths of its chunks."""

    chunks: tuple[int, ...]

    @property
    def size(self) -> int:
        return sum(self.chunks)

    def spec(self, example: Spec, axis: int = 0) -> Spec:
        chunks = (*example.chunks[:axis], self.chunks, *example.chunks[axis:])
        return Spec.of(tuple(map(sum, chunks)), example.dtype, chunks, example.locales)

    def repeat(self, x: Node) -> Node:
        """`x` for each example."""
        return layout_like(broadcast(x, (self.size, *x.shape)), self.spec(x.spec))

    def numbers(self) -> Node:
        return rechunk_axis(iota(self.size), 0, self.chunks)


@dataclass(frozen=True)
class Use:
    """A node of one example's graph, with its new inputs. Those that are `batched` have the batch's axis first."""

    node: Node
    inputs: Sequence[Node]
    batched: Sequence[bool]
    batch: Batch

    @property
    def shape(self) -> Shape:
        return (self.batch.size, *self.node.shape)

    def full(self, position: int) -> Node:
        """An input with the batch's axis, whether or not it differs along it."""
        return self.inputs[position] if self.batched[position] else self.batch.repeat(self.inputs[position])

    def padded(self, position: int) -> Node:
        """An input that broadcasts against the result."""
        x = self.inputs[position]
        return (
            reshape(x, (x.shape[0], *[1] * (len(self.shape) - x.ndim), *x.shape[1:])) if self.batched[position] else x
        )


@singledispatch
def batch_op(op: Op, use: Use) -> Node | None:
    """The op's result for the whole batch, or None if it cannot give that."""
    if isinstance(op, Composite) or (op.is_users and not _ignores_place(op)):
        return None
    return _with_leading_axis(op, use) or _folded(op, use)


def _with_leading_axis(op: Op, use: Use) -> Node | None:
    """The op with its axes moved up by one, if its signature is then the old one with a label in front."""
    arrays = [op.array_inputs is None or i < op.array_inputs for i in range(len(use.inputs))]
    if any(batched and not is_array for batched, is_array in zip(use.batched, arrays, strict=True)):
        return None
    shifted, old = _shifted(op), use.node.form.signature
    for wanted in (use.batched, arrays):
        inputs = [use.full(i) if is_wanted else use.inputs[i] for i, is_wanted in enumerate(wanted)]
        try:
            new = shifted.signature(*(x.spec for x in inputs))
        except (ValueError, IndexError):  # it takes no inputs of these ranks
            continue
        front = ("vmap",)  # a label that no op has
        expected = [front * is_wanted + axes for axes, is_wanted in zip(old.inputs, wanted, strict=False)]
        if new.shape == use.shape and _pattern(new) == _pattern(
            replace(old, inputs=tuple(expected), output=front + old.output)
        ):
            return apply(shifted, *inputs)
    return None


def _shifted(op: Any) -> Any:
    """Ops, and the rules of prefix scans, call the axes that they work along `axis` or `axes`."""
    changes: dict[str, Any] = {}
    for field in fields(op):
        value = getattr(op, field.name)
        if field.name == "axis":
            changes["axis"] = value + 1
        elif field.name == "axes":
            changes["axes"] = tuple(axis + 1 for axis in value)
        elif field.name == "rule":
            changes["rule"] = _shifted(value)
    return replace(op, **changes) if changes else op


def _pattern(signature: Signature) -> list[list[Axis]]:
    """Its labels, numbered as they first appear."""
    numbers: dict[Label, int] = {}

    def numbered(axis: Axis) -> Axis:
        if isinstance(axis, Window):
            return replace(axis, label=numbers.setdefault(axis.label, len(numbers)))
        return None if axis is None else numbers.setdefault(axis, len(numbers))

    return [list(map(numbered, axes)) for axes in (signature.output, *signature.inputs)]


def _folded(op: Op, use: Use) -> Node | None:
    """Lays the examples end to end along an axis that may be chunked, and so has independent positions."""
    if op.fixed_chunks or (op.positional and not isinstance(op, _FOLDABLE) and not _ignores_place(op)):
        return None
    signature = use.node.form.signature
    windows = {axis.label for axes in signature.inputs for axis in axes if isinstance(axis, Window)}
    for position, label in enumerate(signature.output):
        counts = [axes.count(label) for axes in signature.inputs]
        if label is None or label in windows or position in signature.chunks or max(counts) > 1:
            continue
        if all(count for count, batched in zip(counts, use.batched, strict=True) if batched):
            inputs = [
                _merged(use.full(i), axes.index(label)) if label in axes else use.inputs[i]
                for i, axes in enumerate(signature.inputs)
            ]
            return _split(apply(op, *inputs), position, use)
    return None


def _ignores_place(op: Any) -> bool:
    """The record of a user's op always takes a place, but passes it on only if the user's class asks for it."""
    return bool(op.is_users) and not getattr(getattr(op, "kind", op), "positional", True)


def _merged(x: Node, axis: int) -> Node:
    """`x` with the batch merged into an example's `axis`."""
    return reshape(move_axes(x, [0], [axis]), replace_at(x.shape[1:], axis, x.shape[0] * x.shape[axis + 1]))


def _split(x: Node, axis: int, use: Use) -> Node:
    shape = use.node.shape
    return move_axes(reshape(x, (*shape[:axis], use.batch.size, *shape[axis:])), [axis], [0])


@batch_op.register(Elementwise)
@batch_op.register(Ldexp)
@batch_op.register(Solve)
@batch_op.register(SolveTriangular)
def _broadcasting(op: Op, use: Use) -> Node:
    return apply(op, *map(use.padded, range(len(use.inputs))))


@batch_op.register
def _broadcast(op: Broadcast, use: Use) -> Node:
    return broadcast(use.padded(0), use.shape)


@batch_op.register
def _reshape(op: Reshape, use: Use) -> Node:
    return reshape(use.inputs[0], use.shape)


@batch_op.register
def _transpose(op: Transpose, use: Use) -> Node:
    return apply(Transpose((0, *(axis + 1 for axis in op.axes))), *use.inputs)


@batch_op.register
def _rechunk(op: Rechunk, use: Use) -> Node:
    return layout_like(use.inputs[0], use.batch.spec(use.node.spec))


@batch_op.register
def _contract(op: Contract, use: Use) -> Node:
    label = (max((*op.left, *op.right), default=0) + 1,)
    left, right = label * use.batched[0] + op.left, label * use.batched[1] + op.right
    return apply(Contract(left, right, label + op.output, op.gradients), *use.inputs)


@batch_op.register
def _overwrite(op: Overwrite, use: Use) -> Node | None:
    slices = tuple(item._replace(axis=item.axis + 1) for item in op.slices)
    return None if any(use.batched[2:]) else apply(Overwrite(slices), use.full(0), use.full(1), *use.inputs[2:])


@batch_op.register(ExtractPatches)
@batch_op.register(MergePatches)
def _patches(op: ExtractPatches | MergePatches, use: Use) -> Node:
    """The examples are one more axis of channels."""
    before, after = (op.layout.batch_ndim, 1)[:: 1 if isinstance(op, ExtractPatches) else -1]
    return move_axes(apply(op, move_axes(use.inputs[0], [0], [before])), [after], [0])


def _indices_along(indices: Node, table: Shape, axis: int) -> Node:
    """Each example's indices in a row along `axis`, and repeated along the table's other axes."""
    count = prod(indices.shape[1:])
    row = reshape(indices, replace_at((table[0], *[1] * (len(table) - 1)), axis, count))
    return broadcast(row, replace_at(table, axis, count))


@batch_op.register
def _take(op: Take, use: Use) -> Node:
    (x, indices), axis = use.inputs, op.axis + 1
    if not use.batched[1]:
        return apply(Take(axis), x, indices)
    if not use.batched[0]:
        return move_axes(apply(op, x, indices), [op.axis], [0])
    return reshape(apply(TakeAlong(axis), x, _indices_along(indices, x.shape, axis)), use.shape)


@batch_op.register
def _scatter_add(op: ScatterAdd, use: Use) -> Node:
    axis = op.axis + 1
    if not use.batched[1]:
        return apply(ScatterAdd(axis, op.chunks), *use.inputs)
    indices = _indices_along(use.inputs[1], use.shape, axis)
    return apply(ScatterAddAlong(axis, op.chunks), reshape(use.full(0), indices.shape), indices)


@batch_op.register(TakePoints)
@batch_op.register(ScatterPoints)
def _points(op: Op, use: Use) -> Node:
    x = use.full(0) if isinstance(op, ScatterPoints) else use.inputs[0]
    if not any(use.batched[1:]):
        return move_axes(apply(op, move_axes(x, [0], [x.ndim - 1]), *use.inputs[1:]), [use.node.ndim], [0])
    indices = [use.full(i) for i in range(1, len(use.inputs))]
    if isinstance(op, ScatterPoints):
        op = replace(op, chunks=(use.batch.chunks, *op.chunks))
    elif not use.batched[0]:
        return apply(op, x, *indices)
    return apply(op, x, broadcast(along_axis(use.batch.numbers(), 0, indices[0].ndim), indices[0].shape), *indices)


@batch_op.register(Convolve)
@batch_op.register(ConvInputGrad)
@batch_op.register(ConvWeightGrad)
def _convolution(op: Convolve | ConvInputGrad | ConvWeightGrad, use: Use) -> Node | None:
    """Examples that have weights of their own become groups of channels."""
    gives_weight = isinstance(op, ConvWeightGrad)
    if not gives_weight and not use.batched[1]:
        return _folded(op, use)
    if not use.batch.size:
        return None
    grouped = replace(op, groups=op.groups * use.batch.size)
    result = apply(grouped, _merged(use.full(0), 1), _merged(use.full(1), int(gives_weight)))
    return _split(result, int(not gives_weight), use)


@batch_op.register
def _random_bits(op: RandomBits, use: Use) -> Node:
    """`philox` from elementwise ops, since the op takes one key and each example has its own."""

    def halves(x: Node) -> tuple[Node, Node]:
        return call("bitwise_and", x, LOW), call("right_shift", x, 32)

    def mixed(a: Node, b: Node, c: Node) -> Node:
        return call("bitwise_xor", call("bitwise_xor", a, b), c)

    seed, draw = (along_axis(apply(Take(1), use.inputs[0], literal(i, INT64)), 0, len(use.shape)) for i in range(2))
    c0, c1 = halves(cast(reshape(iota(prod(op.shape)), op.shape), UINT64))
    (c2, c3), (k0, k1) = halves(draw), halves(seed)
    for _ in range(ROUNDS):
        (low0, high0), (low1, high1) = halves(multiply(c0, MULTIPLIERS[0])), halves(multiply(c2, MULTIPLIERS[1]))
        c0, c1, c2, c3 = mixed(high1, c1, k0), low1, mixed(high0, c3, k1), low0
        k0, k1 = (call("bitwise_and", add(k, step), LOW) for k, step in zip((k0, k1), KEY_STEPS, strict=True))
    return call("bitwise_or", c0, call("left_shift", c1, 32))

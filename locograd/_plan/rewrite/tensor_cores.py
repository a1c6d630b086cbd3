"""Lets ops that multiply read half types as they are: for a GPU's tensor cores, or a CPU's bfloat16 instructions.

They are recorded in float32, between casts.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache

from locograd._base.dtypes import FLOAT32, HALVES, DType, bfloat16
from locograd._graph import Node, Op, apply, recording, topological
from locograd._ops.layout import Rechunk
from locograd._ops.linalg.contract import Contract, HalfContract
from locograd._ops.linalg.tensor_cores import OnTensorCores
from locograd._ops.math.elementwise import Elementwise, cast
from locograd._ops.movement.shape import Broadcast, Reshape, Transpose
from locograd._ops.movement.slicing import Slice
from locograd._ops.nn.attention import Attention, AttentionBack
from locograd._ops.nn.convolution import ConvInputGrad, Convolve, ConvWeightGrad
from locograd._ops.nn.pooling import PoolSpread, PoolTake, PoolWinners

_VIEWS = (Reshape, Transpose, Broadcast, Slice, Rechunk)


def use_tensor_cores(outputs: Sequence[Node], tf32: bool) -> list[Node]:
    return _narrow(topological(outputs), outputs, HALVES, _multiplies, OnTensorCores, tf32)


def use_bfloat16_products(outputs: Sequence[Node]) -> list[Node]:
    nodes = topological(outputs)
    if not any(node.dtype == bfloat16 for node in nodes):
        return list(outputs)
    outputs = _pool_in_float32(nodes, outputs)
    return _narrow(
        topological(outputs), outputs, {bfloat16}, lambda op: isinstance(op, Contract), _half_contract, False
    )


def _pool_in_float32(nodes: Sequence[Node], outputs: Sequence[Node]) -> list[Node]:
    """It gives the same values, and has kernels."""
    new: dict[Node, Node] = {}
    widen = cache(lambda x: cast(x, FLOAT32))
    for node in nodes:
        inputs = tuple(new[x] for x in node.inputs)
        new[node] = node if inputs == node.inputs else Node(node.form, inputs, False, node.origin)
        if isinstance(node.op, PoolWinners | PoolTake | PoolSpread) and inputs[0].dtype == bfloat16:
            with recording(track=False, origin=node.origin):
                new[node] = cast(apply(node.op, widen(inputs[0]), *inputs[1:]), node.dtype)
    return [new[node] for node in outputs]


def _half_contract(op: Op, dtype: DType) -> Op:
    assert isinstance(op, Contract)
    return HalfContract(op.left, op.right, op.output, op.gradients, dtype)


def _narrow(
    nodes: Sequence[Node],
    outputs: Sequence[Node],
    types: Collection[DType],
    multiplies: Callable[[Op], bool],
    mark: Callable[[Op, DType], Op],
    tf32: bool,
) -> list[Node]:
    """`mark` gives the op that takes operands of one of the half `types`, and has a result of the given dtype."""
    rounded = _rounded_to(nodes, outputs)
    new: dict[Node, Node] = {}
    narrow: dict[Node, Node] = {}  # for a float32 value, the same in the half type that it was widened from
    for node in nodes:
        inputs = tuple(new[x] for x in node.inputs)
        new[node] = node if inputs == node.inputs else Node(node.form, inputs, False, node.origin)
        first = narrow.get(node.inputs[0]) if inputs else None
        with recording(track=False, origin=node.origin):
            if _is_cast(node) and node.dtype == FLOAT32 and inputs[0].dtype in types:
                narrow[node] = inputs[0]
            elif _is_cast(node) and first and first.spec is node.spec:
                new[node] = first
            elif isinstance(node.op, _VIEWS) and first:
                narrow[node] = apply(node.op, first, *inputs[1:])
            elif node.dtype == FLOAT32 and multiplies(node.op):
                halves = [narrow[x] for x in node.inputs if x in narrow]
                is_half = len(halves) == len(inputs) and len({x.dtype for x in halves}) == 1
                is_rounded = is_half and node in rounded and rounded[node] == halves[0].dtype
                if is_rounded and not node.form.is_partial:
                    narrow[node] = apply(mark(node.op, halves[0].dtype), *halves)
                    new[node] = cast(narrow[node], FLOAT32)
                elif (is_half or tf32) and not isinstance(node.op, Attention | AttentionBack):  # it rounds its weights
                    new[node] = apply(mark(node.op, FLOAT32), *(halves if is_half else inputs))
    return [new[node] for node in outputs]


def _is_cast(node: Node) -> bool:
    return isinstance(node.op, Elementwise) and node.op.function == "cast"


def _multiplies(op: Op) -> bool:
    if isinstance(op, Attention | AttentionBack):
        return not (op.params.biased or op.params.dropout)
    return isinstance(op, Contract | Convolve | ConvInputGrad | ConvWeightGrad)


def _rounded_to(nodes: Sequence[Node], outputs: Sequence[Node]) -> dict[Node, DType]:
    """For each value, the dtype that all its readers cast it to, if there is one."""
    wanted: dict[Node, set[DType | None]] = defaultdict(set, {node: {None} for node in outputs})
    for node in reversed(nodes):
        for x in node.inputs:
            wanted[x] |= wanted[node] if isinstance(node.op, _VIEWS) else {node.dtype if _is_cast(node) else None}
    return {node: dtype for node, dtypes in wanted.items() if len(dtypes) == 1 for dtype in dtypes if dtype is not None}

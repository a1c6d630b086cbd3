"""The part of a loss that comes after its sums over rows, as a small program in JSON that a checkpoint can hold.

Each instruction is a name, its parameters, and the positions of the instructions that are its inputs.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import astuple
from enum import StrEnum
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple, TypeAlias

from locograd._base.dtypes import COMPLEXES, FLOAT64, FLOATS, INEXACT, as_dtype, double_of
from locograd._graph import Node, apply
from locograd._ops.indexing.gather import Take
from locograd._ops.layout import detach
from locograd._ops.linalg.contract import Contract
from locograd._ops.math.elementwise import Elementwise, call, cast, divide, imag, make_complex, real, where
from locograd._ops.movement.shape import Broadcast, Reshape, Transpose
from locograd._ops.movement.slicing import Concatenate, Slice
from locograd._ops.reductions.reduce import LogSumExp, Reduce


class Leaf(StrEnum):
    """How the values of a leaf combine over batches."""

    SUM = "sum"
    RECIPROCAL = "reciprocal of a sum"
    MEAN = "mean"
    DIVISOR = "sum if it varies"  # a number that may be a count or a constant


Instruction: TypeAlias = tuple[str, tuple[Any, ...], tuple[int, ...]]

_LEAVES = frozenset(Leaf)
_RECORDS = (Reshape, Transpose, Broadcast, Reduce, LogSumExp, Concatenate, Slice, Contract, Take)
_BY_NAME: dict[str, Any] = {record.__name__: record for record in _RECORDS}  # checkpoints store these names
_LINEAR = {"add", "subtract", "negative", "positive", "detach", "Reshape", "Transpose", "Broadcast", "Concatenate"}
_NOT_UFUNCS: dict[str, Callable[..., Node]] = {"where": where, "real": real, "imag": imag, "complex": make_complex}
_PRODUCTS = {"multiply", "Contract"}
FORMULA_OPS = (Elementwise, *_RECORDS)  # those that a formula can spell, besides identities


class LossParts(NamedTuple):
    """One batch's loss, as a formula and its leaves. With `needs_guard`, its gradient is NaN if no row counts."""

    formula: str
    leaves: tuple[Node, ...]
    rows: int
    needs_guard: bool = False


def instruction_for(node: Node, inputs: tuple[int, ...]) -> Instruction | None:
    """The instruction for `node`, or None if it changes nothing: a formula works in double precision, in one chunk."""
    op = node.op
    if op.identity:
        return None
    if isinstance(op, Reshape):  # of any kind
        return "Reshape", (op.shape,), inputs
    if isinstance(op, _RECORDS):
        return type(op).__name__, (op.axis,) if isinstance(op, Concatenate) else astuple(op), inputs
    assert isinstance(op, Elementwise)
    if op.function != "cast":
        return op.function, (), inputs
    if op.dtype in COMPLEXES:
        return "cast", ("complex128",), inputs
    if op.dtype not in FLOATS:
        return "cast", (op.dtype.name,), inputs
    return None if node.inputs[0].dtype in FLOATS else ("cast", ("float64",), inputs)


@lru_cache(maxsize=256)
def encode(instructions: tuple[Instruction, ...]) -> str:
    return json.dumps(instructions, separators=(",", ":"))


@lru_cache(maxsize=256)
def _decode(formula: str) -> tuple[Instruction, ...]:
    def frozen(value: Any) -> Any:
        return tuple(map(frozen, value)) if isinstance(value, list) else value

    instructions: tuple[Instruction, ...] = frozen(json.loads(formula))
    return instructions


@lru_cache(maxsize=256)
def leaves_of(formula: str) -> list[tuple[str, str]]:
    """The kind and the dtype of each leaf."""
    return [(name, parameters[0]) for name, parameters, _ in _decode(formula) if name in _LEAVES]


@lru_cache(maxsize=256)
def is_one_ratio(formula: str) -> bool:
    """Whether it is its first leaf over its second, as nearly every loss is."""
    values: list[Any] = []  # the number of a leaf, or the pair of them in a ratio
    count = 0
    for name, parameters, slots in _decode(formula):
        if name == Leaf.SUM and prod(parameters[1]) == 1:
            values.append(count)
            count += 1
        elif name == "divide":
            values.append(tuple(values[slot] for slot in slots))
        elif name == "Reshape" or (name, parameters) == ("cast", ("float64",)):
            values.append(values[slots[0]])
        else:
            return False
    return bool(values[-1] == (0, 1))


def record_formula(formula: str, leaves: Sequence[Node], empty: float = float("nan")) -> Node:
    """Record `formula` on `leaves`. Zero over zero, which is a mean of nothing, gives `empty` and no gradient."""
    nodes: list[Node] = []
    remaining = iter(leaves)
    for name, parameters, slots in _decode(formula):
        inputs = [nodes[slot] for slot in slots]
        if name in _LEAVES:
            node = next(remaining)
            if name == Leaf.MEAN and (dtype := as_dtype(parameters[0])) not in INEXACT:
                node = cast(call("rint", cast(node, FLOAT64)), dtype)
            else:
                node = cast(node, double_of(node.dtype))
        elif name in _BY_NAME:
            node = apply(_BY_NAME[name](*parameters), *inputs)
        elif name == "divide":
            is_empty = call("logical_and", *(call("equal", operand, 0) for operand in inputs))
            node = where(is_empty, empty, divide(inputs[0], where(is_empty, 1, inputs[1])))
        elif name == "cast":
            node = cast(inputs[0], as_dtype(parameters[0]))
        elif name == "detach":
            node = detach(inputs[0])
        else:
            node = _NOT_UFUNCS[name](*inputs) if name in _NOT_UFUNCS else call(name, *inputs)
        nodes.append(node)
    return nodes[-1]


def leaves_needed_first(parts: LossParts) -> list[int]:
    """The leaves that must be added up over all batches before any batch's gradient."""
    needed = _not_linear_in(parts.formula)
    if any(parts.leaves[number].tracked for number in needed):  # its gradient depends on all the others
        return [number for number, (kind, _) in enumerate(leaves_of(parts.formula)) if kind != Leaf.MEAN]
    return needed


@lru_cache(maxsize=256)
def _not_linear_in(formula: str) -> list[int]:
    instructions = _decode(formula)
    numbers = {slot: n for n, slot in enumerate(slot for slot, item in enumerate(instructions) if item[0] in _LEAVES)}
    behind: list[set[int]] = []
    needed: set[int] = set()
    for slot, (name, parameters, slots) in enumerate(instructions):
        own = {numbers[slot]} if name in _LEAVES and name != Leaf.MEAN else set()
        behind.append(own.union(*(behind[source] for source in slots)))
        if name in (Leaf.RECIPROCAL, Leaf.DIVISOR):
            needed |= own
        elif name in ("divide", "Slice", "Take"):
            needed.update(*(behind[source] for source in slots[1:]))
        elif name == "where":
            needed |= behind[slots[0]]
        elif name not in _LINEAR | _PRODUCTS and parameters[:1] not in (("add",), ("float64",)):
            needed.update(*(behind[source] for source in slots))
    for name, _, slots in instructions:
        if name in _PRODUCTS and all(behind[source] - needed for source in slots):
            needed.update(*(behind[source] for source in slots))
    return sorted(needed)

"""Elementwise functions: one table gives their dtypes, values, kernel source and derivatives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeAlias

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import BOOL, FLOAT32, FLOAT64, INT64, DType, as_dtype, bfloat16
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._graph import Axis, Fusion, Node, Op, Signature, Spec, apply
from locograd._ops.sources import literal

Operand: TypeAlias = Node | bool | int | float  # Python numbers are weakly typed, as in NumPy 2

KERNEL_FLOATS = frozenset({FLOAT32, FLOAT64})
KERNEL_NUMBERS = KERNEL_FLOATS | {np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)}


@dataclass(frozen=True)
class Function:
    """One row of the table.

    `source` is its expression in generated kernels, over operands ``{0}``, ``{1}`` and the result's type
    ``{T}``; a number takes the type of what it meets. It gives just what `forward` gives, whereas an
    `approximation` may differ in the last few bits. Without either, the function stays outside kernels.
    `backward` takes the gradient, the result and the operands. A function that NumPy lacks has a `forward`,
    and is `typed_as` a ufunc. `singular` takes what `backward` takes, and gives the places where
    differentiating that rule could give a wrong zero, or None if there can be none.
    """

    source: str | None = None
    backward: Callable[..., Sequence[Node | None]] | None = None
    forward: Callable[..., Array] | None = None
    typed_as: str | None = None
    approximation: str | None = None
    singular: Callable[..., Node | None] | None = None
    poles: tuple[int, ...] = ()  # the trait of `Op`

    @property
    def expression(self) -> str | None:
        return self.source or self.approximation


FUNCTIONS: dict[str, Function] = {}  # filled by `function_table`, whose rules are written with this module


def broadcast_axes(name: str, shapes: Sequence[Shape]) -> tuple[Shape, tuple[tuple[Axis, ...], ...]]:
    """The shape that `shapes` broadcast to, and their axes labelled by its axes' numbers."""
    ndim = max(map(len, shapes))
    result = [1] * ndim
    for shape in shapes:
        for axis, length in enumerate(shape, ndim - len(shape)):
            if length != 1 and result[axis] not in (1, length):
                listed = " and ".join(map(str, shapes))
                raise ShapeError(f"{name}: shapes {listed} do not broadcast: {result[axis]} != {length}")
            if length != 1:
                result[axis] = length
    labels = tuple(
        tuple(axis if length == result[axis] else None for axis, length in enumerate(shape, ndim - len(shape)))
        for shape in shapes
    )
    return tuple(result), labels


@dataclass(frozen=True)
class Elementwise(Op):
    """A function of the table on operands that already have its dtypes, giving `dtype`."""

    function: str
    dtype: DType
    elementwise = True
    kernel_dtypes = KERNEL_NUMBERS | {BOOL}

    @cached_property
    def fusion(self) -> Fusion:
        row = FUNCTIONS[self.function]
        cost = 1 if row.source else 8 if self.dtype.itemsize == 4 else 32
        return Fusion("map", self.function, cost=cost) if row.expression else Fusion()

    @cached_property
    def poles(self) -> tuple[int, ...]:
        return FUNCTIONS[self.function].poles

    def kernel_takes(self, operands: Sequence[DType]) -> bool:
        # Signed and unsigned 64-bit integers are compared as they are, with no type that holds both.
        return {self.dtype, *operands} <= self.kernel_dtypes and (self.function == "where" or len(set(operands)) == 1)

    @property
    def name(self) -> str:
        return self.function

    def signature(self, *operands: Spec) -> Signature:
        shape, labels = broadcast_axes(self.function, [operand.shape for operand in operands])
        return Signature(labels, tuple(range(len(shape))), shape, self.dtype)

    def forward(self, xp: Namespace, *operands: Array) -> Array:
        own = FUNCTIONS[self.function].forward
        result = own(xp, *operands) if own else getattr(xp, self.function)(*operands)
        return result.astype(self.dtype, copy=False)

    def backward(self, grad: Node, out: Node, *operands: Node) -> Sequence[Node | None]:
        rule = FUNCTIONS[self.function].backward
        return rule(grad, out, *operands) if rule else [None] * len(operands)


def call(name: str, *operands: Operand) -> Node:
    """Record the table's function `name`, with NumPy's promotion."""
    *wanted, result = _dtypes(name, tuple([_kind(operand) for operand in operands]))
    try:
        nodes = [_as_node(operand, dtype) for operand, dtype in zip(operands, wanted, strict=True)]
    except OverflowError as error:
        if result != BOOL:
            raise ArgumentError(f"{name}: {error}; convert the tensor with astype first") from None
        # NumPy compares integers with Python integers of any size.
        wide = INT64 if wanted[0].itemsize < 8 else FLOAT64
        nodes = [_as_node(operand, wide) for operand in operands]
    return apply(_record(name, result), *nodes)


_record = cache(Elementwise)  # the same object again is found in a cache without being compared


def cast(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else apply(Elementwise("cast", dtype), x)


def where(condition: Node, x: Operand, y: Operand) -> Node:
    dtype = promoted(x, y)
    return apply(Elementwise("where", dtype), cast(condition, BOOL), _as_node(x, dtype), _as_node(y, dtype))


def promoted(x: Operand, y: Operand) -> DType:
    return _dtypes("maximum", (_kind(x), _kind(y)))[-1]


def _as_node(operand: Operand, dtype: DType) -> Node:
    return cast(operand, dtype) if isinstance(operand, Node) else literal(operand, dtype)


def _kind(operand: Operand) -> Any:
    # Python's types go by name, because a dtype compares equal to them.
    if isinstance(operand, Node):
        return operand.form.spec.dtype
    return BOOL if isinstance(operand, bool) else (type(operand).__name__,)


@cache
def _dtypes(name: str, kinds: tuple[Any, ...]) -> tuple[DType, ...]:
    """The dtypes of the operands and then of the result."""
    ufunc = getattr(np, FUNCTIONS[name].typed_as or name)
    half = np.dtype("float16")
    strong = [kind for kind in kinds if isinstance(kind, np.dtype)]
    # bfloat16 promotes as float16 does, except that the two meet in float32.
    stand_in = (np.dtype("float32") if half in strong else half) if bfloat16 in strong else None
    asked = [
        {"int": int, "float": float}[kind[0]] if isinstance(kind, tuple) else stand_in if kind == bfloat16 else kind
        for kind in kinds
    ]
    if not strong:
        asked = [np.dtype(kind) for kind in asked]
    try:
        resolved = ufunc.resolve_dtypes((*asked, None))
    except TypeError:
        listed = " and ".join(kind[0] if isinstance(kind, tuple) else str(kind) for kind in kinds)
        raise UnsupportedTypeError(f"{name} is not defined for {listed}") from None
    return tuple(bfloat16 if stand_in is half and dtype == half else as_dtype(dtype) for dtype in resolved)


def add(x: Operand, y: Operand) -> Node:
    return call("add", x, y)


def subtract(x: Operand, y: Operand) -> Node:
    return call("subtract", x, y)


def multiply(x: Operand, y: Operand) -> Node:
    return call("multiply", x, y)


def divide(x: Operand, y: Operand) -> Node:
    return call("divide", x, y)


def mul_no_nan(grad: Node, derivative: Operand) -> Node:
    """``grad * derivative``, but zero wherever `grad` is, so that masked-out NaNs go no further."""
    return call("mul_no_nan", grad, derivative)


def mul_no_inf(grad: Node, derivative: Operand) -> Node:
    """`mul_no_nan` for a derivative whose zeros are exact, not underflows: they stop an infinite `grad`."""
    return call("mul_no_inf", grad, derivative)


def mul_or_zero(x: Node, y: Operand) -> Node:
    """``x * y``, but zero wherever either is."""
    return call("mul_or_zero", x, y)

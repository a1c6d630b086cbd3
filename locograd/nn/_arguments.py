"""Checks and conversions of arguments, shared by the layers and their functions."""

import operator
from collections.abc import Callable, Collection, Sequence
from numbers import Real
from typing import Any, TypeAlias

from locograd._base.dtypes import COMPLEXES, FLOAT32, FLOATS, DType, accumulator
from locograd._base.errors import ArgumentError, ShapeError, UnsupportedTypeError
from locograd._graph import Node
from locograd._ops.movement.shape import reshape
from locograd._ops.nn.sliding import Pair
from locograd._tensor.tensor import Tensor, node_of

Size: TypeAlias = int | Sequence[int]


def to_working_dtype(input: Any, like: Any = None) -> tuple[Tensor, DType]:
    """`input` in the dtype to compute in, and the dtype of the result: that of `like`, or its own, or float32."""
    x = node_of(input)
    dtype = x.dtype if like is None else node_of(like).dtype
    if dtype in COMPLEXES:
        raise UnsupportedTypeError(f"this function is not defined for {dtype}; apply it to the real and imag parts")
    dtype = dtype if dtype in FLOATS else FLOAT32
    return Tensor(x).astype(accumulator(dtype)), dtype


def as_number(value: Any, dtype: DType) -> Any:
    """A Python float; or, for a tensor, one of `dtype`, so that it stays lazy and gets its gradient."""
    return float(value) if isinstance(value, (float, int, Real)) else Tensor(node_of(value, dtype)).reshape(())


def as_sizes(name: str, size: Size, count: int, least: int = 1) -> tuple[int, ...]:
    """`count` integers, from as many or from one."""
    complaint = f"{name} must be an integer of at least {least}{f', or {count} of them' * (count > 1)}, not {size!r}"
    given = size if isinstance(size, Sequence) else (size,)
    if not all(hasattr(item, "__index__") for item in given):
        raise UnsupportedTypeError(complaint)
    if len(given) not in (1, count) or min(given) < least:
        raise ArgumentError(complaint)
    return tuple(map(operator.index, given)) * (count // len(given))


def as_pair(name: str, size: Size, least: int = 1) -> Pair:
    first, second = as_sizes(name, size, 2, least)
    return first, second


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise ArgumentError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}")


def check_probability(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ArgumentError(f"{name} is a probability, which {value} is not")


def as_batch(name: str, x: Node, axes: int) -> Node:
    """`x`, of `axes` spatial axes, with a batch axis, which is added if it has none."""
    if x.ndim - axes not in (1, 2):
        spatial = ("length", "height, width", "depth, height, width")[axes - 1]
        raise ShapeError(f"{name}: input {x.shape} is not (batch, channels, {spatial}), with or without the batch")
    return reshape(x, (1,) * (axes + 2 - x.ndim) + x.shape)


def apply_as_2d(name: str, input: Any, of_images: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a 2-d function to ``(batch, channels, length)``, as if to images that are one pixel high."""
    x = node_of(input)
    as_batch(name, x, 1)
    try:
        result = node_of(of_images(Tensor(reshape(x, (*x.shape[:-1], 1, x.shape[-1])))))
    except ShapeError as error:
        raise ShapeError(f"{name}: input {x.shape}, as images one pixel high: {error}") from None
    return Tensor(reshape(result, (*result.shape[:-2], result.shape[-1])))

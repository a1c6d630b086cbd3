"""What the layers' functions do with their arguments."""

import operator
from collections.abc import Collection, Sequence
from typing import Any, TypeAlias

from locograd._dtypes import FLOAT32, FLOATS, DType, accumulator
from locograd._errors import ArgumentError, UnsupportedTypeError
from locograd._ops.sliding import Pair
from locograd._tensor import Tensor, node_of

Size: TypeAlias = int | Sequence[int]


def widened(input: Any, like: Any = None) -> tuple[Tensor, DType]:
    """`input` in the dtype to work in, and the dtype of the result: that of `like`, or its own, or float32."""
    x = node_of(input)
    dtype = x.dtype if like is None else node_of(like).dtype
    dtype = dtype if dtype in FLOATS else FLOAT32
    return Tensor(x).astype(accumulator(dtype)), dtype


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


def one_of(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise ArgumentError(f"{name} is one of {', '.join(map(repr, choices))}, not {value!r}")

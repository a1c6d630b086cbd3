"""What a task that communicates asks of the transport: rounds of sends and receives, and the bytes of a message."""

from collections.abc import Generator, Iterable, Sequence
from itertools import accumulate
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType

_ALIGNMENT = 64


class Send(NamedTuple):
    """One message for each of `peers`. Nobody may write to its arrays afterwards."""

    peers: tuple[int, ...]
    label: int  # tells it from the task's other messages to the same peer
    arrays: Sequence[Array]


class Receive(NamedTuple):
    """A message to wait for. Its arrays may be read-only, and are valid until the step ends."""

    peer: int
    label: int
    specs: Sequence[tuple[Shape, DType]]


class Round(NamedTuple):
    sends: Sequence[Send]
    receives: Sequence[Receive]


# One locale's part of a task: it is sent the arrays of each round's receives, and returns the pieces that it gives.
Rounds: TypeAlias = Generator[Round, list[list[Array]], dict[int, Array]]


class MessageId(NamedTuple):
    step: int
    sender: int
    tag: int  # the task's number in the plan
    label: int


def offsets_of(sizes: Iterable[int]) -> list[int]:
    """Where arrays of these sizes in bytes begin in a message, and then its length."""
    return list(accumulate((-(-size // _ALIGNMENT) * _ALIGNMENT for size in sizes), initial=0))


def arrays_in(message: Array, specs: Sequence[tuple[Shape, DType]]) -> list[Array]:
    *starts, length = offsets_of(prod(shape) * dtype.itemsize for shape, dtype in specs)
    if length != len(message):
        raise ValueError(f"a message of {len(message)} bytes came where the plan has one of {length}")
    return [np.ndarray(shape, dtype, message, start) for (shape, dtype), start in zip(specs, starts, strict=True)]


def write_into(message: Array, arrays: Sequence[Array]) -> None:
    for target, array in zip(arrays_in(message, [(x.shape, x.dtype) for x in arrays]), arrays, strict=True):
        target[...] = array

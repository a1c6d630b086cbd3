"""What a task that communicates asks of the transport: rounds of sends and receives, and the bytes of a message."""

from collections.abc import Generator, Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeAlias

import numpy as np

from locograd._backends.cuda.nccl import Call
from locograd._backends.namespace import Array
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType

_ALIGNMENT = 64

Specs: TypeAlias = tuple[tuple[Shape, DType], ...]  # of the arrays in a message


class Send(NamedTuple):
    """One message for each of `peers`. Nobody may write to its arrays afterwards."""

    peers: tuple[int, ...]
    label: int  # tells it from the task's other messages to the same peer
    arrays: Sequence[Array]


class Receive(NamedTuple):
    """A message to wait for. Its arrays are valid until the step ends, and may be written to unless read-only."""

    peer: int
    label: int
    specs: Specs


class Round(NamedTuple):
    sends: Sequence[Send]
    receives: Sequence[Receive]
    is_last: bool = True  # or else peers wait for what follows it
    calls: Sequence[Call] = ()  # of NCCL's own collectives, if that carries it


# One locale's part of a task: it is sent the arrays of each round's receives, and returns the pieces that it gives.
Rounds: TypeAlias = Generator[Round, list[list[Array]], dict[int, Array]]


class MessageId(NamedTuple):
    step: int
    sender: int
    tag: int  # the task's number in the plan
    label: int


def aligned(nbytes: int) -> int:
    """The bytes that an array takes in a message."""
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def length_of(arrays: Sequence[Array]) -> int:
    """Of the message that holds them."""
    return sum([aligned(array.nbytes) for array in arrays])


@lru_cache(maxsize=1024)
def _layout_of(specs: Specs) -> tuple[list[tuple[Shape, DType, int]], int]:
    """Each array with its start, and the message's length."""
    layout, length = [], 0
    for shape, dtype in specs:
        layout.append((shape, dtype, length))
        length += aligned(prod(shape) * dtype.itemsize)
    return layout, length


def arrays_in(message: Array, specs: Specs) -> list[Array]:
    layout, length = _layout_of(specs)
    if length != len(message):
        raise ValueError(f"a message of {len(message)} bytes came where the plan has one of {length}")
    return [np.ndarray(shape, dtype, message, start) for shape, dtype, start in layout]


def write_into(message: Array, arrays: Sequence[Array]) -> None:
    for target, array in zip(arrays_in(message, tuple([(x.shape, x.dtype) for x in arrays])), arrays, strict=True):
        target[...] = array

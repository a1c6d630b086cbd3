"""Checksums of what a computation takes from outside its graph, by which a replay knows that it took the same.

Each is a pair of numbers: a key for what was asked, and a checksum of the answer. A read is always of the same chunks,
whatever the plan, so all reads share one key, and a replay may make none that is new.
"""

import struct
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

import google_crc32c
import numpy as np

from locograd._backends.namespace import Array

_Result = TypeVar("_Result")
_PAIR = struct.Struct("<qq")
_READ = 0
_noted: ContextVar[set[tuple[int, int]] | None] = ContextVar("checksums", default=None)


def checksum_of(values: Array | str | bytes) -> int:
    if isinstance(values, str):
        values = values.encode(errors="replace")
    return int(google_crc32c.value(values if isinstance(values, bytes) else np.ravel(values).view(np.uint8)))


def label_of(reader: Any) -> str:
    """A name for a reader's source that is the same in every process. One that refuses any change needs none."""
    return getattr(reader, "label", "")


def note_read(reader: Any, where: Hashable, values: Array) -> Array:
    """Returns `values`. `where` is made of integers, whose hash is the same in every process."""
    if (noted := _noted.get()) is not None:
        noted.add((_READ, hash((checksum_of(label_of(reader)), where, checksum_of(values)))))
    return values


def note_call(name: str, version: int, where: Hashable, arrays: Sequence[Array] | None) -> None:
    """For a user's function. `arrays` are its inputs, which may round otherwise in a replay, and then its result."""
    if (noted := _noted.get()) is not None:
        noted.add((_READ, hash((function := checksum_of(name), version))))
        if arrays:
            asked = hash((function, where, *((each.strides, checksum_of(each)) for each in arrays[:-1])))
            noted.add((asked | 1, checksum_of(arrays[-1])))


def with_checksums(function: Callable[[], _Result], are_wanted: bool) -> tuple[_Result, bytes]:
    """Calls `function`, and also gives the checksums that it noted. Those of several calls may be joined."""
    context, noted = copy_context(), set[tuple[int, int]]()
    context.run(_noted.set, noted if are_wanted else None)
    return context.run(function), b"".join(_PAIR.pack(*pair) for pair in noted)


def agree(logged: bytes, replayed: bytes) -> bool | None:
    """None if there is no telling: a user's function was called with inputs that it had not seen."""
    known = set(_PAIR.iter_unpack(logged))
    if not (new := {key for key, _ in set(_PAIR.iter_unpack(replayed)) - known}):
        return True
    return None if new.isdisjoint({_READ, *(key for key, _ in known)}) else False

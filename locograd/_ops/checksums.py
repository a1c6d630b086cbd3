"""Checksums of what a computation takes from outside its graph, by which a replay knows that it took the same.

Each is a pair of numbers: a key for what was asked, and a checksum of the answer. The sources and the versions of
functions share one key, so a replay may have none that is new. The keys of reads are even, and those of calls odd.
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
_SOURCE = 0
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
        noted.add((_SOURCE, source := checksum_of(label_of(reader))))
        noted.add((hash((source, where)) & ~1, checksum_of(values)))
    return values


def note_call(name: str, version: int, parameters: bytes, where: Hashable, arrays: Sequence[Array] | None) -> None:
    """For a user's function. `arrays` are its inputs, which may round otherwise in a replay, and then its result."""
    if (noted := _noted.get()) is not None:
        noted.add((_SOURCE, hash((function := checksum_of(name), version))))
        if arrays:
            inputs = ((each.strides, checksum_of(each)) for each in arrays[:-1])
            asked = hash((function, checksum_of(parameters), where, *inputs))
            noted.add((asked | 1, checksum_of(arrays[-1])))


def with_checksums(function: Callable[[], _Result], are_wanted: bool) -> tuple[_Result, bytes]:
    """Calls `function`, and also gives the checksums that it noted. Those of several calls may be joined."""
    context, noted = copy_context(), set[tuple[int, int]]()
    context.run(_noted.set, noted if are_wanted else None)
    return context.run(function), b"".join(_PAIR.pack(*pair) for pair in noted)


def agree(logged: bytes, replayed: bytes) -> bool | None:
    """None if there is no telling: a user's function was called with inputs that it had not seen.

    Another plan may read more chunks of a source, as a shuffle does. The results cannot depend on those.
    """
    known = set(_PAIR.iter_unpack(logged))
    new = {key for key, _ in set(_PAIR.iter_unpack(replayed)) - known}
    if not new.isdisjoint({_SOURCE, *(key for key, _ in known)}):
        return False
    return None if any(key & 1 for key in new) else True

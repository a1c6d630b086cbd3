"""What a client sends to the workers for a resident step, and how a plan's arguments are serialized."""

import io
import pickle
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

ResidentId: TypeAlias = tuple[int, int]  # names an array on a worker, uniquely on the cluster: (serial, piece)

EVERY_PIECE = -1  # in a name that is released, it stands for all those with the same serial
SECONDS = -1  # a key of a step's reply, beside the fetched pieces: how long the worker took
CHECKSUMS = -2  # another, if the step has noted any
CHECKSUM_TOPIC = "locograd-checksums"  # of the Dask events by which tasks send theirs

_DTYPES = [np.dtype(name) for name in ("float32", "float64", "int64", "uint64", "bool")]  # pickling one takes long
_NUMBERS = {dtype: number for number, dtype in enumerate(_DTYPES)}


class StepRequest(NamedTuple):
    """Tells one worker to run its tasks of a plan."""

    number: int  # messages may overtake each other
    plan: int
    new_plan: bytes | None  # this worker's part of the plan, the first time
    stale_plan: int | None  # one to forget
    serial: int  # names the results that stay resident
    fetched: int  # how many of the results go to the client
    arguments: bytes
    given: dict[int, ResidentId]  # the resident array for each input piece


def pack_arguments(payloads: Sequence[Any] | Mapping[int, Any], slots: Iterable[int]) -> bytes:
    """Arrays go as their bytes: pickling a step's many small ones would cost more than recording it."""
    arrays, objects = {}, {}
    for slot in slots:
        if isinstance(value := payloads[slot], np.ndarray):
            arrays[slot] = (value.shape, _NUMBERS.get(value.dtype, value.dtype), value.tobytes())
        else:
            objects[slot] = value
    return pickle.dumps((arrays, objects))


def unpack_arguments(packed: bytes) -> dict[int, Any]:
    """Several packs may be joined end to end."""
    stream, arguments = io.BytesIO(packed), dict[int, Any]()
    while stream.tell() < len(packed):
        arrays, objects = pickle.load(stream)
        for slot, (shape, dtype, raw) in arrays.items():
            arguments[slot] = np.ndarray(shape, _DTYPES[dtype] if type(dtype) is int else dtype, raw)
        arguments |= objects
    return arguments

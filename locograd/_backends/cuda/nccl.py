"""A non-blocking NCCL communicator. CuPy's is a blocking one, which may not be aborted while a thread waits in it."""

import threading
import time
from collections.abc import Callable, Sequence
from ctypes import Structure, byref, c_byte, c_char_p, c_int, c_size_t, c_uint, c_void_p, sizeof
from typing import Any, Literal, NamedTuple

from locograd._backends.cuda.libraries import shared_library
from locograd._backends.namespace import Array
from locograd._base.dtypes import FLOAT32, FLOAT64, INT64, as_dtype

# From nccl.h
SUMMED_TYPES = {as_dtype("uint8"): 1, as_dtype("int32"): 2, INT64: 4, FLOAT32: 7, FLOAT64: 8}
_BYTES, _SUM, _IN_PROGRESS = 1, 0, 7
_MAGIC, _CONFIG_VERSION, _UNSET = 0xCAFEBEEF, 21700, -(1 << 31)
_POLL_SECONDS = 2e-5


class _UniqueId(Structure):
    _fields_ = (("internal", c_byte * 128),)


class _Config(Structure):
    """As in NCCL 2.17. Later versions go by its size and version, and fill in their own fields."""

    _fields_ = (
        *(("size", c_size_t), ("magic", c_uint), ("version", c_uint), ("blocking", c_int)),
        *(("cgaClusterSize", c_int), ("minCTAs", c_int), ("maxCTAs", c_int), ("netName", c_char_p)),
    )


class NcclError(RuntimeError):
    """NCCL has failed, or was aborted."""


class Call(NamedTuple):
    """One of NCCL's functions, on contiguous arrays. `peer` is also the root of a broadcast."""

    name: Literal["Send", "Recv", "AllReduce", "ReduceScatter", "AllGather", "Broadcast"]
    source: Array = None
    target: Array = None
    peer: int = 0

    def arguments(self) -> list[Any]:
        """Those before the communicator."""
        arrays = [array for array in (self.source, self.target) if array is not None]
        pointers, smallest = [c_void_p(array.data.ptr) for array in arrays], min(arrays, key=lambda array: array.size)
        if self.name in ("AllReduce", "ReduceScatter"):
            return [*pointers, c_size_t(smallest.size), SUMMED_TYPES[smallest.dtype], _SUM]
        return [*pointers, c_size_t(smallest.nbytes), _BYTES, *[self.peer] * (self.name != "AllGather")]


class Communicator:
    """One thread makes the calls, and any may abort. No call waits for a peer, so a lock can keep the two apart."""

    def __init__(self) -> None:
        self._library, self._handle = shared_library("nccl"), c_void_p()
        self._library.ncclGetErrorString.restype = c_char_p
        self._lock, self._is_aborted = threading.Lock(), False

    def new_id(self) -> bytes:
        """Starts to listen for the ranks that will join by it."""
        made = _UniqueId()
        self._call(lambda: self._library.ncclGetUniqueId(byref(made)))
        return bytes(made)

    def join(self, group_id: bytes, rank: int, ranks: int) -> None:
        config = _Config(sizeof(_Config), _MAGIC, _CONFIG_VERSION, 0, _UNSET, _UNSET, _UNSET, None)
        arguments = (byref(self._handle), ranks, _UniqueId.from_buffer_copy(group_id), rank, byref(config))
        self._call(lambda: self._library.ncclCommInitRankConfig(*arguments))
        self._settle()

    def enqueue(self, calls: Sequence[Call], stream: int) -> None:
        """As one group, whose calls do not wait for each other. On return they are all on the stream."""
        library = self._library

        def as_group() -> int:
            statuses = [library.ncclGroupStart()]
            try:
                for call in calls:
                    function = getattr(library, f"nccl{call.name}")
                    statuses.append(function(*call.arguments(), self._handle, c_void_p(stream)))
            finally:
                statuses.append(library.ncclGroupEnd())
            return next((int(status) for status in statuses if status not in (0, _IN_PROGRESS)), 0)

        self._call(as_group)
        self._settle()

    def is_busy(self) -> bool:
        """Whether the last call is still being prepared. Raises if anything has failed, on the stream too."""
        state = c_int()
        self._call(lambda: self._library.ncclCommGetAsyncError(self._handle, byref(state)) or state.value)
        return state.value == _IN_PROGRESS

    def abort(self) -> None:
        """Frees a stream that waits for a dead peer, and all that NCCL holds."""
        with self._lock:
            was_aborted, self._is_aborted = self._is_aborted, True
            if self._handle.value and not was_aborted:
                self._library.ncclCommAbort(self._handle)

    def _settle(self) -> None:
        while self.is_busy():
            time.sleep(_POLL_SECONDS)

    def _call(self, function: Callable[[], int]) -> None:
        with self._lock:
            if self._is_aborted:
                raise NcclError("it was aborted")
            if (status := function()) not in (0, _IN_PROGRESS):
                raise NcclError(self._library.ncclGetErrorString(status).decode())

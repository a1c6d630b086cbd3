"""NCCL between processes, through files. Nothing arrives until a stream waits for it, and calls must match in order."""

import ctypes
import os
import pickle
import threading
import time
import uuid
from collections import Counter
from functools import reduce, wraps
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.gpu.stand_in.device import COUNTS, STREAMS, view_of
from tests.gpu.stand_in.simulator import FOLDER

FAULTS = set()  # the names of the functions that fail
_SYSTEM_ERROR, _IN_PROGRESS = 2, 7
_DTYPES = {1: "uint8", 2: "int32", 4: "int64", 7: "float32", 8: "float64"}
_COMMUNICATORS, _GROUP = {}, []
_IN_A_CALL = threading.Lock()


def _exclusive(function):
    """NCCL's guide forbids an abort while another thread is in a call."""

    @wraps(function)
    def call(*arguments):
        assert _IN_A_CALL.acquire(blocking=False), "two threads are in NCCL"
        try:
            return _SYSTEM_ERROR if function.__name__ in FAULTS else function(*arguments) or 0
        finally:
            _IN_A_CALL.release()

    return call


def ncclGetErrorString(status):
    return b"unhandled system error"


@_exclusive
def ncclGetUniqueId(made):
    assert os.environ["NCCL_SOCKET_IFNAME"] == "=lo", "it would listen on an outer interface"
    ctypes.memmove(made, uuid.uuid4().hex.encode(), 32)


@_exclusive
def ncclCommInitRankConfig(handle, ranks, group, rank, config):
    config = config._obj
    assert 0 <= rank < ranks and (config.size, config.magic) == (ctypes.sizeof(config), 0xCAFEBEEF)
    assert not config.blocking, "a blocking communicator cannot be aborted"
    handle._obj.value = len(_COMMUNICATORS) + 1
    name = bytes(group)[:32].decode()
    own = SimpleNamespace(name=name, rank=rank, ranks=ranks, sent=Counter(), is_aborted=False, is_busy=True)
    _COMMUNICATORS[handle._obj.value] = own
    return _IN_PROGRESS


@_exclusive
def ncclCommGetAsyncError(handle, state):
    own = _COMMUNICATORS[handle.value]
    assert not own.is_aborted, "an aborted communicator has been freed"
    state._obj.value, own.is_busy = _IN_PROGRESS * own.is_busy, False


@_exclusive
def ncclCommAbort(handle):
    assert not _COMMUNICATORS[handle.value].is_aborted
    _COMMUNICATORS[handle.value].is_aborted = True
    COUNTS["nccl aborts"] += 1


@_exclusive
def ncclGroupStart():
    assert not _GROUP


@_exclusive
def ncclGroupEnd():
    calls, _GROUP[:] = list(_GROUP), []
    for work, stream in calls:
        assert not STREAMS[stream].is_blocking, "it would hold up the stream that computes"
        STREAMS[stream].queued.append(work)
        work.own.is_busy = True
    return _IN_PROGRESS * bool(calls)


class _Work:
    """Sends `parts` to ranks now. When it is waited for, it reads from `sources` and calls `store` with what came."""

    def __init__(self, name, handle, stream, parts, sources, store):
        self.own = own = _COMMUNICATORS[handle.value]
        assert not own.is_aborted and not own.is_busy, "the communicator is not ready for a call"
        self.name, self.store, self.is_done = name, store, False
        self.paths = [self._next_file(peer, own.rank, "in") for peer in sources]
        for peer, part in parts.items():
            path = self._next_file(own.rank, peer, "out")
            path.with_suffix(".new").write_bytes(pickle.dumps((name, part)))
            path.with_suffix(".new").rename(path)
            COUNTS["nccl bytes"] += part.nbytes * (peer != own.rank)
        COUNTS[f"nccl {name}"] += 1
        _GROUP.append((self, stream.value))

    def _next_file(self, sender, receiver, way):
        """Collectives are matched among themselves, and so are sends."""
        self.own.sent[key := (sender, receiver, way, self.name == "Send")] += 1
        return Path(os.environ[FOLDER]) / f"{self.own.name}-{sender}-{receiver}-{key[3]}-{self.own.sent[key]}"

    def finish(self):
        while not self.is_done and not self.own.is_aborted and not all(path.exists() for path in self.paths):
            time.sleep(0.001)
        if not self.is_done and not self.own.is_aborted:
            messages = [pickle.loads(path.read_bytes()) for path in self.paths]
            assert all(name == self.name for name, _ in messages), "the ranks have made their calls in other orders"
            self.store([part for _, part in messages])
            for path in self.paths:
                path.unlink()
        self.is_done = True


def _array(pointer, count, kind, parts=1):
    return view_of(pointer, (parts, count.value), (count.value, 1), _DTYPES[kind])


def _into(target, function=lambda parts: parts[0]):
    def store(parts):
        assert function(parts).size == target.size
        target[...] = function(parts)

    return store


@_exclusive
def ncclSend(source, count, kind, peer, handle, stream):
    _Work("Send", handle, stream, {peer: _array(source, count, kind)}, [], lambda parts: None)


@_exclusive
def ncclRecv(target, count, kind, peer, handle, stream):
    _Work("Send", handle, stream, {}, [peer], _into(_array(target, count, kind)))


def _sum(name, parts, target, handle, stream):
    ranks = range(_COMMUNICATORS[handle.value].ranks)
    store = _into(target, lambda terms: reduce(np.add, terms))
    _Work(name, handle, stream, {rank: parts[rank % len(parts)] for rank in ranks}, ranks, store)


@_exclusive
def ncclAllReduce(source, target, count, kind, operation, handle, stream):
    assert operation == 0
    _sum("AllReduce", _array(source, count, kind), _array(target, count, kind), handle, stream)


@_exclusive
def ncclReduceScatter(source, target, count, kind, operation, handle, stream):
    assert operation == 0
    parts = _array(source, count, kind, _COMMUNICATORS[handle.value].ranks)
    _sum("ReduceScatter", parts, _array(target, count, kind), handle, stream)


@_exclusive
def ncclAllGather(source, target, count, kind, handle, stream):
    ranks = range(_COMMUNICATORS[handle.value].ranks)
    store = _into(_array(target, count, kind, len(ranks)), np.concatenate)
    _Work("AllGather", handle, stream, dict.fromkeys(ranks, _array(source, count, kind)), ranks, store)


@_exclusive
def ncclBroadcast(source, target, count, kind, root, handle, stream):
    own = _COMMUNICATORS[handle.value]
    parts = dict.fromkeys(range(own.ranks), _array(source, count, kind)) if own.rank == root else {}
    _Work("Broadcast", handle, stream, parts, [root], _into(_array(target, count, kind)))

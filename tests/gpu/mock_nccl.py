"""NCCL between processes, through files. A group blocks until all its calls are matched, as it blocks a real stream."""

import ctypes
import os
import time
import uuid
import warnings
from collections import Counter
from importlib import import_module
from pathlib import Path

from tests.gpu.arrays import COUNTS, check_call
from tests.gpu.simulator import FOLDER

with warnings.catch_warnings(action="ignore"):
    REAL = import_module("cupy.cuda.nccl")
NCCL_UINT8 = REAL.NCCL_UINT8
GROUPS = []  # of the one that is open: how to finish its receives, and its sends


class NcclError(RuntimeError):
    pass


def get_unique_id():
    check_call(REAL.get_unique_id)
    return uuid.uuid4().hex.encode()


def groupStart():
    check_call(REAL.groupStart)
    GROUPS.append(([], []))


def groupEnd():
    """The calls of a group do not block each other."""
    check_call(REAL.groupEnd)
    receives, sends = GROUPS.pop()
    for finish in receives + sends:
        finish()


class NcclCommunicator:
    def __init__(self, ndev, commId, rank):
        assert 0 <= rank < ndev and isinstance(commId, bytes)
        self.name, self.rank, self.sent, self.aborted = commId.decode(), rank, Counter(), False

    def _next_file(self, sender, receiver):
        self.sent[sender, receiver] += 1
        return Path(os.environ[FOLDER]) / f"{self.name}-{sender}-{receiver}-{self.sent[sender, receiver]}"

    def _wait(self, condition):
        while not condition():
            if self.aborted:
                COUNTS["nccl calls cut short"] += 1
                raise NcclError("aborted")
            time.sleep(0.001)

    def send(self, pointer, count, datatype, peer, stream):
        check_call(REAL.NcclCommunicator.send, self, pointer, count, datatype, peer, stream)
        path = self._next_file(self.rank, peer)
        path.with_suffix(".new").write_bytes(ctypes.string_at(pointer, count))
        path.with_suffix(".new").rename(path)
        COUNTS["nccl bytes"] += count
        GROUPS[-1][1].append(lambda: self._wait(lambda: not path.exists()))

    def recv(self, pointer, count, datatype, peer, stream):
        check_call(REAL.NcclCommunicator.recv, self, pointer, count, datatype, peer, stream)
        path = self._next_file(peer, self.rank)
        GROUPS[-1][0].append(lambda: self._read(path, pointer, count))

    def _read(self, path, pointer, count):
        self._wait(path.exists)
        data = path.read_bytes()
        assert len(data) == count
        ctypes.memmove(pointer, data, count)
        path.unlink()

    def abort(self):
        check_call(REAL.NcclCommunicator.abort, self)
        COUNTS["nccl aborts"] += 1
        self.aborted = True

"""Remembers how to compute a persisted tensor again, if that pins nothing on the workers and little on the client."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from locograd._graph import Node, topological
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.files import local_paths

_MOST_NODES = 1000
_MOST_CLIENT_BYTES = 64 << 20


@dataclass(frozen=True)
class Lineage:
    """The graph behind a persisted tensor, and the files that it read."""

    node: Node
    paths: Sequence[Path]
    first_made: int  # nanoseconds

    def is_reproducible(self) -> bool:
        """Whether it would still give the same value."""
        files = (file for path in self.paths for file in (path, *path.rglob("*")))
        try:
            return all(file.stat().st_ctime_ns <= self.first_made for file in files)
        except OSError:
            return False


def lineage_of(node: Node) -> Lineage | None:
    """Call this before `node` is computed."""
    nodes, paths, nbytes = topological([node]), [], 0
    for source in nodes:
        payload = source.payload
        if source.cached is not None:
            return None
        if isinstance(payload, np.ndarray) or (isinstance(payload, DistributedArray) and payload.arrays is not None):
            nbytes += source.spec.nbytes
        elif payload is not None:
            if not (found := list(local_paths(payload))):  # on the workers, or in a store whose changes do not show
                return None
            paths += found
    return Lineage(node, paths, time.time_ns()) if len(nodes) <= _MOST_NODES and nbytes <= _MOST_CLIENT_BYTES else None

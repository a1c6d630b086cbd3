"""How to make a persisted tensor again, kept if that pins nothing on the workers and little on the client."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from locograd._graph import Node, topological
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._runtime.client.files import local_paths, unchanged_since

_MOST_NODES = 1000
_MOST_CLIENT_BYTES = 64 << 20


@dataclass(frozen=True)
class Lineage:
    node: Node
    paths: Sequence[Path]
    first_made: int  # nanoseconds

    def is_faithful(self) -> bool:
        """Whether it would still give the same value."""
        return all(unchanged_since(path, self.first_made) for path in self.paths)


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

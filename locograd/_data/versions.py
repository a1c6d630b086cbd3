"""Detects a stored array that is rewritten under a loader, so that an epoch never mixes old and new values."""

import pickle
import time
from collections.abc import Hashable, Sequence
from typing import Any

from locograd._data.sources import with_leaves
from locograd._graph import Node, topological
from locograd._io.common.stamps import changed_while_read
from locograd._ops.storage import Rewritable

_LARGEST_SENT = 20_000  # bytes of a reader that goes with every batch: the stamps of some 1,000 chunks
_PAUSE = 50  # times as long as the checks at URLs took, until the next


class PinnedVersions:
    """The present version of every stored array that `nodes` read."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        behind = topological(nodes, lambda node: node.inputs if node.cached is None else ())
        self._opened = {id(node.payload): node.payload for node in behind if isinstance(node.payload, Rewritable)}
        self._pinned = {key: reader.pinned(thorough=True) for key, reader in self._opened.items()}
        self._large = [key for key, reader in self._pinned.items() if len(pickle.dumps(reader.version)) > _LARGEST_SENT]
        self._sent = self._pinned | {key: self._opened[key].pinned() for key in self._large}
        self._local, self._remote = ([r for r in self._pinned.values() if r.is_local == flag] for flag in (True, False))
        self._next_request = 0.0

    @property
    def key(self) -> Hashable:
        """Equal for the same nodes, unless something was written in between."""
        return tuple(reader.version for reader in self._pinned.values())

    def pinned(self, reader: Any) -> Any:
        """A copy of `reader` to send to the locales, which refuses any other version."""
        return with_leaves(reader, lambda leaf: self._sent.get(id(leaf), leaf))

    def check(self, batch: int, *, is_last: bool) -> None:
        """Raise if an array was rewritten. The locales would not notice while they have its chunks cached."""
        for reader in self._local:
            reader.spot_check(batch)
        if self._remote and ((started := time.monotonic()) >= self._next_request or is_last):
            for reader in self._remote:
                reader.spot_check(batch)
            self._next_request = started + _PAUSE * (time.monotonic() - started)
        for key in self._large if is_last else ():  # the locales lack the stamps of their chunks
            if self._opened[key].pinned(thorough=True).version != self._pinned[key].version:
                raise changed_while_read(getattr(self._opened[key], "location", "an input of the loader"))

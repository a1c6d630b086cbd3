"""Tells whether the stores that a logged computation read are still as they were, so that a replay may read them."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from locograd._base.errors import CheckpointError, FormatError
from locograd._ops.storage import Rewritable, Store
from locograd._runtime.client.files import local_paths
from locograd._runtime.common.scratch import Detached

READ_ERRORS = (FormatError, CheckpointError, FileNotFoundError)  # with which readers refuse what has changed


def readers_in(arguments: Iterable[Any]) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, Detached):
            yield from argument.readers
        elif not isinstance(argument, np.ndarray):
            yield argument


def dask_readers_in(arguments: Iterable[Any]) -> Iterator[Any]:
    for reader in readers_in(arguments):
        if hasattr(inner := getattr(reader, "reader", reader), "staged_bytes"):  # it may have been pinned
            yield inner


def shows_changes(reader: Any) -> bool:
    """False for a Dask array, and for an object store of which only the metadata was looked at."""
    return (isinstance(reader, Rewritable) and reader.sees_every_write) or any(local_paths(reader))


class StoreChecker:
    """Looks at each store once. The readers of single files and of checkpoints check for themselves, as they read."""

    def __init__(self) -> None:
        self._written: dict[str, float] = {}
        self._changes: dict[Any, str | None] = {}

    def change_since(self, nanoseconds: int, arguments: Iterable[Any]) -> str | None:
        """Says which of the stores has changed, if any."""
        for reader in readers_in(arguments):
            if isinstance(reader, Rewritable):
                if found := [store for store in reader.unwatched if self._last_write(store) > nanoseconds]:
                    return f"{found[0]} has changed since it was read"
                if change := self._refusal(reader):
                    return change
        return None

    def _refusal(self, reader: Rewritable) -> str | None:
        if id(reader) not in self._changes:
            try:
                reader.check()
                self._changes[id(reader)] = None
            except READ_ERRORS:
                self._changes[id(reader)] = f"{next(local_paths(reader), 'a store')} has changed since it was read"
        return self._changes[id(reader)]

    def _last_write(self, store: Store) -> float:
        if (name := str(store)) not in self._written:
            self._written[name] = store.last_write()
        return self._written[name]

"""Per-process caches whose lifetime an object on the client controls, such as a loader's decoded chunks."""

import itertools
import os
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import dask.config
import psutil

LeaseName: TypeAlias = tuple[str, int]

THIS_CLIENT = uuid.uuid4().hex
_caches: dict[LeaseName, dict[Any, Any]] = {}
_LARGE_TEMPORARY = "/var/tmp"  # on a disk, on systems that keep /tmp in memory
_numbers = itertools.count()
listeners: "weakref.WeakSet[Any]" = weakref.WeakSet()  # sessions, which pass expired leases on to their workers
worker_folder: str | None = None  # set by the worker that runs in this process


def folder() -> str:
    """The folder for temporary files, which is where Dask keeps its own, unless that is in memory by default."""
    chosen: str | None = dask.config.get("temporary-directory", None)
    found = worker_folder or chosen or tempfile.gettempdir()
    is_default = not chosen and tempfile.gettempdir() in (found, os.path.dirname(found))
    if is_default and _is_memory(found) and os.access(_LARGE_TEMPORARY, os.W_OK) and not _is_memory(_LARGE_TEMPORARY):
        return _LARGE_TEMPORARY
    return found


@lru_cache(maxsize=8)
def _is_memory(path: str) -> bool:
    kinds = {mount.mountpoint: mount.fstype for mount in psutil.disk_partitions(all=True)}
    path = os.path.realpath(path)
    while path not in kinds and path != os.path.dirname(path):
        path = os.path.dirname(path)
    return kinds.get(path) in ("tmpfs", "ramfs")


class Lease:
    """While the client holds this, any process may keep a cache under its `name`. Pickled copies own nothing."""

    def __init__(self) -> None:
        self.name: LeaseName = (THIS_CLIENT, next(_numbers))
        weakref.finalize(self, _expire, self.name).atexit = False


class Detached(NamedTuple):
    """A `MemoryReservation` that does not keep its cache. `attach` makes it again, under any lease."""

    attach: Callable[[Lease], Any]
    lease: "weakref.ref[Lease]"
    name: LeaseName
    readers: Sequence[Any]  # of the stores behind the cache
    nbytes: int


class MemoryReservation:
    """The base of payloads whose op keeps a cache on each locale. Plans that use one get that much less memory."""

    @property
    def claimed(self) -> tuple[object, int]:
        """The name of the cache, and its largest size in bytes."""
        raise NotImplementedError

    def detached(self) -> Detached:
        raise NotImplementedError


def reserved_bytes(payloads: Iterable[Any]) -> int:
    return sum(dict(payload.claimed for payload in payloads if isinstance(payload, MemoryReservation)).values())


def _expire(name: LeaseName) -> None:
    drop(name)
    for session in list(listeners):
        session.expired.append(name)


def cache_for(name: LeaseName) -> dict[Any, Any]:
    return _caches.setdefault(name, {})


def drop(name: LeaseName) -> None:
    _caches.pop(name, None)


def drop_all_of(client: str) -> None:
    for name in [name for name in list(_caches) if name[0] == client]:
        drop(name)

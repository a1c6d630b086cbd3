"""Per-process caches whose lifetime an object on the client controls, such as a loader's decoded chunks."""

import itertools
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import dask.config

LeaseName: TypeAlias = tuple[str, int]

THIS_CLIENT = uuid.uuid4().hex
_caches: dict[LeaseName, dict[Any, Any]] = {}
_numbers = itertools.count()
listeners: "weakref.WeakSet[Any]" = weakref.WeakSet()  # sessions, which pass expired leases on to their workers
worker_folder: str | None = None  # set by the worker that runs in this process


def folder() -> str:
    """The folder for temporary files, which is where Dask keeps its own."""
    return worker_folder or dask.config.get("temporary-directory", None) or tempfile.gettempdir()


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

"""Key-level access to any zarr store, through blocking calls."""

import asyncio
import os
import zipfile
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

import zarr
from zarr.abc.store import Store
from zarr.buffer import default_buffer_prototype
from zarr.buffer.cpu import Buffer
from zarr.core.sync import sync
from zarr.storage import FsspecStore, LocalStore, MemoryStore, WrapperStore, ZipStore

from locograd._base.errors import ArgumentError, FormatError, MissingDataError, UnsupportedTypeError
from locograd._io.common.stamps import Stamp, file_stamp, object_stamp

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Location:
    """A path within a zarr store, like `pathlib.Path`. It is pickled so as to mean the same on every worker."""

    store: Store
    path: str

    @staticmethod
    def of(store: Any, path: str | None, storage_options: dict[str, Any] | None) -> "Location":
        parts = [part for part in (path or "").split("/") if part]
        if {".", ".."} & set(parts):
            raise ArgumentError(f"{path!r} is no path within a store: it has '.' or '..'")
        if isinstance(store, zarr.Array | zarr.Group):
            store, parts = store.store, [*filter(None, [store.path]), *parts]
        if isinstance(store, str | os.PathLike):
            name = os.fspath(store).removeprefix("file://")
            if "://" in name:
                store = FsspecStore.from_url(name, storage_options=storage_options)
            elif name.lower().endswith(".zip") and Path(name).expanduser().is_file():
                store = ZipStore(Path(name).expanduser().resolve(), mode="r")
            else:
                store = LocalStore(Path(name).expanduser())
        if type(store) is FsspecStore and "file" in protocols_of(store):  # as Dask opens a folder
            store = LocalStore(store.path, read_only=store.read_only)
        if isinstance(store, LocalStore) and store.root != store.root.resolve():  # workers start elsewhere
            store = type(store)(store.root.resolve(), read_only=store.read_only)
        if not isinstance(store, Store):
            raise UnsupportedTypeError(f"{store!r} is not a path, a URL, or a zarr store, group or array")
        return Location(store, "/".join(parts))

    @property
    def folder(self) -> Path | None:
        return self.store.root / self.path if isinstance(self.store, LocalStore) else None

    @property
    def backend(self) -> Store:
        """The store inside any wrappers."""
        store = self.store
        while isinstance(store, WrapperStore):
            store = store._store
        return store

    @property
    def is_icechunk(self) -> bool:
        return any(base.__name__ == "IcechunkStore" for base in type(self.backend).__mro__)

    @property
    def takes_any_key(self) -> bool:
        """False for Icechunk and for views of other formats, which know only an array's own keys."""
        return self.store.supports_writes and not self.is_icechunk

    def __str__(self) -> str:
        if isinstance(store := self.store, FsspecStore):
            filesystem = getattr(store.fs, "sync_fs", store.fs)
            return str(filesystem.unstrip_protocol(f"{store.path}/{self.path}".rstrip("/")))
        return str(self.folder or f"{store}/{self.path}")

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(store := self.backend, MemoryStore):
            raise UnsupportedTypeError("workers cannot reach a zarr store in the client's memory; use a folder or URL")
        if isinstance(store, ZipStore) and not store.read_only:
            raise UnsupportedTypeError(
                f"workers cannot reach {store.path} while it is open for writing; close it and open it by its path"
            )
        return Location, (self.store, self.path)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.store, self.key(name))

    def key(self, name: str) -> str:
        return f"{self.path}/{name}".strip("/")

    def for_reading(self) -> "Location":
        """A read-only copy. zarr would recreate a writable store's folder, and go on in a replaced zip file."""
        if type(self.store) is LocalStore and not self.store.read_only:
            return Location(self.store.with_read_only(True), self.path)
        # zarr opens a closed or unpickled zip store again in its first mode, and mode "w" empties the file.
        if not isinstance(self.store, ZipStore) or (self.store._is_open and not self.store.read_only):
            return self
        if (stamp := file_stamp(path := self.store.path.resolve())) is None:
            raise MissingDataError(f"there is no zarr store at {path}; on a cluster, every worker must see it too")
        store, top = _open_zip(path, stamp)
        is_below_top = not top or f"{self.path}/".startswith(f"{top}/")
        return Location(store, self.path) if is_below_top else Location(store, top) / self.path

    def read(self, names: Sequence[str]) -> list[bytes | None]:
        if type(self.store) is LocalStore and (folder := self.folder):  # zarr's threads take longer than the reads
            return [_read_file(folder / name) for name in names]
        if self.folder and not self.folder.is_dir():  # zarr would make it
            return [None] * len(names)
        found = self.each(lambda name: self.store.get(self.key(name), default_buffer_prototype()), names)
        return [None if buffer is None else buffer.to_bytes() for buffer in found]

    def write(self, name: str, content: bytes) -> None:
        self.each(lambda key: self.store.set(self.key(key), Buffer.from_bytes(content)), [name])

    def delete(self, names: Iterable[str]) -> None:
        self.each(lambda name: self.store.delete(self.key(name)), names)

    def absent(self, names: Sequence[str]) -> list[str]:
        self.forget_listings()
        exist = self.each(lambda name: self.store.exists(self.key(name)), names)
        return [name for name, exists in zip(names, exist, strict=True) if not exists]

    def names(self) -> list[str]:
        """The names of all keys below it, at any depth."""
        if type(self.store) is LocalStore and (folder := self.folder):
            top = f"{folder}{os.sep}"
            paths = (os.path.join(above, name) for above, _, files in os.walk(top) for name in files)
            return [path.removeprefix(top).replace(os.sep, "/") for path in paths]
        prefix = f"{self.path}/".lstrip("/")
        return [key.removeprefix(prefix) for key in self._collect(self.store.list_prefix(prefix))]

    def is_vacant(self) -> bool:
        if (folder := self.folder) is not None:
            return not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
        return not self.children()

    def children(self) -> list[str]:
        """The names directly below it."""
        return [name for name in self._collect(self.store.list_dir(self.path)) if name]

    def _collect(self, keys: AsyncIterator[str]) -> list[str]:
        async def collected() -> list[str]:
            await self.store._ensure_open()
            return [key async for key in keys]

        self.forget_listings()
        return sync(collected())

    def each(self, request: Callable[[Item], Awaitable[Any]], items: Iterable[Item], at_once: int = 16) -> list[Any]:
        """Makes requests of the store concurrently, on zarr's event loop. None is still under way when it raises."""

        async def gather(batch: list[Item]) -> list[Any]:
            await self.store._ensure_open()
            return await asyncio.gather(*map(request, batch), return_exceptions=True)

        waiting, results = list(items), []
        for start in range(0, len(waiting), at_once):
            for result in sync(gather(waiting[start : start + at_once])):
                if isinstance(result, BaseException):
                    raise result
                results.append(result)
        return results

    def forget_listings(self) -> None:
        """Clears fsspec's cache of listings, which would hide what other processes wrote."""
        if isinstance(store := self.backend, FsspecStore):
            store.fs.invalidate_cache()

    def stamps(self, names: Sequence[str]) -> dict[str, Stamp | None]:
        """The stamp of each key. None if it is absent, or if this kind of store does not report changes."""
        store, found = self.backend, list[Stamp | None]([None] * len(names))
        if isinstance(store, LocalStore):
            found = [file_stamp(f"{store.root}/{self.key(name)}") for name in names]
        elif isinstance(store, MemoryStore):
            found = [None if content is None else Stamp(str(zlib.crc32(content))) for content in self.read(names)]
        elif isinstance(store, FsspecStore):
            self.forget_listings()
            found = self.each(lambda name: _fetch_stamp(store, self.key(name)), names)
        return dict(zip(names, found, strict=True))

    def all_stamps(self) -> dict[str, Stamp | None]:
        """The stamp of every key below it. Empty if the store cannot be listed."""
        if not isinstance(store := self.backend, FsspecStore):
            return self.stamps(self.names()) if isinstance(store, LocalStore | MemoryStore) else {}
        self.forget_listings()
        prefix = f"{store.path}/{self.path}".rstrip("/")
        try:
            listed = sync(store.fs._find(prefix, detail=True))
        except (PermissionError, FileNotFoundError):  # as of a bucket or a web server that only hands out objects
            return {}
        return {key.removeprefix(f"{prefix}/"): object_stamp(details) for key, details in listed.items()}


def protocols_of(store: FsspecStore) -> tuple[str, ...]:
    protocol = getattr(store.fs, "sync_fs", store.fs).protocol
    return (protocol,) if isinstance(protocol, str) else tuple(protocol)


def _read_file(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        return None


async def _fetch_stamp(store: FsspecStore, key: str) -> Stamp | None:
    try:
        return object_stamp(await store.fs._info(f"{store.path}/{key}"))
    except FileNotFoundError:
        return None


@lru_cache(maxsize=8)
def _open_zip(path: Path, stamp: Stamp) -> tuple[ZipStore, str]:
    """The store for this version of the file, and the folder in it that holds everything, if there is one."""
    try:
        store = sync(ZipStore.open(path, mode="r"))
        with zipfile.ZipFile(path) as archive:
            names = [name.rpartition("/") for name in archive.namelist()]
    except zipfile.BadZipFile as error:
        raise FormatError(
            f"{path} is neither a folder nor a whole zip file ({error}). If a ZipStore is writing it, close that first"
        ) from None
    folders = {folder for folder, _, name in names if name in ("zarr.json", ".zarray", ".zgroup")}
    top = min(folders, key=len, default="")
    return store, top if all(f"{folder}/".startswith(f"{top}/") for folder in folders) else ""

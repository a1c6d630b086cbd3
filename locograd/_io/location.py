"""Where a zarr array is, in a form that means the same on every worker."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal

import zarr
from zarr.abc.store import Store
from zarr.storage import FsspecStore, LocalStore, MemoryStore, ZipStore

from locograd._errors import ArgumentError, MissingDataError, UnsupportedTypeError

_LISTED = 30


@dataclass(frozen=True, eq=False)
class Location:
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
            elif name.endswith(".zip") and Path(name).expanduser().is_file():
                store = ZipStore(Path(name).expanduser().resolve(), mode="r")
            else:
                store = LocalStore(Path(name).expanduser())
        if isinstance(store, LocalStore) and store.root != store.root.resolve():  # workers start elsewhere
            store = type(store)(store.root.resolve(), read_only=store.read_only)
        if not isinstance(store, Store):
            raise UnsupportedTypeError(f"{store!r} is not a path, a URL, or a zarr store, group or array")
        return Location(store, "/".join(parts))

    @property
    def folder(self) -> Path | None:
        return self.store.root / self.path if isinstance(self.store, LocalStore) else None

    @property
    def _mode(self) -> Literal["r", "r+"]:
        return "r" if self.store.read_only else "r+"

    def __str__(self) -> str:
        return str(self.folder or f"{self.store}/{self.path}")

    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(self.store, MemoryStore):
            raise UnsupportedTypeError("workers cannot reach a zarr store in the client's memory; use a folder or URL")
        return Location, (self.store, self.path)

    def find(self) -> "zarr.Array[Any] | zarr.Group | None":
        """What is here now. Consolidated metadata may be out of date, so it is not used."""
        if self.folder and not self.folder.is_dir():
            return None
        try:
            return zarr.open_array(self.store, path=self.path, mode=self._mode)
        except (FileNotFoundError, ValueError):
            try:
                return zarr.open_group(self.store, path=self.path, mode=self._mode, use_consolidated=False)
            except FileNotFoundError:
                return None

    def reopened(self, zarr_format: Literal[2, 3]) -> "zarr.Array[Any]":
        """Like `array`, for reading values from one that was there before. Opening takes as long as a small chunk."""
        with suppress(OSError, ValueError):
            if type(self.store) is LocalStore and self.folder:
                return _opened(self.folder, zarr_format, _metadata_in(self.folder, zarr_format))
            return zarr.open_array(self.store, path=self.path, mode=self._mode, zarr_format=zarr_format)
        return self.array()

    def array(self) -> "zarr.Array[Any]":
        found = self.find()
        if isinstance(found, zarr.Array):
            return found
        if found is not None:
            raise MissingDataError(f"{self} is a group, not an array; pass one of its arrays as path: {_arrays(found)}")
        root = Location(self.store, "")
        whole = root.find()
        if isinstance(whole, zarr.Group):
            raise MissingDataError(f"{root} has no array {self.path!r}; it holds: {_arrays(whole)}")
        if whole is not None:
            raise MissingDataError(f"{root} is a single array and has no {self.path!r}; open it without a path")
        raise MissingDataError(
            f"there is no zarr store at {root}. Check the path; on a cluster, every worker must see it too"
        )


def _metadata_in(folder: Path, zarr_format: Literal[2, 3]) -> bytes:
    if zarr_format == 3:
        return (folder / "zarr.json").read_bytes()
    attributes = folder / ".zattrs"  # they tell bfloat16 from uint16
    return (folder / ".zarray").read_bytes() + (attributes.read_bytes() if attributes.exists() else b"")


@lru_cache(maxsize=64)
def _opened(folder: Path, zarr_format: Literal[2, 3], metadata: bytes) -> "zarr.Array[Any]":
    """It is opened again whenever its `metadata` has changed."""
    return zarr.open_array(LocalStore(folder, read_only=True), mode="r", zarr_format=zarr_format)


def _arrays(group: zarr.Group) -> str:
    names = sorted(name for name, member in group.members(max_depth=2) if isinstance(member, zarr.Array))
    more = f" and {len(names) - _LISTED} more" * (len(names) > _LISTED)
    return ", ".join(map(repr, names[:_LISTED])) + more if names else "no arrays"

"""Access to a checkpoint's files, with one interface for a local folder and for any other zarr store.

zarr's own arrays read a missing chunk as zeros and never flush, so checkpoints work one level below them.
"""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from zarr.abc.store import SuffixByteRequest
from zarr.buffer import default_buffer_prototype
from zarr.core.sync import sync

from locograd._base.errors import CheckpointError
from locograd._io.common.atomic import atomic_write, make_folders
from locograd._io.zarr.location import Location

_LARGEST_FILE = 256 << 20


def check_size(size: int, about: str) -> None:
    if size > _LARGEST_FILE:
        raise CheckpointError(f"{about} has {size:,} bytes, and the limit is {_LARGEST_FILE >> 20} MiB")


@dataclass(frozen=True)
class Folder:
    """A local or shared folder, where a write is flushed and then renamed into place."""

    root: Path

    def __str__(self) -> str:
        return str(self.root)

    def read(self, key: str, *, last: int | None = None) -> bytes | None:
        """The file, or its `last` bytes; None if it is not there."""
        try:
            with (self.root / key).open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                if last is None:
                    check_size(size, f"{key} of the checkpoint {self}")
                else:
                    file.seek(max(0, size - last))
                return file.read()
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            return None

    def write(self, key: str, *parts: Any, replace: bool = True) -> None:
        """Writes a file atomically. It makes no folder, so a late worker cannot revive an abandoned generation."""
        with atomic_write(self.root / key, replace=replace) as draft, draft.open("wb") as file:
            file.writelines(parts)

    def make(self, key: str) -> None:
        make_folders(self.root / key)

    def names(self) -> list[str]:
        if self.root.is_dir():
            return os.listdir(self.root)
        return [self.root.name] * self.root.exists()

    def remove(self, key: str) -> None:
        if (path := self.root / key).is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


@dataclass(frozen=True)
class ObjectStore:
    """An object store, where a write is whole and durable once it is answered."""

    location: Location

    def __str__(self) -> str:
        return str(self.location)

    def read(self, key: str, *, last: int | None = None) -> bytes | None:
        part = None if last is None else SuffixByteRequest(last)
        found = sync(self.location.store.get(self.location.key(key), default_buffer_prototype(), part))
        if found is None:
            return None
        check_size(len(found), f"{key} of the checkpoint {self}")
        return found.to_bytes()

    def write(self, key: str, *parts: Any, replace: bool = True) -> None:
        if replace or self.read(key, last=1) is None:
            self.location.write(key, b"".join(parts))

    def make(self, key: str) -> None:
        """An object store has no folders."""

    def names(self) -> list[str]:
        return self.location.children()

    def remove(self, key: str) -> None:
        self.location.forget_listings()
        sync(self.location.store.delete_dir(self.location.key(key)))


Files: TypeAlias = Folder | ObjectStore


def files_at(path: Any, storage_options: dict[str, Any] | None) -> Files:
    location = Location.of(path, None, storage_options)
    return ObjectStore(location) if location.folder is None else Folder(location.folder)

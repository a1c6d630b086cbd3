"""Replaces a zarr array atomically. Each kind of store needs its own order of writes."""

import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from zarr.buffer import default_buffer_prototype
from zarr.storage import LocalStore, ZipStore

from locograd._base.errors import DataExistsError, MissingDataError
from locograd._io.common.atomic import new_token
from locograd._io.zarr import folders
from locograd._io.zarr.groups import ParentGroups
from locograd._io.zarr.location import Location
from locograd._io.zarr.metadata import METADATA, RECORD, ArrayDocuments, WriteRecord, array_at, grid_of, key_shape

CLAIM = f"{RECORD}-writer"  # holds the token of the write that is under way
_COPY_BYTES = 128 << 20
_BOOKKEEPING = {RECORD, CLAIM, *METADATA[2], *METADATA[3]}


@dataclass(frozen=True)
class Draft:
    """Where the new chunks are staged. No reader sees them yet, since no metadata in the store leads to them."""

    location: Location
    metadata: Any
    token: str

    def check_claim(self, cause: str) -> None:
        if self.location.read([CLAIM]) != [self.token.encode()]:
            raise MissingDataError(
                f"{self.location} was not written: {cause}, or another writer has begun to write it too. "
                "Use a path that is the same on every host, or a URL such as s3://..."
            )


@dataclass(frozen=True)
class Commit:
    """One write of an array: it has the locales fill a `Draft`, checks that every chunk arrived, then switches."""

    target: Location
    metadata: Any
    old: ArrayDocuments | None
    groups: ParentGroups
    fill: Callable[[Draft], None]  # computes and writes every chunk

    def run(self) -> None:
        array = array_at(self.target, self.metadata)
        record, folder = WriteRecord(new_token(), array.shape, key_shape(array)), self.target.folder
        if isinstance(self.target.backend, ZipStore) or self.target.is_icechunk:
            self._through_temporary_folder(record)
        elif folder is not None and folders.can_be_swapped(folder.resolve()):
            self._by_renaming(folder.resolve(), record)
        else:
            self._key_by_key(record)
        self.groups.refresh()

    def _by_renaming(self, folder: Path, record: WriteRecord) -> None:
        with folders.draft_beside(folder) as beside:
            location = Location(LocalStore(beside), "")
            self._write_draft(location, self.metadata, record)
            location.delete([CLAIM])
            location.write(RECORD, record.to_bytes())
            _write_metadata(location, self.metadata)
            if old := self.old:
                metadata = old.array(self.target).metadata
                folders.take_over(
                    beside,
                    folder,
                    RECORD if old.draft else METADATA[old.zarr_format][-1],
                    lambda name: name in _BOOKKEEPING or name.startswith(RECORD) or _is_chunk(metadata, name),
                )
            self.groups.make()
            if not old and ArrayDocuments.at(self.target):
                raise DataExistsError(f"{self.target} was written by someone else meanwhile, and is left alone")
            folders.swap(beside, folder, replace=old is not None)

    def _through_temporary_folder(self, record: WriteRecord) -> None:
        """Drafts in a temporary folder, for stores that take only an array's own keys or cannot delete one."""
        with tempfile.TemporaryDirectory(prefix="locograd-") as folder:
            location = Location(LocalStore(folder), "")
            draft = self._write_draft(location, self.metadata, record)
            self.groups.make()
            if self.target.is_icechunk:  # it shows nothing until its session is committed, and misses no chunk
                if self.old:
                    self._remove_old()
                _write_metadata(self.target, self.metadata)
                self._copy(draft)
                return
            self._copy(draft)
            self.target.write(RECORD, record.to_bytes())
            if not self.old:
                _write_metadata(self.target, self.metadata)

    def _key_by_key(self, record: WriteRecord) -> None:
        """One write of the metadata switches from the old chunks to the new, which have other keys.

        They are then copied to the usual keys, where arrays that are open already will look for them.
        """
        target, old = self.target, self.old
        if old is None:
            self._draft_in_store(target, self.metadata, record)
            target.write(RECORD, record.to_bytes())
            _write_metadata(target, self.metadata)
        elif not old.draft and (detour := _with_other_keys(self.metadata, old.array(target).metadata)):
            draft = self._draft_in_store(target, detour, record)
            _write_metadata(target, detour)
            target.write(RECORD, record.to_bytes())
            self._remove_old()
            if detour is not self.metadata:
                self._copy(draft)
                _write_metadata(target, self.metadata)
                self.groups.refresh()
                target.delete(_chunk_keys(draft))
        else:  # format 2 may have no other keys. Then the record leads to the draft, and other readers see no array
            draft = self._draft_in_store(target / record.draft, self.metadata, record)
            _write_metadata(draft.location, self.metadata)
            target.write(RECORD, record._replace(in_draft=True).to_bytes())
            target.delete(METADATA[2][-1:])
            self._remove_old()
            self._copy(draft)
            _write_metadata(target, self.metadata)
            target.write(RECORD, record.to_bytes())
            target.delete(name for name in target.names() if name.startswith(f"{RECORD}-"))
        target.delete([CLAIM])

    def _draft_in_store(self, location: Location, metadata: Any, record: WriteRecord) -> Draft:
        try:
            draft = self._write_draft(location, metadata, record)
            self.groups.make()
        except BaseException:
            with suppress(Exception):  # the store may be what failed
                if location.read([CLAIM]) == [record.write.encode()]:
                    location.delete(set(location.names()) & set(_chunk_keys(Draft(location, metadata, record.write))))
                    location.delete([CLAIM])
            raise
        return draft

    def _remove_old(self) -> None:
        assert self.old is not None
        self.groups.refresh()  # consolidated metadata would still lead to these chunks
        metadata = self.old.array(self.target).metadata
        self.target.delete(names := [name for name in self.target.names() if _is_chunk(metadata, name)])
        if folder := self.target.folder:  # a new chunk may have the name of a folder of old ones
            for emptied in sorted({above for name in names for above in Path(name).parents[:-1]}, reverse=True):
                with suppress(OSError):
                    (folder / emptied).rmdir()

    def _write_draft(self, location: Location, metadata: Any, record: WriteRecord) -> Draft:
        draft = Draft(location, metadata, record.write)
        location.write(CLAIM, draft.token.encode())
        self.fill(draft)
        draft.check_claim("its draft was removed")
        if lost := sorted(set(_chunk_keys(draft)) - set(location.names()) if location.store.supports_listing else ()):
            raise MissingDataError(
                f"{self.target} was not written: the chunk {lost[0]} that a worker wrote did not arrive. Workers "
                "need a store that they share with the client, such as a common folder or a URL"
            )
        return draft

    def _copy(self, draft: Draft) -> None:
        array, source, target = array_at(self.target, self.metadata), draft.location, self.target

        async def copy(keys: tuple[str, str]) -> None:
            content = await source.store.get(source.key(keys[0]), default_buffer_prototype())
            if content is None:
                raise MissingDataError(f"{target} was not written: the chunk {keys[0]} of its draft is gone")
            await target.store.set(target.key(keys[1]), content)

        keys = zip(_chunk_keys(draft), _chunk_keys(replace(draft, metadata=self.metadata)), strict=True)
        at_once = _COPY_BYTES // max(1, prod(key_shape(array)) * array.dtype.itemsize)
        target.each(copy, keys, min(max(at_once, 1), 32))


def _write_metadata(location: Location, metadata: Any) -> None:
    documents = metadata.to_buffer_dict(default_buffer_prototype())
    for name in METADATA[metadata.zarr_format]:
        location.write(name, documents[name].to_bytes())


def _chunk_keys(draft: Draft) -> list[str]:
    grid = grid_of(array_at(draft.location, draft.metadata))
    return [draft.metadata.encode_chunk_key(index) for index in np.ndindex(grid)]


def _is_chunk(metadata: Any, name: str) -> bool:
    index = tuple(map(int, re.findall("[0-9]+", name))) if metadata.shape else ()
    return len(index) == len(metadata.shape) and metadata.encode_chunk_key(index) == name


def _with_other_keys(new: Any, old: Any) -> Any:
    """`new`, with keys that no chunk of `old` has, if writing one document can switch to it. Or else None."""
    if new.zarr_format == 3:
        if new.chunk_key_encoding.name != old.chunk_key_encoding.name:
            return new
        name = "v2" if old.chunk_key_encoding.name == "default" else "default"
        return replace(new, chunk_key_encoding={"name": name, "configuration": {"separator": "."}})
    if min(len(new.shape), len(old.shape)) < 2 or new.attributes != old.attributes:
        return None
    if new.dimension_separator != old.dimension_separator:
        return new
    return replace(new, dimension_separator="/" if old.dimension_separator == "." else ".")

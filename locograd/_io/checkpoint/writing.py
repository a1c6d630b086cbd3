"""Saves a checkpoint: the locales write their chunks to a new generation, and the client commits it."""

import json
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

from locograd._base.chunks import sizes_of, whole
from locograd._base.errors import CheckpointError
from locograd._graph import Node, apply
from locograd._io.checkpoint.arrays import StoredArray
from locograd._io.checkpoint.documents import (
    DOCUMENT,
    GENERATION,
    Generation,
    checksum,
    group_document,
    read_generations,
    write_generations,
)
from locograd._io.checkpoint.files import Files, ObjectStore, files_at
from locograd._io.checkpoint.lock import LOCK_FOLDER, WriterLock
from locograd._io.checkpoint.snapshot import SavedArray, StateSnapshot
from locograd._io.common.atomic import DRAFT, explain_save_errors, new_token
from locograd._ops.layout import detach, with_layout
from locograd._ops.sources import object_input
from locograd._ops.storage import Write
from locograd._tensor.evaluation import evaluate

_KEPT = 2  # the one before the current stays for those who are still reading it


class CheckpointWriter:
    """The only writer of the checkpoint at `path`, until it is closed or its process ends."""

    def __init__(self, path: Any, storage_options: dict[str, Any] | None = None) -> None:
        self._files = files = files_at(path, storage_options)
        self._committing = threading.Lock()  # another thread may close it, and the next writer prune the draft
        with explain_save_errors(files):
            if read_generations(files) is None and not all(map(_is_leftover, files.names())):
                raise CheckpointError(
                    f"{files} exists and is not a checkpoint, so it is left alone; choose another path"
                )
            self._lock = WriterLock(files)
            try:
                if read_generations(files) is None:
                    write_generations(files, [])
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._committing:
            self._lock.release()

    def entries(self) -> set[str]:
        """The keys of the dict that is saved there now. No array is read, and a damaged manifest has none."""
        with explain_save_errors(self._files):
            generations = read_generations(self._files)
            manifest = self._files.read(f"{generations[0].name}/{DOCUMENT}") if generations else None
        try:
            return set(json.loads(manifest or "")["attributes"]["state"]["dict"])
        except (ValueError, LookupError, TypeError, RecursionError):
            return set()

    def save(self, state: Any) -> None:
        """Make `state` the current generation. If this raises, either that or the earlier one is whole."""
        self.write(StateSnapshot(state))

    def write(self, snapshot: StateSnapshot) -> None:
        with explain_save_errors(self._files):
            self._lock.check()
            earlier = read_generations(self._files) or []
            draft = _DraftGeneration(self._files, earlier[0].number + 1 if earlier else 1)
            self._prune()  # what a killed save left may fill the disk space that this one needs
        may_yet_commit = False  # a request that was given up may still reach an object store
        try:
            with explain_save_errors(self._files):
                generation = draft.write(snapshot)
                with self._committing:
                    self._lock.check()
                    may_yet_commit = isinstance(self._files, ObjectStore)
                    write_generations(self._files, [generation, *earlier][:_KEPT])
                    may_yet_commit = False
        finally:
            if not may_yet_commit:
                with suppress(OSError, CheckpointError):  # the next save tries again
                    self._prune()

    def _prune(self) -> None:
        """Deletes what the root document does not list. It rereads that, so no interruption can mislead it."""
        names, committed = self._files.names(), read_generations(self._files)
        self._lock.check()
        if committed is not None:
            for name in set(names) - {generation.name for generation in committed}:
                if GENERATION.fullmatch(name) or DRAFT.fullmatch(name):
                    self._files.remove(name)


def _is_leftover(name: str) -> bool:
    """Whether a writer that died before it marked the group may have left this."""
    return name == LOCK_FOLDER or (name.startswith(f".{DOCUMENT}.") and DRAFT.fullmatch(name) is not None)


class _DraftGeneration:
    """A generation that is not yet committed. Its name is never used again, so no straggler reaches another."""

    def __init__(self, files: Files, number: int) -> None:
        self._files, self._name = files, f"generation-{number:06}-{new_token()}"

    def write(self, snapshot: StateSnapshot) -> Generation:
        arrays = [(self._stored(array), array) for array in snapshot.arrays]
        self._files.make(self._name)
        _map_in_threads(StoredArray.create, [stored for stored, _ in arrays])
        writes = []
        for stored, array in arrays:
            if isinstance(values := array.values, Node):
                [values], _ = evaluate([values])
            if values is not None:
                stored.write(whole(stored.shape), values)
            elif array.node and array.node.spec.size:
                aligned = with_layout(detach(array.node), tuple(map(sizes_of, stored.edges)), array.node.spec.locales)
                writes.append(apply(Write(), aligned, object_input(stored)))
        evaluate(writes, as_futures=snapshot.is_detached)  # as a resident step, it would hold up those behind it

        chunks_written = [(stored, index) for stored, _ in arrays for index in stored.indices]
        checksums = iter(_map_in_threads(lambda chunk: chunk[0].written_checksum(chunk[1]), chunks_written))
        entries = {
            stored.name: {
                "dtype": stored.dtype.name,
                "shape": stored.shape,
                "chunk_shape": stored.stored_chunks,
                "crc32c": [next(checksums) for _ in stored.indices],
                **({"tensor_chunks": array.node.spec.chunks} if array.node else {}),
            }
            for stored, array in arrays
        }
        manifest = group_document({"arrays": entries, "state": snapshot.tree})
        self._files.write(f"{self._name}/{DOCUMENT}", manifest)
        return Generation(self._name, checksum(manifest))

    def _stored(self, array: SavedArray) -> StoredArray:
        shape, dtype = array.source.shape, array.source.dtype
        return StoredArray(self._files, self._name, array.name, array.label, shape, dtype, array.grid)


def _map_in_threads(request: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """For small blocking requests, which mostly wait for a disk or a server."""
    pool = ThreadPoolExecutor(8)
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(cancel_futures=True)

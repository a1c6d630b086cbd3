"""Saves a checkpoint: the locales write their chunks to a new generation, and the client commits it."""

import json
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

from locograd._base.chunks import Shape, sizes_of, whole
from locograd._base.errors import CheckpointError
from locograd._graph import Node, apply
from locograd._io.checkpoint.arrays import StoredArray, grid_for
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
from locograd._io.checkpoint.tree import Keys, encode_tree, label_of
from locograd._io.common.atomic import DRAFT, explain_save_errors, new_token
from locograd._ops.layout import detach, skip_aliases, with_layout
from locograd._ops.sources import object_input
from locograd._ops.storage import Write
from locograd._runtime.client.distributed_array import DistributedArray
from locograd._tensor.evaluation import evaluate
from locograd._tensor.tensor import Tensor

_KEPT = 2  # the one before the current stays for those who are still reading it
_LONGEST_NAME = 100


class CheckpointWriter:
    """The only writer of the checkpoint at `path`, until it is closed or its process ends."""

    def __init__(self, path: Any, storage_options: dict[str, Any] | None = None) -> None:
        self._files = files = files_at(path, storage_options)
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
        with explain_save_errors(self._files):
            self._lock.check()
            earlier = read_generations(self._files) or []
            draft = _DraftGeneration(self._files, earlier[0].number + 1 if earlier else 1, state)
            self._prune()  # what a killed save left may fill the disk space that this one needs
        may_yet_commit = False  # a request that was given up may still reach an object store
        try:
            with explain_save_errors(self._files):
                generation = draft.write()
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

    def __init__(self, files: Files, number: int, state: Any) -> None:
        self._files, self._name = files, f"generation-{number:06}-{new_token()}"
        self._arrays: dict[int, tuple[StoredArray, Any]] = {}  # by the id of the node or NumPy array beside it
        self._taken = {DOCUMENT}
        self._state = encode_tree(state, self._add)

    def _add(self, value: Any, keys: Keys) -> str:
        source = skip_aliases(value._node) if isinstance(value, Tensor) else value
        if id(source) not in self._arrays:  # tied weights are stored once
            grid = grid_for(_largest_chunk(source) if isinstance(source, Node) else source.shape, source.dtype)
            name, label = self._name_for(keys), label_of(keys)
            stored = StoredArray(self._files, self._name, name, label, source.shape, source.dtype, grid)
            self._arrays[id(source)] = stored, source
        return self._arrays[id(source)][0].name

    def _name_for(self, keys: Keys) -> str:
        """A readable name that is safe, and unlike the others, on any file system."""
        stem = re.sub(r"[^A-Za-z0-9_.-]", "_", ".".join(map(str, keys)))[:_LONGEST_NAME].strip("._") or "value"
        name, count = stem, len(self._taken)
        while name.lower() in self._taken:
            name, count = f"{stem}-{count}", count + 1
        self._taken.add(name.lower())
        return name

    def write(self) -> Generation:
        arrays = list(self._arrays.values())
        self._files.make(self._name)
        _map_in_threads(StoredArray.create, [stored for stored, _ in arrays])
        writes = []
        for stored, source in arrays:
            if not isinstance(source, Node):
                stored.write(whole(stored.shape), source)
            elif source.spec.size:
                chunks = tuple(map(sizes_of, stored.edges))
                writes.append(
                    apply(Write(), with_layout(detach(source), chunks, source.spec.locales), object_input(stored))
                )
        evaluate(writes)

        chunks_written = [(stored, index) for stored, _ in arrays for index in stored.indices]
        checksums = iter(_map_in_threads(lambda chunk: chunk[0].written_checksum(chunk[1]), chunks_written))
        entries = {
            stored.name: {
                "dtype": stored.dtype.name,
                "shape": stored.shape,
                "chunk_shape": stored.stored_chunks,
                "crc32c": [next(checksums) for _ in stored.indices],
                **({"tensor_chunks": source.spec.chunks} if isinstance(source, Node) else {}),
            }
            for stored, source in arrays
        }
        manifest = group_document({"arrays": entries, "state": self._state})
        self._files.write(f"{self._name}/{DOCUMENT}", manifest)
        return Generation(self._name, checksum(manifest))


def _map_in_threads(request: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """For small blocking requests, which mostly wait for a disk or a server."""
    pool = ThreadPoolExecutor(8)
    try:
        return list(pool.map(request, items))
    finally:
        pool.shutdown(cancel_futures=True)


def _largest_chunk(node: Node) -> Shape:
    """The shape of its largest chunk as it is held: training may leave a slice of an unchunked value on each locale."""
    held = node.cached or node.payload
    edges = held.arrangement.edges if isinstance(held, DistributedArray) else node.spec.edges
    return tuple(max(sizes_of(axis)) for axis in edges)

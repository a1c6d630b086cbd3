"""Loads a checkpoint: verifies a generation's manifest, and rebuilds the state with lazy tensors."""

import json
from typing import Any

from locograd._base.chunks import as_shape, whole
from locograd._base.dtypes import as_dtype
from locograd._base.errors import CheckpointError, MissingCheckpointError
from locograd._io.checkpoint.arrays import StoredArray
from locograd._io.checkpoint.documents import DOCUMENT, Generation, checksum, read_generations
from locograd._io.checkpoint.files import Files, files_at
from locograd._io.checkpoint.tree import Keys, decode_tree, label_of
from locograd._io.common.nesting import TOO_DEEP
from locograd._io.common.tensors import load_into_state, stored_tensor
from locograd._tensor.tensor import Tensor


def has_checkpoint(path: Any, storage_options: dict[str, Any] | None = None) -> bool:
    """Whether a save to `path` was ever committed. A damaged or newer checkpoint raises, rather than pass for none."""
    return bool(read_generations(files_at(path, storage_options)))


def read_checkpoint(
    path: Any, storage_options: dict[str, Any] | None = None, *, eager: bool = False, previous: bool = False
) -> Any:
    """The saved state. If `eager`, its tensors are read, verified and kept on the locales at once."""
    files = files_at(path, storage_options)
    generation = _choose_generation(files, previous)
    content = files.read(f"{generation.name}/{DOCUMENT}")
    if content is None or checksum(content) != generation.crc32c:
        fault = "is missing" if content is None else "does not match its checksum"
        raise CheckpointError(f"the checkpoint {files} is damaged: its manifest {generation.name}/{DOCUMENT} {fault}")
    tensors: dict[str, list[Tensor]] = {}

    def fetch(kind: str, name: str, keys: Keys) -> Any:
        entry = manifest["arrays"][name]
        stored = _array_from_entry(files, generation.name, name, label_of(keys), entry)
        if kind == "array":
            return stored.read(whole(stored.shape))
        if tied := tensors.setdefault(name, []):
            tied.append(Tensor(tied[0]._node))
        else:
            chunks = tuple(map(as_shape, entry["tensor_chunks"]))
            if tuple(map(sum, chunks)) != stored.shape:
                raise ValueError(f"the chunks of {name} do not fit its shape")
            tied.append(stored_tensor(stored, chunks))
        return tied[-1]

    try:
        manifest = json.loads(content)["attributes"]
        state = decode_tree(manifest["state"], fetch)
    except RecursionError:
        raise CheckpointError(f"the manifest of the checkpoint {files} cannot be read: {TOO_DEEP}") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError) as error:
        raise CheckpointError(f"the checkpoint {files} has a manifest that makes no sense: {error!r}") from None
    if eager:
        handles = [tensor for tied in tensors.values() for tensor in tied]
        for tensor, node in zip(handles, load_into_state([tensor._node for tensor in handles]), strict=True):
            tensor._node = node
    return state


def _choose_generation(files: Files, previous: bool) -> Generation:
    generations = read_generations(files)
    if generations is None and files.names():
        raise CheckpointError(
            f"{files} is not a checkpoint. Open zarr arrays with lg.from_zarr; "
            "a weight file's name ends in .safetensors, .npz, .h5 or .dlp"
        )
    if generations is None:
        raise MissingCheckpointError(f"there is no checkpoint at {files}")
    if not generations:
        raise MissingCheckpointError(f"no save to the checkpoint {files} has finished")
    if previous and len(generations) < 2:
        raise MissingCheckpointError(f"the checkpoint {files} was saved only once, so it has no previous state")
    return generations[previous]


def _array_from_entry(files: Files, generation: str, name: str, label: str, entry: dict[str, Any]) -> StoredArray:
    shape, grid, checksums = as_shape(entry["shape"]), as_shape(entry["chunk_shape"]), tuple(entry["crc32c"])
    if "/" in name or not name.strip(".") or 0 in grid:
        raise ValueError(f"{name!r} is no array of this generation")
    stored = StoredArray(files, generation, name, label, shape, as_dtype(entry["dtype"]), grid, checksums)
    stored.check_manifest(entry.get("tensor_chunks", ()))
    return stored

"""Weight files of other tools, each a flat dict of named tensors. The suffix picks the module that handles it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from locograd._base.errors import CheckpointError, UnsupportedTypeError
from locograd._base.progress import ProgressIndicator
from locograd._graph import Node
from locograd._io.common.atomic import atomic_write, explain_save_errors, make_folders
from locograd._io.common.source import SourceFile, local_path
from locograd._io.weights import hdf5, npz, raw, sharded
from locograd._ops.layout import detach
from locograd._tensor.tensor import node_of

# The reader and the writer for each suffix.
_FORMATS = {
    ".safetensors": (raw.read_safetensors, raw.write_safetensors),
    ".npz": (npz.read, npz.write),
    ".h5": (hdf5.read, hdf5.write),
    ".hdf5": (hdf5.read, hdf5.write),
    ".dlp": (raw.read_dlp, raw.write_dlp),
}


def is_weight_file(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path).suffix.lower() in _FORMATS


def holds_weights(path: Any) -> bool:
    if not isinstance(path, str | os.PathLike):
        return False
    own = Path(path).expanduser()
    return bool(is_weight_file(path) or sharded.index_at(own) or raw.chdata_files(own))


def load_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    if index := sharded.index_at(Path(path).expanduser()):
        return sharded.read_shards(index)
    if not is_weight_file(path):
        return {file.stem: raw.read_chdata(SourceFile.of(file)) for file in raw.chdata_files(local_path(path))}
    read, _ = _FORMATS[Path(path).suffix.lower()]
    return read(SourceFile.of(local_path(path)))


def save_weights(state: Any, path: str | os.PathLike[str]) -> None:
    file, nodes = local_path(path), _flat_nodes(state, Path(path).suffix)
    if file.is_dir():
        raise CheckpointError(f"{file} is a folder, so it is left alone; choose another path")
    _, write = _FORMATS[Path(path).suffix.lower()]
    total = sum(node.spec.size for node in nodes.values())
    with explain_save_errors(file):
        make_folders(file.parent)
        with ProgressIndicator("saving", total, "value"), atomic_write(file) as draft:
            write(nodes, draft)


def _flat_nodes(state: Any, suffix: str) -> dict[str, Node]:
    rule = f"a {suffix} file holds one flat dict of tensors by name"
    if not isinstance(state, Mapping):
        raise UnsupportedTypeError(f"{rule}, not a {type(state).__name__}; pass a state_dict()")
    for name, value in state.items():
        if not isinstance(name, str) or not hasattr(value, "shape") or hasattr(value, "mask"):
            raise UnsupportedTypeError(
                f"{rule}, but has {name!r}: {type(value).__name__}; save nested state to a zarr checkpoint"
            )
    return {name: detach(node_of(value)) for name, value in state.items()}

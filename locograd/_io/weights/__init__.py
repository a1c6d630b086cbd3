"""Flat files of named tensors, in the formats of other tools."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from locograd._base.errors import CheckpointError, UnsupportedTypeError
from locograd._base.progress import ProgressIndicator
from locograd._graph import Node
from locograd._io.common.atomic import atomic_write, explain_save_errors, make_folders
from locograd._io.common.source import SourceFile, local_path
from locograd._io.weights import chai, dlp, hdf5, npz, safetensors
from locograd._ops.layout import detach
from locograd._tensor.tensor import node_of


class _Format(NamedTuple):
    read: Callable[[SourceFile], dict[str, Any]]
    write: Callable[[dict[str, Node], Path], None]


_FORMATS = {
    ".safetensors": _Format(safetensors.read, safetensors.write),
    ".npz": _Format(npz.read, npz.write),
    ".h5": _Format(hdf5.read, hdf5.write),
    ".hdf5": _Format(hdf5.read, hdf5.write),
    ".dlp": _Format(dlp.read, dlp.write),
}


def is_weight_file(path: Any) -> bool:
    return isinstance(path, str | os.PathLike) and Path(path).suffix.lower() in _FORMATS


def holds_weights(path: Any) -> bool:
    return is_weight_file(path) or (isinstance(path, str | os.PathLike) and chai.is_model(Path(path).expanduser()))


def load_weights(path: str | os.PathLike[str]) -> dict[str, Any]:
    if not is_weight_file(path):
        return chai.read(local_path(path))
    return _FORMATS[Path(path).suffix.lower()].read(SourceFile.of(local_path(path)))


def save_weights(state: Any, path: str | os.PathLike[str]) -> None:
    file, nodes = local_path(path), _flat(state, Path(path).suffix)
    if file.is_dir():
        raise CheckpointError(f"{file} is a folder, so it is left alone; choose another path")
    with explain_save_errors(file):
        make_folders(file.parent)
        with (
            ProgressIndicator("saving", sum(node.spec.size for node in nodes.values()), "value"),
            atomic_write(file) as draft,
        ):
            _FORMATS[Path(path).suffix.lower()].write(nodes, draft)


def _flat(state: Any, suffix: str) -> dict[str, Node]:
    rule = f"a {suffix} file holds one flat dict of tensors by name"
    if not isinstance(state, Mapping):
        raise UnsupportedTypeError(f"{rule}, not a {type(state).__name__}; pass a state_dict()")
    for name, value in state.items():
        if not isinstance(name, str) or not hasattr(value, "shape") or hasattr(value, "mask"):
            raise UnsupportedTypeError(
                f"{rule}, but has {name!r}: {type(value).__name__}; save nested state to a zarr checkpoint"
            )
    return {name: detach(node_of(value)) for name, value in state.items()}

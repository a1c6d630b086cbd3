"""`save` and `load`, which choose between a checkpoint and a weight file by the path, and loading into a module."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from locograd._base.errors import ArgumentError, CheckpointError
from locograd._io.checkpoint import CheckpointWriter, has_checkpoint, read_checkpoint
from locograd._io.common.tensors import load_into_state
from locograd._io.weights import holds_weights, is_weight_file, load_weights, save_weights
from locograd._ops.layout import layout_like
from locograd._tensor.tensor import Tensor, node_of

_LISTED = 10


def save(state: Any, path: Any, *, storage_options: dict[str, Any] | None = None) -> None:
    """Save nested state as a checkpoint or a weight file.

    The save is atomic: until all of it is on disk, `path` holds what it held before.

    Parameters
    ----------
    state : dict, list or tuple
        Nested up to 100 deep, of tensors, NumPy arrays, numbers, strings and None, as in any ``state_dict()``.
    path : path, URL or zarr store
        A zarr checkpoint, to which each locale writes its own chunks. A name that ends in ``.safetensors``,
        ``.npz``, ``.h5`` or ``.dlp`` gives a file of that format instead, for a flat dict of tensors.
    storage_options : dict, optional
        For fsspec, with a URL.

    Raises
    ------
    CheckpointError
        If `path` is in use by a run, holds a run's checkpoint that `state` would not replace in full, is a folder
        that holds something else, or cannot be written.

    Examples
    --------
    >>> lg.save({"step": 3, "weight": lg.ones(2)}, "state.zarr")
    >>> lg.load("state.zarr")["step"]
    3
    """
    if is_weight_file(path):
        return save_weights(state, path)
    with CheckpointWriter(path, storage_options) as writer:
        _check_no_run_is_lost(writer.entries(), state, path)
        writer.save(state)


def _check_no_run_is_lost(there: set[str], state: Any, path: Any) -> None:
    """Refuses to replace a run's checkpoint by less. A `Trainer`'s also has ``position`` and ``made_by``."""
    needed = {"model", "optimizer"} | there & {"position", "made_by"}
    names = set(state) if isinstance(state, Mapping) else set()
    if needed <= there and not needed <= names:
        raise CheckpointError(
            f"{path} holds the checkpoint of a run, which could not be resumed from this state, so it is left alone. "
            "Choose another path, or delete the checkpoint first"
        )


def load(path: Any, *, previous: bool = False, storage_options: dict[str, Any] | None = None) -> Any:
    """Load the state that `save` wrote, or another tool's weight file.

    Its tensors are lazy: the locales read and verify each chunk when they need it.

    Parameters
    ----------
    path : path, URL or zarr store
        A checkpoint, a weight file, a ``.safetensors.index.json`` or its folder, or a folder of ChAI's ``.chdata``
        files. Every worker must be able to open it.
    previous : bool
        Load the save before a checkpoint's last, which is kept too.
    storage_options : dict, optional
        For fsspec, with a URL.

    Raises
    ------
    CheckpointError, FormatError
        If a checkpoint, or a weight file, is damaged.
    """
    # A checkpoint's folder may also hold weights that were exported from it earlier.
    if not holds_weights(path) or (os.path.isdir(os.path.expanduser(path)) and has_checkpoint(path)):
        return read_checkpoint(path, storage_options, previous=previous)
    if previous:
        raise ArgumentError(f"{path} holds no previous state; only a zarr checkpoint does")
    return load_weights(path)


def unmatched_keys(own: Mapping[str, Tensor], state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The names that `state` lacks, and those that `own` lacks. Tied weights need only one of their names."""
    found = {id(value) for name, value in own.items() if name in state}
    return [name for name, value in own.items() if id(value) not in found], [name for name in state if name not in own]


def state_for(own: Mapping[str, Tensor], path: Any, strict: bool, options: dict[str, Any] | None) -> dict[str, Any]:
    """Loads the state at `path` for a module with the tensors `own`, whose values are read and laid out now."""
    state = load(path, storage_options=options)
    if isinstance(state, dict) and isinstance(state.get("model"), dict):  # a run's checkpoint
        state = state["model"]
    if not isinstance(state, dict):
        raise CheckpointError(f"{path} holds a {type(state).__name__}, not the state of a model")
    shared = [name for name in own if name in state]
    problems = [problem for name in shared if (problem := _misfit(name, state[name], own[name]))]
    if strict or not shared:
        missing, unexpected = unmatched_keys(own, state)
        problems += [f"{name} is missing" for name in missing] + [f"{name} is unexpected" for name in unexpected]
    if problems:
        more = f"; and {len(problems) - _LISTED} more" * (len(problems) > _LISTED)
        raise CheckpointError(f"{path} holds the state of another model: {'; '.join(problems[:_LISTED])}{more}")
    fitted = [layout_like(node_of(state[name], own[name].dtype), own[name]._node.spec) for name in shared]
    return state | dict(zip(shared, map(Tensor, load_into_state(fitted)), strict=True))


def _misfit(name: str, saved: Any, own: Tensor) -> str | None:
    if not isinstance(saved, Tensor | np.ndarray | np.generic | int | float | complex):
        return f"{name} is a {type(saved).__name__} instead of a tensor"
    shape = getattr(saved, "shape", ())
    return f"{name} has shape {shape} instead of {own.shape}" if shape != own.shape else None

"""Writing tensors to zarr arrays."""

import shutil
import uuid
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore

from locograd._backend import Array
from locograd._chunks import Region, Shape, as_chunks, index_of
from locograd._dtypes import bfloat16
from locograd._errors import ArgumentError, DataExistsError, ShapeError
from locograd._evaluation import evaluate
from locograd._functions.registry import registered
from locograd._graph import Node, apply, topological
from locograd._io.location import Location
from locograd._io.zarr_read import DTYPE_ATTRIBUTE, ZarrReader, dtype_of
from locograd._ops.elementwise import cast
from locograd._ops.layout import detached, laid_out
from locograd._ops.sources import opaque
from locograd._ops.storage import Write
from locograd._tensor import Tensor, node_of


@dataclass(frozen=True)
class _ZarrWriter:
    location: Location

    def write(self, region: Region, values: Array) -> None:
        self.location.array()[index_of(region)] = values.view(np.uint16) if values.dtype == bfloat16 else values


@registered
def to_zarr(
    tensor: Tensor,
    store: Any,
    path: str | None = None,
    *,
    dims: Sequence[str] | None = None,
    overwrite: bool = False,
    storage_options: dict[str, Any] | None = None,
) -> None:
    """Write `tensor` to zarr. Each locale writes its own chunks, so it may be larger than memory.

    In a folder, the array appears whole or not at all, and may replace one that `tensor` is read from.

    Parameters
    ----------
    store : path, URL, or zarr store, group or array
        An existing array is filled in place, keeping its chunks, shards and codecs.
    path : str, optional
        Of the array within the store. With one, the store is a group, which xarray opens.
    dims : sequence of str, optional
        The names of the axes.
    overwrite : bool
        Whether to replace an array that is already there. Nothing else is ever replaced.
    storage_options : dict, optional
        For fsspec, with a URL.
    """
    node, target = detached(node_of(tensor)), Location.of(store, path, storage_options)
    if dims is not None and len(dims) != node.ndim:
        raise ShapeError(f"to_zarr: dims {tuple(dims)} do not name the axes of shape {node.shape}")
    if target.store.read_only:
        raise ArgumentError(f"{target} was opened read-only")
    if isinstance(store, zarr.Array) and not path:
        if store.shape != node.shape:
            raise ShapeError(f"to_zarr: shapes {node.shape} and {store.shape}, of the array, differ")
        if packing := {"scale_factor", "add_offset"} & set(store.attrs):
            raise ArgumentError(
                f"{target} has {' and '.join(packing)}, which to_zarr does not apply; write a new array"
            )
        _refuse_own_source(node, target)
        return _fill(cast(node, dtype_of(store)), target)

    existing, folder = target.find(), target.folder
    occupied = folder is not None and folder.exists() and (folder.is_file() or any(folder.iterdir()))
    if isinstance(existing, zarr.Group) or (existing is None and occupied):
        raise DataExistsError(f"{target} exists and is not a zarr array, so it is left alone; choose another path")
    if existing is not None and not overwrite:
        raise DataExistsError(f"{target} already holds an array; pass overwrite=True to replace it")
    root = Location(target.store, "").find()
    if isinstance(root, zarr.Array) and target.path:
        raise DataExistsError(f"{Location(target.store, '')} is an array, so it cannot hold {target.path!r}")
    options = _array_options(node, target, dims, root.metadata.zarr_format if root is not None else 3)

    if folder is None:
        _refuse_own_source(node, target)
        zarr.create_array(target.store, name=target.path, overwrite=existing is not None, **options)
        _fill(node, target)
    else:
        _write_and_swap(node, target, folder, options)
    _refresh_consolidated_metadata(target)


def _array_options(node: Node, target: Location, dims: Sequence[str] | None, zarr_format: int) -> dict[str, Any]:
    # Default names are the array's own, since xarray wants one length for a name throughout a group.
    names = list(dims or (f"{target.path.rpartition('/')[2] or 'dim'}_{axis}" for axis in range(node.ndim)))
    options: dict[str, Any] = {
        "shape": node.shape,
        "chunks": tuple(max(1, *axis) for axis in node.spec.chunks),
        "dtype": np.uint16 if node.dtype == bfloat16 else node.dtype,
        "zarr_format": zarr_format,
        "attributes": {DTYPE_ATTRIBUTE: "bfloat16"} if node.dtype == bfloat16 else {},
    }
    if zarr_format == 3:
        return options | {"dimension_names": names}
    options["attributes"]["_ARRAY_DIMENSIONS"] = names
    return options | {"fill_value": None}  # in format 2, xarray takes any fill value for missing data


def _fill(node: Node, target: Location) -> None:
    """Two writers in one chunk or shard would lose data, so each task gets whole ones."""
    array = target.array()
    unit: Shape = array.shards or array.chunks
    sizes = tuple(max(1, max(axis) // size) * size for axis, size in zip(node.spec.chunks, unit, strict=True))
    aligned = laid_out(node, as_chunks(sizes, node.shape, node.dtype), node.spec.locales)
    evaluate([apply(Write(), aligned, opaque(_ZarrWriter(target)))])


def _write_and_swap(node: Node, target: Location, folder: Path, options: dict[str, Any]) -> None:
    beside = next(parent for parent in folder.parents if parent.is_dir())
    draft, old = (beside / f".{folder.name}.{kind}-{uuid.uuid4().hex[:8]}" for kind in ("draft", "old"))
    try:
        zarr.create_array(LocalStore(draft), **options)
        _fill(node, Location(LocalStore(draft), ""))
        if target.path:
            parent = target.path.rpartition("/")[0]
            zarr.open_group(target.store, path=parent, mode="a", zarr_format=options["zarr_format"])
        folder.parent.mkdir(parents=True, exist_ok=True)
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
    finally:
        if old.exists() and not folder.exists():
            old.rename(folder)
        shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)


def _refuse_own_source(node: Node, target: Location) -> None:
    readers = (source.payload for source in topological([node]) if isinstance(source.payload, ZarrReader))
    if any(str(reader.location) == str(target) for reader in readers):
        raise ArgumentError(
            f"{target} would be overwritten while it is read; write to another path, or persist() first"
        )


def _refresh_consolidated_metadata(target: Location) -> None:
    """xarray trusts a group's consolidated metadata, and would not see the new array."""
    folder = target.folder
    groups = [Location(target.store, "")] if folder is None else [Location(LocalStore(up), "") for up in folder.parents]
    for location in groups:
        if not isinstance(location.find(), zarr.Group):
            break
        if zarr.open_group(location.store, mode="r").metadata.consolidated_metadata is not None:
            with warnings.catch_warnings(action="ignore"):  # that format 3 has not specified it yet
                zarr.consolidate_metadata(location.store)

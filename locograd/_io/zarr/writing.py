"""`to_zarr`: decides the new array's metadata, and has each locale write its own chunks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import prod
from typing import Any

import numpy as np
import zarr
from zarr.storage import FsspecStore, MemoryStore, ZipStore

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, as_chunks, region_slices
from locograd._base.dtypes import DType, as_dtype, bfloat16
from locograd._base.errors import ArgumentError, DataExistsError, ShapeError
from locograd._graph import Node, apply
from locograd._io.zarr.cf import CfEncoding, without_cf_encoding
from locograd._io.zarr.commit import CLAIM, Commit, Draft
from locograd._io.zarr.folders import finish_swap
from locograd._io.zarr.groups import ParentGroups, name_of
from locograd._io.zarr.location import Location, protocols_of
from locograd._io.zarr.metadata import METADATA, ArrayDocuments, array_at, group_at, key_shape, no_array_at
from locograd._io.zarr.reading import DTYPE_ATTRIBUTE, dtype_of
from locograd._ops.layout import detach, with_layout
from locograd._ops.sources import object_input
from locograd._ops.storage import Write
from locograd._runtime.client.session import current_session
from locograd._tensor.evaluation import evaluate, persist_nodes
from locograd._tensor.labels import is_labelled
from locograd._tensor.tensor import Tensor, node_of, tensor_method

_FETCHED_BYTES = 64 << 20


@dataclass(frozen=True)
class _ZarrWriter:
    """The payload of the `Write` op, which stores regions in the draft."""

    draft: Draft
    coding: CfEncoding | None  # of the existing array, if one is being filled
    name: str

    def write(self, region: Region, values: Array) -> None:
        self.draft.check_claim("a worker does not see it as the client does")
        array = array_at(self.draft.location, self.draft.metadata)
        values = self.coding.encode(values, self.name) if self.coding else values
        array[region_slices(region)] = values.view(as_dtype(array.dtype))


@tensor_method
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

    The array appears whole or not at all, and may replace one that `tensor` is read from.

    Parameters
    ----------
    tensor : Tensor
    store : path, URL, or zarr store, group or array
        An existing array is filled, keeping its dtype, chunks, shards and codecs. It must be able to hold the values.
    path : str, optional
        Of the array within the store. With one, the store is a group, which xarray opens.
    dims : sequence of str, optional
        The names of the axes. By default those of the array that is replaced.
    overwrite : bool
        Whether to replace an array that is already there, keeping its attributes. Nothing else is ever replaced.
    storage_options : dict, optional
        For fsspec, with a URL.
    """
    node, target = detach(node_of(tensor)), Location.of(store, path, storage_options)
    dims = getattr(tensor, "dims", None) if dims is None and is_labelled(tensor) else dims
    if dims is not None and len(dims) != node.ndim:
        raise ShapeError(f"to_zarr: dims {tuple(dims)} do not name the axes of shape {node.shape}")
    if target.store.read_only:
        raise ArgumentError(f"{target} was opened read-only")
    if isinstance(target.backend, ZipStore) and not target.backend._is_open and hasattr(target.backend, "_zf"):
        raise ArgumentError(f'{target} is closed; to add to it, open a new ZipStore with mode="a"')
    if target.folder:
        finish_swap(target.folder)
    old, groups = ArrayDocuments.at(target), ParentGroups.around(target)
    is_filling = isinstance(store, zarr.Array) and not path
    if is_filling:
        if old is None:
            raise no_array_at(target)
        metadata, coding = _existing_metadata(node, target, old.array(target), store, dims)
    else:
        _check_replaceable(target, old, overwrite)
        metadata, coding = _new_metadata(node, target, old and old.array(target), groups, dims), None
    if isinstance(target.backend, ZipStore):
        _check_only_adds(target, old, groups, is_filling)
    try:
        Commit(target, metadata, old, groups, partial(_write_chunks, node, coding, target)).run()
    except OSError as error:
        if error.errno and error.filename is None:  # a full disk's error does not say which
            error.filename = str(target)
        raise


def _check_replaceable(target: Location, old: ArrayDocuments | None, overwrite: bool) -> None:
    if old is not None and not overwrite:
        raise DataExistsError(f"{target} already holds an array; pass overwrite=True to replace it")
    if old is None and (group_at(target) or (not target.is_vacant() and not _is_claimed(target))):
        raise DataExistsError(f"{target} exists and is not a zarr array, so it is left alone; choose another path")


def _is_claimed(target: Location) -> bool:
    """Whether a write began here. One that was killed leaves its claim and chunks, but no array."""
    return target.takes_any_key and target.read([CLAIM]) != [None]


def _check_only_adds(target: Location, old: ArrayDocuments | None, groups: ParentGroups, is_filling: bool) -> None:
    if groups.consolidated and not is_filling:
        cause = "its consolidated metadata would have to change"
    elif old and (not is_filling or set(target.names()) - set(METADATA[old.zarr_format])):
        cause = "the array is there already"
    else:
        return
    raise DataExistsError(
        f"{target} is left alone: {cause}, and nothing in a zip file can be replaced. Write a new one"
    )


def _existing_metadata(
    node: Node, target: Location, array: Any, handle: Any, dims: Sequence[str] | None
) -> tuple[Any, CfEncoding]:
    if array.shape != node.shape:
        raise ShapeError(f"to_zarr: shapes {node.shape} and {array.shape}, of the array, differ")
    if dims is not None and tuple(dims) != (names := _dims_of(array)) and set(dims) == set(names):
        raise ArgumentError(f"to_zarr: dims {tuple(dims)} differ from {names}, of the array; transpose the tensor")
    coding = CfEncoding.of(array, dtype_of(array), target)
    if coding.is_packed:
        raise ArgumentError(f"{target} has scale_factor or add_offset, which to_zarr does not apply; write a new array")
    # The keys are those that the caller's array will read, though a write that failed may have left others.
    keys = "chunk_key_encoding" if array.metadata.zarr_format == 3 else "dimension_separator"
    return replace(array.metadata, **{keys: getattr(handle.metadata, keys, getattr(array.metadata, keys))}), coding


def _new_metadata(node: Node, target: Location, old: Any, groups: ParentGroups, dims: Sequence[str] | None) -> Any:
    zarr_format = groups.zarr_format if old is None else old.metadata.zarr_format
    attributes = {} if old is None else without_cf_encoding(old.metadata.attributes, node.dtype)
    attributes = {name: value for name, value in attributes.items() if name != DTYPE_ATTRIBUTE}
    attributes |= {DTYPE_ATTRIBUTE: "bfloat16"} if node.dtype == bfloat16 else {}
    if dims is None and old is not None and old.ndim == node.ndim:
        dims = _dims_of(old)
    # Default names are the array's own, since xarray wants one length for a name throughout a group.
    names = list(dims or (f"{name_of(target) if groups.levels else 'dim'}_{axis}" for axis in range(node.ndim)))
    stored = np.dtype(np.uint16) if node.dtype == bfloat16 else node.dtype
    options: dict[str, Any] = {"dimension_names": names, "fill_value": _rare_value(stored)}
    if zarr_format == 2:
        attributes["_ARRAY_DIMENSIONS"] = names
        options = {"fill_value": np.nan if stored.kind in "fc" else None}  # there xarray takes it for missing data
    chunks = tuple(max(1, *axis) for axis in node.spec.chunks)
    return zarr.create_array(
        MemoryStore(),
        shape=node.shape,
        chunks=chunks,
        dtype=stored,
        zarr_format=zarr_format,
        attributes=attributes,
        **options,
    ).metadata


def _rare_value(dtype: DType) -> Any:
    """An unlikely value, as the fill value: zarr deletes a chunk that is set to it, which would then seem lost."""
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if dtype.kind == "i" else np.iinfo(dtype).max
    return np.nan if dtype.kind in "fc" else False


def _dims_of(array: Any) -> tuple[str, ...]:
    metadata = array.metadata
    return tuple(getattr(metadata, "dimension_names", None) or metadata.attributes.get("_ARRAY_DIMENSIONS", ()))


def _write_chunks(node: Node, coding: CfEncoding | None, target: Location, draft: Draft) -> None:
    """Computes and writes `node`. Two writers in one chunk or shard would lose data, so each task gets whole ones."""
    if not node.spec.size:
        return
    unit = key_shape(array_at(draft.location, draft.metadata))
    sizes = [max(1, max(axis) // size) * size for axis, size in zip(node.spec.chunks, unit, strict=True)]
    aligned = with_layout(node, as_chunks(tuple(sizes), node.shape, node.dtype), node.spec.locales)
    writer = _ZarrWriter(draft, coding, str(target))
    if current_session() is None or not _is_the_clients_own(target):
        evaluate([apply(Write(), aligned, object_input(writer))])
        return
    held = Tensor(persist_nodes([aligned])[0])
    for axis in reversed(range(node.ndim)):
        sizes[axis] = min(node.shape[axis], sizes[axis] * max(1, _FETCHED_BYTES // (prod(sizes) * node.dtype.itemsize)))
    spans = ([(i, min(i + size, n)) for i in range(0, n, size)] for size, n in zip(sizes, node.shape, strict=True))
    for region in product(*spans):
        writer.write(region, np.asarray(held[region_slices(region)].compute()))


def _is_the_clients_own(target: Location) -> bool:
    """Whether a worker would write to a copy of the store, which the client never sees."""
    if isinstance(store := target.backend, FsspecStore):
        return "memory" in protocols_of(store)
    return isinstance(store, MemoryStore | ZipStore) or target.is_icechunk

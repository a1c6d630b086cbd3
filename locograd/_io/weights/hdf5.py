"""Reads and writes HDF5 files with one dataset for each tensor. Nothing outside the file is ever read."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, region_slices
from locograd._base.dtypes import as_dtype, bfloat16
from locograd._base.errors import ArgumentError
from locograd._base.extras import require
from locograd._graph import Node
from locograd._io.common.nesting import MAX_DEPTH, TOO_DEEP
from locograd._io.common.source import BEST_COMPRESSION, FileReader, SourceFile, TextBudget
from locograd._io.weights.slabs import slabs
from locograd._io.zarr.reading import DTYPE_ATTRIBUTE

_BUILT_IN_FILTERS = {1, 2, 3, 4, 5, 6, 32000}  # any other makes HDF5 look for a plug-in to run


def _h5py() -> Any:
    return require("h5py", "hdf5", "an .h5 file")


class _Dataset(FileReader):
    """Reads regions of one HDF5 dataset."""

    def read(self, region: Region) -> Array:
        with _open_file(self.source) as file:
            values = file[self.name][region_slices(region)]
        return np.asarray(values, as_dtype(values.dtype)).view(self.dtype)


@contextmanager
def _open_file(source: SourceFile) -> Iterator[Any]:
    with source.parsing("HDF5", OSError, KeyError, RuntimeError) as raw, _h5py().File(raw, "r") as file:
        yield file


def read(source: SourceFile) -> dict[str, Any]:
    h5py, state, budget = _h5py(), {}, TextBudget(source)
    names: list[str] = []

    def ends_the_walk(name: str) -> bool | None:
        names.append(name)
        return name.count("/") > MAX_DEPTH or None

    with _open_file(source) as file:
        if file.visit_links(ends_the_walk):
            raise source.fault(TOO_DEEP)
        for name in names:
            if not isinstance(file.get(name, getlink=True), h5py.HardLink):
                raise source.fault(f"{name!r} is a link to somewhere else, which is never followed")
            if isinstance(member := file[name], h5py.Dataset):
                state[name] = _load_dataset(source, name, member, budget)
    return state


def _load_dataset(source: SourceFile, name: str, dataset: Any, budget: TextBudget) -> Any:
    """A lazy tensor, or a NumPy array of text."""
    settings = dataset.id.get_create_plist()
    if dataset.is_virtual or settings.get_external_count():
        raise source.fault(f"{name!r} has its values in other files, which are never read")
    filters = {settings.get_filter(index)[0] for index in range(settings.get_nfilters())}
    if filters - _BUILT_IN_FILTERS:
        raise source.fault(f"{name!r} needs the HDF5 plug-in {min(filters - _BUILT_IN_FILTERS)}, which is never loaded")
    is_text = _h5py().check_string_dtype(dataset.dtype) is not None
    shape, dtype = source.shape(name, dataset.shape), dataset.dtype if is_text else source.dtype(name, dataset.dtype)
    capacity = min(dataset.id.get_storage_size(), source.size) * (BEST_COMPRESSION if filters else 1)
    needed = prod(shape) * dtype.itemsize
    if needed and dataset.chunks:  # HDF5 would give zeros for a chunk that was never written
        count = prod(-(-length // size) for length, size in zip(shape, dataset.chunks, strict=True))
        capacity *= dataset.id.get_num_chunks() >= count
    if needed > capacity:
        raise source.fault(f"{name!r} claims {needed} bytes, which the file does not hold")
    if is_text:
        budget.take(name, needed)
        texts = np.asarray(dataset.asstr("utf-8", "surrogateescape")[()], object)
        budget.take(name, 4 * texts.size * max(map(len, texts.flat), default=0))
        return texts.astype(str)
    is_bfloat16 = dtype == np.uint16 and DTYPE_ATTRIBUTE in dataset.attrs
    return _Dataset(source, name, shape, bfloat16 if is_bfloat16 else dtype).as_tensor()


@contextmanager
def _create_file(path: Path) -> Iterator[Any]:
    try:
        with path.open("w+b") as raw, _h5py().File(raw, "w") as file:
            yield file
    except SystemError as error:  # after a failed write, h5py goes on using the file with the error still pending
        if isinstance(error.__cause__, OSError):
            raise error.__cause__ from None
        raise


def write(nodes: dict[str, Node], path: Path) -> None:
    for name in nodes:
        parts = name.split("/")
        if name.count("/") > MAX_DEPTH:
            raise ArgumentError(f"{name!r:.60} cannot be a name in an HDF5 file: {TOO_DEEP}")
        if {"", "."} & set(parts) or "\0" in name or any("/".join(parts[:n]) in nodes for n in range(1, len(parts))):
            raise ArgumentError(f"{name!r} cannot be a name in this HDF5 file, where a slash stands for a group")
    with _create_file(path) as file:
        for name, region, values in slabs(nodes):
            stored = values.view(np.uint16) if values.dtype == bfloat16 else values
            if name not in file:
                file.create_dataset(name, nodes[name].shape, stored.dtype)
                if values.dtype == bfloat16:
                    file[name].attrs[DTYPE_ATTRIBUTE] = "bfloat16"
            file[name][region_slices(region)] = stored

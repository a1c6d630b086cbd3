"""Reads and writes NPZ files, NumPy's zip archives of NPY files."""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import groupby
from math import prod
from operator import itemgetter
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, Shape, region_slices
from locograd._base.dtypes import bfloat16
from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd._graph import Node
from locograd._io.common.source import BEST_COMPRESSION, FileReader, SourceFile, TextBudget
from locograd._io.npy import HEADER_BYTES, parse_header
from locograd._io.weights.slabs import little_endian, slabs


class _Member(FileReader):
    """Reads one NPY file of the archive. It may be compressed, so it is always read whole."""

    @property
    def stored_chunks(self) -> Shape:
        return self.shape

    def read(self, region: Region) -> Array:
        with _open_archive(self.source) as archive, archive.open(self.name) as member:  # reading it all checks its CRC
            return np.asarray(npy.read_array(member, allow_pickle=False)[region_slices(region)], self.dtype, order="C")


@contextmanager
def _open_archive(source: SourceFile) -> Iterator[zipfile.ZipFile]:
    errors = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, SyntaxError, TokenError)
    with source.parsing("NPZ", *errors) as file, zipfile.ZipFile(file) as archive:
        yield archive


def read(source: SourceFile) -> dict[str, Any]:
    state, budget = {}, TextBudget(source)
    with _open_archive(source) as archive:
        for entry in archive.infolist():
            _check_entry(source, entry)
            if entry.is_dir():
                continue
            if (name := entry.filename.removesuffix(".npy")) in state:
                raise source.fault("a name appears twice")
            state[name] = _load_member(source, archive, entry, budget)
    return state


def _check_entry(source: SourceFile, entry: zipfile.ZipInfo) -> None:
    name = entry.filename
    if (ratio := {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: BEST_COMPRESSION}.get(entry.compress_type)) is None:
        raise source.fault(f"{name!r} is compressed in a way that NumPy does not write")
    if entry.comment:  # NumPy writes none; a damaged length makes one of the entries that follow
        raise source.fault(f"its list of arrays is damaged after {name!r}")
    if entry.file_size > ratio * min(entry.compress_size, source.size):
        raise source.fault(f"{name!r} claims {entry.file_size} bytes, more than the file can hold")


def _load_member(source: SourceFile, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, budget: TextBudget) -> Any:
    """A lazy tensor; or else what `numpy.load` gives: an array of text or dates, or the bytes of another file."""
    name = entry.filename
    with archive.open(entry) as member:
        start = member.read(HEADER_BYTES)
    if not name.endswith(".npy") and not start.startswith(npy.MAGIC_PREFIX):
        budget.take(name, entry.file_size)
        return archive.read(entry)
    lengths, _, stored, _ = parse_header(source, name, start, entry.file_size)
    shape = source.shape(name, lengths)
    if stored.kind in "USMm":
        budget.take(name, prod(shape) * max(stored.itemsize, 1))
        with archive.open(entry) as member:
            return npy.read_array(member, allow_pickle=False)
    return _Member(source, name, shape, source.dtype(name, stored)).as_tensor(divisible=False)


def write(nodes: dict[str, Node], path: Path) -> None:
    for name, node in nodes.items():
        if node.dtype == bfloat16:
            raise UnsupportedTypeError(f"{name!r} is bfloat16, which NPZ lacks; convert it, or save as .safetensors")
        if "\0" in name:
            raise ArgumentError(f"{name!r} cannot be a name in an NPZ file")
    with zipfile.ZipFile(path, "w") as archive:
        for name, parts in groupby(slabs(nodes), itemgetter(0)):
            header = {"descr": nodes[name].dtype.newbyteorder("<").str, "fortran_order": False}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header | {"shape": nodes[name].shape})
                for _, _, values in parts:
                    member.write(little_endian(values))

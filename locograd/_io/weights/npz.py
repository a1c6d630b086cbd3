"""NumPy's archives of NPY files."""

import io
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
from locograd._base.dtypes import DType, bfloat16
from locograd._base.errors import ArgumentError, LocogradError, UnsupportedTypeError
from locograd._graph import Node
from locograd._io.common.nesting import MAX_DEPTH
from locograd._io.common.source import BEST_COMPRESSION, SourceFile, file_tensor
from locograd._io.npy import LARGEST_HEADER
from locograd._io.weights.slabs import little_endian, slabs
from locograd._io.weights.text import TextAllowance

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError)
_HEADER_ERRORS = (ValueError, OverflowError, SyntaxError, TypeError, TokenError)


@dataclass(frozen=True)
class _Member:
    source: SourceFile
    name: str
    shape: Shape
    dtype: DType

    @property
    def stored_chunks(self) -> Shape:
        return self.shape

    def read(self, region: Region) -> Array:
        with _archive(self.source) as archive, archive.open(self.name) as member:  # to its end, which checks its CRC
            return np.asarray(npy.read_array(member, allow_pickle=False)[region_slices(region)], self.dtype, order="C")


@contextmanager
def _archive(source: SourceFile) -> Iterator[zipfile.ZipFile]:
    with source.opened() as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield archive
        except LocogradError:
            raise
        except (*_ZIP_ERRORS, *_HEADER_ERRORS) as error:
            raise source.fault(f"it is cut short, damaged or no NPZ file ({error})") from None


def read(source: SourceFile) -> dict[str, Any]:
    state, allowance = {}, TextAllowance(source)
    with _archive(source) as archive:
        for entry in archive.infolist():
            _check(source, entry)
            if entry.is_dir():
                continue
            if (name := entry.filename.removesuffix(".npy")) in state:
                raise source.fault("a name appears twice")
            state[name] = _member(source, archive, entry, allowance)
    return state


def _check(source: SourceFile, entry: zipfile.ZipInfo) -> None:
    name = entry.filename
    if (ratio := {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: BEST_COMPRESSION}.get(entry.compress_type)) is None:
        raise source.fault(f"{name!r} is compressed in a way that NumPy does not write")
    if entry.comment:  # NumPy writes none; a damaged length makes one of the entries that follow
        raise source.fault(f"its list of arrays is damaged after {name!r}")
    if entry.file_size > ratio * min(entry.compress_size, source.size):
        raise source.fault(f"{name!r} claims {entry.file_size} bytes, more than the file can hold")


def _member(source: SourceFile, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, allowance: TextAllowance) -> Any:
    """A lazy tensor; or else what `numpy.load` gives: an array of text or dates, or the bytes of another file."""
    name = entry.filename
    with archive.open(entry) as member:
        start = io.BytesIO(member.read(LARGEST_HEADER))
    if not name.endswith(".npy") and not start.getvalue().startswith(npy.MAGIC_PREFIX):
        allowance.take(name, entry.file_size)
        return archive.read(entry)
    try:
        header = npy.read_array_header_1_0 if npy.read_magic(start) == (1, 0) else npy.read_array_header_2_0
        lengths, _, stored = header(start)
    except (*_HEADER_ERRORS, RecursionError, MemoryError) as error:  # the last is how Python's parser overflows
        raise source.fault(
            f"the header of {name!r} is damaged, or beyond the limits of {LARGEST_HEADER:,} bytes "
            f"and {MAX_DEPTH} levels ({error!s:.200})"
        ) from None
    if stored.hasobject:
        raise source.fault(f"{name!r} holds pickled objects, which are never loaded; save numbers instead")
    shape, held = source.shape(name, lengths), entry.file_size - start.tell()
    if held != (needed := prod(shape) * stored.itemsize):
        raise source.fault(f"{name!r} has {held} bytes of data, but its header describes {needed}")
    if stored.kind in "USMm":
        allowance.take(name, max(needed, prod(shape)))
        with archive.open(entry) as member:
            return npy.read_array(member, allow_pickle=False)
    return file_tensor(_Member(source, name, shape, source.dtype(name, stored)), divisible=False)


def write(nodes: dict[str, Node], path: Path) -> None:
    for name, node in nodes.items():
        if node.dtype == bfloat16:
            raise UnsupportedTypeError(f"{name!r} is bfloat16, which NPZ lacks; convert it, or save as .safetensors")
        if "\0" in name:
            raise ArgumentError(f"{name!r} cannot be a name in an NPZ file")
    with zipfile.ZipFile(path, "w") as archive:
        for name, pieces in groupby(slabs(nodes), itemgetter(0)):
            header = {"descr": nodes[name].dtype.newbyteorder("<").str, "fortran_order": False}
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array_header_1_0(member, header | {"shape": nodes[name].shape})
                for _, _, values in pieces:
                    member.write(little_endian(values))

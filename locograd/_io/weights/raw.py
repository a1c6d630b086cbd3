"""Formats that store raw little-endian values after a header: safetensors, dlprimitives' DLP and ChAI's ``.chdata``.

The safetensors library writes only tensors that are all in memory, so they are streamed here without it.
"""

import json
import struct
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.chunks import Region, region_shape, region_size, region_slices
from locograd._base.dtypes import COMPLEX64, FLOAT32, FLOAT64, DType, bfloat16
from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd._graph import Node
from locograd._io.common.nesting import parse_json
from locograd._io.common.source import MOST_AXES, FileReader, SourceFile, is_count
from locograd._io.weights.slabs import little_endian, slabs
from locograd._tensor.tensor import Tensor

_LARGEST_HEADER = 100_000_000  # safetensors' own limit
_SAFETENSORS_METADATA = "__metadata__"
_SAFETENSORS_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": bfloat16,
    "C64": COMPLEX64,
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
_DLP_MAGIC = b"DLPW"
_DLP_DTYPES = {dtype.name: dtype for dtype in _SAFETENSORS_DTYPES.values() if dtype != COMPLEX64}
_DLP_DTYPES |= {"half": np.dtype("f2"), "float": FLOAT32, "double": FLOAT64}


@dataclass(frozen=True)
class _RawReader(FileReader):
    """Reads row-major little-endian values that begin at the byte `start`."""

    start: int

    def read(self, region: Region) -> Array:
        if not region_size(region):
            return np.empty(region_shape(region), self.dtype)
        code = f"{'c' if self.dtype.kind == 'c' else 'u'}{self.dtype.itemsize}"
        with self.source.open() as file:
            mapped = np.memmap(file, f"<{code}", "r", self.start, (prod(self.shape),))
            bits = np.array(mapped.reshape(self.shape)[region_slices(region)], f"={code}", order="C")
        return bits.astype(bool) if self.dtype.kind == "b" else bits.view(self.dtype)


def _json_header(source: SourceFile, length: int) -> dict[str, Any]:
    """The JSON object of `length` bytes that follows the file's first eight."""
    if length > _LARGEST_HEADER:
        raise source.fault(f"its header claims {length:,} bytes, and the limit is {_LARGEST_HEADER:,}")
    if 8 + length > source.size:
        raise source.fault(f"its header claims {length} bytes of the file's {source.size}; it is cut short or damaged")
    content = source.read(8, 8 + length)
    try:
        header = parse_json(content.decode(), object_pairs_hook=_without_duplicates)
    except ValueError as error:
        raise source.fault(f"its header is damaged ({error})") from None
    if not isinstance(header, dict):
        raise source.fault("its header is no JSON object")
    return header


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(result := dict(pairs)) < len(pairs):
        raise ValueError("a name appears twice")
    return result


def _tensor_at(source: SourceFile, name: str, entry: Any, dtypes: dict[str, DType], start: int, size: int) -> Tensor:
    """The tensor that a header's `entry` describes, if `size` bytes from `start` can hold it."""
    if (dtype := dtypes.get(entry["dtype"])) is None:
        raise source.fault(f"{name!r} has dtype {entry['dtype']}, which tensors cannot have")
    shape = source.shape(name, entry["shape"])
    if size != (needed := prod(shape) * dtype.itemsize):
        raise source.fault(f"{name!r} is {dtype} of shape {shape}, which takes {needed} bytes, but has {size}")
    if start + size > source.size:
        raise source.fault(f"{name!r} ends at byte {start + size}, but it is cut short at {source.size}")
    return _RawReader(source, name, shape, dtype, start).as_tensor()


def _check_dtypes(format_name: str, nodes: dict[str, Node], dtypes: dict[str, DType]) -> None:
    for name, node in nodes.items():
        if node.dtype not in dtypes.values():
            raise UnsupportedTypeError(f"{name!r} is {node.dtype}, which {format_name} lacks; save it as .npz or .h5")


def _write(path: Path, header: bytes, nodes: dict[str, Node]) -> None:
    with path.open("wb") as file:
        file.write(header)
        file.writelines(little_endian(values) for _, _, values in slabs(nodes))


def read_safetensors(source: SourceFile) -> dict[str, Tensor]:
    length = int.from_bytes(source.read(0, 8), "little")
    header, data = _json_header(source, length), 8 + length
    header.pop(_SAFETENSORS_METADATA, None)
    tensors, spans = {}, []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(), "shape": _, "data_offsets": [a, b]} if is_count(a) and is_count(b):
                tensors[name] = _tensor_at(source, name, entry, _SAFETENSORS_DTYPES, data + a, b - a)
                spans.append((a, b))
            case _:
                raise source.fault(f"{name!r} lacks a valid dtype, shape or data_offsets")
    spans.sort()
    if [0, *(stop for _, stop in spans)] != [*(start for start, _ in spans), source.size - data]:
        raise source.fault("its tensors overlap, or leave bytes over")
    return tensors


def write_safetensors(nodes: dict[str, Node], path: Path) -> None:
    if _SAFETENSORS_METADATA in nodes:
        raise ArgumentError(f"safetensors reserves the name {_SAFETENSORS_METADATA}")
    _check_dtypes("safetensors", nodes, _SAFETENSORS_DTYPES)
    widest_first = dict(sorted(nodes.items(), key=lambda item: -item[1].dtype.itemsize))  # so each is aligned
    header: dict[str, Any] = {_SAFETENSORS_METADATA: {"format": "pt"}} | dict.fromkeys(nodes)  # PyTorch's layouts
    codes, start = {dtype: code for code, dtype in _SAFETENSORS_DTYPES.items()}, 0
    for name, node in widest_first.items():
        stop = start + node.spec.nbytes
        header[name], start = {"dtype": codes[node.dtype], "shape": node.shape, "data_offsets": [start, stop]}, stop
    content = json.dumps(header).encode()
    content += b" " * (-len(content) % 8)
    _write(path, len(content).to_bytes(8, "little") + content, widest_first)


def read_dlp(source: SourceFile) -> dict[str, Tensor]:
    if (magic := source.read(0, 4)) != _DLP_MAGIC:
        raise source.fault(f"a DLP file starts with {_DLP_MAGIC!r}, and this one with {magic!r}")
    length = int.from_bytes(source.read(4, 8), "big")
    if not isinstance(entries := _json_header(source, length).get("tensors"), dict):
        raise source.fault("its header lists no tensors")
    tensors, spans = {}, set()
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(), "shape": _, "size": size, "start": at} if is_count(size) and is_count(at):
                tensors[name] = _tensor_at(source, name, entry, _DLP_DTYPES, 8 + length + at, size)
                spans.add((at, at + size))
            case _:
                raise source.fault(f"{name!r} lacks a valid dtype, shape, size or start")
    if any(first[1] > second[0] for first, second in pairwise(sorted(spans))):
        raise source.fault("its tensors overlap")
    return tensors


def write_dlp(nodes: dict[str, Node], path: Path) -> None:
    _check_dtypes("DLP", nodes, _DLP_DTYPES)
    entries, start = {}, 0
    for name, node in nodes.items():
        dtype = "float" if node.dtype == FLOAT32 else node.dtype.name
        entries[name] = {"dtype": dtype, "shape": node.shape, "size": node.spec.nbytes, "start": start}
        start += node.spec.nbytes
    content = json.dumps({"tensors": entries}).encode()
    _write(path, _DLP_MAGIC + len(content).to_bytes(4, "big") + content, nodes)


def chdata_files(path: Path) -> list[Path]:
    """The files of a ChAI model, which is a folder with one for each tensor. Empty for any other path."""
    if path.suffix == ".chdata" and path.is_file():
        return [path]
    files = sorted(file for file in path.glob("*.chdata") if not file.name.startswith("._"))  # macOS adds those
    return [] if files and (path / "zarr.json").exists() else files


def read_chdata(source: SourceFile) -> Tensor:
    name, rank = source.path.stem, int.from_bytes(source.read(0, 8), "little")
    if rank > MOST_AXES or (start := 8 + 8 * rank) > source.size:
        raise source.fault(f"its header claims {rank} axes in {source.size} bytes; it is cut short or damaged")
    shape = source.shape(name, struct.unpack(f"<{rank}q", source.read(8, start)))
    for dtype in (FLOAT32, FLOAT64):
        if prod(shape) * dtype.itemsize == source.size - start:
            return _RawReader(source, name, shape, dtype, start).as_tensor()
    raise source.fault(f"{source.size - start} bytes are neither float32 nor float64 values of shape {shape}")

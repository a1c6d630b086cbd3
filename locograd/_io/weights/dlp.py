"""The weight files of dlprimitives."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np

from locograd._base.dtypes import FLOAT32, FLOATS
from locograd._graph import Node
from locograd._io.common.source import RawReader, SourceFile, file_tensor, is_count
from locograd._io.weights.slabs import little_endian, slabs
from locograd._tensor.tensor import Tensor

_MAGIC = b"DLPW"
_DTYPES = {
    **{dtype.name: dtype for dtype in (*FLOATS, *map(np.dtype, ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"]))},
    "float": FLOAT32,
    "half": np.dtype("f2"),
    "double": np.dtype("f8"),
}


def read(source: SourceFile) -> dict[str, Tensor]:
    with source.opened() as file:
        magic, length = file.read(4), int.from_bytes(file.read(4), "big")
    if magic != _MAGIC:
        raise source.fault(f"a DLP file starts with {_MAGIC!r}, and this one with {magic!r}")
    if not isinstance(entries := source.header(8, length).get("tensors"), dict):
        raise source.fault("its header lists no tensors")
    readers, spans = {}, set()
    for name, entry in entries.items():
        match entry:
            case {"dtype": str(dtype), "shape": shape, "size": size, "start": at} if is_count(size) and is_count(at):
                if dtype not in _DTYPES:
                    raise source.fault(f"{name!r} has dtype {dtype}, which tensors cannot have")
                readers[name] = RawReader.checked(source, name, shape, _DTYPES[dtype], 8 + length + at, size)
                spans.add((at, at + size))
            case _:
                raise source.fault(f"{name!r} lacks a valid dtype, shape, size or start")
    if any(first[1] > second[0] for first, second in pairwise(sorted(spans))):
        raise source.fault("its tensors overlap")
    return {name: file_tensor(reader) for name, reader in readers.items()}


def write(nodes: dict[str, Node], path: Path) -> None:
    entries, start = {}, 0
    for name, node in nodes.items():
        dtype = "float" if node.dtype == FLOAT32 else node.dtype.name
        entries[name] = {"dtype": dtype, "shape": node.shape, "size": node.spec.nbytes, "start": start}
        start += node.spec.nbytes
    content = json.dumps({"tensors": entries}).encode()
    with path.open("wb") as file:
        file.write(_MAGIC + len(content).to_bytes(4, "big") + content)
        file.writelines(little_endian(values) for _, _, values in slabs(nodes))

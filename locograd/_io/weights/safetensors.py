"""Safetensors files. The library of that name writes only what is all in memory, so this streams them itself."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from locograd._base.dtypes import bfloat16
from locograd._base.errors import ArgumentError
from locograd._graph import Node
from locograd._io.common.source import RawReader, SourceFile, file_tensor, is_count
from locograd._io.weights.slabs import little_endian, slabs
from locograd._tensor.tensor import Tensor

_DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": bfloat16,
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_METADATA = "__metadata__"


def read(source: SourceFile) -> dict[str, Tensor]:
    with source.opened() as file:
        length = int.from_bytes(file.read(8), "little")
    header, data = source.header(8, length), 8 + length
    header.pop(_METADATA, None)
    readers, spans = {}, []
    for name, entry in header.items():
        match entry:
            case {"dtype": str(dtype), "shape": shape, "data_offsets": [a, b]} if is_count(a) and is_count(b):
                if dtype not in _DTYPES:
                    raise source.fault(f"{name!r} has dtype {dtype}, which tensors cannot have")
                readers[name] = RawReader.checked(source, name, shape, _DTYPES[dtype], data + a, b - a)
                spans.append((a, b))
            case _:
                raise source.fault(f"{name!r} lacks a valid dtype, shape or data_offsets")
    spans.sort()
    if [0, *(stop for _, stop in spans)] != [*(start for start, _ in spans), source.size - data]:
        raise source.fault("its tensors overlap, or leave bytes over")
    return {name: file_tensor(reader) for name, reader in readers.items()}


def write(nodes: dict[str, Node], path: Path) -> None:
    if _METADATA in nodes:
        raise ArgumentError(f"safetensors reserves the name {_METADATA}")
    widest_first = dict(sorted(nodes.items(), key=lambda item: -item[1].dtype.itemsize))  # so each is aligned
    header: dict[str, Any] = {_METADATA: {"format": "pt"}} | dict.fromkeys(nodes)  # the layouts are PyTorch's
    start = 0
    for name, node in widest_first.items():
        stop = start + node.spec.nbytes
        header[name], start = {"dtype": _NAMES[node.dtype], "shape": node.shape, "data_offsets": [start, stop]}, stop
    content = json.dumps(header).encode()
    content += b" " * (-len(content) % 8)
    with path.open("wb") as file:
        file.write(len(content).to_bytes(8, "little") + content)
        file.writelines(little_endian(values) for _, _, values in slabs(widest_first))

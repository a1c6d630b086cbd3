"""The models of ChAI: a folder with one ``.chdata`` file for each tensor."""

import struct
from math import prod
from pathlib import Path

from locograd._base.dtypes import FLOAT32, FLOAT64
from locograd._io.common.source import MOST_AXES, RawReader, SourceFile, file_tensor
from locograd._tensor.tensor import Tensor

_SUFFIX = ".chdata"


def _files(path: Path) -> list[Path]:
    if path.suffix == _SUFFIX and path.is_file():
        return [path]
    return sorted(file for file in path.glob(f"*{_SUFFIX}") if not file.name.startswith("._"))  # macOS adds those


def is_model(path: Path) -> bool:
    return bool(_files(path)) and not (path / "zarr.json").exists()


def read(path: Path) -> dict[str, Tensor]:
    return {file.stem: file_tensor(_reader(SourceFile.of(file))) for file in _files(path)}


def _reader(source: SourceFile) -> RawReader:
    with source.opened() as file:
        rank = int.from_bytes(file.read(8), "little")
        if rank > MOST_AXES or (start := 8 + 8 * rank) > source.size:
            raise source.fault(f"its header claims {rank} axes in {source.size} bytes; it is cut short or damaged")
        shape = source.shape(source.path.stem, struct.unpack(f"<{rank}q", file.read(8 * rank)))
    for dtype in (FLOAT32, FLOAT64):
        if prod(shape) * dtype.itemsize == source.size - start:
            return RawReader(source, start, shape, dtype)
    raise source.fault(f"{source.size - start} bytes are neither float32 nor float64 values of shape {shape}")

"""A model in several safetensors files, with the JSON index by which `transformers` lists them."""

from pathlib import Path

from locograd._base.errors import ArgumentError
from locograd._io.common.nesting import parse_json
from locograd._io.common.source import SourceFile, local_path
from locograd._io.weights.raw import read_safetensors
from locograd._tensor.tensor import Tensor

_SUFFIX = ".safetensors.index.json"
_LARGEST_INDEX = 100_000_000  # bytes, as for a safetensors header


def index_at(path: Path) -> Path | None:
    """`path` if it names an index, or a folder's only one."""
    found = [path] if path.name.lower().endswith(_SUFFIX) else list(path.glob(f"*{_SUFFIX}"))
    if len(found) > 1 and not (path / "zarr.json").exists():
        raise ArgumentError(f"{path} holds several models; name one of {', '.join(sorted(x.name for x in found))}")
    return next(iter(found), None)


def read_shards(index: Path) -> dict[str, Tensor]:
    source = SourceFile.of(local_path(index))
    if source.size > _LARGEST_INDEX:
        raise source.fault(f"it has {source.size:,} bytes, and the limit is {_LARGEST_INDEX:,}")
    try:
        document = parse_json(source.read(0, source.size).decode("utf-8-sig"))
    except ValueError as error:
        raise source.fault(f"it is not JSON ({error})") from None
    files = document.get("weight_map") if isinstance(document, dict) else None
    if not isinstance(files, dict) or not all(isinstance(x, str) and Path(x).name == x for x in files.values()):
        raise source.fault("its weight_map does not give, for each tensor, the name of a file in the same folder")
    shards = {file: read_safetensors(SourceFile.of(local_path(index.parent / file))) for file in set(files.values())}
    for name, file in files.items():
        if name not in shards[file]:
            raise source.fault(f"it lists {name!r} in {file}, which has no such tensor")
    return {name: shards[file][name] for name, file in files.items()}

"""The local files that a computation reads or writes: whether the workers see them, and whether they changed."""

import dataclasses
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any


def local_paths(payload: Any) -> Iterator[Path]:
    """The files and folders that a reader or a writer names."""
    if isinstance(path := getattr(payload, "folder", payload), Path):
        yield path
    elif dataclasses.is_dataclass(payload):
        for field in dataclasses.fields(payload):
            yield from local_paths(getattr(payload, field.name))


def absent(paths: Iterable[Path]) -> list[Path]:
    return [path for path in paths if not os.path.exists(path)]


def unchanged_since(path: Path, nanoseconds: int) -> bool:
    try:
        return all(item.stat().st_ctime_ns <= nanoseconds for item in (path, *path.rglob("*")))
    except OSError:
        return False

"""The local paths that callbacks write to."""

import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from typing import Any

from locograd._base.errors import ArgumentError


def local_path(owner: object, path: Any) -> Path:
    """Absolute, so that it stays the same if the program changes its working directory."""
    if not isinstance(path, str | os.PathLike) or "://" in str(path) or not str(path):
        raise ArgumentError(f"{type(owner).__name__} takes a path on a local or shared disk, not {path!r}")
    return Path(path).expanduser().resolve()


def set_aside(paths: Sequence[Path]) -> None:
    """Moves what an earlier run left in a folder to a new subfolder: ``earlier-1``, ``earlier-2`` and so on."""
    if paths:
        folder = next(each for number in count(1) if not (each := paths[0].with_name(f"earlier-{number}")).exists())
        folder.mkdir()
        for path in paths:
            path.rename(folder / path.name)

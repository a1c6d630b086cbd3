"""Where compiled kernels are kept. What lies there is run, so each user and kind of processor has a folder apart."""

import hashlib
import os
import stat
import sys
import tempfile
from functools import cache
from pathlib import Path

from locograd._base.settings import setting


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def stored(text: str) -> Path:
    """A source file, named by its content: numba caches only what comes from a file. OSError if there is no place."""
    path = _folder() / f"locograd_kernel_{digest(text)}.py"
    if not path.exists() or path.read_text() != text:
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            draft.write(text)
        os.utime(draft.name, (1e9, 1e9))  # numba's cache goes stale if two workers' files differ in age
        os.replace(draft.name, path)
    return path


def is_trusted(folder: Path) -> bool:
    """Whether nobody else can put a file into it, or another folder in its place."""
    if (user := _user()) is None:  # Windows, where a user's home is private
        return True
    own, above = folder.stat(), folder.parent.stat()
    is_enclosed = above.st_uid == user and not above.st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    is_closed = is_enclosed or not own.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    return own.st_uid == user and above.st_uid in (user, 0) and is_closed


def _user() -> int | None:
    return os.geteuid() if hasattr(os, "geteuid") else None


def _folder() -> Path:
    root = Path(setting("kernel-cache") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "locograd"))
    try:
        root = root.expanduser()
    except RuntimeError as error:  # a container's user may have no home
        raise FileNotFoundError(root) from error
    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    if _user() is not None and root.stat().st_uid not in (_user(), 0):
        raise PermissionError(f"{root} is another user's")
    folder = root / digest(f"{_user()} {_target()}")
    folder.mkdir(exist_ok=True, mode=0o700)
    if not is_trusted(folder):
        raise PermissionError(f"others can write to {folder}")
    return folder


@cache
def _target() -> str:
    """What the code is compiled for and by. numba's own index of these goes wrong when two hosts write it at once."""
    import numba
    from numba.core.registry import cpu_target

    return f"{cpu_target.target_context.codegen().magic_tuple()} {numba.__version__} {sys.implementation.cache_tag}"

"""The on-disk cache of compiled CPU kernels: one checksummed file for each, which never needs deleting.

A file's name is a digest of the caller's key and of all source code that kernels can reach, so a stale entry is never
found. A damaged one counts as missing, and is overwritten. What lies here is run, so the folder must be private.
"""

import hashlib
import os
import re
import stat
import tempfile
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from locograd._base.settings import setting

_PACKAGE = Path(__file__).parents[1]
_IMPORTED_AT = time.time()
_IMPORT = re.compile(rb"(?:from|import) locograd(?:\.| import )(\w+)")


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def load(key: str) -> bytes | None:
    """What was saved under `key`, if it is there and whole."""
    with suppress(OSError):
        checksum, _, data = _path_for(key).read_bytes().partition(b"\n")
        if checksum == digest(key.encode() + data).encode():
            return data
    return None


def save(key: str, data: bytes) -> None:
    """Without a usable folder this does nothing, and each process compiles for itself."""
    with suppress(OSError):
        path = _path_for(key)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # other workers may be writing the same entry
            draft = Path(folder, path.name)
            draft.write_bytes(digest(key.encode() + data).encode() + b"\n" + data)
            draft.replace(path)


def _path_for(key: str) -> Path:
    return _private_folder() / f"{digest(f'{_source_digest()} {key}'.encode())}.kernel"


def source_files() -> dict[Path, bytes]:
    """The files of `_kernels`, and of each part of the package that it imports, directly or not."""
    files: dict[Path, bytes] = {}
    parts = ["_kernels"]
    for part in parts:
        for path in sorted([*_PACKAGE.glob(f"{part}.py"), *_PACKAGE.glob(f"{part}/**/*.py")]):
            files[path] = path.read_bytes()
            parts += sorted({name.decode() for name in _IMPORT.findall(files[path])}.difference(parts))
    return files


@cache
def _sources() -> tuple[list[Path], str]:
    files = source_files()
    return list(files), digest(b"\0".join(files.values()))


def _source_digest() -> str:
    """Raise OSError after an edit or an upgrade under this process, whose code would be saved under another's digest.

    It is checked each time, since kernels are imported late. An installer can set a file's mtime, but not its ctime.
    """
    paths, result = _sources()
    changes = [at for status in map(os.stat, paths) for at in (status.st_mtime, status.st_ctime) if at > _IMPORTED_AT]
    if not paths or any(at <= time.time() for at in changes):
        raise OSError("the sources on disk may not be those that were imported")
    return result


def _private_folder() -> Path:
    """Raise OSError unless nobody else can put a file into it, or another folder in its place."""
    root = Path(setting("kernel-cache") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "locograd"))
    try:
        root = root.expanduser()
    except RuntimeError as error:  # a container's user may have no home
        raise FileNotFoundError(root) from error
    root.mkdir(parents=True, exist_ok=True, mode=0o700)
    if not hasattr(os, "geteuid"):  # Windows, where a user's home is private
        return root
    user, above = os.geteuid(), root.stat()
    if above.st_uid not in (user, 0):
        raise PermissionError(f"{root} is another user's")
    folder = root / f"user-{user}"
    folder.mkdir(exist_ok=True, mode=0o700)
    own = folder.stat()
    is_enclosed = above.st_uid == user and not above.st_mode & (stat.S_IXGRP | stat.S_IXOTH)
    if own.st_uid != user or (own.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_enclosed):
        raise PermissionError(f"others can write to {folder}")
    return folder

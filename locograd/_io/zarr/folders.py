"""Replaces a local array atomically, by writing a draft beside its folder and renaming that.

The draft is ``.NAME.OWNER.TOKEN.partial/new`` beside the folder. That outer folder is no group, so no reader takes
what it holds for an array of the store.
"""

import glob
import os
import shutil
import socket
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from locograd._io.common.atomic import flush, new_token


def can_be_swapped(folder: Path) -> bool:
    return not folder.exists() or (os.access(folder.parent, os.W_OK) and not os.path.ismount(folder))


@contextmanager
def draft_beside(folder: Path) -> Iterator[Path]:
    """An empty folder with the permissions of `folder`, which is removed unless `swap` has moved it."""
    beside = next(parent for parent in folder.parents if parent.is_dir())
    _remove_drafts_of_the_dead(beside, folder.name)
    draft = beside / f"{_prefix(folder.name)}{_host()}-{os.getpid()}.{new_token()}.partial" / "new"
    try:
        draft.mkdir(parents=True)
        if folder.exists():
            _copy_access(folder, draft)
        yield draft
    finally:
        if draft.with_name("old").exists() and not folder.exists():
            draft.with_name("old").rename(folder)
        shutil.rmtree(draft.parent, ignore_errors=True)


def take_over(draft: Path, folder: Path, document: str, is_own: Callable[[str], bool]) -> None:
    """Give `draft` the files of `folder` that are not the old array's own, and give its own the old ones' modes."""
    model = folder / document
    is_alike = _access(model) == _access(next(path for path in draft.iterdir() if path.is_file()))
    for path in [*draft.rglob("*"), draft]:
        if not is_alike and path != draft:
            _copy_access(model if path.is_file() else folder, path)
        flush(path)  # the old array is about to go, so the new one must outlast a power failure
    for path in folder.rglob("*"):
        if (path.is_symlink() or not path.is_dir()) and not is_own((name := path.relative_to(folder)).as_posix()):
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, draft / name, follow_symlinks=False)


def swap(draft: Path, folder: Path, *, replace: bool) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    if replace:
        folder.rename(draft.with_name("old"))
    elif folder.exists():
        folder.rmdir()  # which fails if another writer has filled it meanwhile
    _move(draft, folder)


def finish_swap(folder: Path) -> None:
    """Completes a swap whose writer was killed between its two renames, when there is no folder."""
    if not folder.exists():
        folder = folder.resolve()
        for outer in folder.parent.glob(f"{glob.escape(_prefix(folder.name))}*.partial"):
            if (outer / "old").exists() and not folder.exists():
                _move(outer / "new", folder)


def _move(draft: Path, folder: Path) -> None:
    try:
        draft.rename(folder)
    except FileNotFoundError:
        if not (draft.with_name("old").exists() and folder.exists()):  # or else `finish_swap` came first
            raise


def _remove_drafts_of_the_dead(beside: Path, name: str) -> None:
    for outer in beside.glob(f"{glob.escape(_prefix(name))}{_host()}-*.partial"):
        if (process := outer.name.split(".")[-3].partition("-")[2]).isdigit() and not psutil.pid_exists(int(process)):
            shutil.rmtree(outer, ignore_errors=True)


def _prefix(name: str) -> str:
    """The start of the names of this folder's drafts: unique to `name`, and short whatever its length."""
    return f".{name[:40]}-{zlib.crc32(os.fsencode(name)):08x}."


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"


def _access(path: Path) -> tuple[int, int, int]:
    status = path.stat()
    return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid


def _copy_access(source: Path, target: Path) -> None:
    _, user, group = _access(source)
    for owners in ({"group": group}, {"user": user}) if (user, group) != _access(target)[1:] else ():
        with suppress(PermissionError):  # only root gives files away, and others only to a group of their own
            shutil.chown(target, **owners)
    shutil.copystat(source, target)  # the mode, and any access list
    os.utime(target)

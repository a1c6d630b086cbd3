"""Atomic, durable writes of local files: a file appears whole or not at all, even if the power fails."""

import errno
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from locograd._base.errors import CheckpointError, LocogradError

DRAFT = re.compile(r"\..+\.[0-9a-f]{16}\.partial")


def new_token() -> str:
    return uuid.uuid4().hex[-16:]


def flush(path: Path) -> None:
    """Force a file's contents, or a folder's list of names, to the disk."""
    if path.is_dir():
        with suppress(PermissionError):  # Windows opens no folders
            _sync(os.open(path, os.O_RDONLY), also=(errno.EBADF,))
        return
    try:
        descriptor = os.open(path, os.O_RDWR)  # Windows syncs only what is open for writing
    except PermissionError:
        descriptor = os.open(path, os.O_RDONLY)
    _sync(descriptor)


def _sync(descriptor: int, also: tuple[int, ...] = ()) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, *also):  # some network file systems have nothing to flush
            raise
    finally:
        os.close(descriptor)


def make_folders(folder: Path) -> None:
    if not folder.is_dir():
        make_folders(folder.parent)
        folder.mkdir(exist_ok=True)
        flush(folder.parent)


@contextmanager
def atomic_write(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """Yields a temporary path (a draft). If the block succeeds, it is flushed and renamed to `path`."""
    draft = path.with_name(f".{path.name[:50]}.{new_token()}.partial")
    try:
        yield draft
        flush(draft)
        if replace or not path.exists():
            draft.replace(path)
        flush(path.parent)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def explain_save_errors(target: object) -> Iterator[None]:
    """Turns an `OSError` of the storage into a `CheckpointError` that names `target`."""
    try:
        yield
    except OSError as error:
        if isinstance(error, LocogradError):
            raise
        raise CheckpointError(f"saving to {target} failed, and what it held before is intact: {error}") from error

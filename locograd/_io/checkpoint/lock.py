"""The lock that lets one process at a time write a checkpoint, and that a dead process loses."""

import json
import os
import socket
import threading
import time
import weakref
from contextlib import suppress
from functools import cache
from typing import Any

import psutil

from locograd._base.errors import CheckpointError
from locograd._io.checkpoint.documents import DOCUMENT, group_document
from locograd._io.checkpoint.files import Files, Folder
from locograd._io.common.atomic import new_token

LOCK_FOLDER = "locograd-writer"
_KEY = f"{LOCK_FOLDER}/{DOCUMENT}"
_RENEWAL_SECONDS = 3.0
_LEASE_SECONDS = 15.0

_HELD: weakref.WeakValueDictionary[str, "WriterLock"] = weakref.WeakValueDictionary()


class WriterLock:
    """A file lock where there is one, which ends with its process; elsewhere a lease that a thread renews.

    Either way the document names the holder, who checks it before each commit. So where locks do not reach
    across hosts, or a lease ran out under a stopped process, the earlier writer fails instead of mixing.
    """

    def __init__(self, files: Files) -> None:
        self._files, self._token, self._released = files, new_token(), threading.Event()
        self._me = {"token": self._token, "host": socket.gethostname(), "pid": os.getpid(), "started": _start_time()}
        self._renewer: threading.Thread | None = None
        self._access = threading.Lock()  # Windows cannot replace a file that another thread is reading
        files.make(LOCK_FOLDER)
        self._lock = self._lock_file(files) if isinstance(files, Folder) else None
        try:
            if self._lock is None:
                self._wait_out_lease()
            self._sign(0)
        except BaseException:
            self._unlock()
            raise
        _HELD[self._token] = self
        if hasattr(os, "register_at_fork"):  # Windows does not fork
            _watch_forks()
        if self._lock is None:
            arguments = (weakref.ref(self), self._released)
            self._renewer = threading.Thread(target=_renew, args=arguments, name="locograd-lease", daemon=True)
            self._renewer.start()

    def is_held(self) -> bool:
        return not self._released.is_set() and self._holder().get("token") == self._token

    def check(self) -> None:
        if self._released.is_set():
            raise CheckpointError(f"this writer of {self._files} is closed")
        if not self.is_held():
            holder = self._holder()
            cause = f"another writer{_describe(holder)} has taken it over" if holder else "it was moved or deleted"
            raise CheckpointError(f"{self._files} can no longer be written by this run: {cause}")

    def release(self) -> None:
        if self._released.is_set():
            return
        self._released.set()
        try:
            if self._renewer is not None:
                self._renewer.join()
            with suppress(OSError):  # a lock that stays behind is taken for a dead writer's
                if self._holder().get("token") == self._token:
                    self._write({})
        finally:
            _HELD.pop(self._token, None)
            self._unlock()

    def _lock_file(self, folder: Folder) -> Any:
        """The open and locked document, or None on a system or a file system without locks."""
        try:
            import fcntl
        except ImportError:
            return None

        file = os.fdopen(os.open(folder.root / _KEY, os.O_RDWR | os.O_CREAT, 0o666), "r+b", buffering=0)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            file.close()
            if isinstance(error, BlockingIOError):
                raise self._in_use_error(self._holder()) from None
            return None
        return file

    def _unlock(self) -> None:
        if self._lock is not None:
            self._lock.close()

    def _wait_out_lease(self) -> None:
        """Raises if the lease's holder lives. Clocks differ, so on another host only a renewal shows that."""
        if not (holder := self._holder()):
            return
        if holder.get("host") == self._me["host"]:
            is_this_process = holder.get("pid") == os.getpid()
            if holder.get("token") in _HELD if is_this_process else _is_running(holder):
                raise self._in_use_error(holder)
            return
        deadline = time.monotonic() + _LEASE_SECONDS
        while time.monotonic() < deadline:
            time.sleep(_RENEWAL_SECONDS / 4)
            if not (latest := self._holder()):
                return
            if latest != holder:
                raise self._in_use_error(latest)

    def _holder(self) -> dict[str, Any]:
        try:
            with self._access:
                return dict(json.loads(self._files.read(_KEY) or "")["attributes"])
        except (ValueError, KeyError, TypeError, RecursionError):  # none, or one that is damaged
            return {}

    def _sign(self, renewal: int) -> None:
        self._write({**self._me, "renewal": renewal})

    def _write(self, attributes: dict[str, Any]) -> None:
        content = group_document(attributes)
        if self._lock is None:
            with self._access:
                self._files.write(_KEY, content)
        else:  # in place, since the lock belongs to this very file
            os.pwrite(self._lock.fileno(), content, 0)
            self._lock.truncate(len(content))
            os.fsync(self._lock.fileno())

    def _in_use_error(self, holder: dict[str, Any]) -> CheckpointError:
        return CheckpointError(
            f"{self._files} is in use by another writer{_describe(holder)}; stop that run, or choose another path"
        )


def _describe(holder: dict[str, Any]) -> str:
    return f" (process {holder.get('pid')} on {holder.get('host')})" if holder else ""


def _start_time(pid: int | None = None) -> float:
    return float(psutil.Process(pid).create_time())


def _is_running(holder: dict[str, Any]) -> bool:
    """Whether the holder's process lives. Its id may have been reused, which the start time shows."""
    try:
        is_same = abs(_start_time(holder["pid"]) - holder["started"]) < 2
        return bool(is_same and psutil.Process(holder["pid"]).status() != psutil.STATUS_ZOMBIE)
    except (psutil.Error, KeyError, TypeError, ValueError):
        return False


def _renew(reference: "weakref.ref[WriterLock]", released: threading.Event) -> None:
    renewal = 0
    while not released.wait(_RENEWAL_SECONDS) and (lock := reference()) is not None:
        renewal += 1
        with suppress(Exception):  # the store may answer next time; if not, the next save says why
            if not lock.is_held():
                return
            lock._sign(renewal)
        del lock


def _forget_locks() -> None:
    """Closes the locks in a forked child, which would otherwise keep them after its parent's death."""
    for lock in list(_HELD.values()):
        lock._released = threading.Event()
        lock._released.set()
        lock._unlock()


@cache
def _watch_forks() -> None:
    os.register_at_fork(after_in_child=_forget_locks)

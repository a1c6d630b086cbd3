"""Detects that files or stored objects have changed, from their modification times or ETags."""

import os
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from hashlib import blake2b
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from locograd._base.errors import FormatError

_MARKS = ("ETag", "etag", "mtime", "created")  # what fsspec's file systems call the thing that changes with a write


class Stamp(NamedTuple):
    """Identifies one version of a file or an object, like an ETag."""

    mark: str  # differs after any write
    changed: int | None = None  # nanoseconds, of a local file


def file_stamp(path: str | Path) -> Stamp | None:
    try:
        status = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return Stamp(f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}", status.st_ctime_ns)


def object_stamp(details: dict[str, Any]) -> Stamp | None:
    """From what fsspec says of an object."""
    mark = next((details[name] for name in _MARKS if details.get(name)), None)
    return None if mark is None else Stamp(str(mark.timestamp() if isinstance(mark, datetime) else mark))


@dataclass(frozen=True)
class Stamps:
    """A snapshot of the stamps of many names. It is sent to the workers, so it holds only digests."""

    digests: bytes = field(repr=False)  # sorted: of each name that existed, alone and with its mark
    host: str = field(compare=False)
    taken: int = field(compare=False)  # nanoseconds

    @staticmethod
    def of(stamps: Mapping[str, Stamp | None]) -> "Stamps":
        digests = [digest(name, mark) for name, stamp in stamps.items() if stamp for mark in ("", stamp.mark)]
        return Stamps(np.sort(np.array(digests, "<u8")).tobytes(), socket.gethostname(), time.time_ns())

    def differ(self, now: Mapping[str, Stamp | None]) -> bool:
        return not all(self._agrees(name, stamp) for name, stamp in now.items())

    def _agrees(self, name: str, stamp: Stamp | None) -> bool:
        if stamp is None:
            return not self._has(name, "")
        if self._has(name, stamp.mark):
            return True
        # Each host may have its own copy of a file, with other times.
        return stamp.changed is not None and stamp.changed < self.taken and socket.gethostname() != self.host

    def _has(self, name: str, mark: str) -> bool:
        digests, wanted = np.frombuffer(self.digests, "<u8"), np.uint64(digest(name, mark))
        place = digests.searchsorted(wanted)
        return bool(place < len(digests) and digests[place] == wanted)


def digest(name: str, mark: str) -> int:
    """64 bits, the same in every process."""
    return int.from_bytes(blake2b(repr((name, mark)).encode(), digest_size=8).digest())


def changed_while_read(source: object) -> FormatError:
    return FormatError(
        f"{source} has changed while it was being read, and old and new values would be mixed. "
        "Start again once it is written, or write the new values to another path"
    )

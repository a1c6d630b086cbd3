"""TensorBoard's event files: ``Event`` protocol buffers, framed as TFRecords. Only scalars are written."""

import struct
import time
from collections.abc import Iterator

import numpy as np

from locograd._ops.checksums import checksum_of

_TIME_BYTES = 9  # the first field of each event: a key and a double


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


# The file's version, and a session's start at step 0, at which a reader drops what it has from earlier files.
FIRST_EVENTS = (_field(3, b"brain.Event:2"), _field(7, b"\x08\x01"))


def scalar_event(tag: str, step: int, value: float) -> bytes:
    """An event, less its time."""
    with np.errstate(over="ignore"):
        summary = _field(1, _field(1, tag.encode(errors="replace")) + b"\x15" + np.array(value, "<f4").tobytes())
    return b"\x10" + _varint(step) + _field(5, summary)


def as_record(event: bytes, stamp: bytes | None = None) -> bytes:
    """`stamp` is the event's time, as `read_events` gives it; by default now."""
    content = (stamp or b"\x09" + struct.pack("<d", time.time())) + event
    length = struct.pack("<Q", len(content))
    return length + _masked_checksum(length) + content + _masked_checksum(content)


def read_events(file: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each event and its time, up to the first record that is not whole."""
    start = 12
    while start <= len(file):
        stop = start + struct.unpack_from("<Q", file, start - 12)[0]
        content = file[start:stop]
        if file[stop : stop + 4] != _masked_checksum(content):
            return
        yield content[_TIME_BYTES:], content[:_TIME_BYTES]
        start = stop + 16


def _masked_checksum(content: bytes) -> bytes:
    crc = checksum_of(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

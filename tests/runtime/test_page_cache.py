"""What a shuffle's file asks of the system's page cache, and that the advice never changes what is read."""

import ctypes
import errno
import mmap
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import locograd as lg
from locograd._runtime.shuffle import page_cache, store

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="this system takes no advice")

ROWS, TARGETS = 1 << 12, 8
FRAGMENT = 8 * ROWS  # bytes


@pytest.fixture(autouse=True)
def _small_blocks(monkeypatch):
    """A block is two fragments, and each source is flushed. The clock stands still, so the disk is fast."""
    monkeypatch.setattr(page_cache, "_LARGEST_BLOCK", 2 * FRAGMENT)
    monkeypatch.setattr(page_cache, "_WRITE_BEHIND", TARGETS * FRAGMENT)
    monkeypatch.setattr(page_cache, "time", SimpleNamespace(perf_counter=lambda: 0.0))


@pytest.fixture
def advice(monkeypatch):
    """The spans, in fragments, that were asked for and evicted."""
    given = {os.POSIX_FADV_WILLNEED: [], os.POSIX_FADV_DONTNEED: []}

    def note(_, start, nbytes, kind):
        given[kind].append((start // FRAGMENT, (start + nbytes) // FRAGMENT))

    monkeypatch.setattr(os, "posix_fadvise", note)
    monkeypatch.setattr(os, "major", lambda _: 8)
    return SimpleNamespace(asked=given[os.POSIX_FADV_WILLNEED], evicted=given[os.POSIX_FADV_DONTNEED])


def values(sources):
    return np.arange(sources * TARGETS * ROWS).reshape(sources, TARGETS, ROWS)


def written(sources):
    file = store._File()
    for source, column in enumerate(values(sources)):
        file.write(source, [(np.full(TARGETS, ROWS), (column.ravel(),))])
        with file._write_behind._flushing:
            pass
    return file


def read(file, target):
    return file.page(target, 0, 1 << 30).columns[0].view(int).reshape(-1, ROWS)


def cached_share(file):
    with mmap.mmap(file._file.fileno(), file.nbytes) as mapped:
        flags = (ctypes.c_ubyte * (file.nbytes // mmap.PAGESIZE))()
        start = ctypes.c_void_p(np.frombuffer(mapped, np.uint8).ctypes.data)
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(file.nbytes), flags) == 0
    return (np.array(flags) & 1).mean()


def test_the_next_targets_fragments_are_read_ahead_once(advice):
    file = written(2)
    for target in range(3):
        read(file, target)
    assert advice.asked == [(0, 2), (2, 4), (8, 10), (10, 12), (4, 6), (12, 14)]


def test_a_real_file_leaves_memory_and_comes_back_whole():
    file = written(16)
    if not page_cache._can_evict(file._file.fileno()):
        pytest.skip("needs a temporary folder on a local disk")
    assert cached_share(file) < 0.1
    for target in np.random.default_rng(0).permutation(4 * TARGETS) % TARGETS:
        np.testing.assert_array_equal(read(file, target), values(16)[:, target])


def test_a_block_is_evicted_when_passed_but_stays_once_it_is_read_often(advice):
    file = written(2)
    assert advice.evicted == [(0, 8), (0, 16)]
    for expected in ([(0, 2), (8, 10)], [(0, 2), (8, 10)], []):
        advice.evicted.clear()
        read(file, 0)
        assert not advice.evicted
        read(file, 1)
        assert advice.evicted == expected


def test_nothing_is_evicted_to_a_slow_disk(advice, monkeypatch):
    flushes = []
    monkeypatch.setattr(os, "fdatasync", flushes.append)
    monkeypatch.setattr(page_cache, "time", SimpleNamespace(perf_counter=lambda: float(len(flushes))))
    file = written(3)
    for target in range(TARGETS):
        read(file, target)
    assert len(flushes) == 1
    assert not advice.evicted


def test_nothing_is_evicted_to_a_network_file_system(advice, monkeypatch):
    monkeypatch.setattr(os, "major", lambda _: 0)
    read(written(2), 1)
    assert not advice.evicted


def test_a_failed_flush_is_an_error_and_not_other_bytes(advice, monkeypatch):
    def fail(_):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(os, "fdatasync", fail)
    with pytest.raises(lg.MemoryBudgetError, match=r"cannot keep its fragments.*Input/output error"):
        read(written(2), 0)
    assert not advice.evicted


def test_a_flush_that_hangs_holds_up_neither_writers_nor_readers(advice, monkeypatch):
    is_released, flushes = threading.Event(), []
    monkeypatch.setattr(os, "fdatasync", lambda descriptor: (is_released.wait(60), flushes.append(descriptor)))
    file = store._File()
    for source, column in enumerate(values(3)):
        file.write(source, [(np.full(TARGETS, ROWS), (column.ravel(),))])
    np.testing.assert_array_equal(read(file, 5), values(3)[:, 5])
    assert not flushes
    is_released.set()
    with file._write_behind._flushing:
        assert len(flushes) == 1

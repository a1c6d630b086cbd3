"""What a shuffle's file asks of the system's page cache, and that the advice never changes what is read."""

import ctypes
import errno
import mmap
import os
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import locograd as lg
from locograd._runtime.shuffle import page_cache, store
from tests.support import eventually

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


def written(sources, cached=0):
    file = store._File()
    for source, column in enumerate(values(sources)):
        file.write(source, [(np.full(TARGETS, ROWS), (column.ravel(),))], cached)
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


def test_a_block_is_evicted_when_passed_but_stays_if_it_is_read_again(advice):
    file = written(2)
    assert advice.evicted == [(0, 8), (0, 16)]
    for expected in ([(0, 2), (8, 10)], []):
        advice.evicted.clear(), advice.asked.clear()
        read(file, 0)
        assert not advice.evicted
        assert {(0, 2), (8, 10)} <= set(advice.asked)
        read(file, 1)
        assert advice.evicted == expected


@pytest.mark.parametrize(("rate", "evictions"), [(510e6, 3), (490e6, 0)])
def test_the_disk_must_take_500_mb_a_second(advice, monkeypatch, rate, evictions):
    flushes, seconds = [], TARGETS * FRAGMENT / rate
    monkeypatch.setattr(page_cache, "_GRACE", 0)
    monkeypatch.setattr(os, "fdatasync", flushes.append)
    monkeypatch.setattr(page_cache, "time", SimpleNamespace(perf_counter=lambda: len(flushes) * seconds))
    file = written(3)
    assert len(flushes) == max(evictions, 1) and len(advice.evicted) == evictions
    read(file, 1)
    assert bool(advice.evicted) == bool(evictions)


def test_a_file_that_the_locales_budget_would_hold_stays_in_memory(advice):
    read(written(3, cached=3 * TARGETS * FRAGMENT), 1)
    assert not advice.evicted
    written(4, cached=3 * TARGETS * FRAGMENT)
    assert advice.evicted == [(0, 32)]


def test_blocks_are_whole_pages(advice, monkeypatch):
    monkeypatch.setattr(page_cache, "_READ_AHEAD", 100_000)
    file, given = written(3), []
    monkeypatch.setattr(os, "posix_fadvise", lambda _, *span: given.extend(span[:2]))
    read(file, 1)
    assert given and not any(nbytes % 4096 for nbytes in given)


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [(threading.Thread, "start", RuntimeError("no threads")), (os, "fdatasync", OSError(errno.EINVAL, "no flushes"))],
)
def test_a_file_that_cannot_be_flushed_is_read_as_it_is(advice, monkeypatch, owner, name, error):
    monkeypatch.setattr(owner, name, Mock(side_effect=error))
    np.testing.assert_array_equal(read(written(2), 1), values(2)[:, 1])
    assert not advice.evicted


def test_nothing_is_evicted_to_a_network_file_system(advice, monkeypatch):
    monkeypatch.setattr(os, "major", lambda _: 0)
    read(written(2), 1)
    assert not advice.evicted


def test_a_failed_flush_is_an_error_and_not_other_bytes(advice, monkeypatch):
    monkeypatch.setattr(os, "fdatasync", Mock(side_effect=OSError(errno.EIO, os.strerror(errno.EIO))))
    with pytest.raises(lg.MemoryBudgetError, match=r"cannot keep its fragments.*Input/output error"):
        read(written(2), 0)
    assert not advice.evicted


def test_a_flush_that_hangs_holds_up_nobody_and_its_file_is_closed_after_it(advice, monkeypatch):
    is_released, flushes = threading.Event(), []
    monkeypatch.setattr(os, "fdatasync", lambda descriptor: (is_released.wait(60), flushes.append(descriptor)))
    file = store._File()
    for source, column in enumerate(values(3)):
        file.write(source, [(np.full(TARGETS, ROWS), (column.ravel(),))])
    np.testing.assert_array_equal(read(file, 5), values(3)[:, 5])
    opened = file._file
    del file
    assert not flushes and not opened.closed
    is_released.set()
    eventually(lambda: opened.closed)
    assert len(flushes) == 1

"""Shuffles at run time: fragments cross between real workers, and their files never outlast the computation."""

import errno
import os
import shutil
import signal
import tempfile
import threading
import time

import dask
import numpy as np
import pytest
from distributed import Client

import locograd as lg
from locograd._runtime import dispatch
from locograd._runtime.common import scratch
from locograd._runtime.common.locales import machine_of
from locograd._runtime.shuffle import fetch, store
from tests.support import assert_same, eventually

VALUES = np.random.default_rng(0).normal(size=(400, 400))


@pytest.fixture(autouse=True)
def _little_memory(monkeypatch):
    monkeypatch.setattr(dispatch, "machine_of", lambda locales: machine_of(locales)._replace(budget=1 << 20))


def rows(**options):
    return lg.tensor(VALUES, chunks=(40, -1), **options)


def in_columns(x):
    return x.rechunk((-1, 40))


def on_each_chunk(action):
    class Act(lg.Op):
        signature = "ij->ij"

        def forward(self, xp, x):
            action()
            return x

    return Act()


def nameless_bytes(pid):
    total = 0
    for entry in os.scandir(f"/proc/{pid}/fd"):
        try:
            total += entry.stat().st_size if os.readlink(entry).endswith("(deleted)") else 0
        except FileNotFoundError:  # it was closed meanwhile
            continue
    return total


@pytest.fixture
def on_disk(request):
    """Gives the bytes that the locales' processes have since put in nameless files, to the nearest fragment."""
    pids = [os.getpid()]
    if "client" in request.fixturenames:
        pids = list(request.getfixturevalue("client").run(os.getpid).values())
    before = sum(map(nameless_bytes, pids))
    return lambda: max(sum(map(nameless_bytes, pids)) - before, 0) // 12_800 * 12_800


def test_values_and_gradients_cross_between_workers_and_leave_nothing(client, on_disk):
    x = rows(requires_grad=True)
    lg.sin(in_columns(x)).sum().backward()
    assert dispatch.prepare([x.grad._node])[0].shuffles
    assert_same(x.grad, np.cos(VALUES))
    eventually(lambda: not on_disk())


@pytest.mark.slow
def test_a_large_argument_is_not_repeated_in_each_task(client, monkeypatch):
    """A sort's sample is one. It grows with the data, as the tasks do."""
    sizes, get = [], client.get

    def measured_get(tasks, *arguments, **options):
        sizes.extend(sum(len(each) for each in task.args if isinstance(each, bytes)) for task in tasks.values())
        return get(tasks, *arguments, **options)

    monkeypatch.setattr(client, "get", measured_get)
    values = VALUES.reshape(-1)
    assert_same(lg.sort(lg.tensor(values, chunks=4000)), np.sort(values))
    assert len(sizes) > 20
    assert 0 < sum(size > 16 << 10 for size in sizes) <= 8  # two stages on two workers: their first task, and the rest


def test_a_training_step_may_shuffle(client):
    w, expected = lg.ones(400, "float64", requires_grad=True), np.ones(400)
    optimizer = lg.optim.SGD([w], lr=1e-3)
    for _ in range(2):
        optimizer.zero_grad()
        ((in_columns(rows() * w) ** 2).sum() / 2).backward()
        optimizer.step()
        expected -= 1e-3 * expected * (VALUES**2).sum(0)
    assert_same(w.detach(), expected)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failure_leaves_no_fragments_though_its_traceback_lives(on_disk, error):
    seen = []

    def fail():
        seen.append(on_disk())
        raise error

    function = on_each_chunk(fail)
    with pytest.raises(error) as caught:
        function(in_columns(rows())).sum().item()
    assert caught.traceback and seen[0] == VALUES.nbytes and not on_disk()


@pytest.mark.slow
def test_ctrl_c_leaves_no_fragments_on_the_workers(client, on_disk):
    def interrupt():
        eventually(lambda: on_disk() == VALUES.nbytes)
        os.kill(os.getpid(), signal.SIGINT)

    total = on_each_chunk(lambda: time.sleep(0.3))(in_columns(rows())).sum()
    with pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        total.item()
    eventually(lambda: not on_disk())


@pytest.mark.slow
def test_a_client_that_goes_away_leaves_no_fragments(client, on_disk):
    def leave():
        eventually(lambda: on_disk() == VALUES.nbytes)
        other.close()

    with Client(client.scheduler.address) as other, pytest.raises(lg.LocaleLostError):
        threading.Thread(target=leave).start()
        on_each_chunk(lambda: time.sleep(0.3))(in_columns(rows())).sum().item()
    eventually(lambda: not on_disk())


def test_a_full_disk_is_named(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "pwrite", refuse)
    with pytest.raises(lg.MemoryBudgetError, match=r"fragments in /.*No space left.*local_directory"):
        in_columns(rows()).sum().item()


def test_a_chain_of_shuffles_drops_the_spent_ones_when_the_disk_is_short(monkeypatch, pretend, on_disk):
    pretend(1, budget=1 << 20)
    seen, usage = [], shutil.disk_usage("/")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=VALUES.nbytes))
    monkeypatch.setattr(store, "_HAS_POSITIONED_IO", False)
    monkeypatch.setattr(
        store._File, "empty", lambda self, empty=store._File.empty: (seen.append(on_disk()), empty(self))
    )
    first = x = in_columns(rows())
    for _ in range(3):
        x = in_columns((x + 1).rechunk((40, -1)) + 1)
    assert_same(x + first, 2 * VALUES + 6)  # the first is read again at the end
    assert max(seen) <= 3 * VALUES.nbytes


def test_each_source_is_read_once_and_in_order_wherever_it_was_written():
    def holder(*sources):
        file = store._File()
        for source in sources:
            file.write(source, [(np.array([1, 2]), (np.array([-1, 10 * source, 10 * source + i]),)) for i in (1, 2)])
        return fetch._pages(lambda cursor: lambda: file.page(1, cursor, 48), lambda: file.page(1, 0, 48))

    def read(*holders):
        return [value for run in fetch._merged(holders, 24) for value in run.columns[0]]

    expected = [10 * source + i for source in range(6) for i in (0, 1, 0, 2)]
    assert read(holder(4, 0, 1, 0), holder(), holder(5, 1, 2, 3, 4)) == expected
    with pytest.raises(lg.LocaleLostError, match=r"24 rows.* have 20"):
        read(holder(0, 1, 2), holder(2, 4, 5))


def test_a_source_that_is_written_between_two_pages_repeats_no_other():
    file = store._File()

    def write(source):
        file.write(source, [(np.array([1]), (np.array([source]),))])

    write(1), write(2)
    pages = fetch._pages(lambda cursor: lambda: file.page(0, cursor, 8), lambda: file.page(0, 0, 8))
    assert next(pages).sources == [1]
    write(0)
    assert [page.sources for page in pages] == [[2]]


def test_the_counts_of_a_shuffle_are_sent_before_other_work(shared_cluster, client, monkeypatch):
    ranks, transition = {}, shared_cluster.scheduler._transition

    def note(key, *rest, **options):
        if (task := shared_cluster.scheduler.tasks.get(key)) and task.priority:
            ranks.setdefault(task.prefix.name == "send", set()).add(task.priority[0])  # the least runs first
        return transition(key, *rest, **options)

    monkeypatch.setattr(shared_cluster.scheduler, "_transition", note)
    assert_same(in_columns(rows()), VALUES)
    assert min(ranks[True]) < 0 == max(ranks[False])


def test_only_a_products_operands_stay_in_the_page_cache_beyond_the_budget(monkeypatch):
    limits, write = set(), store._File.write
    monkeypatch.setattr(store._File, "write", lambda *given: (limits.add(given[-1]), write(*given)))
    assert_same(in_columns(rows()), VALUES)
    assert limits == {1 << 20}
    limits.clear()
    assert_same(rows() @ rows(), VALUES @ VALUES)
    assert np.inf in limits


def test_a_missing_source_of_uneven_chunks_is_an_error(monkeypatch):
    write = store._File.write
    monkeypatch.setattr(store._File, "write", lambda self, i, each, _: write(self, i, each) if i else list(each))
    with pytest.raises(lg.LocaleLostError, match="the workers have"):
        in_columns(lg.tensor(VALUES, chunks=((50, *[35] * 10), -1))).sum().item()


def test_scratch_files_avoid_a_default_folder_that_is_memory(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/shm")
    monkeypatch.setattr(scratch, "_LARGE_TEMPORARY", str(tmp_path))
    if scratch._is_memory(str(tmp_path)) or not scratch._is_memory("/dev/shm"):
        pytest.skip("needs a folder in memory and one on disk")
    for worker_folder in (None, "/dev/shm/dask-scratch-space"):
        monkeypatch.setattr(scratch, "worker_folder", worker_folder)
        assert scratch.folder() == str(tmp_path)
        with dask.config.set({"temporary-directory": "/dev/shm"}):
            assert scratch.folder().startswith("/dev/shm")


@pytest.mark.large
@pytest.mark.parametrize(
    "options", [{"security": True}, {"processes": False, "protocol": "tcp://"}], ids=["over TLS", "in threads"]
)
def test_other_kinds_of_cluster(options):
    if "security" in options:
        pytest.importorskip("cryptography")
    with Client(n_workers=3, threads_per_worker=2, host="127.0.0.1", dashboard_address="127.0.0.1:0", **options):
        assert_same(in_columns(rows()) @ rows(), VALUES @ VALUES, 1e-9)
        assert_same(in_columns(rows()), VALUES)

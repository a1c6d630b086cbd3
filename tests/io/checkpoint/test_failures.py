"""Damage is found, and a save that fails, is killed or is not alone leaves a whole checkpoint."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import zarr

import locograd as lg
from locograd import nn
from locograd._io.checkpoint import CheckpointWriter, arrays, has_checkpoint, lock, read_checkpoint, writing
from locograd._io.checkpoint.files import Folder, ObjectStore
from locograd._io.common import atomic
from tests.io.states import assert_equal_states, current, every_kind_of_value, files_limited_to, limit_files
from tests.support import assert_same, values_of

VALUES = [1.0, 2.0, 3.0, 4.0]


def state_of(step):
    return {"step": step, "w": lg.tensor(VALUES, chunks=2) * step}


def generations(path):
    return sorted(folder.name.split("-")[1] for folder in path.glob("generation-*"))


def flip(file, position=3):
    content = bytearray(file.read_bytes())
    content[position] ^= 1
    file.write_bytes(content)


@pytest.fixture
def saved(tmp_path):
    lg.save(state_of(1), tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "is missing"),
        (flip, "does not match its checksum"),
        (lambda file: flip(file, -1), "does not match its checksum"),
        (lambda file: file.write_bytes(file.read_bytes()[:9]), "has 9 bytes instead of 20"),
        (lambda file: shutil.copy(file.with_name("c.0"), file), "does not match its checksum"),
    ],
)
def test_a_damaged_chunk_is_an_error_that_names_the_tensor(saved, spoil, message):
    spoil(current(saved) / "w" / "c.1")
    w = lg.load(saved)["w"]
    assert_same(w[:2], VALUES[:2])
    for read in (w.compute, lambda: read_checkpoint(saved, eager=True)):
        with pytest.raises(lg.CheckpointError, match=rf"state\['w'\] is damaged.*w/c.1 {message}"):
            read()


def test_a_module_takes_nothing_from_a_damaged_checkpoint(tmp_path, anywhere):
    nn.Linear(2, 2).save(tmp_path)
    flip(current(tmp_path) / "bias" / "c.0")
    model = nn.Linear(2, 2)
    before = values_of(model)
    with pytest.raises(lg.CheckpointError, match=r"state\['bias'\] is damaged"):
        model.load(tmp_path)
    assert_equal_states(values_of(model), before)


def test_no_flipped_bit_in_a_document_changes_what_is_loaded(saved):
    for document in (saved / "zarr.json", current(saved) / "zarr.json"):
        for position in range(document.stat().st_size):
            flip(document, position)
            try:
                assert_equal_states(lg.load(saved), state_of(1))
            except lg.CheckpointError:
                pass
            else:
                assert document.parent == saved  # zarr's own fields do not matter
            flip(document, position)


def test_the_previous_save_outlives_damage_to_the_last(saved):
    with pytest.raises(lg.CheckpointError, match="saved only once"):
        lg.load(saved, previous=True)
    lg.save(state_of(2), saved)
    shutil.rmtree(current(saved))
    with pytest.raises(lg.CheckpointError, match=r"manifest .* is missing"):
        lg.load(saved)
    assert_equal_states(lg.load(saved, previous=True), state_of(1))


def test_a_loaded_tensor_gives_its_own_values_or_an_error_after_later_saves(saved, anywhere):
    lazy, eager = lg.load(saved), read_checkpoint(saved, eager=True)
    lg.save(lazy, saved)
    assert_same(lazy["w"], VALUES)
    for step in (3, 4):
        lg.save(state_of(step), saved)
    assert generations(saved) == ["000003", "000004"]
    with pytest.raises(lg.CheckpointError, match=r"state\['w'\].* is gone.*persist"):
        lazy["w"].compute()
    assert_same(eager["w"], VALUES)


def check_one_whole_step_in_each_copy(saved):
    steps = []
    for path in sorted(saved.parent.glob("run-*")):
        steps.append((state := lg.load(path))["step"])
        assert_equal_states(state, state_of(steps[-1]))
        lg.save(state_of(3), path)
        assert len(generations(path)) == 2 and not list(path.rglob("*.partial"))
    assert steps == sorted(steps) and steps.count(1) >= 10 and steps[-1] == 2


def test_a_save_that_stops_at_any_flush_leaves_one_whole_step(saved, monkeypatch, pretend):
    """A copy of the folder is what a client leaves that is killed at that moment."""
    pretend(1)
    numbers = itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: shutil.copytree(saved, f"{saved}-{next(numbers):02}"))
        lg.save(state_of(2), saved)
        patch.setattr(os, "fsync", lambda _: None)
        check_one_whole_step_in_each_copy(saved)


# The child saves step 2 again and again. Each time a fork of it is killed one flush later than the last.
KILLED = """
import os, shutil, signal, sys
import locograd as lg

def die_at(count, flush=os.fsync):
    left = iter(range(count))
    os.fsync = lambda file: flush(file) if next(left, None) is not None else os.kill(os.getpid(), signal.SIGKILL)

state = {"step": 2, "w": lg.tensor([1.0, 2.0, 3.0, 4.0], chunks=2) * 2}
for count in range(100):
    path = shutil.copytree(sys.argv[1], f"{sys.argv[1]}-{count:02}")
    if not os.fork():
        die_at(count)
        lg.save(state, path)
        os._exit(0)
    if not os.WIFSIGNALED(os.wait()[1]):
        break
"""


@pytest.mark.large
def test_a_client_killed_at_any_point_of_a_save_leaves_one_whole_step_and_no_claim(saved):
    subprocess.run([sys.executable, "-c", KILLED, saved], check=True)
    check_one_whole_step_in_each_copy(saved)


def test_a_locale_lost_with_half_of_a_tensor_written_leaves_the_previous_checkpoint(saved, monkeypatch):
    def failing(self, key, *parts, write=Folder.write, **options):
        if key.endswith("c.1"):
            raise lg.LocaleLostError("a worker died")
        write(self, key, *parts, **options)

    monkeypatch.setattr(Folder, "write", failing)
    with pytest.raises(lg.LocaleLostError):
        lg.save(state_of(2), saved)
    assert_equal_states(lg.load(saved), state_of(1))
    assert generations(saved) == ["000001"]


def die_at_second_chunk(marker):
    """Makes this worker the one that dies, once, with half of a tensor written."""
    write = Folder.write

    def dying(self, key, *parts, **options):
        if key.endswith("c.1") and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        write(self, key, *parts, **options)

    Folder.write = dying


@pytest.mark.large
def test_a_worker_killed_in_a_save_costs_only_what_it_alone_held(saved):
    with lg.local_cluster(2) as client:
        state = {"step": 2, "w": (state_of(2)["w"].persist() * 1).persist()}  # persisted once, it would be made again
        client.run(die_at_second_chunk, marker := saved.parent / "died")
        with pytest.raises(lg.LocaleLostError):
            lg.save(state, saved)
        assert marker.exists()
        assert_equal_states(lg.load(saved), state_of(1))
        lg.save(state_of(3), saved)
        assert_equal_states(lg.load(saved), state_of(3))


def test_everything_is_flushed_before_the_commit(saved, monkeypatch):
    flushed, at_commit = set(), set()
    monkeypatch.setattr(os, "fsync", lambda file: flushed.add(os.fstat(file).st_ino))
    commit = writing.write_generations
    monkeypatch.setattr(writing, "write_generations", lambda *given: (at_commit.update(flushed), commit(*given)))
    lg.save(state_of(2), saved)
    assert {path.stat().st_ino for path in (saved, current(saved), *current(saved).rglob("*"))} <= at_commit
    assert (saved / "zarr.json").stat().st_ino in flushed


@pytest.mark.parametrize(("module", "name", "step"), [(writing, "evaluate", 1), (writing, "write_generations", 2)])
def test_ctrl_c_just_before_or_after_the_commit_leaves_a_whole_step(saved, monkeypatch, module, name, step):
    def interrupted(*given, original=getattr(module, name), **options):  # noqa: B008
        original(*given, **options)
        raise KeyboardInterrupt

    monkeypatch.setattr(module, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        lg.save(state_of(2), saved)
    assert_equal_states(lg.load(saved), state_of(step))
    assert len(generations(saved)) == step


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_commit_that_reaches_an_object_store_after_the_save_gave_up_is_whole(monkeypatch, error):
    store, under_way, write = zarr.storage.MemoryStore(), [], ObjectStore.write
    lg.save(state_of(1), store)

    def unanswered(files, key, *parts, **options):
        if key == "zarr.json":
            under_way.append((files, key, *parts))
            raise error
        write(files, key, *parts, **options)

    monkeypatch.setattr(ObjectStore, "write", unanswered)
    with pytest.raises((KeyboardInterrupt, lg.CheckpointError)):
        lg.save(state_of(2), store)
    assert_equal_states(lg.load(store), state_of(1))
    write(*under_way.pop())
    assert_equal_states(lg.load(store), state_of(2))


@pytest.mark.parametrize("state", [{"w": lg.ones(10_000, chunks=5000)}, {"w": np.ones(10_000)}, {"w": "x" * 50_000}])
def test_a_write_that_the_system_refuses_leaves_the_previous_checkpoint(saved, state):
    with files_limited_to(20_000), pytest.raises(lg.CheckpointError, match=r"is intact.*File too large"):
        lg.save(state, saved)
    assert_equal_states(lg.load(saved), state_of(1))
    assert generations(saved) == ["000001"]


def test_a_worker_that_cannot_write_leaves_the_previous_checkpoint(saved, client):
    before = client.run(limit_files, 20_000)
    try:
        with pytest.raises(lg.CheckpointError, match=r"is intact.*File too large"):
            lg.save({"w": lg.ones(10_000, chunks=5000)}, saved)
    finally:
        client.run(limit_files, next(iter(before.values())))
    assert_equal_states(lg.load(saved), state_of(1))


FULL_DISK = """
import sys, locograd as lg
path = sys.argv[1] + "/run"
lg.save({"w": lg.ones(10_000)}, path)
try:
    lg.save({"w": lg.zeros(1_000_000)}, path)
except lg.CheckpointError as error:
    print(error)
print(lg.load(path)["w"].sum().item())
lg.save({"w": lg.ones(20_000)}, path)
print(lg.load(path)["w"].sum().item())
"""


@pytest.mark.large
def test_a_full_disk_leaves_the_previous_checkpoint_and_frees_what_it_wrote(tmp_path):
    mounted = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=1m none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("this system lets no user mount a small disk of their own")
    run = subprocess.run([*mounted, sys.executable, "-c", FULL_DISK, tmp_path], capture_output=True, text=True)
    assert "No space left on device" in run.stdout, run.stderr
    assert run.stdout.splitlines()[1:] == ["10000.0", "20000.0"]


def test_a_straggler_can_change_neither_a_later_generation_nor_its_own(saved, monkeypatch):
    writers, write = [], arrays.StoredArray.write
    with monkeypatch.context() as patch:
        patch.setattr(arrays.StoredArray, "write", lambda self, *_: (writers.append(self), 1 / 0))
        with pytest.raises(ZeroDivisionError):
            lg.save(state_of(2), saved)
        patch.setattr(arrays.StoredArray, "write", lambda self, *given: (writers.append(self), write(self, *given)))
        lg.save(state_of(3), saved)
    with pytest.raises(lg.CheckpointError):
        writers[0].write(((0, 2),), np.zeros(2))
    writers[-1].write(((0, 2),), np.zeros(2))
    assert_equal_states(lg.load(saved), state_of(3))
    assert len(generations(saved)) == 2


def test_chunks_that_a_worker_wrote_elsewhere_are_not_committed(saved, monkeypatch):
    monkeypatch.setattr(arrays.StoredArray, "write", lambda *_: None)
    with pytest.raises(lg.CheckpointError, match="shared file system"):
        lg.save(state_of(2), saved)
    assert_equal_states(lg.load(saved), state_of(1))


HOLDER = """
import os, sys
from locograd._io.checkpoint import CheckpointWriter
writer = CheckpointWriter(sys.argv[1])
os.fork()  # a child that outlives it must not keep its claim
os.write(1, b"held\\n")
sys.stdin.read()
"""


def test_a_second_writer_is_refused_by_name_until_the_first_is_killed(saved):
    with subprocess.Popen([sys.executable, "-c", HOLDER, saved], stdin=-1, stdout=-1) as holder:
        assert holder.stdout.read(10) == b"held\nheld\n"
        with pytest.raises(lg.CheckpointError, match=rf"in use by another writer \(process {holder.pid} on"):
            lg.save(state_of(2), saved)
        assert_equal_states(lg.load(saved), state_of(1))
        holder.kill()
        holder.wait()
        lg.save(state_of(2), saved)
    assert lg.load(saved)["step"] == 2


@pytest.fixture
def without_locks(monkeypatch):
    monkeypatch.setattr(lock.WriterLock, "_lock_file", lambda *_: None)
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.05)


@pytest.mark.parametrize("locks", [True, False])
def test_a_writer_excludes_others_in_its_own_process_until_it_is_closed(saved, request, locks):
    if not locks:
        request.getfixturevalue("without_locks")
    with CheckpointWriter(saved) as writer, pytest.raises(lg.CheckpointError, match="in use"):
        lg.save(state_of(2), saved)
    lg.save(state_of(2), saved)
    with pytest.raises(lg.CheckpointError, match="closed"):
        writer.save(state_of(3))
    assert "locograd-lease" not in [thread.name for thread in threading.enumerate()]


def test_a_lease_from_another_host_holds_while_it_is_renewed_and_no_longer(saved, without_locks, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(lock.socket, "gethostname", lambda: "far")
        distant = CheckpointWriter(saved)
    with pytest.raises(lg.CheckpointError, match=r"in use by another writer \(process \d+ on far\)"):
        CheckpointWriter(saved)
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 0.2)
    stopped = threading.Event()
    monkeypatch.setattr(distant._lock, "_sign", lambda _: stopped.set())
    stopped.wait()
    with CheckpointWriter(saved) as successor:
        with pytest.raises(lg.CheckpointError, match="has taken it over"):
            distant.save(state_of(2))
        distant.close()
        successor.save(state_of(3))
    assert lg.load(saved)["step"] == 3


def test_a_newer_format_is_neither_read_nor_written(saved):
    root = saved / "zarr.json"
    root.write_text(root.read_text().replace('"version":1', '"version":2'))
    before = sorted(saved.rglob("*"))
    for use in (lg.load, has_checkpoint, lambda path: lg.save({}, path)):
        with pytest.raises(lg.CheckpointError, match=r"format version 2.*newer locograd"):
            use(saved)
    assert sorted(saved.rglob("*")) == before


@pytest.mark.parametrize(
    "fill",
    [
        lambda path: path.write_text("mine"),
        lambda path: (path / "photos").mkdir(parents=True),
        lambda path: lg.ones(3).to_zarr(path),
        lambda path: lg.ones(3).to_zarr(path, "data"),
        lambda path: zarr.create_group(path, zarr_format=2),
    ],
)
def test_what_is_not_a_checkpoint_is_left_alone(tmp_path, fill):
    fill(path := tmp_path / "mine")
    before = {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")}
    assert not has_checkpoint(path)
    for use in (lg.load, lambda path: lg.save({}, path)):
        with pytest.raises(lg.CheckpointError, match="not a checkpoint"):
            use(path)
    assert {file: file.is_file() and file.read_bytes() for file in tmp_path.rglob("*")} == before


def test_what_others_put_into_a_checkpoint_stays(saved):
    (saved / "generation-notes").mkdir()
    zarr.open_group(saved).attrs["author"] = "me"
    for step in (2, 3, 4):
        lg.save(state_of(step), saved)
    assert (saved / "generation-notes").is_dir()
    assert json.loads((saved / "zarr.json").read_text())["attributes"]["author"] == "me"


def test_a_path_without_a_finished_save_has_no_checkpoint(tmp_path):
    with pytest.raises(FileNotFoundError, match="no checkpoint at"):
        lg.load(tmp_path / "run")
    (tmp_path / "run" / lock.LOCK_FOLDER).mkdir(parents=True)  # a first writer died this early
    (tmp_path / "run" / f".zarr.json.{atomic.new_token()}.partial").touch()
    CheckpointWriter(tmp_path / "run").close()
    assert not has_checkpoint(tmp_path / "run")
    with pytest.raises(lg.CheckpointError, match=r"no save .* has finished"):
        lg.load(tmp_path / "run")


def test_version_1_loads_for_ever(tmp_path):
    """The fixture was written once, by the first version. It must never be written again."""
    path = shutil.copytree(Path(__file__).parents[1] / "version-1.checkpoint", tmp_path / "run")
    assert_equal_states(lg.load(path), every_kind_of_value())
    lg.save(state_of(2), path)
    assert_equal_states(lg.load(path, previous=True), every_kind_of_value())

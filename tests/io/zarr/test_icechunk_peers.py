"""Writing to and reading from Icechunk's sessions."""

import numpy as np
import pytest
import zarr

import locograd as lg
from tests.io.stores import failing_late
from tests.support import assert_same

pytestmark = pytest.mark.peers
VALUES = np.arange(1, 25).reshape(6, 4)


@pytest.fixture
def repository(tmp_path):
    import icechunk

    return icechunk.Repository.create(icechunk.local_filesystem_storage(str(tmp_path)))


def committed(repository, session):
    session.commit("write")
    return repository.readonly_session("main").store


@pytest.mark.parametrize("filling", [False, True])
def test_what_goes_into_a_fork_is_there_once_it_is_merged(filling, repository, anywhere):
    session = repository.writable_session("main")
    zarr.create_array(session.store, name="filled", shape=(6, 4), chunks=(2, 4), dtype="int64")
    session.commit("create")
    session = repository.writable_session("main")
    fork = session.fork()
    target = (zarr.open_array(fork.store, path="filled"), None) if filling else (fork.store, "new")
    lg.tensor(VALUES, chunks=2).to_zarr(*target)
    session.merge(fork)
    store, name = committed(repository, session), "filled" if filling else "new"
    assert_same(zarr.open_array(store, path=name, mode="r")[:], VALUES)
    assert_same(lg.from_zarr(store, name), VALUES)


def test_a_session_holds_the_old_array_or_the_new(repository, anywhere):
    session = repository.writable_session("main")
    lg.tensor(VALUES, chunks=2).to_zarr(session.store, "g/x", dims=["y", "x"])
    before = lg.from_zarr(committed(repository, session), "g/x")
    session = repository.writable_session("main")
    with pytest.raises(IndexError):
        failing_late((6, 4)).to_zarr(session.store, "g/x", overwrite=True)
    assert not session.has_uncommitted_changes
    (-before[:3]).to_zarr(session.store, "g/x", overwrite=True)
    array = zarr.open_array(committed(repository, session), path="g/x", mode="r")
    assert array.metadata.dimension_names == ("y", "x")
    assert_same(array[:], -VALUES[:3])


def test_an_array_is_replaced_by_what_is_read_from_it(repository):
    session = repository.writable_session("main")
    lg.tensor(VALUES, chunks=2).to_zarr(session.store, "x")
    lg.from_zarr(session.store, "x")[::-1].to_zarr(session.store, "x", overwrite=True)
    assert_same(lg.from_zarr(committed(repository, session), "x"), VALUES[::-1])

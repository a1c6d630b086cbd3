"""Checkpoints and zarr arrays on an S3 server of the tests' own."""

import subprocess
import sys
import uuid

import numpy as np
import pytest
import xarray as xr
import zarr

import locograd as lg
from locograd import nn
from locograd._io.checkpoint import CheckpointWriter, has_checkpoint
from tests.io.states import assert_equal_states, every_kind_of_value
from tests.io.stores import check_a_store_that_fails_at_any_moment, check_overwriting_at_a_url
from tests.runtime.faults import lose, network, table
from tests.support import assert_same, plain_step, values_of

pytestmark = pytest.mark.peers


@pytest.fixture(scope="module")
def options():
    """With keys, a region and an endpoint given, nothing looks for credentials or for another host."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    yield {"key": "test", "secret": "test", "endpoint_url": endpoint, "client_kwargs": {"region_name": "eu-west-1"}}
    server.stop()


@pytest.fixture
def s3(options):
    import s3fs

    return s3fs.S3FileSystem(**options, use_listings_cache=False)


@pytest.fixture
def url(s3):
    s3.mkdir(bucket := uuid.uuid4().hex)
    return f"s3://{bucket}/run.zarr"


def test_workers_save_and_load_every_kind_of_value(url, options, client):
    assert not has_checkpoint(url, options)
    lg.save(every_kind_of_value(), url, storage_options=options)
    assert_equal_states(lg.load(url, storage_options=options), every_kind_of_value())
    root = zarr.open_group(url, mode="r", storage_options=options)
    generation = root[root.attrs["locograd_checkpoint"]["generations"][0]["name"]]
    assert_same(generation["model.0.weight"][...], np.arange(35.0).reshape(5, 7))


def test_old_generations_go_and_damage_is_found(url, options, s3):
    saved, model = nn.Linear(2, 2), nn.Linear(2, 2)
    saved.save(url, storage_options=options)
    first = lg.load(url, storage_options=options)
    for _ in range(2):
        saved.save(url, storage_options=options)
    assert len(s3.glob(f"{url}/generation-*")) == 2
    with pytest.raises(lg.CheckpointError, match="is gone"):
        first["bias"].compute()
    model.load(url, storage_options=options)
    assert_equal_states(values_of(model), values_of(saved))
    s3.rm(s3.glob(f"{url}/generation-000003-*/bias/c.0"))
    with pytest.raises(lg.CheckpointError, match=r"state\['bias'\] is damaged"):
        model.load(url, storage_options=options)


def test_other_objects_are_left_alone(url, options, s3):
    s3.pipe(f"{url}/notes.txt", b"mine")
    with pytest.raises(lg.CheckpointError, match="not a checkpoint"):
        lg.save({}, url, storage_options=options)
    assert len(s3.find(url)) == 1


def test_a_second_writer_is_refused_until_the_first_is_killed(url, options):
    script = (
        "from locograd._io.checkpoint import CheckpointWriter\n"
        f"writer = CheckpointWriter({url!r}, {options!r}); writer.save(1); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        with pytest.raises(lg.CheckpointError, match=f"in use by another writer .process {holder.pid}"):
            CheckpointWriter(url, options)
        holder.kill()
    lg.save(2, url, storage_options=options)
    assert [lg.load(url, previous=previous, storage_options=options) for previous in (True, False)] == [1, 2]


def test_workers_write_and_read_arrays(url, options, client):
    values = np.arange(24.0).reshape(6, 4)
    lg.tensor(values, chunks=(2, 4)).to_zarr(url, "x", storage_options=options)
    assert_same(lg.from_zarr(url, "x", storage_options=options), values)
    with pytest.raises(FileExistsError):
        lg.ones(3).to_zarr(url, "x", storage_options=options)
    lg.zeros((6, 4), chunks=(2, 4)).to_zarr(url, "x", overwrite=True, storage_options=options)
    assert_same(lg.from_zarr(url, "x", storage_options=options), 0 * values)
    with pytest.raises(FileNotFoundError, match="holds: 'x'"):
        lg.from_zarr(url, "y", storage_options=options)


def test_overwriting_the_source_or_failing_midway(url, options, anywhere):
    check_overwriting_at_a_url(url, options)


@pytest.mark.large
@pytest.mark.filterwarnings("ignore:Consolidated metadata", "ignore:Object at")
def test_a_store_that_fails_at_any_moment(url, options, monkeypatch):
    check_a_store_that_fails_at_any_moment(lambda: f"{url}/{uuid.uuid4().hex}", 3, (4,), monkeypatch, options, every=4)


def test_to_zarr_leaves_other_objects_alone(url, options, s3):
    lg.ones(2).to_zarr(f"{url}/x", storage_options=options)
    for prefix in ("x", "y"):
        s3.pipe(f"{url}/{prefix}/notes.txt", b"mine")
    lg.zeros(2).to_zarr(f"{url}/x", overwrite=True, storage_options=options)
    with pytest.raises(FileExistsError, match="left alone"):
        lg.ones(2).to_zarr(f"{url}/y", overwrite=True, storage_options=options)
    assert s3.cat(f"{url}/x/notes.txt") == s3.cat(f"{url}/y/notes.txt") == b"mine"


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_xarray_sees_an_array_that_was_written_by_its_full_url(zarr_format, url, options):
    xr.Dataset({"a": ("x", np.ones(2))}).to_zarr(url, zarr_format=zarr_format, storage_options=options)
    lg.arange(3).to_zarr(f"{url}/c", storage_options=options)
    assert_same(xr.open_zarr(url, storage_options=options).c.values, np.arange(3))


def test_a_lost_chunk_is_refused(url, options, s3, anywhere):
    lg.arange(4, chunks=2).to_zarr(url, storage_options=options)
    s3.rm(f"{url}/c/1")
    with pytest.raises(lg.FormatError, match=r"s3://.*run\.zarr is damaged"):
        lg.from_zarr(url, storage_options=options).compute()


def test_a_replay_refuses_an_array_of_which_a_chunk_was_deleted(url, options, client):
    (model, optimizer), (inputs, labels) = network(), table(16)
    array = zarr.create_array(url, data=inputs, chunks=(8, 64), storage_options=options)
    plain_step(model, optimizer, lg.from_zarr(url, storage_options=options), labels)
    expected = values_of(model)
    lose(client, 0, 1)
    with pytest.warns(match="replaying 1 step on 2 locales$"):
        assert_same(model[0].weight, expected["0.weight"])

    array[8:] = 0  # zarr deletes a chunk of the fill value, which leaves no time of writing
    lose(client, 0, 1)
    with pytest.raises(lg.LocaleLostError, match="has changed"):
        values_of(model)


def test_workers_read_parquet_and_images(url, options, s3, client, tmp_path):
    import pandas as pd
    from PIL import Image

    for i in range(2):
        (tmp_path / f"k={i}").mkdir()
        pd.DataFrame({"a": [i + 0.5, 7]}).to_parquet(tmp_path / f"k={i}" / "part.parquet")
        Image.new("L", (2, 2), i + 5).save(tmp_path / f"k={i}" / "image.png")
    s3.put(f"{tmp_path}/", url, recursive=True)
    s3.call_s3("put_object", Bucket=url.split("/")[2], Key="run.zarr/k=0/", Body=b"")  # as consoles mark a folder
    for path in (url, f"{url}/k=*"):
        table = lg.from_parquet(path, storage_options=options)
        images, labels, names = lg.from_images(path, 1, storage_options=options)
        assert_same(table, [[0.5, 0], [7, 0], [1.5, 1], [7, 1]])
        assert (images[:, 0, 0, 0].tolist(), labels.tolist(), names) == ([5, 6], [0, 1], ["k=0", "k=1"])
    for name, tensor in (("part.parquet", table), ("image.png", images)):
        s3.copy(f"{url}/k=0/{name}", f"{url}/k=1/{name}")
        with pytest.raises(lg.FormatError, match="has changed"):
            tensor.compute()

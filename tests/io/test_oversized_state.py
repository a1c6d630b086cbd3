"""Checkpoints and weight files that are too deep or too large are refused by name, before memory is taken."""

import json
import os
import struct
import tracemalloc
import zipfile
from functools import reduce

import h5py
import numpy as np
import pytest

import locograd as lg
from locograd._io.checkpoint.documents import checksum

DEEP = "[" * 5000 + "]" * 5000


def assert_refused(path, message):
    tracemalloc.start()
    try:
        with pytest.raises((lg.FormatError, lg.CheckpointError), match=message) as caught:
            lg.load(path)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    assert path.name in str(caught.value)


def with_manifest(path, value, rewrite):
    """A checkpoint whose manifest is changed, and still matches its checksum."""
    lg.save({"w": value}, path)
    root = json.loads((path / "zarr.json").read_text())
    [generation] = root["attributes"]["locograd_checkpoint"]["generations"]
    manifest = path / generation["name"] / "zarr.json"
    manifest.write_text(rewrite(manifest.read_text()))
    generation["crc32c"] = checksum(manifest.read_bytes())
    (path / "zarr.json").write_text(json.dumps(root))
    return manifest


@pytest.mark.parametrize("make", [lg.ones, np.ones], ids=["tensor", "array"])
@pytest.mark.parametrize(
    ("shape", "grid", "checksums", "message"),
    [
        ([10**12], [10**12], 1, "the limit is 32 MiB"),
        ([10**12], [1], 1, "the limit is 4,194,304"),
        ([10**12, 0], [1, 1], 0, "the limit is 4,194,304"),
        ([10**12], [25 * 10**6], 1, "40,000 chunks, but has 1 checksums"),
        ([10**12], [25 * 10**6], 40_000, "more than it holds"),
        ([1] * 100, [1] * 100, 1, "the limit is 64 axes"),
    ],
)
def test_a_manifest_that_claims_too_much(shape, grid, checksums, message, make, tmp_path):
    def claiming(text):
        document = json.loads(text)
        entry = document["attributes"]["arrays"]["w"]
        entry.update(shape=shape, chunk_shape=grid, crc32c=[0] * checksums, tensor_chunks=[[n] for n in shape])
        return json.dumps(document)

    with_manifest(path := tmp_path / "run.zarr", make(4, dtype="uint8"), claiming)
    assert_refused(path, message)


def test_a_checkpoints_documents_may_not_be_deep_or_huge(tmp_path):
    manifest = with_manifest(path := tmp_path / "run.zarr", "deep", lambda text: text.replace('"deep"', DEEP))
    assert_refused(path, "limit of 100 levels")
    os.truncate(manifest, 257 << 20)
    assert_refused(path, "the limit is 256 MiB")
    (path / "zarr.json").write_text(DEEP)
    assert_refused(path, "limit of 100 levels")


def test_a_state_is_saved_only_if_it_can_be_read_back(tmp_path):
    state = reduce(lambda inner, _: {1: inner}, range(100), "leaf")
    lg.save(state, tmp_path / "run.zarr")
    with pytest.raises(ValueError, match="limit of 100 levels"):
        lg.save([state], tmp_path / "run.zarr")
    assert lg.load(tmp_path / "run.zarr") == state


def test_hdf5_groups_may_be_100_deep(tmp_path):
    lg.save({(name := "g/" * 100 + "w"): np.ones(2)}, path := tmp_path / "w.h5")
    assert list(lg.load(path)) == [name]
    with pytest.raises(ValueError, match="limit of 100 levels"):
        lg.save({f"g/{name}": np.ones(2)}, path)
    with h5py.File(path, "w") as file:
        file["g/" * 1000 + "w"] = np.ones(2)
    assert_refused(path, "limit of 100 levels")


@pytest.mark.parametrize(
    "header", [DEEP[4000:-4000], "-" * 9000 + "1", " " * (30 << 20)], ids=["deep", "signs", "long"]
)
def test_an_npz_header_beyond_the_limits(header, tmp_path):
    with zipfile.ZipFile(path := tmp_path / "w.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("w.npy", b"\x93NUMPY\x02\x00" + struct.pack("<I", len(header)) + header.encode())
    assert_refused(path, "limit of 10,000 bytes")


@pytest.mark.parametrize(("suffix", "magic", "form"), [(".safetensors", b"", "<Q"), (".dlp", b"DLPW", ">I")])
def test_a_json_header_beyond_the_limits(suffix, magic, form, tmp_path):
    (path := tmp_path / f"w{suffix}").write_bytes(magic + struct.pack(form, len(DEEP)) + DEEP.encode())
    assert_refused(path, "limit of 100 levels")
    path.write_bytes(magic + struct.pack(form, 10**8 + 1))
    os.truncate(path, 10**8 + 9)
    assert_refused(path, "the limit is 100,000,000")

"""Weight files agree with their formats' own tools, and bad ones are refused before anything large is made."""

import io
import json
import struct
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import safetensors.numpy

import locograd as lg
from locograd import nn
from locograd._io.common import source
from locograd._io.weights import slabs
from tests.io.states import DTYPES, assert_equal_states, files_limited_to
from tests.support import assert_same, chunked_at_random, values_of

SUFFIXES = [".safetensors", ".npz", ".h5", ".dlp"]
WEIGHT = np.arange(6, dtype="float32").reshape(2, 3)
ARRAYS = {
    **{name: np.arange(3).astype(name) for name in DTYPES if name != "bfloat16"},
    "0.weight": WEIGHT,
    "a/é": WEIGHT.T.copy(),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 2)),
}


def computed(path):
    state = lg.load(path)
    return dict(sorted(zip(state, lg.compute(*state.values()), strict=True)))


def write_hdf5(arrays, path, **options):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **options)


def read_hdf5(path):
    with h5py.File(path) as file:
        return {name: file[name][...] for name in ARRAYS}


def chdata(values, shape=None):
    shape = values.shape if shape is None else shape
    return struct.pack(f"<{1 + len(shape)}q", len(shape), *shape) + values.tobytes()


def with_header(suffix, header, data):
    text = (
        header
        if isinstance(header, bytes)
        else json.dumps({"tensors": header} if suffix == ".dlp" else header).encode()
    )
    return (b"DLPW" + struct.pack(">I", len(text)) if suffix == ".dlp" else struct.pack("<Q", len(text))) + text + data


@pytest.mark.parametrize(
    ("suffix", "write", "read"),
    [
        (".safetensors", safetensors.numpy.save_file, safetensors.numpy.load_file),
        (".npz", lambda arrays, path: np.savez_compressed(path, **arrays), lambda path: dict(np.load(path))),
        (".h5", write_hdf5, read_hdf5),
    ],
)
def test_the_formats_own_tools_read_ours_and_we_theirs(tmp_path, suffix, write, read):
    expected = dict(sorted(ARRAYS.items()))
    lg.save(ARRAYS, ours := tmp_path / f"ours{suffix}")
    assert_equal_states(dict(sorted(read(ours).items())), expected)
    write(ARRAYS, theirs := tmp_path / f"theirs{suffix}")
    assert_equal_states(computed(theirs), expected)


def test_a_dlp_file_byte_for_byte(tmp_path):
    entry = {"dtype": "float", "shape": [2, 3], "size": 24, "start": 0}
    lg.save({"fc.0": WEIGHT}, path := tmp_path / "w.dlp")
    assert path.read_bytes() == with_header(".dlp", {"fc.0": entry}, struct.pack("<6f", *range(6)))
    path.write_bytes(with_header(".dlp", {"fc.0": entry | {"start": 4}}, bytes(4) + WEIGHT.tobytes()))
    assert_equal_states(computed(path), {"fc.0": WEIGHT})


def test_a_chai_folder_loads_into_a_module(tmp_path):
    (tmp_path / "0.weight.chdata").write_bytes(chdata(WEIGHT))
    (tmp_path / "0.bias.chdata").write_bytes(chdata(np.array([0.1, 0.2])))
    assert_equal_states(computed(tmp_path), {"0.bias": np.array([0.1, 0.2]), "0.weight": WEIGHT})
    (model := nn.Sequential(nn.Linear(3, 2))).load(tmp_path)
    assert_same(model[0].weight, WEIGHT)


@pytest.mark.parametrize("suffix", [".npz", ".h5"])
def test_fortran_order_and_big_endian(tmp_path, suffix):
    values, path = np.asfortranarray(WEIGHT.astype(">f4")), tmp_path / f"w{suffix}"
    np.savez(path, w=values) if suffix == ".npz" else write_hdf5({"w": values}, path, compression="gzip")
    assert_equal_states(computed(path), {"w": WEIGHT})


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_large_tensors_pass_in_slabs_whatever_their_chunks(tmp_path, suffix, pretend, monkeypatch):
    pretend(3)
    for module, name in [(source, "_CHUNK_BYTES"), (source, "_LARGEST_WHOLE"), (slabs, "_BYTES_AT_ONCE")]:
        monkeypatch.setattr(module, name, 70)
    random = np.random.default_rng(0)
    arrays = {"a": random.normal(size=(3, 4, 3)), "b": np.arange(40, dtype="int16")}
    lg.save(
        {name: chunked_at_random(random, values) for name, values in arrays.items()}, path := tmp_path / f"w{suffix}"
    )
    assert_equal_states(computed(path), arrays)
    assert lg.load(path)["a"].chunks == (((3,), (4,), (3,)) if suffix == ".npz" else ((1, 1, 1), (2, 2), (3,)))


@pytest.mark.parametrize("suffix", [".safetensors", ".h5", ".dlp"])
def test_bfloat16_comes_back(tmp_path, suffix):
    lg.save(arrays := {"w": WEIGHT.astype(lg.bfloat16)}, tmp_path / f"w{suffix}")
    assert_equal_states(computed(tmp_path / f"w{suffix}"), arrays)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_new_head_is_left_as_it_is_and_workers_read_the_rest(tmp_path, suffix, client):
    saved, model = nn.Sequential(nn.Linear(3, 4)), nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2))
    saved.save(path := tmp_path / f"w{suffix}")
    before = values_of(model)
    assert model.load(path, strict=False) == (["1.weight", "1.bias"], [])
    path.unlink()
    assert_equal_states(values_of(model), before | values_of(saved))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_loaded_tensor_feeds_a_loader_and_never_shows_a_later_save(tmp_path, suffix):
    lg.save({"w": WEIGHT}, path := tmp_path / f"w{suffix}")
    w = lg.load(path)["w"]
    assert_same(next(iter(lg.DataLoader(w, batch_size=1)))[0], WEIGHT[:1])
    lg.save({"w": w + 1, "more": w}, path)
    assert_same(lg.load(path)["w"], WEIGHT + 1)
    with pytest.raises(lg.FormatError, match="has changed since it was opened"):
        w.compute()


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_failed_save_leaves_the_earlier_file(tmp_path, suffix):
    lg.save({"w": WEIGHT}, path := tmp_path / f"w{suffix}")
    with files_limited_to(20_000), pytest.raises(lg.CheckpointError, match="File too large"):
        lg.save({"w": lg.ones(10_000)}, path)
    with pytest.raises(lg.LocogradError, match="flat dict"):
        lg.save({"model": {"w": WEIGHT}}, path)
    assert_equal_states(computed(path), {"w": WEIGHT})
    assert list(tmp_path.iterdir()) == [path]


def assert_refused(path, message):
    tracemalloc.start()
    try:
        with pytest.raises(lg.FormatError, match=message):
            lg.load(path)
        assert tracemalloc.get_traced_memory()[1] < 5 << 20
    finally:
        tracemalloc.stop()


ENTRY = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}
DLP_ENTRY = {"dtype": "float", "shape": [2, 3], "size": 24, "start": 0}


@pytest.mark.parametrize(
    ("suffix", "header", "message"),
    [
        (".safetensors", {"w": ENTRY | {"shape": [1 << 20] * 2, "data_offsets": [0, 1 << 42]}}, "cut short"),
        (".safetensors", {"w": ENTRY | {"shape": [3, 3]}}, "takes 36 bytes"),
        (".safetensors", {"w": ENTRY | {"shape": [-2, -3]}}, "impossible shape"),
        (".safetensors", {"w": ENTRY | {"dtype": "F8_E4M3"}}, "dtype F8_E4M3"),
        (".safetensors", {"w": ENTRY, "v": ENTRY}, "overlap"),
        (".safetensors", {"w": 1}, "lacks a valid"),
        (".safetensors", b'{"w": 1, "w": 2}', "twice"),
        (".safetensors", b"[" * 5000, "damaged"),
        (".dlp", {"w": DLP_ENTRY | {"shape": [1 << 40], "size": 1 << 42}}, "cut short"),
        (".dlp", {"w": DLP_ENTRY | {"start": -8}}, "lacks a valid"),
        (".dlp", {"w": DLP_ENTRY, "v": DLP_ENTRY | {"shape": [1], "size": 4, "start": 4}}, "overlap"),
        (".dlp", [], "no tensors"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_header_that_lies_is_refused(tmp_path, suffix, header, message):
    (path := tmp_path / f"w{suffix}").write_bytes(with_header(suffix, header, WEIGHT.tobytes()))
    assert_refused(path, message)


def test_lengths_beyond_the_file_are_refused(tmp_path):
    for name, content, message in [
        ("w.safetensors", b"\xff" * 20, "header claims"),
        ("w.dlp", b"DLPW\x05\0\0\0{}", "header claims"),
        ("w.chdata", chdata(WEIGHT, (1 << 20, 1 << 20)), "neither float32 nor float64"),
        ("w.chdata", b"\x7f" * 20, "header claims"),
    ]:
        (tmp_path / name).write_bytes(content)
        assert_refused(tmp_path / name, message)
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (1 << 40,)})
    with zipfile.ZipFile(tmp_path / "w.npz", "w") as archive:
        archive.writestr("w.npy", header.getvalue() + bytes(8))
    assert_refused(tmp_path / "w.npz", "header describes")
    for options in ({}, {"chunks": (1024,), "compression": "gzip"}):
        with h5py.File(tmp_path / "w.h5", "w") as file:
            file.create_dataset("w", (1 << 40,), "f4", **options)
        assert_refused(tmp_path / "w.h5", "does not hold")


class Payload:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return Path.touch, (self.marker,)


def test_a_pickle_is_never_run(tmp_path):
    np.savez(tmp_path / "w.npz", w=np.array([Payload(tmp_path / "ran")]))
    assert_refused(tmp_path / "w.npz", "pickled objects")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_hdf5_never_leads_to_another_file(tmp_path, way):
    write_hdf5({"w": WEIGHT}, other := str(tmp_path / "other.h5"))
    with h5py.File(tmp_path / "w.h5", "w") as file:
        if way == "link":
            file["group/w"] = h5py.ExternalLink(other, "w")
        elif way == "storage":
            file.create_dataset("w", (8,), "u1", external=[(other, 0, 8)])
        else:
            layout = h5py.VirtualLayout((2, 3), "f4")
            layout[:] = h5py.VirtualSource(other, "w", (2, 3))
            file.create_virtual_dataset("w", layout)
    assert_refused(tmp_path / "w.h5", "never followed|never read")


def stored_bytes(arrays):
    """In an order that does not depend on the names, which a changed byte may alter."""
    return np.frombuffer(b"".join(sorted((values.tobytes() for values in arrays.values()), key=len)), "uint8")


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".chdata", ".npy"])
@pytest.mark.parametrize("trials", [50, pytest.param(500, marks=pytest.mark.large)])
def test_a_truncated_file_is_refused_and_a_changed_byte_changes_at_most_itself(tmp_path, suffix, trials):
    path, random = tmp_path / f"w{suffix}", np.random.default_rng(0)
    if suffix in SUFFIXES:
        lg.save({"w": WEIGHT, "b": np.arange(2)}, path)
    else:
        path.write_bytes(chdata(WEIGHT)) if suffix == ".chdata" else np.save(path, WEIGHT)
    read = (lambda: {"w": lg.from_npy(path).compute()}) if suffix == ".npy" else lambda: computed(path)
    content, original = path.read_bytes(), read()
    for length in {0, len(content) - 1, *random.integers(0, len(content), trials // 5)}:
        path.write_bytes(content[:length])
        with pytest.raises(lg.FormatError, match=path.name):
            read()
    for _ in range(0 if suffix == ".h5" else trials):  # HDF5's parser is not ours
        changed = bytearray(content)
        changed[random.integers(len(content))] = random.choice([random.integers(256), *b'0189-"\xff'])
        path.write_bytes(changed)
        try:
            arrays = read()
        except lg.FormatError:
            continue
        assert np.count_nonzero(stored_bytes(arrays) != stored_bytes(original)) <= 1
        if suffix == ".npz":  # alone of these it has checksums
            assert_equal_states(arrays, original)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_text_and_dates_in_an_npz_come_back_as_numpy_gives_them(tmp_path, save):
    others = {"classes": ["cat", "é"], "note": "by hand", "raw": b"ab", "day": np.array(["2020-01-02", "NaT"], "M8[D]")}
    save(path := tmp_path / "w.npz", weight=WEIGHT, **others)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("README.txt", "read me")
    state = lg.load(path)
    assert_same(state.pop("weight"), WEIGHT)
    assert state.pop("README.txt") == b"read me" and list(state) == list(others)
    for name, value in others.items():
        np.testing.assert_array_equal(state[name], np.asarray(value), strict=True)
    model = nn.Linear(3, 2, bias=False)
    assert model.load(path, strict=False) == ([], [*others, "README.txt"])
    assert_same(model.weight, WEIGHT)


def test_text_in_hdf5_comes_back_up_to_a_limit(tmp_path, monkeypatch):
    write_hdf5({"w": WEIGHT, "classes": ["cat", "é"], "note": "by hand", "code": np.bytes_("ab")}, tmp_path / "w.h5")
    state = {name: value.tolist() for name, value in lg.load(tmp_path / "w.h5").items()}
    assert state == {"w": WEIGHT.tolist(), "classes": ["cat", "é"], "note": "by hand", "code": "ab"}
    np.savez(tmp_path / "w.npz", a="x" * 10, b="x" * 10)
    monkeypatch.setattr("locograd._io.common.source._MOST_TEXT_BYTES", 60)
    for name in ("w.h5", "w.npz"):
        assert_refused(tmp_path / name, "its text is over the limit")


def test_a_model_in_shards_is_loaded_by_its_index_or_its_folder(tmp_path):
    """As in the hub's cache, the index is a link to a file elsewhere."""
    state, folder = {"weight": WEIGHT, "bias": WEIGHT[:, 0].copy()}, tmp_path / "model"
    folder.mkdir()
    for name, array in state.items():
        safetensors.numpy.save_file({name: array}, folder / f"{name}.safetensors")
    (index := folder / "model.safetensors.index.json").symlink_to(tmp_path / "blob")
    index.write_text(json.dumps({"weight_map": {name: f"{name}.safetensors" for name in state}}))
    for path in (index, folder):
        (model := nn.Linear(3, 2)).load(path)
        for name, value in values_of(model).items():
            assert_same(value, state[name], 0)
    for file, complaint in {"bias.safetensors": "no such tensor", "../blob": "same folder", "gone": "gone"}.items():
        index.write_text(json.dumps({"weight_map": {"weight": file}}))
        with pytest.raises(lg.LocogradError, match=complaint):
            lg.load(index)
    (folder / "other.safetensors.index.json").touch()
    with pytest.raises(ValueError, match=r"several models; name one of model\..*, other\."):
        lg.load(folder)


def test_a_checkpoint_comes_before_shards_in_its_folder(tmp_path):
    lg.save({"a": lg.zeros(2)}, tmp_path)
    lg.save({"a": lg.ones(2)}, tmp_path / "part.safetensors")
    (index := tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "part.safetensors"}}')
    assert [lg.load(path)["a"].tolist() for path in (tmp_path, index)] == [[0, 0], [1, 1]]

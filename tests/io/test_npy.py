"""NPY files are read when computed, in any layout, and bad ones are refused."""

import pickle

import numpy as np
import pytest

import locograd as lg
from tests.support import assert_same

VALUES = np.arange(60.0).reshape(10, 3, 2)


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "x.npy", VALUES)
    return tmp_path / "x.npy"


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f4", ">f8", ">i2", "bool"])
def test_every_layout(path, order, dtype):
    np.save(path, VALUES.astype(dtype, order))
    assert_same(lg.from_npy(path, chunks=(4, 2, 1)), VALUES.astype(np.dtype(dtype).newbyteorder("=")))


@pytest.mark.parametrize("shape", [(), (0, 3)])
def test_scalars_and_empty_arrays(path, shape):
    np.save(path, np.ones(shape))
    assert_same(lg.from_npy(path), np.ones(shape))


@pytest.mark.parametrize(("limit", "chunks"), [(200, ((4, 4, 2), (3,), (2,))), (32, ((1,) * 10, (2, 1), (2,)))])
def test_a_large_file_is_chunked(path, monkeypatch, limit, chunks):
    monkeypatch.setattr("locograd._io.common.source._CHUNK_BYTES", limit)
    assert lg.from_npy(path).chunks == chunks


def test_it_is_read_when_computed(path):
    x = lg.from_npy(path)
    before = x.compute()
    np.save(path, -VALUES)
    assert_same(x, -before)
    np.save(path, VALUES[:5])
    with pytest.raises(lg.FormatError, match="open it again"):
        x.compute()


def test_it_feeds_a_loader(path, anywhere, monkeypatch):
    monkeypatch.setattr("locograd._io.common.source._BLOCK_BYTES", 100)
    monkeypatch.chdir(path.parent)
    loader = lg.DataLoader(lg.from_npy("x.npy") * 2, np.arange(10), batch_size=4, shuffle=True)
    values, rows = map(np.concatenate, zip(*(lg.compute(*batch) for batch in loader), strict=True))
    assert sorted(rows) == list(range(10)) != list(rows)
    assert_same(values, 2 * VALUES[rows])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data[:-1],
        lambda data: data[:20],
        lambda data: b"",
        lambda data: pickle.dumps(VALUES),
        lambda data: data.replace(b"(10, 3, 2)", b"(11, 3, 2)"),
        lambda data: data.replace(b"(10, 3, 2)", b"(10, 3, 1)"),
        lambda data: data.replace(b"(10, 3, 2)", b"(-1, 3, 2)"),
        lambda data: data.replace(b"(10, 3, 2)", b"(10, 3, 2("),
        lambda data: data.replace(b"(10, 3, 2), }" + b" " * 20, b"(" + b"9" * 22 + b", 3, 2), }"),
        lambda data: data[:128].replace(b"(10, 3, 2), }" + b" " * 20, b"(9999999999999, 9999999999, 0), }"),
        lambda data: data.replace(b"<f8", b"<x8"),
    ],
)
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_damaged_file_is_refused(path, spoil):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(lg.FormatError, match=r"x\.npy"):
        lg.from_npy(path)


def test_objects_are_never_unpickled(path):
    np.save(path, np.array([{}, 1]), allow_pickle=True)
    with pytest.raises(lg.FormatError, match="pickled objects"):
        lg.from_npy(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no file at .*y\.npy"):
        lg.from_npy(tmp_path / "y.npy")

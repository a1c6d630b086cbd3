"""A stored array that is rewritten under a loader gives its new values or a refusal, never old ones or a mixture."""

import numpy as np
import pytest
import zarr

import locograd as lg
from tests.support import assert_same

OLD = np.arange(1.0, 41.0)


def rewrite(how, path, values):
    if how == "to_zarr":
        lg.tensor(values, chunks=5).to_zarr(path, overwrite=True)
    elif how == "assignment":
        zarr.open_array(path)[:] = values
    else:
        zarr.create_array(path, data=values, chunks=(5,), overwrite=True)


def rows_of(batches):
    return np.concatenate([batch.compute() for (batch,) in batches])


@pytest.mark.parametrize(("how", "shuffle"), [("to_zarr", True), ("assignment", True), ("create_array", False)])
def test_a_zarr_array_rewritten_within_an_epoch_is_refused_and_the_next_epoch_has_it(how, shuffle, anywhere, tmp_path):
    rewrite("to_zarr", tmp_path / "x", OLD)
    loader = lg.DataLoader(lg.from_zarr(tmp_path / "x"), batch_size=10, shuffle=shuffle)
    batches = iter(loader)
    assert (next(batches)[0].compute() > 0).all()
    rewrite(how, tmp_path / "x", -OLD)
    with pytest.raises(lg.FormatError, match="has changed while it was being read"):
        next(batches)[0].compute()
    assert_same(np.sort(rows_of(loader)), -OLD[::-1])


def test_so_is_one_at_a_url(tmp_path):
    url = f"memory://{tmp_path.name}/x"
    rewrite("to_zarr", url, OLD)
    batches = iter(lg.DataLoader(lg.from_zarr(url), batch_size=10, shuffle=True))
    next(batches)[0].compute()
    rewrite("to_zarr", url, -OLD)
    with pytest.raises(lg.FormatError, match="has changed while it was being read"):
        rows_of(batches)


def test_a_batch_that_is_computed_after_the_rewrite_does_not_mix_it_with_an_old_mean(tmp_path):
    rewrite("to_zarr", tmp_path / "x", OLD)
    x = lg.from_zarr(tmp_path / "x")
    (batch,) = next(iter(lg.DataLoader(x - x.mean(), batch_size=10)))
    rewrite("assignment", tmp_path / "x", -OLD)
    with pytest.raises(lg.FormatError, match="has changed while it was being read"):
        batch.compute()


@pytest.mark.parametrize("stamps_travel", [True, False])
def test_one_chunk_written_within_an_epoch_is_refused(stamps_travel, tmp_path, monkeypatch):
    if not stamps_travel:  # as with thousands of chunks
        monkeypatch.setattr("locograd._data.versions._LARGEST_SENT", 0)
        monkeypatch.setattr("locograd._io.zarr.reading._MOST_STAMPED", 0)
    array = zarr.create_array(tmp_path, data=OLD, chunks=(2,))
    batches = iter(lg.DataLoader(lg.from_zarr(array), batch_size=8))
    next(batches)[0].compute()
    array[30:32] = 0
    with pytest.raises(lg.FormatError, match="has changed while it was being read"):
        rows_of(batches)


def test_an_npy_file_rewritten_between_epochs_has_its_new_mean(anywhere, tmp_path):
    np.save(tmp_path / "x.npy", OLD.reshape(20, 2))
    x = lg.from_npy(tmp_path / "x.npy")
    loader = lg.DataLoader(x - x.mean(0), batch_size=10)
    for values in (OLD.reshape(20, 2), OLD.reshape(20, 2) ** 2):
        np.save(tmp_path / "x.npy", values)
        assert_same(rows_of(loader), values - values.mean(0))


@pytest.mark.parametrize("expression", [lambda m, x: m.cumsum(x, 0), lambda m, x: m.concatenate([x, x]) - x.mean()])
def test_so_has_any_input_that_is_computed_once(expression, tmp_path):
    rewrite("to_zarr", tmp_path / "x", OLD)
    loader = lg.DataLoader(expression(lg, lg.from_zarr(tmp_path / "x")), batch_size=40)
    assert_same(rows_of(loader), expression(np, OLD))
    rewrite("assignment", tmp_path / "x", OLD**2)
    assert_same(rows_of(loader), expression(np, OLD**2))

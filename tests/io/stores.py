"""What the tests of each kind of zarr store share."""

import itertools

import numpy as np
import pytest
import xarray as xr
import zarr
from zarr.storage import FsspecStore

import locograd as lg
from tests.support import assert_same


class FailingLate(lg.Op):
    signature = "...->..."
    positional = True

    def forward(self, xp, place, x):
        if place.output[0][0] >= 2:
            raise IndexError("this chunk cannot be computed")
        return x


def failing_late(shape):
    """Only its first two rows can be computed."""
    return FailingLate()(lg.full(shape, 7, chunks={0: 2}))


def meanwhile(tensor, action):
    """The same values. `action` is called once, when the first chunk is computed."""
    return once(action)(tensor)


def once(action):
    waiting = [action]

    class Meanwhile(lg.Op):
        signature = "...->..."

        def forward(self, xp, x):
            while waiting:
                waiting.pop()()
            return x

    return Meanwhile()


def check_a_store_that_fails_at_any_moment(new_url, zarr_format, shape, monkeypatch, options=None, every=1):
    """From its nth change on, a store takes no more, as when the writer is killed."""
    old = np.arange(np.prod(shape)).reshape(shape) + 1
    dims, seen = ["y", "x"][: len(shape)], set()
    for allowed in itertools.count(0, every):
        url, changes = new_url(), itertools.count()
        xr.Dataset({"a": (dims, old)}).to_zarr(
            url,
            zarr_format=zarr_format,
            consolidated=True,
            encoding={"a": {"chunks": (2, *shape[1:])}},
            storage_options=options,
        )

        def limited(method, changes=changes, allowed=allowed):
            async def change(*arguments):
                if next(changes) >= allowed:
                    raise ConnectionError("the store is gone")
                await method(*arguments)

            return change

        with monkeypatch.context() as patch:
            for name in ("set", "delete", "delete_dir"):
                patch.setattr(FsspecStore, name, limited(getattr(FsspecStore, name)))
            try:
                lg.tensor(-old, chunks={0: 2}).to_zarr(url, "a", overwrite=True, storage_options=options)
                break
            except ConnectionError:
                pass
        found = lg.from_zarr(url, "a", storage_options=options).compute()
        assert_same(found, old * np.sign(found.flat[0]))
        seen.add(np.sign(found.flat[0]))
        group = zarr.open_group(url, mode="r", storage_options=options)
        if "a" in group or zarr_format == 3 or len(shape) > 1:
            assert group["a"][...].tolist() in (old.tolist(), (-old).tolist())
        lg.tensor(2 * old, chunks={0: 2}).to_zarr(url, "a", overwrite=True, storage_options=options)
        assert_same(zarr.open_group(url, mode="r", storage_options=options)["a"][...], 2 * old)
    assert seen == {1, -1}
    assert_same(lg.from_zarr(url, "a", storage_options=options), -old)


def check_overwriting_at_a_url(url, options=None):
    lg.tensor([1, 2, 3, 4], chunks=2).to_zarr(url, "x", storage_options=options)
    opened_before = zarr.open_array(url, path="x", storage_options=options)
    doubled = lg.from_zarr(f"{url}/x", storage_options=options) * 2
    doubled.to_zarr(url, "x", overwrite=True, storage_options=options)
    assert_same(lg.from_zarr(url, "x", storage_options=options), [2, 4, 6, 8])
    with pytest.raises(IndexError):
        failing_late((4,)).to_zarr(url, "x", overwrite=True, storage_options=options)
    assert_same(opened_before[:], [2, 4, 6, 8])

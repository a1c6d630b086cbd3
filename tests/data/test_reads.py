"""How often a loader reads each stored chunk, when it does, and with how much memory."""

import json
import shutil
import threading
from collections import Counter

import numpy as np
import pytest
import zarr

import locograd as lg
from locograd import nn, optim
from locograd._graph import Spec, apply
from locograd._ops.sources import object_input
from locograd._ops.storage import Read
from locograd._runtime import dispatch
from locograd._runtime.common import scratch
from tests.runtime.test_out_of_core import CountingStore
from tests.support import assert_same, eventually, peak_resident_bytes


class Logged:
    """Stands in for a file whose row ``i`` holds ``i``, and notes each chunk that is read."""

    dtype = np.dtype("float64")

    def __init__(self, rows, height, width=1):
        self.shape, self.stored_chunks = (rows, width), (height, width)
        self.reads, self.threads, self.broken = Counter(), set(), set()

    def read(self, region):
        (start, stop), height = region[0], self.stored_chunks[0]
        chunks = range(start // height, -(-stop // height))
        self.reads.update(chunks)
        self.threads.add(threading.current_thread())
        if self.broken.intersection(chunks):
            raise OSError("the disk is gone")
        return np.broadcast_to(np.arange(start, stop, dtype=float)[:, None], (stop - start, self.shape[1]))

    def tensor(self):
        return lg.Tensor(apply(Read(Spec.of(self.shape, self.dtype)), object_input(self)))

    def reads_a_chunk(self):
        return self.reads.total() / -(-self.shape[0] // self.stored_chunks[0])


def epoch(loader):
    return [np.concatenate(parts)[:, 0] for parts in zip(*(lg.compute(*batch) for batch in loader), strict=True)]


@pytest.mark.parametrize(
    ("shuffle", "locales", "batch_size", "lanes"),
    [
        (True, 2, 128, None),
        (True, 3, 50, 5),
        (False, 7, 100, None),
        (False, 2, 900, 32),
        *(pytest.param(*row, marks=pytest.mark.large) for row in [(True, 7, 100, None), (True, 2, 900, 32)]),
        *(pytest.param(*row, marks=pytest.mark.large) for row in [(False, 2, 128, None), (False, 3, 50, 5)]),
    ],
)
def test_inputs_whose_chunks_differ_are_each_read_about_once(several_locales, shuffle, locales, batch_size, lanes):
    several_locales(locales)
    files = [Logged(1283, height) for height in (10, 7, 33)]
    tensors = [np.arange(1283)[:, None], *(file.tensor() for file in files)]
    rows, *others = epoch(lg.DataLoader(*tensors, batch_size=batch_size, shuffle=shuffle, lanes=lanes))
    assert sorted(rows) == list(range(1283))
    assert all(np.array_equal(rows, other) for other in others)
    assert sum(file.reads.total() for file in files) <= 1.1 * sum(len(file.reads) for file in files)
    assert files[0].reads_a_chunk() <= 1.1


@pytest.mark.parametrize("shuffle", [False, True])
def test_windows_and_their_targets_share_the_reads_of_a_chunk(several_locales, shuffle):
    several_locales(2)
    file = Logged(2000, 20)
    text = file.tensor()
    windows = (lg.sliding_window_view(part, 8, axis=0) for part in (text[:-1], text[1:]))
    inputs, targets = epoch(lg.DataLoader(*windows, batch_size=250, shuffle=shuffle))
    assert_same(np.sort(inputs, 0) + 1, np.sort(targets, 0))
    assert file.reads_a_chunk() <= 1.1


def test_memory_is_bounded_and_counted_even_where_leftovers_do_not_fit(several_locales, monkeypatch):
    (locale,) = several_locales(1, memory=0)  # the smallest budget, 32 MiB
    budgets, plan_for = set(), dispatch.plan_for
    monkeypatch.setattr(dispatch, "plan_for", lambda key: budgets.add(key.machine.budget) or plan_for(key))
    file, most = Logged(8192, 64, width=1 << 11), 0  # 128 MiB
    x = file.tensor()
    for inputs, targets in lg.DataLoader(x[:-1], x[1:], batch_size=250, shuffle=True, lanes=8):
        assert (targets - inputs).mean().item() == 1
        ((cache, _),) = scratch._caches[max(scratch._caches)]["caches"].values()
        most = max(most, cache._leftover_bytes + sum(cache._sizes[number] for number in cache.open_groups))
    assert 8 << 20 < most <= locale._budget - max(budgets) < locale._budget
    assert file.reads_a_chunk() <= 1.6  # half the chunks are needed for their first row before their turn


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_next_chunks_are_read_in_the_background(shuffle):
    file = Logged(400, 50)
    batches = iter(lg.DataLoader(file.tensor(), batch_size=10, shuffle=shuffle, lanes=2))
    lanes = 1 + shuffle
    next(batches)[0].compute()
    eventually(lambda: len(file.reads) == 2 * lanes)  # with nothing asking for them
    assert file.threads - {threading.current_thread()}
    epoch(batches)
    assert file.reads_a_chunk() == 1


def test_a_failed_read_ahead_is_raised_by_the_batch_that_needs_it_and_is_tried_again():
    file = Logged(20, 10)
    file.broken.add(1)
    (first,), (second,) = lg.DataLoader(file.tensor(), batch_size=10)
    assert first.sum().item() == 45
    with pytest.raises(OSError, match="the disk is gone"):
        second.compute()
    file.broken.clear()
    assert second.sum().item() == 145


def test_an_exchange_of_rows_keeps_every_value(several_locales, tmp_path):
    several_locales(3)
    values = np.array([-0.0, 0.0, np.nan, -np.inf, 1e-40, 1], "float32")
    for name, array in {"floats": values, "flags": values > 0, "halves": values.astype(lg.bfloat16)}.items():
        lg.tensor(array, chunks=2).to_zarr(tmp_path, name)
        batches = lg.DataLoader(lg.from_zarr(tmp_path, name), batch_size=5)
        assert b"".join(batch.compute().tobytes() for (batch,) in batches) == array.tobytes()


def test_the_loader_follows_a_change_in_the_number_of_locales(several_locales):
    file = Logged(600, 10)
    expected = epoch(lg.DataLoader(file.tensor(), batch_size=60, shuffle=True))[0]
    batches, rows = iter(lg.DataLoader(file.tensor(), batch_size=60, shuffle=True)), []
    for count in (3, 3, 3, 2, 2, 1, 4, 4, 3, 3):
        several_locales(count)
        (batch,) = next(batches)
        assert len(batch.chunks[0]) == count
        rows += batch.compute()[:, 0].tolist()
    assert rows == expected.tolist()


def test_the_refusal_of_too_many_lanes_names_a_number_that_fits(several_locales):
    several_locales(2, memory=0)
    x = Logged(6400, 100, width=1 << 13).tensor()
    with pytest.raises(lg.MemoryBudgetError, match=r"with 32 lanes. Use fewer lanes \(about lanes=10 "):
        next(iter(lg.DataLoader(x, batch_size=64, shuffle=True, lanes=32)))
    next(iter(lg.DataLoader(x, batch_size=64, shuffle=True, lanes=10)))


def test_a_pinned_layer_does_not_draw_all_open_chunks_to_its_locale(several_locales):
    *_, last = several_locales(2)
    (batch,) = next(iter(lg.DataLoader(Logged(640, 10, width=4).tensor(), batch_size=64, shuffle=True)))
    assert lg.explain(nn.Linear(4, 1).to(last)(batch)).bytes_moved == batch.nbytes // 2


def test_the_state_is_json_and_is_checked():
    loader, rechunked = (lg.DataLoader(Logged(60, n).tensor(), batch_size=7, shuffle=np.True_) for n in (10, 20))
    next(iter(loader))
    state = json.loads(json.dumps(loader.state_dict()))
    loader.load_state_dict(state)
    for target, bad, message in [
        (rechunked, state, "stored_chunks 6, and this one has 3"),
        (loader, {"epoch": 1}, "lacks batch, rows"),
        (loader, state | {"batch": 9}, "has no batch 9"),
    ]:
        with pytest.raises(ValueError, match=message):
            target.load_state_dict(bad)
    assert loader.state_dict() == state


def write_store(folder, chunks, height, width):
    """Each row starts with its number, which is also its label. The labels' chunks are aligned with nothing."""
    rows, block = chunks * height, np.ones((height, width), "float32")
    layout = {"shape": (rows, width), "chunks": block.shape, "dtype": block.dtype, "compressors": None}
    x = zarr.create_array(folder, name="x", **layout)
    for start in range(0, rows, height):
        block[:, 0] = np.arange(start, start + height)
        x[start : start + height] = block
    zarr.create_array(folder, name="y", data=np.arange(rows), chunks=(5 * height + 1,))
    return [lg.from_zarr(CountingStore(folder), name) for name in "xy"]


def check_an_epoch_of_training(folder, inputs, **options):
    """The gradient in each row's own weight counts how often the row was given."""
    seen = nn.Parameter(np.zeros(len(inputs[0])))
    optimizer = optim.SGD([seen], lr=1)
    for x, y in lg.DataLoader(*inputs, **options):
        optimizer.zero_grad()
        (-seen[y] * (x[:, 0] == y) * x[:, 1:].mean(1)).sum().backward()
        optimizer.step()
    assert_same(seen, np.ones(len(seen), "float32"), 1e-5)
    reads = Counter((folder / "reads").read_text().split())
    (folder / "reads").unlink()
    print(options, "reads a chunk:", reads.total() / len(reads))
    assert reads.total() <= 1.1 * len(reads)


def test_an_epoch_on_a_cluster_gives_each_row_once_and_reads_each_chunk_about_once(client, tmp_path):
    inputs = write_store(tmp_path, chunks=65, height=8, width=3)
    for options in ({"shuffle": True}, {"shuffle": True, "lanes": 3}, {}):
        check_an_epoch_of_training(tmp_path, inputs, batch_size=52, **options)


@pytest.mark.large
@pytest.mark.timeout(1800)
def test_so_does_an_epoch_over_ten_times_the_workers_memory(tmp_path):
    limit = 480 << 20
    try:
        inputs = write_store(tmp_path, chunks=4800, height=32, width=1 << 14)
        assert inputs[0].nbytes >= 10 * 2 * limit
        with lg.local_cluster(2, memory_limit=limit) as client:
            workers = set(client.nthreads())
            for shuffle in (True, False):
                check_an_epoch_of_training(tmp_path, inputs, batch_size=200, shuffle=shuffle)
            peaks = client.run(peak_resident_bytes)
    finally:
        shutil.rmtree(tmp_path)
    print("peaks in MiB:", [peak >> 20 for peak in peaks.values()])
    assert set(peaks) == workers and max(peaks.values()) < 0.8 * limit


@pytest.mark.parametrize("locales", [1, 2])
def test_a_sample_of_rows_reads_only_their_chunks(several_locales, locales):
    several_locales(locales)
    file = Logged(1000, 10)
    (rows,) = lg.DataLoader(file.tensor(), batch_size=64, shuffle=True)._sample(np.array([0, 333, 334, 999]))
    assert rows.compute()[:, 0].tolist() == [0, 333, 334, 999]
    assert set(file.reads) == {0, 33, 99}


def test_a_state_is_refused_by_as_many_chunks_with_other_edges(tmp_path):
    def loader(rows):
        lg.arange(20, chunks=rows).to_zarr(tmp_path / str(rows))
        return lg.DataLoader(lg.from_zarr(tmp_path / str(rows)), batch_size=4, shuffle=True, seed=0)

    with pytest.raises(ValueError, match="chunk_edges"):
        loader(6).load_state_dict(loader(5).state_dict())

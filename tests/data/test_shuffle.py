"""How well the default shuffle mixes a sorted store, at what cost, and where its seed comes from."""

import gc
import shutil
import tracemalloc
from collections import Counter
from types import SimpleNamespace

import dask
import numpy as np
import pytest
import zarr

import locograd as lg
from locograd import nn, optim
from locograd._runtime.common.progress_counter import Cancelled, ProgressCounter, call_with_counter
from tests.data.test_reads import Logged, epoch
from tests.runtime.test_out_of_core import CountingStore
from tests.support import assert_same, count_open, eventually, peak_resident_bytes

CLASSES = 256


def sorted_by_label(rows_of_each, seed=0):
    centres = np.random.default_rng(0).normal(size=(CLASSES, 32))
    labels = np.repeat(np.arange(CLASSES), rows_of_each)
    return (centres[labels] + 1.1 * np.random.default_rng(seed).normal(size=(len(labels), 32))).astype(
        "float32"
    ), labels


class Features(Logged):
    """A stored array with these values."""

    def __init__(self, values, height):
        super().__init__(len(values), height, values.shape[1])
        self.values, self.dtype = values, values.dtype

    def read(self, region):
        return self.values[slice(*region[0])]


def accuracy_after_an_epoch(loader):
    lg.random.seed(0)
    model = nn.Linear(32, CLASSES)
    optimizer = optim.SGD(model.parameters(), 1, momentum=0.9)
    lg.Trainer(model, optimizer, nn.functional.cross_entropy, progress=False).fit(loader, epochs=1)
    x, labels = sorted_by_label(40, seed=1)
    return (model(x).argmax(1).compute() == labels).mean()


@pytest.mark.slow
def test_a_store_sorted_by_label_trains_as_well_as_a_full_shuffle():
    x, labels = sorted_by_label(128)
    full = accuracy_after_an_epoch(lg.DataLoader(x, labels, batch_size=512, shuffle=True))
    stored = accuracy_after_an_epoch(lg.DataLoader(Features(x, 128).tensor(), labels, batch_size=512, shuffle=True))
    assert full > 0.85 and stored > full - 0.02


@pytest.mark.parametrize(("classes", "chunks"), [(256, 256), (256, 5000), (1000, 6400)])
def test_every_part_of_an_epoch_has_all_labels_however_large_the_store(classes, chunks):
    """The chunks take 32 MiB each. Of a batch, only the rows' numbers are computed."""
    rows = chunks * 64
    labels = np.arange(rows) * classes // rows
    loader = lg.DataLoader(Logged(rows, 64, width=1 << 16).tensor(), labels, batch_size=rows // 8, shuffle=True)
    for _, batch in loader:
        counts = np.bincount(batch.compute(), minlength=classes)
        assert counts.std() < 2 * counts.mean() ** 0.5  # twice that of a full shuffle


@pytest.mark.parametrize("locales", [pytest.param(1, marks=pytest.mark.large), 3])
def test_open_chunks_that_do_not_fit_wait_on_disk(several_locales, locales):
    file = Logged(2048, 16, width=1 << 13)  # 128 MiB
    x = file.tensor()[:, :1]
    several_locales(1)
    expected = [rows.compute() for _, rows in lg.DataLoader(x, np.arange(2048), batch_size=100, shuffle=True)]
    (locale, *_) = several_locales(locales, memory=0)  # the smallest budget, 32 MiB
    opened = count_open("(deleted)")
    tracemalloc.start()
    try:
        for (batch,), rows in zip(lg.DataLoader(x, batch_size=100, shuffle=True), expected, strict=True):
            assert batch.compute()[:, 0].tolist() == rows.tolist()
            assert len(set(rows // 16)) > 32 or len(rows) < 100  # more chunks are open than there are streams
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < locale._budget and file.reads_a_chunk() <= 1.1
    del batch
    gc.collect()
    eventually(lambda: count_open("(deleted)") <= opened)


@pytest.mark.parametrize("on_disk", [False, True])
def test_windows_and_joints_are_right_in_every_group_of_chunks(several_locales, monkeypatch, on_disk):
    monkeypatch.setattr("locograd._data.order._WIDTHS", (3, 3))
    several_locales(2, memory=0 if on_disk else 1 << 30)
    file = Logged(1500, 4, width=1 << 12)
    x = lg.concatenate([file.tensor()[700:, :1], -file.tensor()[:700, :1]])
    whole = np.concatenate([np.arange(700.0, 1500), -np.arange(700.0)])
    rows = lg.arange(1498)[:, None]
    windows, rows = epoch(lg.DataLoader(lg.sliding_window_view(x, 3, axis=0), rows, batch_size=100, shuffle=True))
    assert sorted(rows) == list(range(1498))
    assert_same(windows, np.lib.stride_tricks.sliding_window_view(whole, 3)[rows])


def test_a_full_disk_is_refused_with_advice(several_locales, monkeypatch, tmp_path):
    several_locales(1, memory=0)
    x = Logged(2048, 16, width=1 << 12).tensor()
    with dask.config.set(temporary_directory=str(tmp_path)):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1 << 20))
        with pytest.raises(lg.MemoryBudgetError, match=r"take 64.00 MiB, and 1.00 MiB are free.*lanes=32"):
            next(iter(lg.DataLoader(x, batch_size=64, shuffle=True)))[0].compute()
        assert next(iter(lg.DataLoader(x, batch_size=64, shuffle=True, lanes=32)))[0].compute().shape == (64, 1 << 12)


def test_a_first_batch_that_is_given_up_reads_no_further(monkeypatch):
    file, run = Logged(4096, 2), ProgressCounter()
    (batch,) = next(iter(lg.DataLoader(file.tensor(), batch_size=64, shuffle=True)))
    read = file.read
    monkeypatch.setattr("locograd._data.prefetch.PrefetchCache._read_ahead", lambda *_: None)
    monkeypatch.setattr(file, "read", lambda region: setattr(run, "is_cancelled", True) or read(region))
    with pytest.raises(Cancelled):
        call_with_counter(run, batch._node.inputs[0].payload.read_share, 0, 64)
    assert file.reads.total() == 1


def test_the_default_order_is_pinned_for_good():
    def first_rows(width):
        x = Logged(6400, 2, width).tensor()
        return next(iter(lg.DataLoader(x, np.arange(6400), batch_size=4, shuffle=True, seed=5)))[1].tolist()

    assert [first_rows(1), first_rows(1 << 21)] == [[60, 1606, 3336, 4968], [60, 1615, 3271, 4978]]


def order(**options):
    return epoch(lg.DataLoader(np.arange(50)[:, None], batch_size=50, shuffle=True, **options))[0].tolist()


def test_without_a_seed_the_order_follows_lg_random(anywhere):
    orders = []
    for seed in (1, 2, 1, 2):
        lg.random.seed(seed)
        orders.append((order(), order(seed=7)))
    assert orders[:2] == orders[2:]
    assert orders[0][0] != orders[1][0] and orders[0][1] == orders[1][1]


def test_a_loader_may_be_made_before_seeding_and_shifts_no_draw():
    loader = lg.DataLoader(np.arange(50)[:, None], batch_size=50, shuffle=True)
    lg.random.seed(3)
    rows, drawn = epoch(loader)[0].tolist(), lg.random.normal().item()
    lg.random.seed(3)
    assert (lg.random.normal().item(), order()) == (drawn, rows)
    lg.random.seed(4)
    assert order() != rows


def test_a_loader_made_anew_for_each_epoch_gives_new_orders():
    optimizer, first = optim.NoOp(), order()
    optimizer.step()
    assert order() != first


@pytest.mark.parametrize("seed", [None, 0])
def test_the_order_is_independent_of_numbers_drawn_from_the_same_seed(seed):
    values = lg.random.uniform(size=(400, 1))
    (shuffled,) = epoch(lg.DataLoader(values, batch_size=400, shuffle=True, seed=seed))
    assert abs(np.corrcoef(shuffled, np.arange(400))[0, 1]) < 0.2


def test_a_loader_without_a_seed_takes_that_of_a_state():
    first, second = (lg.DataLoader(Logged(200, 2).tensor(), batch_size=50, shuffle=True) for _ in range(2))
    batches = iter(first)
    next(batches)
    lg.random.seed(9)
    second.load_state_dict(first.state_dict())
    assert epoch(second)[0].tolist() == epoch(batches)[0].tolist()
    with pytest.raises(ValueError, match="with seed 0, and this one has 9"):
        lg.DataLoader(Logged(200, 2).tensor(), batch_size=50, shuffle=True, seed=9).load_state_dict(first.state_dict())


@pytest.mark.large
@pytest.mark.timeout(1800)
def test_a_sorted_store_of_several_times_the_workers_memory_trains_as_well(tmp_path):
    limit, (x, labels) = 480 << 20, sorted_by_label(256)
    block = np.zeros((32, 1 << 14), "float32")
    try:
        array = zarr.create_array(tmp_path, name="x", shape=(len(x), 1 << 14), chunks=block.shape, dtype="float32")
        for start in range(0, len(x), 32):
            block[:, :32] = x[start : start + 32]
            array[start : start + 32] = block
        assert array.nbytes > 4 * 2 * limit
        full = accuracy_after_an_epoch(lg.DataLoader(x, labels, batch_size=256, shuffle=True))
        with lg.local_cluster(2, memory_limit=limit) as client:
            inputs = lg.from_zarr(CountingStore(tmp_path), "x")[:, :32]
            stored = accuracy_after_an_epoch(lg.DataLoader(inputs, labels, batch_size=256, shuffle=True))
            peaks = client.run(peak_resident_bytes)
        reads = Counter((tmp_path / "reads").read_text().split())
    finally:
        shutil.rmtree(tmp_path)
    print(f"accuracy {stored} against {full}; {reads.total() / len(reads)} reads a chunk; peaks {peaks}")
    assert stored > full - 0.02 and reads.total() <= 1.1 * len(reads) and max(peaks.values()) < 0.8 * limit

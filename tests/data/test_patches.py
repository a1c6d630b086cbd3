"""`lg.Patches` against loops in NumPy; and how a loader streams patches, and what it reads to do so."""

import os
import shutil
import signal
from collections import Counter
from itertools import product

import numpy as np
import pytest
import xarray as xr
import zarr

import locograd as lg
from locograd import nn
from locograd._data.grids import pieces, readers
from locograd._io.common.tensors import stored_tensor
from locograd._ops.movement.patches import layout
from tests.runtime.test_out_of_core import CountingStore
from tests.support import assert_same, chunked_at_random, peak_resident_bytes, plain_step

CASES = [  # the grid's shape, the size, the stride and the number of batch axes
    ((3, 2, 11, 13), (4, 5), (3, 2), 1),
    ((2, 7, 6, 9), (3, 6, 4), (2, 1, 4), 0),
    ((2, 3, 40), (3,), (1,), 2),
]


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


def index_of(corner, size, batch_ndim):
    return (*corner[:batch_ndim], ..., *(slice(c, c + n) for c, n in zip(corner[batch_ndim:], size, strict=True)))


def cut(grid, patches):
    batch_ndim = patches.corners.shape[1] - len(patches.size)
    return np.stack([grid[index_of(corner, patches.size, batch_ndim)] for corner in patches.corners])


def shares(patches, shape, mode):
    """The weight of each patch's positions in a merge into a grid of `shape`, which has no channels."""
    size, corners = patches.size, patches.corners
    batch_ndim, weights = len(shape) - len(size), np.ones((len(corners), *size))
    for axis, n in enumerate(size):
        starts, taps = corners[:, batch_ndim + axis], np.arange(n)
        along = np.exp(-(((taps - (n - 1) / 2) / (n / 8)) ** 2) / 2)[None] if mode == "gaussian" else np.ones((1, n))
        if mode == "crop":  # of two that are as near, the later
            others = np.unique(starts)[::-1]
            along = (
                others[abs((starts[:, None] + taps)[..., None] - others - (n - 1) / 2).argmin(-1)] == starts[:, None]
            )
        weights *= np.expand_dims(along, [1 + i for i in range(len(size)) if i != axis])
    return weights / cut(added(weights, patches, shape), patches)


def added(values, patches, shape):
    result, batch_ndim = np.zeros(shape), patches.corners.shape[1] - len(patches.size)
    for corner, patch in zip(patches.corners, values, strict=True):
        result[index_of(corner, patches.size, batch_ndim)] += patch
    return result


def check(random, shape, size, stride, batch_ndim, mode):
    grid, spatial = random.standard_normal(shape), shape[-len(size) :]
    x = chunked_at_random(random, grid, requires_grad=True)
    patches = lg.Patches(chunked_at_random(random, grid), size, stride, batch_ndim=batch_ndim)
    starts = [sorted({*range(0, n - k, step), n - k}) for n, k, step in zip(spatial, size, stride, strict=True)]
    assert sorted(map(tuple, patches.corners.tolist())) == list(product(*map(range, shape[:batch_ndim]), *starts))
    expected = cut(grid, patches)
    factors, cotangent = random.standard_normal(expected.shape), random.standard_normal(shape)
    weights = shares(patches, shape[:batch_ndim] + spatial, mode)
    weights = factors * np.expand_dims(weights, list(range(1, expected.ndim - len(size))))
    merged = patches.merge(patches.extract(x) * factors, mode)
    (merged * cotangent).sum().backward()
    found = lg.compute(patches.extract(x), merged, x.grad)
    wanted = (expected, *(added(cut(each, patches) * weights, patches, shape) for each in (grid, cotangent)))
    for pair in zip(found, wanted, strict=True):
        assert_same(*pair)
    return merged


@pytest.mark.parametrize(("case", "mode"), [*zip(CASES, ("gaussian", "crop", "mean"), strict=True)])
def test_patches_and_their_merge_and_gradients_are_numpys(case, mode, pretend):
    pretend(3)
    check(np.random.default_rng(1), *case, mode)


def test_so_they_are_by_way_of_shuffles(pretend):
    pretend(2, budget=4000)
    merged = check(np.random.default_rng(4), *CASES[0], "mean")
    assert sum(stage.ops.count("receive_fragments") for stage in lg.explain(merged).stages) >= 2


@pytest.mark.large
@pytest.mark.parametrize("budget", [1 << 30, 20_000, 2000])
@pytest.mark.parametrize("largest", [1 << 21, 1])
@pytest.mark.parametrize("mode", ["mean", "gaussian", "crop"])
@pytest.mark.parametrize("case", [*CASES, ((9, 8), (9, 3), (2, 3), 0), ((4, 2, 3, 12), (5,), (5,), 1)])
def test_so_they_are_in_any_chunks_blocks_and_memory(case, mode, largest, budget, pretend, tune, monkeypatch):
    monkeypatch.setattr(layout, "_LARGEST_BLOCK", largest)
    pretend(3, budget=budget)
    for seed in range(3):
        tune(tiled=seed == 2)
        check(np.random.default_rng(seed), *case, mode)


def test_a_crop_keeps_integers_and_ignores_what_it_cuts_off():
    grid = np.arange(90).reshape(9, 10)
    patches = lg.Patches(lg.tensor(grid, chunks=4), (5, 5), 3)
    assert_same(patches.merge(patches.extract(grid), "crop"), grid)
    assert_same(patches.merge(patches.extract(grid)), grid.astype("float64"))
    assert_same(patches.merge(patches.extract(grid.astype("uint8"))), grid.astype("float32"), 1e-6)
    spoiled = cut(grid, patches).astype(float)
    spoiled[patches.corners[:, 0] > 0, 0] = np.nan
    assert_same(patches.merge(spoiled, "crop"), grid.astype(float))


def test_patches_with_gaps_have_a_gradient_and_no_merge():
    x = lg.ones(12, chunks=2, requires_grad=True)
    patches = lg.Patches(x, (2,), 7)
    patches.extract(x).sum().backward()
    assert x.grad.tolist() == [1, 1, 0, 0, 0, 0, 0, 1, 1, 0, 1, 1]
    with pytest.raises(ValueError, match="leaves gaps"):
        patches.merge(patches.extract(x))


def test_patches_of_other_chunks_are_refused_only_if_their_numbers_differ():
    grid = np.arange(32.0).reshape(2, 4, 4)
    every = [lg.Patches(lg.tensor(grid, chunks=c), (2, 2), 1, batch_ndim=1) for c in product((1, 2), *[(1, 2, 4)] * 2)]
    for a, b in product(every, every):
        if (a.corners == b.corners).all():
            assert a.merge(b.extract(grid)).shape == grid.shape
        else:
            with pytest.raises(ValueError, match="numbers them differently"):
                a.merge(b.extract(grid))


def test_bad_arguments_are_named():
    x = lg.zeros((2, 3, 8, 8), chunks=(1, 3, 4, 4))
    patches, other = lg.Patches(x, (4, 4), 2), lg.Patches(x.rechunk(-1), (4, 4), 2)
    named = xr.DataArray(np.zeros((8, 8)), {"y": range(8), "x": range(8)})
    for call, message in [
        (lambda: lg.Patches(x, 4), "size must have a positive integer for each spatial axis"),
        (lambda: lg.Patches(x, (4, 4), 0), "stride must have"),
        (lambda: lg.Patches(x, (4, 4), (2,)), "differ in their number of axes"),
        (lambda: lg.Patches(x, (4, 9)), "pad it first"),
        (lambda: lg.Patches(x, (4, 4), batch_ndim=3), "batch_ndim must be from 0 to 2"),
        (lambda: patches.extract(x[:1]), r"is not \(2, \.\.\., 8, 8\)"),
        (lambda: patches.merge(patches.extract(x)[..., 1:]), r"of the shape \(18, \.\.\., 4, 4\)"),
        (lambda: patches.merge(patches.extract(x), "max"), "mode must be one of"),
        (lambda: lg.DataLoader(patches.extract(x), other.extract(x) * 2, batch_size=2), "with one of them"),
        (lambda: other.merge(nn.Conv2d(3, 1, 1)(patches.extract(x).rechunk(5))), "merge them with that one"),
        (lambda: lg.Patches(named, (4, 4)).extract(named.T), "another place or order"),
        (lambda: lg.Patches(named, (4, 4)).extract(named[::-1]), "'y' in another place or order"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


class Counted:
    """Stands in for a store, and notes each chunk that is decoded."""

    def __init__(self, values, chunks):
        self.values, self.shape, self.dtype, self.stored_chunks = values, values.shape, values.dtype, chunks
        self.reads = Counter()

    def read(self, region):
        spans = (range(a // n, -(-b // n)) for (a, b), n in zip(region, self.stored_chunks, strict=True))
        self.reads.update(list(product(*spans)))
        return self.values[tuple(slice(*bounds) for bounds in region)]

    def tensor(self):
        return stored_tensor(self, lg.zeros(self.shape, chunks=self.stored_chunks).chunks)

    def reads_a_chunk(self):
        return self.reads.total() / len(self.reads)


def epoch(*inputs, **options):
    """The rows of an epoch, and then the inputs' values."""
    loader = lg.DataLoader(*inputs, np.arange(len(inputs[0])), **options)
    *values, rows = map(np.concatenate, zip(*(lg.compute(*batch) for batch in loader), strict=True))
    return rows, *values


@pytest.mark.parametrize(
    ("locales", "options", "memory"),
    [
        (2, {"shuffle": True}, 1 << 30),
        (1, {"shuffle": True, "lanes": 3}, 0),
        (2, {}, 1 << 30),
        large(3, {"shuffle": True}, 0),
        large(3, {"indices": np.arange(0, 1000, 3)}, 0),
    ],
)
def test_a_loader_decodes_each_chunk_about_once(several_locales, monkeypatch, locales, options, memory):
    several_locales(locales)
    monkeypatch.setattr(readers, "PieceCache", lambda _: pieces.PieceCache(memory))
    random = np.random.default_rng(0)
    x, y = Counted(random.random((6, 2, 37, 30)), (1, 2, 8, 8)), Counted(random.random((6, 37, 30)), (1, 10, 7))
    patches = lg.Patches(x.tensor(), (4, 4), 2)
    rows, inputs, targets = epoch(
        patches.extract(x.tensor()) * 2, patches.extract(y.tensor()), batch_size=300, **options
    )
    assert sorted(rows) == list(options.get("indices", range(len(patches))))
    assert_same(inputs, cut(x.values, patches)[rows] * 2)
    assert_same(targets, cut(y.values, patches)[rows])
    assert max(x.reads_a_chunk(), y.reads_a_chunk()) <= 1.2


def test_without_room_for_pieces_chunks_are_read_again(monkeypatch):
    monkeypatch.setattr(readers, "PieceCache", lambda _: pieces.PieceCache(0))
    monkeypatch.setattr(pieces, "free_disk", lambda _: 0)
    x = Counted(np.arange(256.0).reshape(16, 16), (4, 4))
    patches = lg.Patches(x.tensor(), (4, 4), 2)
    rows, values = epoch(patches.extract(x.tensor()), batch_size=30, shuffle=True)
    assert_same(values, cut(x.values, patches)[rows])
    assert x.reads.total() == 7 * 7


def test_the_order_does_not_depend_on_the_cluster(several_locales):
    x, orders = Counted(np.zeros((2, 1, 20, 20)), (1, 1, 6, 6)).tensor(), []
    for locales in (1, 3):
        several_locales(locales)
        orders.append(epoch(lg.Patches(x, (4, 4), 3).extract(x), batch_size=50, shuffle=True, seed=1)[0].tolist())
    assert orders[0] == orders[1] != sorted(orders[0])


EXPRESSIONS = {
    "normalised": lambda m, x: m.stack([(x[1:, i] - x[:, i].mean()) / x[:, i].std() for i in range(2)], 1),
    "anomalies": lambda m, x: (x - x.mean(0))[::-2],
    "padded": lambda m, x: m.pad(m.concatenate([x[2:], x[:1] * 2]), [(0, 0), (0, 0), (1, 2), (3, 0)], "reflect"),
    "in time": lambda m, x: m.roll(m.diff(x, axis=2), 5, 3).transpose(1, 0, 2, 3),
    "regrouped": lambda m, x: x.reshape(2, 4, 33, 35)[..., 1::2],
    "summed": lambda m, x: m.cumsum(x, 0) + x.sum(1, keepdims=True),
}


@pytest.mark.parametrize("name", [*list(EXPRESSIONS)[:2], *map(large, list(EXPRESSIONS)[2:])])
def test_patches_of_an_expression_are_read_from_the_store(name, anywhere, tmp_path):
    values = np.random.default_rng(0).random((4, 2, 33, 35))
    zarr.create_array(tmp_path, data=values, chunks=(2, 2, 20, 18))
    grid = EXPRESSIONS[name](lg, lg.from_zarr(tmp_path))
    patches = lg.Patches(grid, (8, 8), 7)
    assert lg.DataLoader(patches.extract(grid), batch_size=1)._plan.sources
    rows, found = epoch(patches.extract(grid), batch_size=60, shuffle=True)
    assert_same(found, cut(EXPRESSIONS[name](np, values), patches)[rows])


def test_a_rewritten_grid_is_noticed_and_its_mean_computed_again(tmp_path):
    values = np.arange(64.0).reshape(8, 8)
    lg.tensor(values, chunks=4).to_zarr(tmp_path / "x")
    x = lg.from_zarr(tmp_path / "x")
    patches = lg.Patches(x, (4, 4), 2)
    batches = iter(loader := lg.DataLoader(patches.extract(x - x.mean()), batch_size=5))
    next(batches)[0].compute()
    lg.tensor(values**2, chunks=4).to_zarr(tmp_path / "x", overwrite=True)
    with pytest.raises(lg.FormatError):
        next(batches)[0].compute()
    assert_same(next(iter(loader))[0], cut(values**2 - (values**2).mean(), patches)[:5])


def tiles(x, size):
    steps, channels, height, width = x.shape
    split = x.reshape(steps, channels, height // size, size, width // size, size)
    return split.transpose(0, 2, 4, 1, 3, 5).reshape(-1, channels, size, size)


@pytest.mark.parametrize(("chunks", "largest", "reads"), [((1, 2, 8, 8), 1 << 20, 1), ((2, 1, 7, 9), 3000, 5)])
def test_tiles_by_reshape_are_read_from_the_store(monkeypatch, chunks, largest, reads):
    monkeypatch.setattr(readers, "_LARGEST_HELD", 0)
    monkeypatch.setattr(readers, "_LARGEST_BLOCK", largest)
    x = Counted(np.random.default_rng(0).random((3, 2, 24, 20)), chunks)
    assert lg.DataLoader(tiles(x.tensor() + 1, 4), batch_size=1)._plan.sources
    rows, found = epoch(tiles(x.tensor() + 1, 4), batch_size=50, shuffle=True)
    assert_same(found, tiles(x.values + 1, 4)[rows])
    assert x.reads_a_chunk() <= reads


def test_a_state_from_before_reshapes_streamed_keeps_its_order(monkeypatch):
    """The labels, whose chunks then decided the order, have as many as the reshape has blocks."""
    x, y = Counted(np.arange(24.0).reshape(3, 8), (1, 8)).tensor(), Counted(np.arange(12), (5,)).tensor()

    def loader(**options):
        return lg.DataLoader(x.reshape(12, 2), y, batch_size=4, shuffle=True, **options)

    def rest(state):
        (resumed := loader()).load_state_dict(state)
        assert resumed.state_dict() == state
        return [row for values, _ in resumed for row in values[:, 0].tolist()]

    def begun():
        batches = iter(first := loader(seed=0, lanes=32))
        next(batches)
        return first.state_dict(), [row for values, _ in batches for row in values[:, 0].tolist()]

    held = begun()
    monkeypatch.setattr(readers, "_LARGEST_HELD", 0)
    streamed = begun()
    assert held[0]["stored_chunks"] == streamed[0]["stored_chunks"] and held[1] != streamed[1]
    for state, rows in (held, streamed):
        assert rest(state) == rows


def field(frame, top, shape):
    """Rows of a frame of a grid whose target is the difference of its two channels."""
    return np.random.default_rng([frame, top]).integers(-8, 8, shape).astype("float32") / 8


def train_and_predict(folder, shape, chunk, size, stride, batch_size, lr):
    """Returns how often the epoch of training decoded a chunk of the inputs."""
    steps, _, height, width = shape
    options = {"store": folder, "dtype": "float32"}
    x = zarr.create_array(name="x", shape=shape, chunks=(1, 2, chunk, chunk), **options)
    y = zarr.create_array(name="y", shape=(steps, 1, height, width), chunks=(1, 1, chunk, chunk), **options)
    strips = [(t, np.s_[t, :, top : top + chunk]) for t in range(steps) for top in range(0, height, chunk)]
    for t, strip in strips:
        x[strip] = values = field(t, strip[2].start, (2, min(chunk, height - strip[2].start), width))
        y[strip] = values[:1] - values[1:]
    grid, target = (lg.from_zarr(CountingStore(folder), name) for name in "xy")
    patches = lg.Patches(grid, (size, size), stride)
    train, held_out = lg.random_split(len(patches), [0.9, 0.1])
    model = nn.Conv2d(2, 1, 1)
    trainer = lg.Trainer(model, lg.optim.SGD(model.parameters(), lr), nn.functional.mse_loss, progress=False)
    inputs, targets = patches.extract(grid), patches.extract(target)
    trainer.fit(lg.DataLoader(inputs, targets, batch_size=batch_size, shuffle=True, indices=train), epochs=1)
    reads = Counter(key for key in (folder / "reads").read_text().split() if key.startswith("x/"))
    assert trainer.evaluate(lg.DataLoader(inputs, targets, batch_size=batch_size, indices=held_out))["loss"] < 1e-4
    patches.merge(trainer.predict(inputs), "gaussian").to_zarr(folder, "predicted")
    predicted, (weight, bias) = zarr.open_array(folder / "predicted"), lg.compute(model.weight, model.bias)
    assert predicted.chunks == y.chunks
    for _, strip in strips:
        assert_same(predicted[strip], np.tensordot(weight[..., 0, 0], x[strip], 1) + bias, 1e-5)
    return reads.total() / len(reads)


def test_a_model_is_trained_on_patches_and_predicts_the_grid(client, tmp_path):
    assert train_and_predict(tmp_path, (2, 2, 23, 20), 12, 8, 5, batch_size=3, lr=0.8) <= 1.5


LIMIT = 480 << 20


@pytest.mark.large
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("shape", [(48, 2, 3000, 3000), (1, 2, 20_000, 20_000)], ids=["frames", "one image"])
def test_so_it_is_on_a_grid_of_several_times_the_memory(shape, tmp_path):
    assert np.prod(shape) * 4 > 3 * 2 * LIMIT
    try:
        with lg.local_cluster(2, memory_limit=LIMIT) as client:
            workers = set(client.nthreads())
            reads = train_and_predict(tmp_path, shape, 512, 128, 112, batch_size=32, lr=0.3)
            peaks = client.run(peak_resident_bytes)
    finally:
        shutil.rmtree(tmp_path)
    print("reads a chunk:", reads, "peaks in MiB:", [peak >> 20 for peak in peaks.values()])
    assert set(peaks) == workers and max(peaks.values()) < 0.8 * LIMIT
    assert reads <= 1.15


@pytest.mark.large
@pytest.mark.timeout(1800)
def test_tiles_by_reshape_of_several_times_the_memory_are_loaded(tmp_path):
    shape = (12, 2, 4096, 8192)
    steps = lg.arange(shape[0], dtype="float32")[:, None, None, None]
    (lg.zeros(shape, "float32", chunks=(1, 2, 512, 512)) + steps).to_zarr(tmp_path, "x")
    with lg.local_cluster(2, memory_limit=LIMIT) as client:
        workers, rows = set(client.nthreads()), tiles(lg.from_zarr(CountingStore(tmp_path), "x"), 64)
        loader = lg.DataLoader(rows, np.arange(len(rows)), batch_size=256, shuffle=True)
        assert all((x.mean((1, 2, 3)) == number // (64 * 128)).all().item() for x, number in loader)
        peaks, reads = client.run(peak_resident_bytes), Counter((tmp_path / "reads").read_text().split())
    print("reads a chunk:", reads.total() / len(reads), "peaks in MiB:", [peak >> 20 for peak in peaks.values()])
    assert set(peaks) == workers and max(peaks.values()) < 0.8 * LIMIT
    assert reads.total() <= 1.1 * len(reads)


@pytest.mark.large
def test_a_lost_worker_changes_no_loss_though_it_held_the_grids_mean(three, tmp_path):
    zarr.create_array(tmp_path, data=np.random.default_rng(0).random((4, 2, 70, 60)), chunks=(1, 2, 32, 32))
    grid = lg.from_zarr(tmp_path)
    inputs = lg.Patches(grid, (16, 16), 12).extract(grid - grid.mean(0))

    def losses(fatal_step):
        lg.random.seed(0)
        model = nn.Conv2d(2, 2, 1, dtype="float64")
        optimizer = lg.optim.SGD(model.parameters(), 0.1)
        for step, (x,) in enumerate(lg.DataLoader(inputs, batch_size=24, shuffle=True, seed=0)):
            yield plain_step(model, optimizer, x, x, nn.functional.mse_loss).item()
            if step == fatal_step:
                os.kill(min(three.run(os.getpid).values()), signal.SIGKILL)

    expected, workers = list(losses(None)), set(three.nthreads())
    assert_same(np.array(list(losses(1))), expected)
    assert workers - set(three.nthreads())

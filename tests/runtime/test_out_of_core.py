"""Data larger than the workers' memory: how often it is read, and that nothing spills or restarts."""

import ast
import itertools
import os
import re
import shutil
import threading
from collections import Counter

import numpy as np
import psutil
import pytest
import zarr
from zarr.storage import LocalStore

import locograd as lg
from tests.support import assert_same

FEATURES, CHUNK_ROWS = 128, 16_384  # 8 MiB of float32
WEIGHTS = np.linspace(-0.1, 0.1, FEATURES, dtype="float32")


class CountingStore(LocalStore):
    """Notes each read of a chunk in a file, which all processes append to."""

    async def get(self, key, *arguments, **options):
        if "/c/" in key:
            with open(self.root / "reads", "a") as log:
                log.write(f"{key}\n")
        return await super().get(key, *arguments, **options)


class Data:
    """Chunk i is one block plus i / chunks, so NumPy can give the right answers a chunk at a time."""

    def __init__(self, folder, chunks):
        random = np.random.default_rng(0)
        self.folder, self.chunks, self.rows = folder, chunks, chunks * CHUNK_ROWS
        self._block = random.standard_normal((CHUNK_ROWS, FEATURES), "float32")
        self.y = random.standard_normal(self.rows, "float32")
        self.gappy = np.where(random.random(self.rows) < 0.2, np.nan, self.y)
        layout = {"shape": (self.rows, FEATURES), "chunks": (CHUNK_ROWS, FEATURES), "compressors": None}
        x = zarr.create_array(folder, name="x", dtype="float32", **layout)
        for rows, block in self.blocks():
            x[rows] = block
        for name in ("y", "gappy"):
            zarr.create_array(folder, name=name, data=getattr(self, name), chunks=(CHUNK_ROWS,))

    def blocks(self):
        for i in range(self.chunks):
            yield slice(i * CHUNK_ROWS, (i + 1) * CHUNK_ROWS), self._block + np.float32(i / self.chunks)

    def open(self, name):
        return lg.from_zarr(CountingStore(self.folder), name)

    def reads_since_last_asked(self):
        """For each array, how many of its chunks were read how many times."""
        counts = Counter((self.folder / "reads").read_text().split())
        (self.folder / "reads").unlink()
        return dict(Counter((key.split("/")[0], count) for key, count in counts.items()))


@pytest.fixture(scope="module", params=[56, pytest.param(512, marks=pytest.mark.large)], ids=["448 MiB", "4 GiB"])
def data(request, tmp_path_factory):
    """Even the smaller is well beyond the 128 MiB of results at which each of the two workers would spill."""
    folder = tmp_path_factory.mktemp("large")
    yield Data(folder, request.param)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def small_cluster():
    with lg.local_cluster(2, memory_limit="512MiB") as client:
        yield client


def spilled_bytes(dask_worker):
    return sum(value for key, value in dask_worker.digests_total.items() if "disk-write" in key)


@pytest.fixture
def within_memory(small_cluster):
    """Fails the test if a worker spills, restarts, or is seen above the 80% at which Dask pauses it."""
    pids, peak, done = small_cluster.run(os.getpid), [0], threading.Event()

    def watch():
        while not done.wait(0.02):
            peak[0] = max(peak[0], *(psutil.Process(pid).memory_info().rss for pid in pids.values()))

    watcher = threading.Thread(target=watch)
    watcher.start()
    yield
    done.set()
    watcher.join()
    print(f"peak memory of a worker: {peak[0] >> 20} MiB")
    assert small_cluster.run(os.getpid) == pids
    assert set(small_cluster.run(spilled_bytes).values()) == {0}
    assert 0 < peak[0] < 0.8 * (512 << 20)


@pytest.mark.slow
@pytest.mark.parametrize("targets", ["y", "gappy"])
def test_a_glm_reads_each_chunk_once(targets, data, within_memory):
    w = lg.tensor(WEIGHTS, requires_grad=True)
    errors = (data.open("x") @ w - data.open(targets)) ** 2
    loss = errors.mean() if targets == "y" else lg.nanmean(errors)
    loss.backward()
    value, gradient = loss.item(), w.grad.compute()
    assert data.reads_since_last_asked() == {("x", 1): data.chunks, (targets, 1): data.chunks}

    y = getattr(data, targets)
    residuals = np.nan_to_num(np.concatenate([block @ WEIGHTS for _, block in data.blocks()]) - y).astype(float)
    count = np.isfinite(y).sum()
    assert value == pytest.approx(residuals @ residuals / count, rel=1e-5)
    assert_same(gradient.astype(float), sum(2 * residuals[rows] @ block for rows, block in data.blocks()) / count, 1e-5)


@pytest.mark.slow
def test_centring_reads_each_chunk_twice(data, within_memory):
    x, w = data.open("x"), lg.tensor(WEIGHTS, requires_grad=True)
    loss = (((x - x.mean(0)) @ w) ** 2).mean()
    loss.backward()
    value, gradient = lg.compute(loss, w.grad)
    assert data.reads_since_last_asked() == {("x", 2): data.chunks}

    z = np.concatenate([block @ WEIGHTS for _, block in data.blocks()]).astype(float)
    z -= z.mean()
    assert value == pytest.approx(z.var(), rel=1e-5)
    assert_same(gradient.astype(float), sum(2 * z[rows] @ block for rows, block in data.blocks()) / data.rows, 1e-5)


def test_a_gradient_in_the_data_streams_to_zarr(data, within_memory):
    x = data.open("x").requires_grad_()
    ((x @ WEIGHTS - data.open("y")) ** 2).sum().backward()
    x.grad.to_zarr(data.folder, "gradient")
    assert data.reads_since_last_asked() == {("x", 1): data.chunks, ("y", 1): data.chunks}
    written = zarr.open_array(data.folder, path="gradient")
    for rows, block in itertools.islice(data.blocks(), 0, None, 13):
        assert_same(written[rows], 2 * np.outer(block @ WEIGHTS - data.y[rows], WEIGHTS), 1e-5)


@pytest.mark.slow
def test_halos_on_both_sides_of_a_reduction_and_moves_between_locales_stream_too(data, within_memory):
    first, second = lg.locales()
    steps = lg.diff(data.open("x"), axis=0)
    assert ((steps - steps.mean()) ** 2).mean().item() == pytest.approx(2, rel=0.01)
    assert data.reads_since_last_asked() == {("x", 2): data.chunks}
    with lg.on(first):
        there = data.open("x")
    assert lg.tanh(there.to(second)).max().item() == pytest.approx(1, abs=1e-3)
    assert data.reads_since_last_asked() == {("x", 1): data.chunks}


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("steps", "rows"), [(300, 1024), pytest.param(1000, 1088, marks=pytest.mark.large)])
@pytest.mark.slow
def test_a_scan_whose_states_do_not_fit_is_differentiated_within_memory(steps, rows, within_memory):
    """The large one's states would fill four times the memory of both workers."""
    wave = np.cos(2 * np.pi * 20 * np.arange(rows) / rows)[:, None] * np.ones(512)
    k = lg.tensor(0.2, requires_grad=True)

    def diffuse(u, _):
        return u + k * (lg.roll(u, 1, 0) + lg.roll(u, -1, 0) - 2 * u), None

    loss = (lg.scan(diffuse, lg.tensor(wave, chunks={0: rows // 2}), length=steps)[0] ** 2).mean()
    loss.backward()
    eigenvalue = 2 * np.cos(2 * np.pi * 20 / rows) - 2
    assert loss.item() == pytest.approx((1 + 0.2 * eigenvalue) ** (2 * steps) / 2, rel=1e-9)
    assert k.grad.item() == pytest.approx(steps * eigenvalue * (1 + 0.2 * eigenvalue) ** (2 * steps - 1), rel=1e-9)


def test_what_cannot_fit_is_refused_with_chunks_that_do(within_memory):
    def norm(chunks):
        x = lg.broadcast_to(lg.arange(1024.0), (65_536, 1024)).rechunk(chunks)
        return lg.sqrt(lg.sort(x, axis=1)).max()

    with pytest.raises(lg.MemoryBudgetError, match=r"sort, recorded at .*out_of_core.py:\d+.*would fit") as caught:
        norm(-1).item()
    assert isinstance(caught.value, MemoryError)
    advised = ast.literal_eval(re.search(r"chunks=(\(.*\))", str(caught.value))[1])
    assert norm(advised).item() == 1023**0.5
    with pytest.raises(lg.MemoryBudgetError, match=r"needs axes \[0, 1\] in one chunk"):
        lg.linalg.inv(lg.ones((8192, 8192), chunks=1024))[0, 0].item()


@pytest.mark.parametrize("chunks", [10, pytest.param(24, marks=pytest.mark.large)])
@pytest.mark.slow
def test_state_beyond_the_budget_spills_and_is_still_right(chunks):
    """A leaf, its gradient and its optimizer's state. This also shows that `spilled_bytes` sees a spill."""
    with lg.local_cluster(1, memory_limit="512MiB") as client:
        u = lg.zeros((chunks * CHUNK_ROWS, FEATURES), "float32", chunks={0: CHUNK_ROWS}, requires_grad=True)
        optimizer = lg.optim.SGD([u], lr=0.25, momentum=0.5)
        for _ in range(2):
            optimizer.zero_grad()
            ((u - 1) ** 2).sum().backward()
            optimizer.step()
        assert lg.compute(u.min(), u.max()) == (1, 1)
        assert all(client.run(spilled_bytes).values())


def test_a_result_larger_than_the_client_is_refused(small_cluster):
    with pytest.raises(lg.MemoryBudgetError, match=r"TiB.*to_zarr"):
        lg.ones((1 << 20, 1 << 20)).compute()


@pytest.mark.large
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["qr", "svd"])
def test_a_tall_factorisation_and_its_gradient_stream(name, within_memory):
    """1.25 GiB of data. The oracle works on the Gram matrix, which is safe since the columns are nearly orthogonal."""
    random = np.random.default_rng(0)
    x = lg.random.uniform(-1, 1, size=(5 << 20, 32), chunks={0: 1 << 15})
    mixing, direction, weights = np.diag(np.linspace(1, 3, 32)), *random.standard_normal((2, 32, 32))
    w = lg.tensor(mixing, requires_grad=True)
    basis = lg.linalg.qr(x @ w).Q if name == "qr" else lg.linalg.svd(x @ w, full_matrices=False).U
    loss = ((x.T @ basis) ** 2 * weights).sum()
    loss.backward()
    value, gradient = lg.compute(loss, w.grad)
    gram = (x.T @ x).compute()

    def exact(w):
        if name == "qr":
            inverse = np.linalg.inv(np.linalg.cholesky(w.T @ gram @ w, upper=True))
        else:
            squares, vectors = np.linalg.eigh(w.T @ gram @ w)
            inverse = (vectors / squares**0.5)[:, ::-1]
        return ((gram @ w @ inverse) ** 2 * weights).sum()

    assert value == pytest.approx(exact(mixing), rel=1e-9)
    slope = (exact(mixing + 1e-7 * direction) - exact(mixing - 1e-7 * direction)) / 2e-7
    assert (gradient * direction).sum() == pytest.approx(slope, rel=1e-5)

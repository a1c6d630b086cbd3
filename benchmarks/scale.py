"""How memory grows with the data, and time with the number of chunks. Here locograd is its own peer."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import psutil
from distributed import Worker

import locograd as lg
from benchmarks.glm import FEATURES, loss_and_gradient, write_store
from benchmarks.harness import Round, race, report_ratio

CHUNK_ROWS, CHUNKS = 16_384, 512  # 8 MiB each: four times the memory of two workers of 512 MiB


def _spilled(dask_worker: Worker) -> float:
    return sum(value for key, value in dask_worker.digests_total.items() if "disk-write" in key)


def _peak_above_idle(store: Path, chunks: int) -> float:
    """In MiB, of the fuller of two fresh workers. An idle one has loaded zarr, numba and the kernels."""
    with lg.local_cluster(2, memory_limit="512MiB") as client:
        x, y = (lg.from_zarr(store, name)[: chunks * CHUNK_ROWS] for name in "xy")
        client.run(_load_libraries)
        pids = client.run(os.getpid)
        workers = [psutil.Process(pid) for pid in pids.values()]
        idle, peak, done = [worker.memory_info().rss for worker in workers], [0], threading.Event()

        def watch() -> None:
            while not done.wait(0.005):
                peak[0] = max(peak[0], *(w.memory_info().rss - base for w, base in zip(workers, idle, strict=True)))

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            loss_and_gradient(x, y)
        finally:
            done.set()
            watcher.join()
        assert client.run(os.getpid) == pids, "a worker restarted"
        assert not any(client.run(_spilled).values()), "a worker spilled"
    above = peak[0] / 2**20
    print(f"  {chunks * 8} MiB of data: {above:.0f} MiB above an idle worker's {max(idle) >> 20}; nothing spilled")
    return above


def _load_libraries() -> None:
    import numba

    numba.njit(lambda: None)()


def memory(name: str, folder: Path) -> None:
    write_store(folder / "glm.zarr", CHUNKS * CHUNK_ROWS, CHUNK_ROWS)
    _, tenth, everything = (_peak_above_idle(folder / "glm.zarr", n) for n in (CHUNKS // 10, CHUNKS // 10, CHUNKS))
    print(f"  {'peak over that at a tenth of the data':42}{everything / tenth:6.2f}")


@contextmanager
def _in_chunks(chunks: int) -> Iterator[Round]:
    with lg.local_cluster(2):
        shortfall = count()

        def one_round() -> list[float]:
            rows = 256 * chunks - next(shortfall)  # a new shape, so that every round plans
            x = lg.random.uniform(-1, 1, (rows, FEATURES), dtype="float32", chunks={0: 256})
            loss_and_gradient(x, (x[:, 0] > 0).astype("float32"))
            return []

        yield one_round


def chunk_count(name: str, folder: Path) -> None:
    contenders = {f"{chunks:,} chunks": partial(_in_chunks, chunks) for chunks in (1000, 10_000)}
    few, many = race(contenders, rounds=3, units=1, tolerance=0).values()
    many.samples = [sample / 10 for sample in many.samples]
    report_ratio("time a chunk, 10,000 over 1,000", many, few)

"""All-to-all operations, with their gradients, on four times the cluster's memory and on a tenth of that.

Unless a workload says otherwise, its inputs are computed where they are needed, so that the time is the operation's and
not a store's.
"""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import isqrt
from pathlib import Path
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from distributed import Client, KilledWorker

import locograd as lg
from benchmarks import along_axis

WORKERS, MEMORY_LIMIT = 2, 512 << 20
DATA = 4 * WORKERS * MEMORY_LIMIT  # bytes of input
WARM_UP = DATA // 30
CHUNK = 8 << 20
PRODUCT_SIDE = 1536  # of the result; the operands are long, so that the arithmetic grows only as the data does


class Problem(NamedTuple):
    """Lazy scalars that depend on every element of a result and of its gradients, and their true values."""

    checks: Sequence[Any]
    expected: Sequence[float]


def _vectors(length: int, count: int) -> np.ndarray:
    return np.random.default_rng(length).uniform(0.5, 1.5, (count, length))


def _outer(make: Callable[..., Any], u: np.ndarray, v: np.ndarray, chunks: tuple[int, int]) -> Any:
    return make(u, chunks=chunks[0])[:, None] * make(v, chunks=chunks[1])[None, :]


def _in_rows(u: np.ndarray, v: np.ndarray, make: Callable[..., Any] = lg.tensor) -> Any:
    return _outer(make, u, v, (CHUNK // v.nbytes, -1))


def _moved(loss_of: Callable[..., lg.Tensor], nbytes: int) -> Problem:
    """The loss is half the sum of ``x[i, j] ** 2 * p[i] * q[j]``, taken once the elements have moved."""
    a, b, p, q = _vectors(isqrt(nbytes // 8), 4)
    x = _in_rows(a, b).requires_grad_()
    loss = loss_of(x, p, q)
    loss.backward()
    return Problem([loss, (x.grad * _in_rows(q, p)).sum()], [(a * a @ p) * (b * b @ q) / 2, (a * p @ q) * (b * q @ p)])


def _rechunked(x: lg.Tensor, p: np.ndarray, q: np.ndarray) -> lg.Tensor:
    y = x.rechunk((-1, x.chunks[0][0]))
    return (y * y * p[:, None] * q).sum() / 2


def _flattened(x: lg.Tensor, p: np.ndarray, q: np.ndarray) -> lg.Tensor:
    y = x.T.reshape(-1)
    return (y * y * _in_rows(q, p).reshape(-1)).sum() / 2


def _product(nbytes: int) -> Problem:
    (a, d, p, q), (b, c, r) = _vectors(PRODUCT_SIDE, 4), _vectors(nbytes // (16 * PRODUCT_SIDE), 3)
    x, y = _in_rows(a, b).requires_grad_(), _in_rows(c, d).requires_grad_()
    loss = ((x @ y) ** 2 * p[:, None] * q).sum() / 2
    loss.backward()
    checks = [loss, (x.grad * q[:, None] * r).sum(), (y.grad * r[:, None] * p).sum()]
    left, right, inner = a * a @ p, d * d @ q, b @ c
    return Problem(
        checks,
        [inner**2 * left * right / 2, inner * right * (a * p @ q) * (c @ r), inner * left * (b @ r) * (d * q @ p)],
    )


def _transformed(nbytes: int) -> Problem:
    """The loss is a weighted power spectrum, along the axis that is cut."""
    side = isqrt(nbytes // 8)
    a, b, p, q = _vectors(side, 4)
    x, spectrum, weights = _in_rows(a - 1, b).requires_grad_(), np.fft.rfft(a - 1), p[: side // 2 + 1]
    loss = (abs(lg.fft.rfft(x, axis=0)) ** 2 * weights[:, None] * q).sum() / 2
    loss.backward()
    filtered = np.fft.ifft(weights * spectrum, side, norm="forward").real
    expected = [(abs(spectrum) ** 2 @ weights) * (b * b @ q) / 2, (filtered @ (a * q)) * (b * q @ p)]
    return Problem([loss, (x.grad * _in_rows(a * q, p)).sum()], expected)


def _transformed_line(nbytes: int) -> Problem:
    """One line, a chirp. Its spectrum is the opposite chirp, an eighth of a turn on."""
    length = (isqrt(nbytes // 16) // 2 * 2) ** 2
    at = lg.arange(length, chunks=CHUNK // 16)
    chirp = lg.exp(at * at % (2 * length) * (1j * np.pi / length))
    x = chirp.detach().requires_grad_()
    loss = (lg.fft.fft(x, norm="ortho") * chirp * (-1j) ** 0.5).real.mean()
    loss.backward()
    return Problem([loss, (x.grad * chirp.conj()).real.sum()], [1, 1])


# Each makes a problem with about so many bytes of input.
OPERATIONS: dict[str, Callable[[int], tuple[Sequence[Any], Sequence[float]]]] = {
    "rechunk": partial(_moved, _rechunked),
    "reshape": partial(_moved, _flattened),
    "matmul": _product,
    "fft": _transformed,
    "fft-line": _transformed_line,
    **along_axis.OPERATIONS,
}


class Library(NamedTuple):
    """How locograd or Dask makes an array, reads one, and computes."""

    make: Callable[..., Any]
    read: Callable[[Path], Any]
    compute: Callable[..., Any]


LIBRARIES = {
    "locograd": Library(lg.tensor, lg.from_zarr, lg.compute),
    "dask.array": Library(da.from_array, da.from_zarr, dask.compute),
}


def _forward_rechunk(library: Library, folder: Path, nbytes: int) -> Problem:
    a, b, p, q = _vectors(isqrt(nbytes // 8), 4)
    x = _in_rows(a, b, library.make)
    y = x.rechunk((-1, x.chunks[0][0]))
    return Problem([(y * p[:, None] * q).sum()], [(a @ p) * (b @ q)])


def _stored_product(library: Library, folder: Path, side: int, depth: int) -> Problem:
    """In square chunks, which suit Dask best. It would make computed operands again for each use, and hold no data."""
    (a, d, p, q), (b, c) = _vectors(side, 4), _vectors(depth, 2)
    paths = [folder / f"{name}-{side}-{depth}.zarr" for name in ("left", "right")]
    for path, u, v in zip(paths, (a, c), (b, d), strict=True):
        if not path.exists():
            _outer(lg.tensor, u, v, (isqrt(CHUNK // 8),) * 2).to_zarr(path)
    y = library.read(paths[0]) @ library.read(paths[1])
    return Problem([(y * p[:, None] * q).sum()], [(a @ p) * (b @ c) * (d @ q)])


def _forward_product(library: Library, folder: Path, nbytes: int) -> Problem:
    return _stored_product(library, folder, PRODUCT_SIDE, nbytes // (16 * PRODUCT_SIDE))


def _forward_square(library: Library, folder: Path, nbytes: int) -> Problem:
    """The operands and the result are all large. They take half of `nbytes`, since the arithmetic grows faster."""
    return _stored_product(library, folder, *[isqrt(nbytes // (2 * 3 * 8))] * 2)


# With each worker's memory limit. The buffers of Dask's P2P rechunk alone would kill the small workers.
AGAINST_DASK = {
    "rechunk-dask": (_forward_rechunk, 4 << 30),
    "matmul-dask": (_forward_product, MEMORY_LIMIT),
    "matmul-square-dask": (_forward_square, MEMORY_LIMIT),
}


@contextmanager
def _cluster(folder: Path, memory_limit: int = MEMORY_LIMIT) -> Iterator[Client]:
    settings = {"temporary-directory": str(folder), "array.rechunk.method": "p2p"}
    with dask.config.set(settings), lg.local_cluster(WORKERS, memory_limit=memory_limit) as client:
        yield client


class Seconds(NamedTuple):
    elapsed: float
    on_workers: float  # of processor time, which a busy machine disturbs less

    def __str__(self) -> str:
        return f"{self.elapsed:.1f} s ({self.on_workers:.1f} s of the workers' CPU)"


def _seconds(client: Client, make: Callable[[int], Any], nbytes: int, compute: Callable[..., Any]) -> Seconds:
    """From recording to the checked result."""
    used, started = sum(client.run(time.process_time).values()), time.perf_counter()
    checks, expected = make(nbytes)
    values = compute(*checks)
    seconds = Seconds(time.perf_counter() - started, sum(client.run(time.process_time).values()) - used)
    np.testing.assert_allclose(np.ravel(values), expected, rtol=1e-9)
    return seconds


def _tenth_and_all(client: Client, make: Callable[[int], Any], compute: Callable[..., Any]) -> list[Seconds]:
    _seconds(client, make, WARM_UP, compute)  # loads libraries and kernels
    timings = []
    for nbytes in (DATA // 10, DATA):
        timings.append(_seconds(client, make, nbytes, compute))
        print(f"  {nbytes >> 20} MiB: {timings[-1]}", flush=True)
    return timings


def _report(label: str, over: Seconds, under: Seconds) -> None:
    print(f"  {label:42}{over.elapsed / under.elapsed:6.2f}  (in CPU time {over.on_workers / under.on_workers:.2f})")


def _peak_resident_mib() -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) >> 10 for line in lines if line.startswith("VmHWM"))


def run(name: str, folder: Path) -> None:
    with _cluster(folder) as client:
        pids = client.run(os.getpid)
        tenth, everything = _tenth_and_all(client, OPERATIONS[name], lg.compute)
        assert client.run(os.getpid) == pids, "a worker was killed"
        peak = max(client.run(_peak_resident_mib).values())
        print(f"  no worker was killed; the fuller one peaked at {peak} of {MEMORY_LIMIT >> 20} MiB")
        _report("time over that at a tenth of the data", everything, tenth)


def against_dask(name: str, folder: Path) -> None:
    """Forward only, since Dask has no gradients. Each library gets a fresh cluster."""
    (problem, memory_limit), timings = AGAINST_DASK[name], []
    for label, library in LIBRARIES.items():
        print(f" {label}")
        with _cluster(folder, memory_limit) as client:
            for nbytes in (WARM_UP, DATA // 10, DATA):  # writes the stores, which is not timed
                problem(library, folder, nbytes)
            os.sync()
            try:
                timings.append(_tenth_and_all(client, partial(problem, library, folder), library.compute))
            except KilledWorker:
                print("  its workers were killed")
                return
    for label, ours, theirs in zip(("a tenth", "all"), *timings, strict=True):
        _report(f"speed-up over dask.array on {label}", theirs, ours)

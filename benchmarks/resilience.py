"""What a lost worker costs a streamed gradient, and what checkpoints cost a training run."""

import os
import signal
import statistics
import threading
import time
from pathlib import Path

import numpy as np
import zarr
from distributed import LocalCluster

import locograd as lg
from benchmarks import glm
from locograd import nn, optim

_KILLED_AT = 0.8
_TARGET = 1.6
_ROUNDS = 3


def _stream(folder: Path) -> tuple[lg.Tensor, lg.Tensor, list[float]]:
    """The glm's store, and its loss and gradient by NumPy. Its chunks are links to a few, to save time and disk."""
    rows, copies = glm.ROWS // 16, 32
    glm.write_store(folder, rows, glm.ROWS // glm.CHUNKS)
    x, y = (zarr.open_array(folder, path=name) for name in "xy")
    values, labels = x[:].astype(float), y[:].astype(float)
    for name, array in (("x", x), ("y", y)):
        count = array.nchunks
        array.resize((rows * copies, *array.shape[1:]))
        paths = [folder / name / array.metadata.encode_chunk_key(at) for at in np.ndindex(array.cdata_shape)]
        for number, path in enumerate(paths[count:]):
            path.parent.mkdir(exist_ok=True)
            os.link(paths[number % count], path)
    z = values @ glm.WEIGHTS
    expected = [np.mean(np.logaddexp(0, z) - labels * z), *((1 / (1 + np.exp(-z)) - labels) @ values / rows)]
    return lg.from_zarr(folder, "x"), lg.from_zarr(folder, "y"), expected


def _kill_for_good(cluster: LocalCluster, name: int) -> None:
    nanny = cluster.workers[name]
    nanny.close_gracefully()  # only tells it not to start another
    os.kill(nanny.pid, signal.SIGKILL)


def lost_worker(_: str, folder: Path) -> None:
    x, y, expected = _stream(folder)

    def timed(data: slice = slice(None)) -> tuple[float, list[float]]:
        started = time.perf_counter()
        numbers = glm.loss_and_gradient(x[data], y[data])
        return time.perf_counter() - started, numbers

    ratios = []
    for victim in (0, 1):
        with lg.local_cluster(2) as client:
            timed(slice(glm.ROWS // 8))  # imports and kernels
            whole, undisturbed = timed()
            timer = threading.Timer(_KILLED_AT * whole, _kill_for_good, (client.cluster, victim))
            timer.start()
            seconds, numbers = timed()
            assert not timer.is_alive() and len(lg.locales()) == 1, "the worker did not die in time, or was replaced"
        np.testing.assert_allclose(numbers, expected, rtol=0, atol=1e-5)
        assert numbers == undisturbed
        ratios.append(seconds / whole)
        print(
            f"  undisturbed {whole:.2f} s; without worker {victim} from {_KILLED_AT:.0%} on {seconds:.2f} s", flush=True
        )
    print(f"  {'time over undisturbed, the worse':42}{max(ratios):6.2f}  (at most {_TARGET})")


def saves(_: str, folder: Path) -> None:
    random = np.random.default_rng(0)
    loader = lg.DataLoader(random.standard_normal((4096, 784), "float32"), random.integers(0, 10, 4096), batch_size=256)

    class Blocking(lg.callbacks.Callback):
        def on_step_end(self, run: lg.Trainer) -> None:
            if run.step_count % 40 == 0:
                lg.save(run.state_dict(), folder / "blocking")

        waits = False

    def timed(**options: object) -> float:
        model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
        trainer = lg.Trainer(model, optim.Adam(model.parameters()), nn.CrossEntropyLoss(), progress=False, **options)
        trainer.fit(loader, steps=40)
        started = time.perf_counter()
        trainer.fit(loader, steps=160)
        return time.perf_counter() - started

    with lg.local_cluster(2):
        rounds = [
            (timed(), timed(checkpoint=folder / str(number), checkpoint_every=40), timed(callbacks=[Blocking()]))
            for number in range(_ROUNDS)
        ]
    for label, column in (("checkpoint_every=40", 1), ("lg.save every 40 steps", 2)):
        print(f"  {f'{label} over no saves':42}{statistics.median(row[column] / row[0] for row in rounds):6.2f}")

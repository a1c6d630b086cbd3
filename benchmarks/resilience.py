"""What a lost worker costs a streamed gradient, and what checkpoints cost a training run."""

import os
import signal
import statistics
import time
from pathlib import Path
from typing import Any

import dask
import numpy as np
import zarr
from distributed import Nanny, SchedulerPlugin

import locograd as lg
from benchmarks import glm
from locograd import nn, optim

_KILLED_AT = 0.8
_TARGET = 1.6
_ROUNDS = 2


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


class _Killer(SchedulerPlugin):
    """Counts the tasks that have read the store. At a given count it kills a worker, which is not replaced."""

    def __init__(self, nanny: Nanny) -> None:
        self._nanny, self.count, self.fatal, self.killed = nanny, 0, 0, 0.0

    def transition(self, key: Any, start: str, finish: str, *_: Any, **__: Any) -> None:
        if finish == "memory" and str(key).startswith("read"):
            self.count += 1
            if self.count == self.fatal:
                self._nanny.close_gracefully()  # only tells it not to start another
                os.kill(self._nanny.pid, signal.SIGKILL)
                self.killed = time.perf_counter()


def lost_worker(_: str, folder: Path) -> None:
    x, y, expected = _stream(folder)
    ratios = []
    for victim in (0, 1):
        with dask.config.set({"locograd.progress": False}), lg.local_cluster(2) as client:
            glm.loss_and_gradient(x[: glm.ROWS // 8], y[: glm.ROWS // 8])  # imports and kernels
            client.cluster.scheduler.add_plugin(killer := _Killer(client.cluster.workers[victim]))
            first, undisturbed, started = time.perf_counter(), glm.loss_and_gradient(x, y), time.perf_counter()
            tasks, killer.count, killer.fatal = killer.count, 0, int(_KILLED_AT * killer.count)
            numbers, ended = glm.loss_and_gradient(x, y), time.perf_counter()
            assert killer.killed and len(lg.locales()) == 1, "the worker did not die, or was replaced"
        np.testing.assert_allclose(numbers, expected, rtol=0, atol=1e-5)
        assert numbers == undisturbed
        # Lest a slow first run flatter it, the pace of the second counts if that was faster.
        whole, seconds = min(started - first, (killer.killed - started) * tasks / killer.fatal), ended - started
        ratios.append(seconds / whole)
        print(f"  undisturbed {whole:.2f} s; worker {victim} killed at task {killer.fatal} of {tasks}: {seconds:.2f} s")
    print(f"  {'time over undisturbed, the worse':42}{max(ratios):6.2f}  (at most {_TARGET})")


def saves(_: str, folder: Path) -> None:
    random = np.random.default_rng(0)
    loader = lg.DataLoader(random.standard_normal((4096, 784), "float32"), random.integers(0, 10, 4096), batch_size=256)

    class Blocking(lg.callbacks.Callback):
        def on_step_end(self, run: lg.Trainer) -> None:
            if run.step_count % 20 == 0:
                lg.save(run.state_dict(), folder / "blocking")

        waits = False

    def timed(**options: object) -> float:
        model = nn.Sequential(nn.Linear(784, 1024), nn.ReLU(), nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 10))
        trainer = lg.Trainer(model, optim.Adam(model.parameters()), nn.CrossEntropyLoss(), progress=False, **options)
        trainer.fit(loader, steps=20)
        started = time.perf_counter()
        trainer.fit(loader, steps=100)
        return time.perf_counter() - started

    with lg.local_cluster(2):
        rounds = [
            (timed(), timed(checkpoint=folder / str(number), checkpoint_every=20), timed(callbacks=[Blocking()]))
            for number in range(_ROUNDS)
        ]
    for label, column in (("checkpoint_every=20", 1), ("lg.save every 20 steps", 2)):
        print(f"  {f'{label} over no saves':42}{statistics.median(row[column] / row[0] for row in rounds):6.2f}")

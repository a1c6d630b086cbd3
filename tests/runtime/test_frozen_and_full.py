"""A frozen scheduler, a worker that is only busy, and full disks."""

import logging
import shutil
import subprocess
import sys
import time

import dask
import dask.array
import psutil
import pytest
from distributed import Client, Nanny

import locograd as lg
from tests.runtime.faults import network, table
from tests.support import assert_same, plain_step

SCHEDULER = """
import asyncio, logging, distributed
async def main():
    logging.disable()
    async with distributed.Scheduler(host="127.0.0.1", port=0, dashboard_address="127.0.0.1:0") as scheduler:
        print(scheduler.address, flush=True)
        await scheduler.finished()
asyncio.run(main())
"""


@pytest.fixture
def remote():
    """A client with one worker, and the process of its scheduler."""
    with psutil.Popen([sys.executable, "-c", SCHEDULER], stdout=subprocess.PIPE, text=True) as scheduler:
        try:
            with Client(address := scheduler.stdout.readline().strip()) as client:

                async def start():
                    return await Nanny(address, nthreads=1, host="127.0.0.1", silence_logs=logging.CRITICAL)

                nanny = client.sync(start)
                try:
                    yield client, scheduler
                finally:
                    scheduler.resume()
                    client.sync(nanny.close)
        finally:
            scheduler.kill()


@pytest.mark.slow
@pytest.mark.timeout(100, func_only=True)
def test_every_wait_for_a_frozen_scheduler_ends_and_work_goes_on_when_it_wakes(remote):
    _, scheduler = remote
    (model, optimizer), (inputs, labels) = network(), table()

    def fails(work):
        settings = dask.config.set({"locograd.scheduler-timeout": "1s"})
        with settings, pytest.raises(lg.LocaleLostError, match=r"scheduler at .* has not answered for 1 s"):
            work()

    def freezing(x, pid=scheduler.pid):
        class Freezing(lg.Op):
            signature = "i->i"

            def forward(self, xp, x):
                psutil.Process(pid).suspend()
                return x

        return Freezing()(x)

    scheduler.suspend()
    fails(lg.locales)  # the first contact
    scheduler.resume()
    plain_step(model, optimizer, inputs, labels).item()
    weights = model[0].weight.compute()
    fails(freezing(lg.ones(8, chunks=4)).sum().item)  # within a task graph
    fails(model[0].weight.sum().item)
    fails(lambda: lg.tensor(dask.array.ones(8, chunks=4)).sum().item())
    scheduler.resume()
    fails(lambda: plain_step(model, optimizer, freezing(lg.ones(len(inputs)))[:, None] * inputs, labels).item())
    scheduler.resume()
    assert_same(model[0].weight, weights, 0)
    plain_step(model, optimizer, inputs, labels).item()
    assert optimizer.step_count == 2


@pytest.mark.faults
@pytest.mark.parametrize("in_a_step", [False, True])
def test_a_worker_whose_kernel_holds_the_gil_is_not_taken_for_dead(in_a_step, three):
    class Spinning(lg.Op):
        signature = "i->i"

        def forward(self, xp, x):
            started = time.monotonic()
            sum(range(10**7))
            sum(range(int(10**7 * 6 / (time.monotonic() - started))))  # one call, which lets no other thread run
            return x

    before, weight = [locale.address for locale in lg.locales()], lg.ones(4, requires_grad=True)
    (weight * Spinning()(lg.ones(4))).sum().backward()
    with dask.config.set({"locograd.locale-timeout": "2s"}):
        if in_a_step:
            lg.optim.SGD([weight], lr=1.0).step()
        assert (weight if in_a_step else weight.grad - 1).compute().tolist() == [0] * 4
    assert [locale.address for locale in lg.locales()] == before


def test_a_workers_error_about_its_disk_reaches_the_client_as_it_is(client):
    class Spilling(lg.Op):
        signature = "i->i"

        def forward(self, xp, x):
            raise lg.MemoryBudgetError("the disk is full")

    with pytest.raises(lg.MemoryBudgetError, match=r"the disk is full \(in Spilling"):
        Spilling()(lg.ones(4)).compute()


FULL_DISK = """
import logging, os, sys
import dask, numpy as np, pytest
import locograd as lg
from locograd import nn, optim

def fill(folder):
    with open(f"{folder}/filler", "wb", buffering=0) as file, pytest.raises(OSError):
        while True:
            file.write(bytes(1 << 16))

if __name__ == "__main__":
    logging.disable()
    disk = sys.argv[1]
    dask.config.set({"temporary-directory": disk, "locograd.kernel-cache": f"{disk}/kernels"})
    with lg.local_cluster(2, memory_limit="450MiB"):
        large = lg.random.normal(size=(4096, 1024), chunks=(512, -1))
        lg.ones(8).to_zarr(f"{disk}/x.zarr")
        with pytest.raises(OSError, match=f"No space left.*{disk}/x.zarr"):
            large.to_zarr(f"{disk}/x.zarr", overwrite=True)
        assert lg.from_zarr(f"{disk}/x.zarr").sum().item() == 8
        assert not [name for name in os.listdir(disk) if "x.zarr" in name and name != "x.zarr"]

        class Fill(lg.callbacks.Callback):
            def on_step_end(self, run):
                if run.step_count == 9:
                    fill(disk)

        model, loader = nn.Linear(64, 64), lg.DataLoader(np.ones((8, 64)), np.ones((8, 64)), batch_size=1)
        options = {"checkpoint": f"{disk}/run", "checkpoint_every": 4, "callbacks": [Fill()], "progress": False}
        trainer = lg.Trainer(model, optim.SGD(model.parameters(), 1e-3), nn.MSELoss(), **options)
        with pytest.raises(lg.CheckpointError, match=f"{disk}/run.*No space left"):
            trainer.fit(loader, steps=1000)
        assert trainer.step_count <= 16 and lg.load(f"{disk}/run")["position"]["steps"] in (4, 8)

        fill(disk)
        workers = [locale.address for locale in lg.locales()]
        values = large.compute()  # then a kernel that cannot be cached
        assert np.allclose(lg.tanh(lg.tensor(values) * 3 + 1).compute(), np.tanh(values * 3 + 1), atol=1e-5)
        huge = lg.random.normal(size=(16384, 8192), chunks=(128, -1))
        with pytest.raises(lg.MemoryBudgetError, match=f"fragments in {disk}"):
            lg.sort(huge, axis=1).rechunk((-1, 64)).max(0).compute()
        with pytest.raises(lg.MemoryBudgetError, match=f"cannot spill to {disk}"):
            huge.persist()
        assert lg.ones(8, chunks=4).sum().item() == 8 and workers == [locale.address for locale in lg.locales()]
"""


@pytest.mark.faults
def test_a_full_disk_gives_errors_that_name_it(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (script := tmp_path / "script.py").write_text(FULL_DISK)
    mounted = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=4m tmpfs "$0" && exec "$@"', disk]
    if not shutil.which("unshare") or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("it needs the right to mount a file system")
    result = subprocess.run([*mounted, sys.executable, script, disk], capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stderr[-3000:]

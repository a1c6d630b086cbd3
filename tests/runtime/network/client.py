"""Runs in the client's namespace: trains on 8, 4 and 2 hosts in turn, and writes down what it sees."""

import json
import os
import sys
import warnings
from pathlib import Path

import dask
import numpy as np
import psutil
import zarr
from distributed import Client

import locograd as lg
from locograd import nn, optim

STEPS, WARM_UP = 12, 4  # for each number of hosts


def new_run(folder, **options):
    lg.random.seed(0)
    model = nn.Sequential(nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 256)).astype("float64")
    inputs = lg.from_zarr(folder / "data.zarr", "rows")
    loader = lg.DataLoader(inputs, inputs, batch_size=64, shuffle=True)
    return lg.Trainer(model, optim.Adam(model.parameters()), nn.functional.mse_loss, progress=False, **options), loader


class ByteCounter(lg.callbacks.Callback):
    """Counts the bytes that leave each worker's interface in each step, headers too, once the hosts are settled."""

    def __init__(self, client):
        self.client, self.sent = client, {}

    def on_step_end(self, run):
        counts = self.client.run(lambda: psutil.net_io_counters(pernic=True, nowrap=False)["eth0"].bytes_sent)
        if (run.step_count - 1) % STEPS >= WARM_UP:
            self.sent.setdefault(len(counts), []).append([counts[at] - self.before[at] for at in sorted(counts)])
        self.before = counts


def shared_peers(dask_worker):
    executors = dask_worker.extensions["locograd"].executors.values()
    return sum(len(executor.exchange.shared.peers) for executor in executors if executor.exchange.shared)


def training(client, folder):
    counter = ByteCounter(client)
    trainer, loader = new_run(folder, callbacks=[counter], checkpoint=folder / "run.zarr")
    trainer.fit(loader, steps=STEPS)
    sharing = sum(client.run(shared_peers).values())
    with warnings.catch_warnings(record=True, action="always") as caught:
        client.retire_workers([locale.address for locale in lg.locales()[4:]])
        trainer.fit(loader, steps=2 * STEPS)
        retiring, dying = lg.locales()[2:]
        client.retire_workers([retiring.address])

        class Killer(lg.callbacks.Callback):
            def on_step_end(self, run):
                if run.step_count == 2 * STEPS + 2:
                    client.run(os._exit, 1, workers=[dying.address], on_error="ignore")

        trainer.callbacks.append(Killer())
        trainer.fit(loader, steps=3 * STEPS)
    return {
        "losses": trainer.history.losses,
        "gradient bytes": sum(parameter.nbytes for parameter in trainer.model.parameters()),
        "sent": counter.sent,
        "sharing": sharing,
        "replays": [str(warning.message) for warning in caught if "worker was lost" in str(warning.message)],
    }


def out_of_core(client, folder):
    """Each stored chunk repeats a few rows of its own, so that it is small on disk and the oracle is cheap."""
    random = np.random.default_rng(0)
    rows, start = random.normal(size=(96, 8, 64)), random.normal(size=64)
    stored = zarr.create_array(folder / "large.zarr", shape=(96 << 15, 64), chunks=(1 << 15, 64), dtype="float64")
    for number, few in enumerate(rows):
        stored.blocks[number] = np.tile(few, (1 << 12, 1))
    x, w = lg.from_zarr(folder / "large.zarr"), lg.tensor(start, requires_grad=True)
    (((x - x.mean(0)) @ w) ** 2).mean().backward()
    centred = rows.reshape(-1, 64) - rows.mean((0, 1))
    return {
        "gradient": w.grad.tolist(),
        "expected gradient": (2 * centred.T @ (centred @ start) / len(centred)).tolist(),
        "data over memory": x.nbytes
        / sum(info["memory_limit"] for info in client.scheduler_info()["workers"].values()),
    }


def refusals(folder):
    private, x = folder / "private", lg.ones(100, chunks=50)
    zarr.create_array(private / "in.zarr", data=np.ones(100), chunks=(50,))
    np.save(private / "in.npy", np.ones(100))
    attempts = {
        "from_zarr": lambda: lg.from_zarr(private / "in.zarr").sum().item(),
        "from_npy": lambda: lg.from_npy(private / "in.npy").sum().item(),
        "to_zarr": lambda: x.to_zarr(private / "out.zarr"),
        "save": lambda: lg.save({"x": x}, private / "saved.zarr"),
    }
    messages = dict.fromkeys(attempts, "")
    for name, attempt in attempts.items():
        try:
            attempt()
        except lg.LocogradError as error:
            messages[name] = str(error)
    return {"refusals": messages}


def main(scheduler, folder):
    lg.tensor(np.random.default_rng(0).normal(size=(4096, 256)), chunks={0: 64}).to_zarr(folder / "data.zarr", "rows")
    trainer, loader = new_run(folder)
    report = {"expected losses": trainer.fit(loader, steps=3 * STEPS).losses}
    with Client(scheduler, timeout=120) as client, dask.config.set({"locograd.spare-every": "1h"}):
        client.wait_for_workers(8, timeout=300)
        report["addresses"] = [locale.address for locale in lg.locales()]
        report |= training(client, folder) | out_of_core(client, folder) | refusals(folder)
    (folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

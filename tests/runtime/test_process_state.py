"""Importing locograd and training with it leave the user's process, and Dask's servers, as they were."""

import subprocess
import sys

import pytest

# The dependencies come first: what they do as they are imported is their own affair.
SCRIPT = """
import gc, logging, os, signal, sys, threading, warnings
import dask.array, distributed, numba, numpy as np, scipy.linalg, threadpoolctl, zarr

def state():
    workers = cluster.workers.values()
    return {
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count(), list(gc.callbacks)),
        "hooks": (sys.unraisablehook, sys.excepthook, threading.excepthook, sys.getprofile(), list(sys.meta_path)),
        "interpreter": (sys.getrecursionlimit(), sys.getswitchinterval(), list(sys.path)),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "environment": dict(os.environ),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "logging": [(log.level, list(log.handlers)) for log in (logging.root, logging.getLogger("distributed"))],
        "numpy": (np.geterr(), np.get_printoptions(), np.random.get_state()[1].tolist()),
        "threads": {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()},
        "dask's configuration": dask.config.merge(dask.config.config),
        "dask's handlers": [
            {name: handler for name, handler in server.handlers.items() if not name.startswith("locograd_")}
            for server in (cluster.scheduler, *workers)
        ],
    }

def train():
    model, x = lg.nn.Linear(3, 1), lg.ones((8, 3), chunks={0: 4})
    optimizer = lg.optim.SGD(model.parameters())
    model(x).sum().backward()
    optimizer.step()
    lg.Trainer(model, optimizer, lg.nn.MSELoss()).fit(lg.DataLoader(x, x[:, :1], batch_size=4), epochs=1)

def report(moment):
    print(moment, [name for name, value in state().items() if value != before[name]])

options = {"processes": False, "protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
    before = state()
    import locograd as lg
    report("import")
    train()
    report("alone")
    with distributed.Client(cluster):
        before = state()
        train()
        report("cluster")
"""


@pytest.mark.slow
def test_import_and_training_change_nothing():
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert [text for text in run.stdout.splitlines() if "[" in text] == ["import []", "alone []", "cluster []"]

"""locograd works without what Windows lacks."""

import os
import subprocess
import sys

import pytest

# Every process imports this first. Dask and the standard library take other paths on Windows, so they keep their calls.
WINDOWS = """
import builtins, errno, fcntl, os, stat, sys

def is_ours(frame):
    return frame.f_globals.get("__name__", "").startswith("locograd")

def importing(name, *arguments, real=builtins.__import__, **options):
    if name in ("fcntl", "termios", "resource", "pwd") and is_ours(sys._getframe(1)):
        raise ModuleNotFoundError(name)
    return real(name, *arguments, **options)

taken = {name: vars(os).pop(name) for name in "register_at_fork pwrite pread geteuid getuid".split()}

def attribute(name):
    if name in taken and not is_ours(sys._getframe(1)):
        return taken[name]
    raise AttributeError(name)

def opening(path, *arguments, real=os.open, **options):
    if is_ours(sys._getframe(1)) and os.path.isdir(path):
        raise PermissionError(errno.EACCES, "Permission denied", path)
    return real(path, *arguments, **options)

def syncing(file, real=os.fsync):
    if fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
        raise OSError(errno.EBADF, "Bad file descriptor")
    real(file)

builtins.__import__, os.__getattr__, os.open, os.fsync = importing, attribute, opening, syncing
"""
SCRIPT = """
import os, numpy as np, locograd as lg
from locograd import nn
from locograd._io.checkpoint.writing import CheckpointWriter

if __name__ == "__main__":
    assert "register_at_fork" not in vars(os)
    with lg.local_cluster(2):
        model, x = nn.Linear(3, 1), np.ones((8, 3), "float32")
        trainer = lg.Trainer(model, lg.optim.SGD(model.parameters(), lr=0.1), nn.MSELoss(), checkpoint="run")
        trainer.fit(lg.DataLoader(x, x[:, :1], batch_size=4), epochs=2)
        model.save("model")
        model.save("model.npz")
        lg.tensor(x).to_zarr("x.zarr")
    for path in ("run", "model", "model.npz"):
        (loaded := nn.Linear(3, 1)).load(path)
        assert np.array_equal(loaded.weight.compute(), model.weight.compute())
    assert lg.from_zarr("x.zarr").sum().item() == 24
    with CheckpointWriter("model"):
        try:
            model.save("model")
        except lg.CheckpointError as error:
            print(error)
"""


@pytest.mark.slow
def test_a_cluster_and_checkpoints_work_without_fork_locks_or_syncing_folders(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WINDOWS)
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    run = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == 0 and "Traceback" not in run.stderr, run.stderr
    assert "in use by another writer" in run.stdout

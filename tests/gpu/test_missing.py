"""Asking for a GPU that is not there is an error with the remedy, and never runs on the CPU instead."""

import subprocess
import sys
from types import SimpleNamespace

import dask.config
import pytest
from distributed import Client

import locograd as lg


class CudaError(RuntimeError):
    def __init__(self, status):
        self.status = status


def cupy_that_counts(answer, capability="90"):
    def count():
        if isinstance(answer, Exception):
            raise answer
        return answer

    runtime = SimpleNamespace(getDeviceCount=count, CUDARuntimeError=CudaError, runtimeGetVersion=lambda: 13000)
    gpu = SimpleNamespace(compute_capability=capability)
    return SimpleNamespace(cuda=SimpleNamespace(runtime=runtime, Device=lambda number: gpu))


@pytest.mark.parametrize(
    ("cupy", "device", "remedy"),
    [
        (None, "cuda", r'pip install "\.\[cuda13\]"'),
        (cupy_that_counts(CudaError(35)), "cuda", "update the driver"),
        (cupy_that_counts(CudaError(100)), "cuda", "CUDA_VISIBLE_DEVICES"),
        (cupy_that_counts(0), "cuda:0", "shows no GPU"),
        (cupy_that_counts(2), "cuda:2", "the last GPU is cuda:1"),
        (cupy_that_counts(1, "70"), "cuda", r'capability 7\.0.*pip install "\.\[cuda12\]"'),
        (None, "gpu", "use 'cpu', 'cuda'"),
    ],
)
def test_the_error_gives_the_remedy(cupy, device, remedy, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    with pytest.raises(lg.DeviceError, match=remedy):
        lg.local_cluster(device=device)
    with dask.config.set({"locograd.device": device}), pytest.raises(lg.DeviceError, match=remedy):
        (lg.ones(3) * 2).compute()


def test_a_worker_without_the_gpu_that_it_was_given_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    options = {
        "processes": False,
        "n_workers": 1,
        "protocol": "tcp",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with Client(**options), dask.config.set({"locograd.device": "cuda"}):
        for _ in range(2):
            with pytest.raises(lg.DeviceError, match=r"worker .* needs CuPy"):
                (lg.ones(3) * 2).compute()


def test_computing_on_the_cpu_needs_no_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert lg.ones(3).sum().item() == 3


@pytest.mark.stand_in
def test_the_installed_cupy_with_every_gpu_hidden(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    code = "import locograd as lg; lg.local_cluster(device='cuda')"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr.splitlines()[-1]
    assert "DeviceError" in error and "nvidia-smi" in error and "cannot be imported" not in error

"""Each test here runs on the stand-in for CuPy (marker `stand_in`) or on a real GPU (marker `gpu`)."""

from contextlib import contextmanager

import dask.config
import numpy as np
import pytest

import locograd as lg
from locograd._backends.cuda import libraries
from locograd._backends.cuda.cudnn import Cudnn
from locograd._graph import Op
from locograd._kernels.cuda import GpuNamespace, namespace_for
from locograd._plan import plan_for
from locograd._runtime.common.locales import local_locale
from tests.gpu.stand_in.simulator import FOLDER
from tests.support import assert_same


@pytest.fixture(scope="session")
def kernel_folder(tmp_path_factory, worker_id):
    base = tmp_path_factory.getbasetemp()
    folder = (base if worker_id == "master" else base.parent) / "kernels"
    folder.mkdir(exist_ok=True)
    return folder


@contextmanager
def _standing_in(folder):
    """At its end, NVRTC compiles every kernel that was launched. There is one at least, whichever tests run."""
    from tests.gpu.stand_in.modules import REPLACEMENTS
    from tests.gpu.stand_in.nvrtc import compile_new_kernels

    with (
        pytest.MonkeyPatch.context() as patch,
        dask.config.set({"distributed.worker.preload": ["tests.gpu.stand_in.modules"]}),
    ):
        patch.setenv(FOLDER, str(folder))
        for name, replacement in REPLACEMENTS.items():
            patch.setattr(libraries, name, replacement)
        try:
            with dask.config.set({"locograd.device": "cuda"}):
                assert_same(lg.arange(3.0) * 2, [0.0, 2.0, 4.0])
            yield
        finally:
            namespace_for.cache_clear()
            local_locale.cache_clear()
    compile_new_kernels(folder)


@pytest.fixture(scope="module")
def stand_in(kernel_folder):
    with _standing_in(kernel_folder):
        yield


@pytest.fixture(
    scope="module",
    params=[pytest.param("stand-in", marks=pytest.mark.stand_in), pytest.param("real", marks=pytest.mark.gpu)],
)
def cuda(request, kernel_folder):
    """A GPU exists, here and for new workers."""
    if request.param == "real":
        libraries.count_gpus()
        yield request.param
    else:
        with _standing_in(kernel_folder):
            yield request.param


@pytest.fixture
def counts(cuda):
    """The stand-in's counts of launches and transfers, from now on. None on a real GPU."""
    if cuda == "real":
        return None
    from tests.gpu.stand_in.device import COUNTS

    COUNTS.clear()
    return COUNTS


@pytest.fixture
def on_gpu(cuda):
    """This process computes on a GPU."""
    with dask.config.set({"locograd.device": "cuda"}):
        yield


@pytest.fixture
def ran_on_gpu(cuda, monkeypatch):
    """The ops and the fused kernels that have given a result on a GPU of this process."""
    calls, run = [], GpuNamespace.run

    def watched(xp, call, operands):
        result = run(xp, call, operands)
        if not isinstance(result, np.ndarray):  # arithmetic among a few numbers stays on the host
            owner = getattr(call, "op", getattr(call, "__self__", None))
            calls.append(owner if isinstance(owner, Op) else call)
        return result

    monkeypatch.setattr(GpuNamespace, "run", watched)
    plan_for.cache_clear()  # or a graph might be replayed, which runs no op
    return calls


@pytest.fixture
def by_cudnn(cuda, monkeypatch):
    """The operations that cuDNN has run."""
    names, run = set(), Cudnn.run

    def watched(cudnn, stream, operation, *arguments):
        if plan := run(cudnn, stream, operation, *arguments):
            names.add(operation)
        return plan

    monkeypatch.setattr(Cudnn, "run", watched)
    return names


@pytest.fixture
def like_the_cpu(ran_on_gpu):
    """Checks that the tensors, or arrays, that a function gives are the same on both devices."""

    def check(function, tolerance=1e-9):
        results = []
        for device in ("cpu", "cuda"):
            lg.random.seed(0)
            before = len(ran_on_gpu)
            with dask.config.set({"locograd.device": device}):
                results.append(lg.compute(*map(lg.tensor, function())))
            assert (len(ran_on_gpu) > before) == (device == "cuda"), "the work was not done on the device asked for"
        for expected, actual in zip(*results, strict=True):
            assert_same(actual, expected, tolerance)

    return check

"""Generated kernels give NumPy's results, are kept on disk, and reuse their buffers."""

import os
import subprocess
import sys

import dask
import numpy as np
import pytest

import locograd as lg
from locograd._backends.namespace import HOST, BufferPool
from locograd._kernels import FusedKernel, FusedOp
from locograd._kernels.cpu.compiler import compiled_source
from locograd._ops.math.elementwise import FUNCTIONS, call
from tests.support import assert_same

SPECIAL = [0.0, -0.0, 1.0, -2.5, 1e30, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "uint8", "bool"])
def test_every_function_compiles_to_what_its_forward_gives(dtype):
    values = np.array(SPECIAL if dtype.startswith("float") else [0, 1, 2, 100, -3]).astype(dtype)
    inputs = [np.repeat(values, len(values)), np.tile(values, len(values))]
    ops = []
    for name, function in FUNCTIONS.items():
        if function.source and name not in ("cast", "where"):
            arity = 1 + ("{1}" in function.source)
            try:
                node = call(name, *(lg.tensor(array)._node for array in inputs[:arity]))
            except TypeError:
                continue  # NumPy lacks it for this dtype too
            if all(source.dtype == dtype for source in node.inputs):
                ops.append((node.op, arity))
    assert len(ops) > 10
    links = tuple(FusedOp(op.function, op.dtype, (0, 1)[:arity]) for op, arity in ops)
    results = FusedKernel(links, tuple(range(2, 2 + len(links))))(HOST, *inputs)
    for (op, arity), result in zip(ops, results, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(result, op.forward(HOST, *inputs[:arity]), op.function, strict=True)


def test_any_strides_and_broadcasting():
    random, real = np.random.default_rng(0), np.dtype(float)
    chain = FusedKernel((FusedOp("multiply", real, (0, 1)), FusedOp("subtract", real, (3, 2))), (4,))
    last = random.random((2, 4, 5, 3)).transpose(0, 3, 1, 2)
    for b, c in [
        (random.random((3, 1, 1)), np.array(2.0)),
        (random.random((2, 3, 4, 10))[..., ::-2], np.broadcast_to(random.random((2, 1, 4, 1)), last.shape)),
    ]:
        result = chain(HOST, last, b, c)
        assert_same(result, last * b - c)
        assert result.strides == last.strides


def test_a_kernel_is_compiled_once_for_all_processes(tmp_path):
    script = "import locograd as lg; print((lg.arange(1 << 21) * 0.5 + 1).max().item())"
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    first, second = (
        subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True).stdout
        for _ in range(2)
    )
    assert "data saved" in first and "data saved" not in second and "data loaded" in second
    assert first.split()[-1] == second.split()[-1] == "1048576.5"


@pytest.mark.parametrize(("folder", "made"), [("~/kernels", ["home"]), ("~no-such-user/kernels", [])])
def test_a_kernel_cache_that_starts_with_a_tilde_is_in_a_home_or_nowhere(folder, made, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    with dask.config.set({"locograd.kernel-cache": folder}):
        kernel = compiled_source(f"def kernel(x):\n    x[0] = 1  # for {tmp_path}\n", (("int64", 1, True),))
    kernel(x := np.zeros(1, "int64"))
    assert (x[0], os.listdir(tmp_path)) == (1, made)


def test_small_work_never_loads_the_compiler():
    script = "import sys, locograd as lg; (lg.ones(9999) * 2 + 1).sum().item(); sys.exit('numba' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_buffer_is_reused_only_once_no_view_of_it_is_left():
    pool = BufferPool(limit=1 << 20)
    first = pool.empty((200, 100), "float64")
    address, view = first.ctypes.data, first.T[3:]
    del first
    second = pool.empty((200, 100), "float64")
    assert second.ctypes.data != address
    del view
    assert pool.empty((400, 100), "float32").ctypes.data == address


def test_the_pool_keeps_no_more_than_its_limit():
    pool = BufferPool(limit=1 << 20)
    arrays = [pool.empty((20_000 + i,), "float64") for i in range(50)]
    del arrays
    assert 0 < pool._idle_bytes <= 1 << 20

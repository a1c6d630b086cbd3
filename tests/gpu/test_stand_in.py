"""The stand-in and the check by NVRTC refuse what they should: the other tests here show no more than that."""

import numpy as np
import pytest

from locograd._backends.cuda.libraries import cupy_module
from locograd._base.dtypes import bfloat16
from locograd._kernels.cuda import namespace_for
from locograd._kernels.cuda.compiler import compile_kernel, kernel_source
from tests.gpu.stand_in.simulator import FOLDER

pytestmark = [pytest.mark.stand_in, pytest.mark.timeout(600)]  # the last test waits for NVRTC


def test_it_refuses_what_cupy_would(stand_in):
    xp = cupy_module()
    x, stack = xp.arange(3.0), xp.ones((2, 1, 1))
    for error, misuse in [
        (TypeError, lambda: np.asarray(x)),
        (TypeError, lambda: np.sum(x)),
        (TypeError, lambda: x + np.ones(3)),
        (TypeError, lambda: xp.add(x, np.ones(3))),
        (TypeError, lambda: xp.add(x, x, where=x > 0)),
        (TypeError, lambda: x.sum(initial=1)),
        (TypeError, lambda: xp.indices((2, 2), sparse=True)),
        (TypeError, lambda: x.astype(int, casting="unsafe")),
        (TypeError, lambda: xp.sort(x.astype(bfloat16))),
        (TypeError, lambda: stack.astype(bfloat16) @ stack.astype(bfloat16)),
        (AttributeError, lambda: xp.errstate),
        (AttributeError, lambda: xp.add.at),
        (AttributeError, lambda: x.flags.writeable),
        (OverflowError, lambda: x.astype("uint8") + 256),
        (ValueError, lambda: xp.arange(3) << 64),
        (ValueError, lambda: xp.cumsum(stack[:0], 1)),
        (ValueError, lambda: xp.linalg.solve(stack, stack[0])),
        (ValueError, lambda: xp.linalg.solve(stack, stack[..., :0])),
    ]:
        with pytest.raises(error):
            misuse()


def test_it_answers_as_cupy_would(stand_in):
    xp = cupy_module()
    assert float(xp.ones(()) // 0.1) == 10 and float(xp.ones(()) % 0.1) == 0
    assert int(xp.fmod(xp.full((), (1 << 60) + 1), 2)) == 0
    assert int(xp.full((), 2) ** -1) == 0
    assert int(xp.full(3, np.nan).argmax(0)) > 0
    assert not np.signbit(xp.asarray(np.array(-0.0)).get())


def test_it_counts_transfers(stand_in):
    from tests.gpu.stand_in.device import COUNTS

    before = COUNTS.copy()
    cupy_module().asarray(np.ones(5))[:2].get()
    assert COUNTS - before == {"up": 1, "bytes up": 40, "down": 1, "bytes down": 16, "waits": 1}


def test_nvrtc_fails_without_kernels(tmp_path):
    from tests.gpu.stand_in.nvrtc import compile_new_kernels

    with pytest.raises(AssertionError, match="no kernels"):
        compile_new_kernels(tmp_path)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        (kernel_source(["float* x"], ["*x = __FLT_RADIX__ - 1;"]), "__FLT_RADIX__"),
        (f"#ifndef __CUDACC_RTC__\n{kernel_source(['float* x'], ['*x = 1;'])}#endif\n", "no sm_75 code"),
    ],
    ids=["known only to g++", "left out"],
)
def test_nvrtc_sees_a_kernel_that_ran_on_the_simulator(source, complaint, stand_in, tmp_path, monkeypatch):
    from tests.gpu.stand_in.nvrtc import compile_new_kernels

    monkeypatch.setenv(FOLDER, str(tmp_path))
    xp = namespace_for("cuda:0")
    x = xp.zeros((1,), "float32")
    compile_kernel(xp, source)((1,), (1,), (x,))
    assert x.get() == 1
    with pytest.raises(AssertionError, match=complaint):
        compile_new_kernels(tmp_path)

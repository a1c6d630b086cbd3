"""The functions of cuBLAS that locograd calls, with the checks of its manual. NumPy computes."""

from ctypes import c_double, c_float, c_longlong, c_void_p

import numpy as np

from locograd._base.dtypes import bfloat16
from tests.gpu.stand_in.device import COUNTS, launch, view_of

_INVALID_VALUE, _NOT_SUPPORTED = 7, 15
_TYPES = {0: np.dtype("float32"), 1: np.dtype("float64"), 2: np.dtype("float16"), 14: bfloat16}
# The compute type, and the types of the operands and of the result
_SUPPORTED = {(68, 2, 2), (68, 2, 0), (68, 14, 14), (68, 14, 0), (68, 0, 0), (77, 0, 0), (70, 1, 1)}
_HANDLES = {}


def cublasCreate_v2(handle):
    handle._obj.value = len(_HANDLES) + 1
    _HANDLES[handle._obj.value] = {"stream": 0}
    return 0


def cublasDestroy_v2(handle):
    return 0


def cublasSetMathMode(handle, mode):
    return 0 if mode in (0, 16) else _INVALID_VALUE


def cublasSetStream_v2(handle, stream):
    _HANDLES[handle.value] = {"stream": stream.value or 0}
    return 0


def cublasSetWorkspace_v2(handle, pointer, size):
    _HANDLES[handle.value]["workspace"] = pointer.value
    return 0


def to_tf32(x):
    return (np.ascontiguousarray(x).view("uint32") & ~np.uint32(0x1FFF)).view("float32")


def cublasGemmStridedBatchedEx(handle, flip_a, flip_b, m, n, k, alpha, *rest):
    a, b, beta, c, (count, compute, algorithm) = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13:]
    state = _HANDLES[handle.value]
    assert "workspace" in state, "in a graph, cuBLAS would allocate at each replay"
    assert all(type(x) is int and -1 <= x < 1 << 31 for x in (m, n, k, count, algorithm, a[2], b[2], c[2]))
    assert all(type(x[0]) is c_void_p and type(x[3]) is c_longlong for x in (a, b, c))
    assert {type(alpha._obj), type(beta._obj)} == {c_double if compute == 70 else c_float}
    assert (alpha._obj.value, beta._obj.value) == (1, 0)
    if a[1] != b[1] or (compute, a[1], c[1]) not in _SUPPORTED:
        return _NOT_SUPPORTED
    matrices = []
    for (pointer, kind, leading, stride), flip, shape in zip(
        (a, b, c), (flip_a, flip_b, 0), [(m, k), (k, n), (m, n)], strict=True
    ):
        if leading < max(1, shape[flip]):
            return _INVALID_VALUE
        strides = (leading, 1) if flip else (1, leading)
        matrices.append(view_of(pointer, (count, *shape), (stride.value, *strides), _TYPES[kind]))

    @np.errstate(all="ignore")
    def multiply():
        wide = [to_tf32(x) if compute == 77 else x.astype(_TYPES[compute == 70]) for x in matrices[:2]]
        matrices[2][...] = np.matmul(*wide)

    COUNTS[f"cublas {'tf32' if compute == 77 else _TYPES[a[1]].name}"] += 1
    launch(multiply, stream=state["stream"])
    return 0

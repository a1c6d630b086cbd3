"""cuBLAS's batched matrix product. CuPy's own widens stacks of half types, and cannot be captured in a CUDA graph."""

import weakref
from ctypes import byref, c_double, c_float, c_longlong, c_size_t, c_void_p
from typing import NamedTuple

from locograd._backends.cuda.libraries import shared_library
from locograd._backends.namespace import Array
from locograd._base.dtypes import FLOAT32, FLOAT64, DType, as_dtype, bfloat16
from locograd._base.errors import DeviceError

WORKSPACE_BYTES = 32 << 20  # what its manual advises for the newest GPUs

# From library_types.h and cublas_api.h
_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, as_dtype("float16"): 2, bfloat16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1


class Matrices(NamedTuple):
    """A stack of matrices whose rows, or else whose columns, are contiguous. Strides count elements."""

    array: Array
    by_columns: bool
    leading: int  # the stride of the other axis
    stride: int  # from one matrix to the next


class Cublas:
    """A handle on the current GPU, for one thread."""

    def __init__(self) -> None:
        self._library, self._handle = shared_library("cublas"), c_void_p()
        self._check(self._library.cublasCreate_v2(byref(self._handle)))
        weakref.finalize(self, self._library.cublasDestroy_v2, self._handle).atexit = False
        self._check(self._library.cublasSetMathMode(self._handle, _DISALLOW_REDUCED_PRECISION_REDUCTION))
        self._bound = (0, 0)

    def bind(self, stream: int, workspace: int) -> None:
        if self._bound != (stream, workspace):
            self._check(self._library.cublasSetStream_v2(self._handle, c_void_p(stream)))  # it resets the workspace
            size = c_size_t(WORKSPACE_BYTES)
            self._check(self._library.cublasSetWorkspace_v2(self._handle, c_void_p(workspace), size))
            self._bound = (stream, workspace)

    def multiply(self, a: Matrices, b: Matrices, out: Array, tf32: bool) -> None:
        """``out = a @ b``, added up in float32 or wider. cuBLAS goes by columns, so it is asked for ``b.T @ a.T``."""
        (m, n), k = out.shape[-2:], a.array.shape[-1]
        dtype: DType = a.array.dtype
        number, kind = c_double if dtype == FLOAT64 else c_float, _DATA_TYPES[dtype]
        compute = _COMPUTE_64F if dtype == FLOAT64 else _COMPUTE_32F_FAST_TF32 if tf32 else _COMPUTE_32F
        status = self._library.cublasGemmStridedBatchedEx(
            *(self._handle, int(b.by_columns), int(a.by_columns), n, m, k, byref(number(1))),
            *(c_void_p(b.array.data.ptr), kind, b.leading, c_longlong(b.stride)),
            *(c_void_p(a.array.data.ptr), kind, a.leading, c_longlong(a.stride), byref(number(0))),
            *(c_void_p(out.data.ptr), _DATA_TYPES[out.dtype], n, c_longlong(m * n)),
            *(out.size // (m * n), compute, _DEFAULT_ALGORITHM),
        )
        self._check(status)

    @staticmethod
    def _check(status: int) -> None:
        if status:
            raise DeviceError(f"cuBLAS failed with status {status}")

"""Chooses how each instruction of a plan runs on a GPU.

Scalars, slice offsets and random keys stay on the host, with the arithmetic among them, so that reading them does not
wait for the device.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial
from math import prod
from typing import Any

import numpy as np

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import HOST, Array, Namespace
from locograd._base.dtypes import COMPLEXES, FLOAT32, HALVES, INT64, DType, accumulator
from locograd._graph import Op, Place
from locograd._kernels.cuda import indexing, numpy_rules, products
from locograd._kernels.cuda.attention import attend
from locograd._kernels.cuda.convolution import convolve
from locograd._kernels.cuda.fused_launch import converted, run_fused
from locograd._kernels.cuda.graphs import drop_graphs
from locograd._kernels.cuda.philox import philox
from locograd._kernels.fused_kernel import FusedKernel, ShiftedKernel
from locograd._kernels.fusion.fused_op import FusedOp, can_compile, to_fused_op
from locograd._kernels.handwritten import HandwrittenKernel
from locograd._ops.indexing.gather import ScatterAdd, ScatterAddAlong, Take, TakeAlong
from locograd._ops.indexing.points import ScatterPoints, TakePoints
from locograd._ops.indexing.selection import ScatterRising, TakeRising
from locograd._ops.indexing.sparse_rows import Lookup, SparseRows
from locograd._ops.linalg.contract import Contract
from locograd._ops.linalg.tensor_cores import OnTensorCores
from locograd._ops.math.elementwise import Elementwise
from locograd._ops.nn.attention import Attention, AttentionBack
from locograd._ops.nn.convolution import ConvInputGrad, Convolve, ConvWeightGrad
from locograd._ops.random import UINT64
from locograd._ops.reductions.reduce import ArgReduce, Reduce
from locograd._ops.sources import Constant, Iota
from locograd._ops.storage import Read, ReadOwnedRows, ReadRows

_MOST_ON_HOST = 2  # elements: a random key
_FIRST_CAPABILITY = {"float16": 70, "bfloat16": 80, "float32": 80}  # with tensor cores for each
_KERNELS: dict[type[Op], Callable[..., Array]] = {
    Take: indexing.take,
    Lookup: indexing.take,
    TakeAlong: indexing.take,
    TakeRising: indexing.take,
    ScatterAdd: indexing.scatter_add,
    SparseRows: indexing.scatter_add,
    ScatterAddAlong: indexing.scatter_add,
    ScatterRising: indexing.scatter_add,
    TakePoints: indexing.take_points,
    ScatterPoints: indexing.scatter_points,
    Convolve: convolve,
    ConvInputGrad: convolve,
    ConvWeightGrad: convolve,
    Elementwise: numpy_rules.elementwise,
    ArgReduce: numpy_rules.arg_reduce,
}


class GpuNamespace(CupyNamespace):
    """The `xp` of a GPU locale: runs an op by a generated CUDA kernel if it has one, else its `forward` on CuPy."""

    philox = philox
    combine_at = indexing.combine_at
    gemm = products.gemm
    recompute_nans = products.recompute_nans

    def make_room(self, nbytes: int) -> bool:
        return not self.thread.capture and (drop_graphs(self) or super().make_room(nbytes))

    def run(self, call: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if isinstance(call, FusedKernel):
            if any(value.dtype in COMPLEXES for value in (*call.ops, *operands)):
                results = self._run_unfused(call, operands)
            else:
                results = run_fused(self, call.ops, call.outputs, operands)
            return results[0] if len(results) == 1 else tuple(results)
        if isinstance(call, ShiftedKernel):
            return self._run_shifted(call, *operands)
        op = call.op if isinstance(call, HandwrittenKernel) else getattr(call, "__self__", None)
        if not isinstance(op, Op):
            self.thread.may_capture = False
            return call(self, *operands)
        if op.waits or op.factorises or op.is_users or op.writes_storage:
            self.thread.may_capture = False
        place, arrays = list(operands[: op.positional]), operands[op.positional :]
        if isinstance(op, Read | ReadRows | ReadOwnedRows):
            return self.asarray(self._on_host(op, operands))
        if _stays_on_host(op, place, arrays):
            return self._on_host(op, operands)
        if isinstance(op, Elementwise | Reduce) and (ops := _as_fused(op, tuple([x.dtype for x in arrays]))):
            return run_fused(self, ops, (len(arrays),), arrays)[0]
        count = len(arrays) if op.array_inputs is None else op.array_inputs
        if capture := self.thread.capture:
            for value in arrays[count:]:
                capture.guard(value)
        arrays = [*(self.asarray(x) if isinstance(x, np.ndarray) else x for x in arrays[:count]), *arrays[count:]]
        return self._forward(op, place, arrays)

    def _on_host(self, op: Op, operands: Sequence[Any]) -> Array:
        if capture := self.thread.capture:
            return capture.call_on_host(partial(op.forward, HOST), operands)
        return np.asarray(op.forward(HOST, *operands))

    def _forward(self, op: Op, place: list[Place], arrays: list[Any]) -> Array:
        if isinstance(op, OnTensorCores):
            result = self._on_tensor_cores(op.op, op.dtype, place, arrays)
            return op.forward(self, *place, *arrays) if result is None else result
        if op.checks_indices:
            (x,) = arrays
            arrays = [(self.minimum(x, np.iinfo(INT64).max) if x.dtype == UINT64 else x).astype(INT64, copy=False)]
        half = next((x.dtype for x in arrays if getattr(x, "dtype", INT64) in HALVES), None)
        if half is not None and _computes_in_float32(op):
            result = self._forward(op, place, [converted(self, x, accumulator(x.dtype)) for x in arrays])
            return converted(self, result, half) if result.dtype == FLOAT32 and not op.elementwise else result
        if kernel := _KERNELS.get(type(op)):
            return kernel(op, self, *place, *arrays)
        if op.factorises:
            with self.raise_linalg_errors():
                return op.forward(self, *place, *arrays)
        return op.forward(self, *place, *arrays)

    def _on_tensor_cores(self, op: Op, dtype: DType, place: list[Place], arrays: list[Array]) -> Array | None:
        if self.capability < _FIRST_CAPABILITY[arrays[0].dtype.name]:
            return None
        if isinstance(op, Attention | AttentionBack):
            return attend(op, self, *place, *arrays)
        kernel: Callable[..., Array] = products.contract if isinstance(op, Contract) else convolve
        return kernel(op, self, *place, *arrays, dtype=dtype)

    def _run_unfused(self, call: FusedKernel, operands: Sequence[Array]) -> list[Array]:
        """A plan for CPUs and GPUs together may fuse complex values, which only a CPU compiles."""
        values = list(operands)
        for function, dtype, inputs, axes in call.ops:
            op = Reduce(function, axes) if axes else Elementwise(function, dtype)
            values.append(self.run(op.forward, [values[i] for i in inputs]))
        return [values[i] for i in call.outputs]

    def _run_shifted(self, call: ShiftedKernel, place: Place, *arguments: Array) -> Any:
        values, regions = list(arguments), place.inputs
        for op, operands in call.shifts:
            own = [Place(regions[len(values)], tuple(regions[i] for i in operands))] * op.positional
            values.append(self.run(op.forward, [*own, *(values[i] for i in operands)]))
        return self.run(call.kernel, [values[i] for i in call.operands])


@cache
def namespace_for(device: str) -> Namespace:
    """For a locale's device: ``"cpu"``, or ``"cuda:0"``."""
    return HOST if device == "cpu" else GpuNamespace(int(device.removeprefix("cuda:")))


def _stays_on_host(op: Op, place: Sequence[Place], arrays: Sequence[Any]) -> bool:
    if isinstance(op, Constant | Iota):
        return prod(op.spec.shape if isinstance(op, Constant) else place[0].shape) <= _MOST_ON_HOST
    return (op.elementwise or op.identity or op.rearranges) and all(
        isinstance(x, np.ndarray) and x.size <= _MOST_ON_HOST for x in arrays
    )


def _computes_in_float32(op: Op) -> bool:
    """CuPy has few loops for bfloat16. NumPy too computes each op on halves in float32, and rounds."""
    return not (op.cheap or op.copies or op.is_users or op.fixed_chunks)


@lru_cache(maxsize=1024)
def _as_fused(op: Elementwise | Reduce, dtypes: tuple[DType, ...]) -> tuple[FusedOp, ...] | None:
    dtype = op.dtype if isinstance(op, Elementwise) else dtypes[0]
    return (to_fused_op(op, dtype, tuple(range(len(dtypes)))),) if can_compile(op, dtypes, on_gpu=True) else None

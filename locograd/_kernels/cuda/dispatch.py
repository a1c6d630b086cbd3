"""Chooses how each instruction of a plan runs on a GPU. Plans are the same for every device.

A run's scalars, slice offsets and random keys stay on the host, with the arithmetic among them: kernels take them by
value, and reading them does not wait for the device.
"""

from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from math import prod
from typing import Any

import numpy as np

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import HOST, Array, Namespace
from locograd._base.dtypes import FLOAT32, HALVES, INT64, DType
from locograd._graph import Op, Place
from locograd._kernels.cuda import indexing, numpy_rules, products
from locograd._kernels.cuda.fused_launch import run_chain
from locograd._kernels.cuda.philox import philox
from locograd._kernels.fused_kernel import FusedKernel, ShiftedKernel
from locograd._kernels.fusion.fused_op import FusedOp, can_compile, to_fused_op
from locograd._kernels.handwritten import HandwrittenKernel
from locograd._ops.indexing.gather import CheckIndices, CheckLabels, ScatterAdd, ScatterAddAlong, Take, TakeAlong
from locograd._ops.indexing.points import ScatterPoints, TakePoints
from locograd._ops.indexing.selection import ScatterRising, TakeRising
from locograd._ops.layout import Rechunk, Same
from locograd._ops.linalg.matrices import Gradients
from locograd._ops.linalg.sparse import Coordinates
from locograd._ops.math.elementwise import Elementwise
from locograd._ops.movement.overwrite import Overwrite
from locograd._ops.movement.shape import Reshape, Transpose
from locograd._ops.movement.slicing import Pad, Slice
from locograd._ops.nn.attention import Attention, AttentionBack
from locograd._ops.random import UINT64, RandomBits
from locograd._ops.reductions.reduce import ArgReduce
from locograd._ops.sources import Constant, Iota
from locograd._ops.storage import Write

_MOST_ON_HOST = 2  # elements: a random key
_KERNELS: dict[type[Op], Callable[..., Array]] = {
    Take: indexing.take,
    TakeAlong: indexing.take,
    TakeRising: indexing.take,
    ScatterAdd: indexing.scatter_add,
    ScatterAddAlong: indexing.scatter_add,
    ScatterRising: indexing.scatter_add,
    TakePoints: indexing.take_points,
    ScatterPoints: indexing.scatter_points,
    Elementwise: numpy_rules.elementwise,
    ArgReduce: numpy_rules.arg_reduce,
}


class GpuNamespace(CupyNamespace):
    def run(self, call: Callable[..., Any], operands: Sequence[Any]) -> Any:
        if isinstance(call, FusedKernel):
            results = run_chain(self, call.links, call.outputs, operands)
            return results[0] if len(results) == 1 else tuple(results)
        if isinstance(call, ShiftedKernel):
            return self._shifted(call, *operands)
        op = call.op if isinstance(call, HandwrittenKernel) else getattr(call, "__self__", None)
        if not isinstance(op, Op):
            return call(self, *operands)
        place, arrays = list(operands[: op.positional]), operands[op.positional :]
        if _stays_on_host(op, place, arrays):
            return np.asarray(op.forward(HOST, *operands))
        if isinstance(op, Elementwise) and (links := _as_chain(op, tuple([x.dtype for x in arrays]))):
            return run_chain(self, links, (len(arrays),), arrays)[0]
        count = _count_on_device(op, len(arrays))
        arrays = [*(self.asarray(x) if isinstance(x, np.ndarray) else x for x in arrays[:count]), *arrays[count:]]
        return self._forward(op, place, arrays)

    def philox(self, indices: Array, seed: int, draw: int) -> Array:
        return philox(self, indices, seed, draw)

    def add_at(self, totals: Array, indices: Array, values: Array) -> None:
        indexing.add_at(self, totals, indices, values)

    def recompute_nans(self, result: Array, a: Array, b: Array, gradients: Gradients) -> None:
        products.recompute_nans(self, result, a, b, gradients)

    def _forward(self, op: Op, place: list[Place], arrays: list[Any]) -> Array:
        if isinstance(op, CheckIndices | CheckLabels | Coordinates):
            # They compare with Python integers that a narrow dtype may not hold.
            (x,) = arrays
            arrays = [(self.minimum(x, np.iinfo(INT64).max) if x.dtype == UINT64 else x).astype(INT64, copy=False)]
        half = next((x.dtype for x in arrays if getattr(x, "dtype", INT64) in HALVES), None)
        if half is not None and _computes_in_float32(op):
            result = self._forward(op, place, [x.astype(FLOAT32) if x.dtype in HALVES else x for x in arrays])
            return result.astype(half) if result.dtype == FLOAT32 and not isinstance(op, Elementwise) else result
        if kernel := _KERNELS.get(type(op)):
            return kernel(op, self, *place, *arrays)
        if ".linalg." in type(op).__module__:
            with self.checking_factorisations():
                return op.forward(self, *place, *arrays)
        return op.forward(self, *place, *arrays)

    def _shifted(self, call: ShiftedKernel, place: Place, *arguments: Array) -> Any:
        values, regions = list(arguments), place.inputs
        for op, operands in call.shifts:
            own = [Place(regions[len(values)], tuple(regions[i] for i in operands))] * op.positional
            values.append(self.run(op.forward, [*own, *(values[i] for i in operands)]))
        return self.run(call.chain, [values[i] for i in call.operands])


@cache
def namespace_for(device: str) -> Namespace:
    """For a locale's device: ``"cpu"``, or ``"cuda:0"``."""
    return HOST if device == "cpu" else GpuNamespace(int(device.removeprefix("cuda:")))


def _stays_on_host(op: Op, place: Sequence[Place], arrays: Sequence[Any]) -> bool:
    if isinstance(op, Constant | Iota):
        return prod(op.spec.shape if isinstance(op, Constant) else place[0].shape) <= _MOST_ON_HOST
    return isinstance(op, Elementwise | Reshape | Transpose | Same | Rechunk) and all(
        isinstance(x, np.ndarray) and x.size <= _MOST_ON_HOST for x in arrays
    )


def _count_on_device(op: Op, operands: int) -> int:
    """The operands after these are read as Python numbers."""
    if isinstance(op, Attention | AttentionBack):
        return operands - bool(op.params.dropout)
    if isinstance(op, RandomBits) or op.loads:
        return 0
    return 1 if isinstance(op, Slice | Pad) else 2 if isinstance(op, Overwrite) else operands


def _computes_in_float32(op: Op) -> bool:
    """CuPy has few loops for bfloat16. NumPy too computes each op on halves in float32, and rounds."""
    only_moves = op.cheap or isinstance(op, Write | Take | TakeAlong | TakePoints | Pad | Overwrite)
    return not (only_moves or op.is_users or op.fixed_chunks or op.name in ("cast", "nextafter"))


@lru_cache(maxsize=1024)
def _as_chain(op: Elementwise, dtypes: tuple[DType, ...]) -> tuple[FusedOp, ...] | None:
    return (to_fused_op(op, op.dtype, tuple(range(len(dtypes)))),) if can_compile(op, dtypes) else None

"""Gathers and scatter-adds of single elements along an axis, which read broadcast indices in place."""

from contextlib import ExitStack
from functools import cache

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.dtypes import INT64, DType
from locograd._graph import Place
from locograd._kernels.cpu.native import TableKernel, native_table_kernel
from locograd._kernels.cpu.simd.values import Value, data_address, items_of
from locograd._ops.indexing.gather import ScatterAddAlong, TakeAlong
from locograd._ops.summation import total_dtype


def take_along(op: TakeAlong, xp: Namespace, place: Place, x: Array, indices: Array) -> Array:
    result = xp.empty(place.shape, x.dtype)
    _run(False, op.axis, place.inputs[0][op.axis][0], x, indices, result)
    return result


def scatter_add_along(op: ScatterAddAlong, xp: Namespace, place: Place, values: Array, indices: Array) -> Array:
    result = xp.zeros(place.shape, total_dtype(values.dtype, values.shape[op.axis]))
    _run(True, op.axis, place.output[op.axis][0], result, indices, values)
    return result.astype(values.dtype, copy=False)


def _run(adds: bool, axis: int, first: int, table: Array, indices: Array, values: Array) -> None:
    """The loops are over the axes of `values` that are longer than one, in their order."""
    table_steps = [0 if i == axis else step for i, step in enumerate(table.strides)]
    loops = [row for row in zip(values.shape, table_steps, indices.strides, values.strides, strict=True) if row[0] != 1]
    numbers = np.array([(first, table.shape[axis], table.strides[axis], 0), *loops], INT64)
    arrays = numbers, table, indices, values
    _compile(adds, len(loops), table.dtype, indices.dtype, values.dtype).call(0, 0, id(arrays))


@cache
def _compile(adds: bool, depth: int, *dtypes: DType) -> TableKernel:
    def emit(_: Value, __: Value, tuple_id: Value) -> None:
        code = tuple_id.code
        table, *addresses = (data_address(items_of(tuple_id).load(i)) for i in range(4))
        (first, length, step, _), *loops = (
            [code.pointer(table, INT64).load(4 * i + j) for j in range(4)] for i in range(depth + 1)
        )
        with ExitStack() as nest:
            for count, *steps in loops:
                i = nest.enter_context(code.loop(0, count))
                addresses = [address + i * each for address, each in zip(addresses, steps, strict=True)]
            index = code.pointer(addresses[1], dtypes[1]).load().astype(INT64) - first
            entry, value = code.pointer(addresses[0] + index * step, dtypes[0]), code.pointer(addresses[2], dtypes[2])
            with code.builder.if_else(((index > -1) & (index < length)).llvm) as (if_inside, otherwise):
                with if_inside:
                    entry.store(entry.load() + value.load().astype(entry.dtype)) if adds else value.store(entry.load())
                with otherwise:
                    if not adds:
                        value.store(code.constant(-0.0, value.dtype))

    return native_table_kernel(emit, f"{__name__} {adds} {depth} {dtypes}")

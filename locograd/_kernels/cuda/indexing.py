"""Gather and scatter kernels for a GPU.

The ops' own `forward` asks which indices fall in the chunk, which would wait for the device, and CuPy's `add.at` adds
in whatever order its threads arrive. These kernels skip the indices outside, and add in the order of the indices.
"""

from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import Array
from locograd._base.chunks import Region, Shape
from locograd._base.dtypes import COMPLEXES, FLOATS, INT64, DType
from locograd._graph import Place
from locograd._kernels.cuda.compiler import blocks_for, declared, every_element, kernel_source, launch
from locograd._kernels.cuda.expressions import Term, c_type, function_source
from locograd._ops.indexing.gather import ScatterAdd, ScatterAddAlong, Take, TakeAlong
from locograd._ops.indexing.points import ScatterPoints, TakePoints
from locograd._ops.summation import empty_totals, total_dtype

_BUSY = 1 << 15  # threads that occupy a GPU
# The table is [outer, length, inner], and the picked values [outer, picks, inner]. So are the indices, by strides.
_NAMES = ("count", "first", "length", "picks", "inner", "owners", "by_outer", "by_pick", "by_inner")
_NUMBERS = declared(_NAMES)
_TARGET = "const long long target = indices[outer * by_outer + pick * by_pick + within * by_inner] - first;"


@cache
def _take_source(dtype: DType) -> str:
    word = c_type(np.dtype(f"u{dtype.itemsize}"))
    absent = f"({word})1 << {8 * dtype.itemsize - 1}" if dtype in FLOATS else "0"  # -0.0, as in the ops
    return kernel_source(
        [f"const {word}* table", f"{word}* picked", "const long long* indices", *_NUMBERS],
        [
            every_element(),
            "const long long within = at % inner, pick = at / inner % picks, outer = at / inner / picks;",
            _TARGET,
            "const bool is_inside = target >= 0 && target < length;",
            f"picked[at] = is_inside ? table[(outer * length + target) * inner + within] : {absent};",
            "}",
        ],
    )


@cache
def _scatter_source(combine: str, dtype: DType, picked: DType) -> str:
    """Each element of the table belongs to one thread. `owners`, a power of two, share the targets."""
    kind = c_type(dtype)
    return kernel_source(
        [f"{kind}* table", f"const {c_type(picked)}* picked", "const long long* indices", *_NUMBERS],
        [
            every_element(),
            "const long long within = at % inner, owner = at / inner % owners, outer = at / inner / owners;",
            "for (long long pick = 0; pick < picks; pick++) {",
            _TARGET,
            "if (target < 0 || target >= length || (target & (owners - 1)) != owner) continue;",
            f"{kind}& total = table[(outer * length + target) * inner + within];",
            f"const {kind} term = picked[(outer * picks + pick) * inner + within];",
            f"total = {function_source(combine, dtype, [Term('total', dtype), Term('term', dtype)])};",
            *("}", "}"),
        ],
    )


def _move(
    xp: CupyNamespace, combine: str | None, table: Array, picked: Array, indices: Array, axis: int, first: int
) -> None:
    """From `table` to `picked`, or back with `combine`. `indices` are a vector, or have the shape of `picked`."""
    if not picked.size or (combine and not table.size):
        return
    if table.dtype in COMPLEXES:
        for whole, part in ((table.real, picked.real), (table.imag, picked.imag)):
            copies = whole.copy(), part.copy()
            _move(xp, combine, *copies, indices, axis, first)
            (whole if combine else part)[...] = copies[not combine]
        return
    outer, length, inner = prod(table.shape[:axis]), table.shape[axis], prod(table.shape[axis + 1 :])
    picks = picked.size // (outer * inner)
    strides = (0, 1, 0) if indices.size == picks else (picks * inner, inner, 1)
    owners = 1 << (min(length, picks, _BUSY // (outer * inner)) // 2).bit_length()
    count = outer * inner * (owners if combine else picks)
    source = _scatter_source(combine, table.dtype, picked.dtype) if combine else _take_source(table.dtype)
    arrays = [xp.contiguous(x) for x in (table, picked, indices.astype(INT64, copy=False))]
    launch(xp, source, blocks_for(count), arrays, (count, first, length, picks, inner, owners, *strides))


def combine_at(xp: CupyNamespace, function: str, totals: Array, indices: Array, values: Array) -> None:
    _move(xp, function, totals, values, indices, 0, 0)


def take(op: Take | TakeAlong, xp: CupyNamespace, place: Place, x: Array, indices: Array) -> Array:
    result = xp.empty(place.shape, x.dtype)
    _move(xp, None, x, result, indices, op.axis, place.inputs[0][op.axis][0])
    return result


def scatter_add(
    op: ScatterAdd | ScatterAddAlong, xp: CupyNamespace, place: Place, values: Array, indices: Array
) -> Array:
    terms = values.shape[op.axis] if isinstance(op, ScatterAddAlong) else indices.size
    result = xp.zeros(place.shape, total_dtype(values.dtype, terms))
    _move(xp, "add", result, values, indices, op.axis, place.output[op.axis][0])
    return result.astype(values.dtype, copy=False)


def take_points(op: TakePoints, xp: CupyNamespace, place: Place, x: Array, *indices: Array) -> Array:
    table, result = x.reshape(_flatten_leading(x.shape, len(indices))), xp.empty(place.shape, x.dtype)
    _move(xp, None, table, result, _flat_positions(xp, indices, place.inputs[0]), 0, 0)
    return result


def scatter_points(op: ScatterPoints, xp: CupyNamespace, place: Place, values: Array, *indices: Array) -> Array:
    shape = _flatten_leading(place.shape, len(indices))
    result = empty_totals(xp, op.combine, shape, total_dtype(values.dtype, indices[0].size))
    _move(xp, op.combine, result, values, _flat_positions(xp, indices, place.output), 0, 0)
    return result.astype(values.dtype, copy=False).reshape(place.shape)


def _flatten_leading(shape: Shape, leading: int) -> Shape:
    return (prod(shape[:leading]), *shape[leading:])


def _flat_positions(xp: CupyNamespace, indices: Sequence[Array], region: Region) -> Array:
    """Each point's position in the chunk's leading axes, or -1 if it lies outside."""
    flat, inside = 0, True
    for index, (start, stop) in zip(indices, region, strict=False):
        flat, inside = (index - start) + flat * (stop - start), (index >= start) & (index < stop) & inside
    return xp.where(inside, flat, -1)

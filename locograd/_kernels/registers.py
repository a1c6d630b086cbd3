"""The innermost loop of a matrix product, written in LLVM's vectors so that its sums stay in registers."""

from collections.abc import Callable
from typing import Any, cast

import llvmlite.binding
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

# A block's sums, two vectors for each row, fill most of the processor's vector registers.
VECTOR_BYTES, BLOCK_ROWS = (64, 8) if llvmlite.binding.get_host_cpu_features().get("avx512f") else (32, 6)
BLOCK_BYTES = 2 * VECTOR_BYTES


def _intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """numba's annotation keeps the first parameter, which callers do not pass."""
    return cast(Callable[..., Any], extending.intrinsic(function))


@_intrinsic
def multiply_block(_: Any, rows: Any, steps: Any, depth: Any, panel: Any, targets: Any, first: Any, adds: Any) -> Any:
    """Row ``r`` of the block is the sum over ``k < depth`` of ``panel[k]`` times the number at an address.

    That address is ``rows[first + r] + steps[k]``. The row is stored at the address ``targets[first + r]``, or with
    `adds` added to what is there.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        rows, steps, panel, targets = (
            context.make_array(signature.args[i])(context, builder, arguments[i]).data for i in (0, 1, 3, 4)
        )
        depth, first, adds = (arguments[i] for i in (2, 5, 6))
        size = signature.args[3].dtype.bitwidth // 8
        number = context.get_value_type(signature.args[3].dtype)
        vector = ir.VectorType(number, VECTOR_BYTES // size)

        def entry(table: Any, row: int) -> Any:
            return builder.load(builder.gep(table, [builder.add(first, first.type(row))]))

        def half(start: Any, which: int) -> Any:
            return builder.gep(builder.bitcast(start, vector.as_pointer()), [depth.type(which)])

        def spread(value: Any) -> Any:
            lane = ir.IntType(32)
            single = builder.insert_element(vector(ir.Undefined), value, lane(0))
            return builder.shuffle_vector(single, single, ir.VectorType(lane, vector.count)(None))

        starts = [builder.inttoptr(entry(rows, row), cgutils.voidptr_t) for row in range(BLOCK_ROWS)]
        sums = [[cgutils.alloca_once_value(builder, vector(None)) for _ in range(2)] for _ in starts]
        with cgutils.for_range(builder, depth) as loop:
            step = builder.load(builder.gep(steps, [loop.index]))
            line = builder.gep(panel, [builder.mul(loop.index, depth.type(2 * vector.count))])
            factors = [builder.load(half(line, which), align=size) for which in range(2)]
            for start, pair in zip(starts, sums, strict=True):
                value = spread(builder.load(builder.bitcast(builder.gep(start, [step]), number.as_pointer())))
                for factor, total in zip(factors, pair, strict=True):
                    term = builder.fmul(value, factor, flags=["contract"])
                    builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        with builder.if_else(adds) as branches:
            for branch, adding in zip(branches, (True, False), strict=True):
                with branch:
                    for row, pair in enumerate(sums):
                        target = builder.inttoptr(entry(targets, row), number.as_pointer())
                        for which, total in enumerate(pair):
                            value, place = builder.load(total), half(target, which)
                            value = builder.fadd(value, builder.load(place, align=size)) if adding else value
                            builder.store(value, place, align=size)

    return types.void(rows, steps, types.int64, panel, targets, types.int64, types.boolean), generate


@_intrinsic
def pointer_to(_: Any, address: Any, like: Any) -> Any:
    """An address as a pointer to numbers of the type that the array `like` holds."""
    pointer = types.CPointer(like.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64, like), generate


@_intrinsic
def copy_line(_: Any, address: Any, panel: Any, line: Any) -> Any:
    """Fills ``panel[line]`` from an address."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = ir.VectorType(ir.IntType(32), BLOCK_BYTES // 4).as_pointer()
        start = context.make_array(signature.args[1])(context, builder, arguments[1]).data
        value = builder.load(builder.inttoptr(arguments[0], pointer), align=4)
        builder.store(value, builder.gep(builder.bitcast(start, pointer), [arguments[2]]), align=4)

    return types.void(types.int64, panel, types.int64), generate

"""The Philox random generator, in one pass over the elements' indices."""

from functools import cache

from locograd._backends.namespace import Array, Namespace
from locograd._graph import Place
from locograd._kernels.cpu.native import TableKernel, native_table_kernel
from locograd._kernels.cpu.simd.values import Value, data_address, items_of
from locograd._ops.random import KEY_STEPS, LOW, MULTIPLIERS, ROUNDS, UINT64, RandomBits, flat_indices

_LANES = 32  # several vectors, since each round waits for the last


def random_bits(op: RandomBits, xp: Namespace, place: Place, key: Array) -> Array:
    bits = xp.contiguous(flat_indices(xp, place.output, op.shape))
    arrays = bits, key.astype(UINT64)
    _scramble().call(bits.size, 0, id(arrays))
    return bits


@cache
def _scramble() -> TableKernel:
    def emit(count: Value, _: Value, tuple_id: Value) -> None:
        code = count.code
        values, key = (code.pointer(data_address(items_of(tuple_id).load(i)), UINT64) for i in range(2))
        seed, draw = key.load(0), key.load(1)
        for start, stop, lanes in [(count.like(0), count & -_LANES, _LANES), (count & -_LANES, count, 1)]:
            with code.loop(start, stop, lanes) as i:
                values.store(philox(values.load(i, lanes), seed.splat(lanes), draw.splat(lanes)), i)

    return native_table_kernel(emit, __name__)


def philox(indices: Value, seed: Value, draw: Value) -> Value:
    def halves(x: Value) -> tuple[Value, Value]:
        return x & LOW, (x >> 32) & LOW

    (c0, c1), (c2, c3), (k0, k1) = map(halves, (indices, draw, seed))
    for _ in range(ROUNDS):
        (low0, high0), (low1, high1) = halves(c0 * MULTIPLIERS[0]), halves(c2 * MULTIPLIERS[1])
        c0, c1, c2, c3 = high1.binary("^", c1).binary("^", k0), low1, high0.binary("^", c3).binary("^", k1), low0
        k0, k1 = (k0 + KEY_STEPS[0]) & LOW, (k1 + KEY_STEPS[1]) & LOW
    return c0 | (c1 << 32)

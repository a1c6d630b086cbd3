"""The Philox random generator, in one pass over the elements' indices."""

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._graph import Place
from locograd._kernels.cpu.compiler import jit
from locograd._ops.random import KEY_STEPS, LOW, MULTIPLIERS, ROUNDS, RandomBits, flat_indices


def random_bits(op: RandomBits, xp: Namespace, place: Place, key: Array) -> Array:
    bits = flat_indices(xp, place.output, op.shape)
    scramble(bits.reshape(-1), key[0], key[1])
    return bits


@jit
def scramble(values: Array, seed: Array, draw: Array) -> None:
    low, half = np.uint64(LOW), np.uint64(32)
    for i in range(len(values)):
        c0, c1, c2, c3 = values[i] & low, values[i] >> half, draw & low, draw >> half
        k0, k1 = seed & low, seed >> half
        for _ in range(ROUNDS):
            p0, p1 = c0 * np.uint64(MULTIPLIERS[0]), c2 * np.uint64(MULTIPLIERS[1])
            c0, c1, c2, c3 = (p1 >> half) ^ c1 ^ k0, p1 & low, (p0 >> half) ^ c3 ^ k1, p0 & low
            k0, k1 = (k0 + np.uint64(KEY_STEPS[0])) & low, (k1 + np.uint64(KEY_STEPS[1])) & low
        values[i] = c0 | (c1 << half)

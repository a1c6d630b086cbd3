"""Counter-based random bits (Philox 4x32-10). They depend on the seed, the draw and the index, never on chunks."""

from dataclasses import dataclass

import numpy as np

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Region, Shape
from locograd._graph import Op, Place, Signature, Spec

UINT64 = np.dtype("uint64")
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
KEY_STEPS = (0x9E3779B9, 0xBB67AE85)
ROUNDS = 10
LOW = 0xFFFFFFFF


def philox(xp: Namespace, indices: Array, seed: int, draw: int) -> Array:
    """64 bits for each uint64 index: the first two words for the counter (index, draw) and the key `seed`."""
    c0, c1 = indices & LOW, indices >> 32
    c2, c3 = (xp.full(indices.shape, word, UINT64) for word in (draw & LOW, draw >> 32))
    k0, k1 = seed & LOW, seed >> 32
    for _ in range(ROUNDS):
        p0, p1 = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c1, c2, c3 = (p1 >> 32) ^ c1 ^ k0, p1 & LOW, (p0 >> 32) ^ c3 ^ k1, p0 & LOW
        k0, k1 = (k0 + KEY_STEPS[0]) & LOW, (k1 + KEY_STEPS[1]) & LOW
    return c0 | (c1 << 32)


def bits_for(xp: Namespace, indices: Array, key: Array) -> Array:
    """`philox`, on any device, for a `key` that holds the seed and the draw."""
    return xp.philox(indices, key) if xp.on_device else philox(xp, indices, int(key[0]), int(key[1]))


def flat_indices(xp: Namespace, region: Region, shape: Shape) -> Array:
    """The position in C order, within `shape`, of each element of `region`."""
    indices = xp.zeros((), UINT64)
    for bounds, length in zip(region, shape, strict=True):
        indices = indices[..., None] * length + xp.arange(*bounds, dtype=UINT64)
    return indices


@dataclass(frozen=True)
class RandomBits(Op):
    """64 random bits for each element. Its input holds the seed and the number of the draw."""

    shape: Shape
    positional = random = handwritten = True
    kernel_dtypes = frozenset({UINT64})

    def signature(self, key: Spec) -> Signature:
        return Signature(((None,),), tuple(range(len(self.shape))), self.shape, UINT64)

    def forward(self, xp: Namespace, place: Place, key: Array) -> Array:
        return bits_for(xp, flat_indices(xp, place.output, self.shape), key)

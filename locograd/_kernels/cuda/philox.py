"""The Philox random generator as one CUDA kernel."""

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import Array
from locograd._kernels.cuda.compiler import blocks_for, every_element, kernel_source, launch
from locograd._ops.random import KEY_STEPS, MULTIPLIERS, ROUNDS, UINT64

_WORD = "unsigned long long"
_SOURCE = kernel_source(
    [f"const {_WORD}* indices", f"const {_WORD}* key", f"{_WORD}* bits", "long long count"],
    [
        f"const {_WORD} seed = key[0], draw = key[1];",
        every_element(),
        "unsigned c0 = indices[at], c1 = indices[at] >> 32, c2 = draw, c3 = draw >> 32, k0 = seed, k1 = seed >> 32;",
        f"for (int turn = 0; turn < {ROUNDS}; turn++) {{",
        f"const {_WORD} p0 = c0 * {MULTIPLIERS[0]}ULL, p1 = c2 * {MULTIPLIERS[1]}ULL;",
        "c0 = (p1 >> 32) ^ c1 ^ k0; c1 = p1; c2 = (p0 >> 32) ^ c3 ^ k1; c3 = p0;",
        f"k0 += {KEY_STEPS[0]}U; k1 += {KEY_STEPS[1]}U;",
        "}",
        f"bits[at] = c0 | (({_WORD})c1 << 32);",
        "}",
    ],
)


def philox(xp: CupyNamespace, indices: Array, key: Array) -> Array:
    """The key is read on the device, so that a CUDA graph draws other numbers at each replay."""
    bits = xp.empty(indices.shape, UINT64)
    if bits.size:
        launch(xp, _SOURCE, blocks_for(bits.size), (xp.contiguous(indices), xp.contiguous(key), bits), [bits.size])
    return bits

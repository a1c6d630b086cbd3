"""Copies many arrays in one launch. A launch for each of a model's arrays would cost more than its step."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from locograd._backends.cuda import CupyNamespace
from locograd._kernels.cuda.compiler import THREADS, compile_kernel, kernel_source

_MOST = 120  # in a launch, whose parameters may take 4 KiB
_BLOCK_BYTES = 1 << 14
_TABLE = np.dtype([("rows", np.uint64, (4, _MOST))])
_SOURCE = kernel_source(
    ["const Copies copies", "long long count"],
    [
        "int own = 0, high = count - 1;",
        "while (own < high) {",
        "const int middle = (own + high + 1) / 2;",
        "if (copies.first_block[middle] <= blockIdx.x) own = middle; else high = middle - 1;",
        "}",
        f"const unsigned long long start = (blockIdx.x - copies.first_block[own]) * {_BLOCK_BYTES};",
        "const unsigned long long from = copies.from[own] + start, to = copies.to[own] + start;",
        f"const int bytes = copies.bytes[own] - start < {_BLOCK_BYTES} ? copies.bytes[own] - start : {_BLOCK_BYTES};",
        "const int words = (from | to) % sizeof(Word) ? 0 : bytes / sizeof(Word);",
        "for (int i = threadIdx.x; i < words; i += blockDim.x) ((Word*)to)[i] = ((const Word*)from)[i];",
        "for (int i = words * sizeof(Word) + threadIdx.x; i < bytes; i += blockDim.x)",
        "((char*)to)[i] = ((const char*)from)[i];",
    ],
    f"struct Copies {{ unsigned long long from[{_MOST}], to[{_MOST}], bytes[{_MOST}], first_block[{_MOST}]; }};\n"
    "struct alignas(16) Word { long long low, high; };",
)


def copy_all(xp: CupyNamespace, sources: Sequence[int], targets: Sequence[int], sizes: Sequence[int]) -> None:
    """Takes addresses on the device, and counts of bytes."""
    for start in range(0, len(sizes), _MOST):
        some, table = slice(start, start + _MOST), np.zeros(1, _TABLE)
        *firsts, blocks = accumulate([-(-size // _BLOCK_BYTES) for size in sizes[some]], initial=0)
        table["rows"][0, :, : len(firsts)] = sources[some], targets[some], sizes[some], firsts
        if blocks:
            compile_kernel(xp, _SOURCE)((blocks,), (THREADS,), (table, np.int64(len(firsts))))

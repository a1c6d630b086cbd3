"""What all CUDA kernels share: their declaration, their compilation, and the size of their grid."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from locograd._backends.cuda import CupyNamespace
from locograd._backends.namespace import Array
from locograd._kernels.cuda.expressions import CONVERSIONS

NAME = "locograd_kernel"
OPTIONS = ("--fmad=false",)  # a result must not depend on which ops were fused
THREADS = 256  # of a block, at most
MOST_BLOCKS = 1 << 16  # kernels loop over what lies beyond their grid


def every_element(index: str = "long long") -> str:
    """The head of a loop in which the grid's threads share the positions `at` below `count`."""
    return (
        f"for ({index} at = blockIdx.x * ({index})blockDim.x + threadIdx.x; at < count; "
        f"at += gridDim.x * ({index})blockDim.x) {{"
    )


def kernel_source(parameters: Sequence[str], body: Sequence[str], declarations: str = "") -> str:
    head = f'extern "C" __global__ void __launch_bounds__({THREADS}) {NAME}({", ".join(parameters)}) {{'
    return "\n".join([CONVERSIONS, declarations, head, *body, "}", ""])


@lru_cache(maxsize=1024)
def compile_kernel(xp: CupyNamespace, source: str) -> Any:
    """CuPy runs NVRTC at the first launch, and keeps the result on disk."""
    return xp.cupy.RawKernel(source, NAME, OPTIONS)


def blocks_for(count: int) -> int:
    return min(-(-count // THREADS), MOST_BLOCKS)


def launch(xp: CupyNamespace, source: str, blocks: int, arrays: Sequence[Any], numbers: Iterable[int]) -> None:
    """For a kernel of whole blocks, whose last parameters are ``long long``."""
    compile_kernel(xp, source)((min(blocks, MOST_BLOCKS),), (THREADS,), (*arrays, *map(np.int64, numbers)))


def declared(names: Iterable[str]) -> list[str]:
    """The parameters for the `numbers` of `launch`."""
    return [f"long long {name}" for name in names]


def steps_of(array: Array) -> list[int]:
    """Its strides, in elements."""
    return [stride // array.dtype.itemsize for stride in array.strides]

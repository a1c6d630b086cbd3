"""What all CUDA kernels share: their declaration, their compilation, and the size of their grid."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from locograd._backends.cuda import CupyNamespace

NAME = "locograd_kernel"
OPTIONS = ("--fmad=false",)  # a result must not depend on which ops were fused
THREADS = 256  # of a block, at most
MOST_BLOCKS = 1 << 16  # kernels loop over what lies beyond their grid
EVERY_ELEMENT = (
    "for (long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x; at < count; "
    "at += gridDim.x * (long long)blockDim.x) {"
)


def kernel_source(parameters: Sequence[str], body: Sequence[str]) -> str:
    head = f'extern "C" __global__ void __launch_bounds__({THREADS}) {NAME}({", ".join(parameters)}) {{'
    return "\n".join([head, *body, "}", ""])


@lru_cache(maxsize=1024)
def compile_kernel(xp: CupyNamespace, source: str) -> Any:
    """CuPy runs NVRTC at the first launch, and keeps the result on disk."""
    return xp.cupy.RawKernel(source, NAME, OPTIONS)


def blocks_for(count: int) -> int:
    return min(-(-count // THREADS), MOST_BLOCKS)

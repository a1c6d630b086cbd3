"""Compiles kernels with numba, through the package's kernel cache."""

import pickle
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias, TypeVar, cast

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize
from numba.core.registry import cpu_target
from numba.core.runtime.nrt import rtsys
from numba.extending import register_jitable

from locograd._kernels.cache import digest, load, save
from locograd._kernels.cpu.linking import HelperPipeline, KernelPipeline

Kernel: TypeAlias = Callable[..., None]
Function = TypeVar("Function", bound=Callable[..., Any])

_TARGET = cpu_target.target_context.codegen().magic_tuple()  # triple, processor, features; NUMBA_CPU_NAME can set them
FEATURES = _TARGET[2].split(",")
_SETTINGS = ("OPT", "LOOP_VECTORIZE", "SLP_VECTORIZE", "BOUNDSCHECK", "DEBUGINFO_DEFAULT")  # numba's that change code
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True}
_CONTRACT = {"contract"}  # of fast math only fused multiply-add: the rest would break NaN and the order of additions


def _full_key(name: str) -> str:
    versions = numba.__version__, llvmlite.__version__, np.__version__, sys.version
    return f"{name} {_TARGET} {versions} {[getattr(numba.config, setting) for setting in _SETTINGS]}"


class _Cache(caching.NullCache):
    """Takes the place of numba's cache, which watches only the function's own file, fails on a damaged entry, and
    mixes up entries that two processes write at once."""

    def __init__(self, name: str) -> None:
        self._key = _full_key(name)

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)  # all that loading needs of a `refresh`, which imports for half a second
        data = load(f"{self._key} {sig}")
        return None if data is None else compiler.CompileResult._rebuild(target_context, *pickle.loads(data))

    def save_overload(self, sig: Any, cres: Any) -> None:
        assert not cres.library.has_dynamic_globals, "a kernel must hold no address of this process"
        save(f"{self._key} {sig}", serialize.dumps(cres._reduce()))


def jit(function: Callable[..., Any], types: Sequence[Any] | None = None, *, contracts: bool = True) -> Kernel:
    """Compile a function for its numba `types`, or else for those of each call.

    Its name identifies it, in the cache and to LLVM, so it must be no closure. Unless it `contracts`, a product and a
    sum are never merged into one rounding.
    """
    assert not function.__closure__
    kernel: Any = numba.njit(nogil=True, fastmath=contracts and _CONTRACT, pipeline_class=KernelPipeline, **_OPTIONS)(
        function
    )
    kernel._cache = _Cache(f"{function.__module__}.{function.__qualname__} {contracts}")
    if types is not None:
        kernel.compile(numba.void(*types))
        kernel.disable_compile()
    return cast(Kernel, kernel)


def entry_point(function: Callable[..., Any], types: Sequence[Any], *, contracts: bool = True) -> Callable[..., Any]:
    """Like `jit`, but calls go past numba's dispatcher, which takes as long as a small kernel to find their types."""
    kernel: Any = jit(function, contracts=contracts)
    return cast(Callable[..., Any], kernel.compile(tuple(types)))


def define(source: str, key: str = "", **names: Any) -> Kernel:
    """The function that `source` defines as ``kernel``, named by a digest of that and `key`, ready for `jit`.

    `names` are its globals, which `key` must identify.
    """
    name = f"kernel_{digest(f'{key} {source}'.encode())}"
    namespace = {"__name__": __name__, "np": np, **names}
    exec(source.replace("def kernel(", f"def {name}("), namespace)
    return cast(Kernel, namespace[name])


def helper(function: Function) -> Function:
    """Let kernels call `function`. Unlike with `jit`, it is not compiled again for each constant argument."""
    register_jitable(fastmath=_CONTRACT, pipeline_class=HelperPipeline, **_OPTIONS)(function)
    return function


def call(kernel: Kernel, *arguments: Any) -> None:
    """Run `kernel`, compiled once for each dtype, and not again for each order or writability of its arrays."""
    kinds: tuple[Any, ...] = tuple((a.dtype, a.ndim) if getattr(a, "ndim", 0) else type(a) for a in arguments)
    _compile_for(kernel, kinds)(*arguments)


@cache
def _compile_for(kernel: Kernel, kinds: tuple[Any, ...]) -> Kernel:
    types = [
        numba.types.Array(numba.from_dtype(kind[0]), kind[1], "A", readonly=True)
        if isinstance(kind, tuple)
        else numba.typeof(kind())
        for kind in kinds
    ]
    return jit(kernel, types)

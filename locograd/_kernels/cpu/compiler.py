"""Compiles kernels with numba, and keeps them on disk."""

import importlib.util
import sys
import threading
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from types import FunctionType
from typing import Any, cast

from locograd._kernels.cache import digest, is_trusted, stored

# Of fast math only fused multiply-add: the rest would break NaN and the order of additions.
OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
_HEADER = "import numpy as np\n\n\n"
_lock = threading.Lock()


def jit(function: Any, signature: Any = None) -> Callable[..., Any]:
    """A hand-written kernel. Without a `signature`, each of its calls must have the same types."""
    try:
        # numba keeps the code beside the function's file, and looks only at that file for changes. It also numbers a
        # function's versions without a lock. So each version gets a file of its own to be kept beside.
        name = f"{function.__module__}.{function.__qualname__}"
        path = stored(f"# {name} {signature} {_sources()}\n")
    except OSError:
        return _jitted(function, signature, cache=False)
    code = function.__code__.replace(co_filename=str(path))
    moved = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, function.__closure__)
    moved.__qualname__ = function.__qualname__
    return _jitted(moved, signature, cache=True)


@cache
def _sources() -> str:
    """Stands for all that kernels may call."""
    here = Path(__file__).parents[1]
    paths = [*sorted(here.rglob("*.py")), here.parent / "_ops/nn/rnn_cells.py", here.parent / "_ops/random.py"]
    return digest("".join(path.read_text("utf-8") for path in paths))


def _jitted(function: Callable[..., Any], signature: Any, *, cache: bool) -> Callable[..., Any]:
    import numba

    try:  # this loads nothing yet. NUMBA_CACHE_DIR may name any folder
        cache = cache and is_trusted(Path(str(numba.njit(cache=True)(function).stats.cache_path)))
    except (OSError, RuntimeError):  # numba found no folder that it may write to
        cache = False
    return cast(Callable[..., Any], numba.njit(signature, cache=cache, **OPTIONS)(function))


@lru_cache(maxsize=1024)
def compiled_source(source: str, parameters: tuple[tuple[str, int, bool], ...]) -> Callable[..., Any]:
    """The function ``kernel`` in `source`, for parameters given as (dtype, dimensions, is written to)."""
    import numba
    import numpy as np

    signature = numba.void(
        *(
            numba.types.Array(numba.from_dtype(np.dtype(dtype)), ndim, "C", readonly=not written)
            if ndim
            else numba.from_dtype(np.dtype(dtype))
            for dtype, ndim, written in parameters
        )
    )
    return _compiled(f"# {parameters} {sorted(OPTIONS.items())}\n{_HEADER}{source}", signature)


@lru_cache(maxsize=1024)
def compiled_assembly(assembly: str) -> Callable[..., None]:
    """``kernel(boxes, addresses)``, which calls the LLVM function ``KERNEL(len(boxes), &boxes, &addresses)``."""
    import numba

    text = (
        f"from {__name__} import linked\n\nbody = linked('''\n{assembly}\n''')\n\n\n"
        "def kernel(boxes, addresses):\n    body(boxes, addresses)\n"
    )
    return _compiled(text, numba.void(numba.int64[:, ::1], numba.int64[::1]))


def linked(assembly: str) -> Any:
    """A function for numba code that runs `assembly`. numba links it in, and caches it with its caller."""
    import numba.extending
    from llvmlite import binding, ir

    name = f"loops_{digest(assembly)}"

    def call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        module = binding.parse_assembly(assembly.replace("@KERNEL", f"@{name}"))
        module.triple, module.data_layout = builder.module.triple, builder.module.data_layout
        context.active_code_library.add_llvm_module(module)
        word = ir.IntType(64)
        function = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [word] * 3), name)
        arrays = [context.make_array(t)(context, builder, a) for t, a in zip(signature.args, arguments, strict=True)]
        count = builder.extract_value(arrays[0].shape, 0)
        builder.call(function, [count, *(builder.ptrtoint(array.data, word) for array in arrays)])
        return context.get_dummy_value()

    def body(context: Any, boxes: Any, addresses: Any) -> Any:
        return numba.void(boxes, addresses), call

    return numba.extending.intrinsic(body)


def _compiled(text: str, signature: Any) -> Callable[..., Any]:
    with _lock:
        try:
            return _jitted(_imported(stored(text)).kernel, signature, cache=True)
        except OSError:  # no usable cache folder: compile for this process alone
            namespace: dict[str, Any] = {}
            exec(text, namespace)
            return _jitted(namespace["kernel"], signature, cache=False)


def _imported(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

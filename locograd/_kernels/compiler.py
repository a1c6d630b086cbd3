"""Compiles kernels with numba, and keeps them on disk."""

import hashlib
import importlib.util
import os
import sys
import tempfile
import threading
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

from locograd._settings import setting

# Of fast math only fused multiply-add: the rest would break NaN and the order of additions.
OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
_HEADER = "import numpy as np\n\n\n"
_lock = threading.Lock()


def jit(function: Callable[..., Any], signature: Any = None, *, cache: bool = True) -> Callable[..., Any]:
    import numba

    try:
        compiled: Any = numba.njit(signature, cache=cache, **OPTIONS)(function)
    except RuntimeError:  # numba found no folder that it may write to
        compiled = numba.njit(signature, **OPTIONS)(function)
    return cast(Callable[..., Any], compiled)


def _cache_folder() -> Path:
    folder = Path(setting("kernel-cache") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "locograd"))
    try:
        return folder.expanduser()
    except RuntimeError as error:  # a container's user may have no home
        raise FileNotFoundError(folder) from error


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

    name = f"loops_{_digest(assembly)}"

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


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


def _compiled(text: str, signature: Any) -> Callable[..., Any]:
    with _lock:
        try:
            return jit(_imported(text).kernel, signature)
        except OSError:  # no usable cache folder: compile for this process alone
            namespace: dict[str, Any] = {}
            exec(text, namespace)
            return jit(namespace["kernel"], signature, cache=False)


def _imported(text: str) -> Any:
    """numba caches only what comes from a file, so the source gets one, named by its content."""
    name = f"locograd_kernel_{_digest(text)}"
    path = _cache_folder() / f"{name}.py"
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            draft.write(text)
        os.utime(draft.name, (1e9, 1e9))  # numba's cache goes stale if two workers' files differ in age
        os.replace(draft.name, path)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

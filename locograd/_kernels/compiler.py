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


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(setting("kernel-cache") or Path(base) / "locograd")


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
    text = f"# {parameters} {sorted(OPTIONS.items())}\n{_HEADER}{source}"
    with _lock:
        try:
            return jit(_imported(text).kernel, signature)
        except OSError:  # no usable cache folder: compile for this process alone
            namespace: dict[str, Any] = {}
            exec(text, namespace)
            return jit(namespace["kernel"], signature, cache=False)


def _imported(text: str) -> Any:
    """numba caches only what comes from a file, so the source gets one, named by its content."""
    name = f"locograd_kernel_{hashlib.sha256(text.encode()).hexdigest()[:24]}"
    path = cache_folder() / f"{name}.py"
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

"""Tells the program's modules from its libraries', and sums up the state of a library's object."""

import gc
import inspect
import io
import pickle
import sys
import threading
import zlib
from collections.abc import Hashable, Iterator
from functools import cache, lru_cache
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from locograd._base.user_code import is_user_module
from locograd._tensor.tensor import Tensor

LARGEST_COMPARED = 64 << 20  # bytes of an object that are read at each call
# What they do is shown to people, and does not come back to the function.
REPORTERS = frozenset({"logging", "warnings", "tqdm", "rich", "loguru", "structlog", "ipykernel", "IPython"})
_IMMUTABLE_TYPE = 1 << 8  # a flag of types, which no class written in Python has
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_FUNCTIONS = (BuiltinFunctionType, np.ufunc)
_CACHE = type(cache(int))


def package_of(module: Any) -> str:
    return str(module).partition(".")[0]


@cache
def is_own_module(module: str | None) -> bool:
    """Whether it is the program's. So is an installed package that uses locograd, such as one of models."""
    return is_user_module(module) or _uses_locograd(package_of(module))


@cache
def _uses_locograd(package: str) -> bool:
    if package == "locograd" or package in sys.stdlib_module_names:
        return False
    modules = [module for name, module in list(sys.modules.items()) if package_of(name) == package]
    # Nothing is asked of other values, nor of a module: a lazy one would be loaded.
    scopes = [object.__getattribute__(each, "__dict__") for each in modules if issubclass(type(each), ModuleType)]
    for value in (value for scope in scopes for value in list(scope.values())):
        if type(value) is ModuleType:
            source = vars(value).get("__name__")
        else:
            source = getattr(value, "__module__", "") if issubclass(type(value), FunctionType | type) else ""
        if package_of(source) == "locograd":
            return True
    return False


@lru_cache(maxsize=1 << 10)
def is_compiled(kind: type) -> bool:
    """Whether its instances have a state that can be read, or changed, without any call of Python code."""
    bases = kind.__mro__[:-1]
    return any(b.__flags__ & _IMMUTABLE_TYPE or isinstance(vars(b).get("__new__"), BuiltinFunctionType) for b in bases)


def is_standard(module: Any) -> bool:
    """Whether it is Python's, NumPy's or SciPy's, of whose compiled functions we know which depend on the world."""
    return (package := package_of(module)) in sys.stdlib_module_names or package in ("numpy", "scipy")


def has_state(value: Any) -> bool:
    """Whether a change in this library's object could change a result. One in a logger, a lock or a client cannot."""
    kind: Any = type(value)
    package = package_of(kind.__module__)
    if package in (*REPORTERS, "locograd", "_thread") or isinstance(value, type | ModuleType):
        return False
    if isinstance(value, io.IOBase):
        return value is not sys.stdout and value is not sys.stderr and not value.closed and value.readable()
    if package == "distributed":
        return type(value).__name__ != "Client"  # to ask it anything is to wait for a thread
    if callable(value) and is_compiled(kind):
        is_function = isinstance(value, _FUNCTIONS) or kind.__name__.endswith("cython_function_or_method")
        return not is_function and not (inspect.isroutine(value) and is_standard(package) and kind is not _CACHE)
    return not (is_compiled(kind) and is_value(kind) and not hasattr(kind, "__array__"))


def is_value(kind: Any) -> bool:
    """Whether its instances are compared by what they hold."""
    return kind.__hash__ not in (None, object.__hash__, memoryview.__hash__)


def fingerprint(value: Any) -> Hashable | None:
    """A checksum of what `value` would pickle. None if it cannot be pickled, or is too large."""
    kind: Any = type(value)
    if kind is _CACHE:
        value = gc.get_referents(value)  # its results, which `cache_clear` lets change
    elif isinstance(value, Iterator) or package_of(kind.__module__) == "distributed":
        return None  # the one is there to change, and a future pickles as its key
    elif callable(value) and is_compiled(kind):
        return None  # Numba's functions, for one, may draw random numbers
    checksum = _Checksum()
    try:
        _Pickler(checksum, protocol=5).dump(value)
    except Exception:
        return None
    return checksum.size, checksum.value


class _Checksum:
    def __init__(self) -> None:
        self.size = self.value = 0

    def write(self, data: Any) -> None:
        raw = pickle.PickleBuffer(data).raw()
        self.size += len(raw)
        if self.size > LARGEST_COMPARED:
            raise OverflowError
        self.value = zlib.crc32(raw, self.value)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.nbytes > LARGEST_COMPARED:  # before any copy of it is made
            raise OverflowError
        if value is not int and isinstance(value, (type, FunctionType, ModuleType, Tensor, *_LOCKS)):
            return int, (id(value),)
        return (int, ()) if type(value).__name__ == "_lru_list_elem" else NotImplemented

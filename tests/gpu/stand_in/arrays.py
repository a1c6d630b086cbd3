"""A strict stand-in for CuPy's arrays and functions. NumPy computes, but only what the installed CuPy would take."""

import inspect
import re
import threading
from functools import cache, partial
from types import ModuleType, SimpleNamespace

import cupy
import numpy as np

from tests.gpu.stand_in.device import COUNTS, allocate, copy_from_pinned, current_stream, launch, wait
from tests.gpu.stand_in.differences import as_cupy_would

LINALG = threading.local()
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "matmul": np.matmul,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_OTHER_OPERATORS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}
_WAITING = {"flatnonzero", "nonzero", "unique", "argwhere"}  # the size of their result must be read
_WAITING |= {"bincount", "repeat", "item", "tolist", "tobytes"}
_SORTING = {"sort", "argsort", "lexsort", "partition", "argpartition"}  # Thrust waits for its stream
_TAKE_SHAPES = {"empty", "zeros", "ones", "full", "eye", "arange", "indices"}


@cache
def _signature(function):
    """Compiled functions have theirs in the first line of their docstring."""
    if isinstance(function, cupy.ufunc):
        listed = ", ".join([*(f"x{i}" for i in range(function.nin)), "/, out=None, *, casting=None, dtype=None"])
    else:
        try:
            return inspect.signature(function)
        except ValueError:
            listed = re.search(r"\((.*?)\)( ->.*)?$", function.__doc__.strip().splitlines()[0])[1]
            listed = re.sub(r"\w+ (\w+)", r"\1", listed)
    return inspect.signature(eval(f"lambda {listed}: None"))


def check_call(function, *arguments, **options):
    """Raises TypeError unless CuPy's own `function` has such parameters."""
    _signature(function).bind(*arguments, **options)


def _plain(value):
    if isinstance(value, DeviceArray):
        return value._array
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array was mixed with device arrays")
    return type(value)(map(_plain, value)) if type(value) in (list, tuple) else value


def _wrapped(value):
    if isinstance(value, np.ndarray | np.generic):
        return DeviceArray(np.asarray(value))
    return tuple(map(_wrapped, value)) if isinstance(value, tuple | list) else value


def _computed(function, arguments, options):
    options = {name: _plain(value) for name, value in options.items()}
    name, arguments = function.__name__, _plain(arguments)
    if name in _WAITING or name in _SORTING:
        wait("waits" if name in _WAITING else "sorts")
    if name == "concatenate" and len(arguments[0]) > 8:
        assert not current_stream().capture, "CuPy uploads a table of addresses, which a graph would not keep"
    compute = np.errstate(all="ignore")(partial(as_cupy_would, function, *arguments, **options))
    result = compute()
    wrapped = _wrapped(result)
    given = [x for x in arguments if isinstance(x, np.ndarray)]
    is_in_place = result is None or "out" in options or (name != "astype" and any(x is result for x in given))
    if not is_in_place and (name == "empty" or any(_root(x) is _root(result) for x in given)):
        return wrapped

    def again():
        fresh = compute()
        for target, value in zip(targets, fresh if isinstance(fresh, tuple) else [fresh], strict=True):
            if target is not None:
                target[...] = value

    targets = [getattr(x, "_array", None) for x in (wrapped if isinstance(wrapped, tuple) else [wrapped])]
    launch(again if current_stream().capture else lambda: None)
    return wrapped


def _root(array):
    while getattr(array, "base", None) is not None:
        array = array.base
    return array


def _index(index):
    items = index if isinstance(index, tuple) else (index,)
    masks = sum(isinstance(item, DeviceArray) and item.dtype == bool for item in items)
    if masks > 1:
        raise IndexError("CuPy takes one boolean index at most")
    if masks:
        wait()
    return items if any(item is ... for item in items) else (*items, ...)  # a view, even of one element


class DeviceArray:
    __array_ufunc__ = None
    __hash__ = None
    __slots__ = ("__weakref__", "_array")

    def __init__(self, array):
        allocate(array)
        self._array = array

    def __array__(self, *arguments, **options):
        raise TypeError("a device array was converted to NumPy implicitly")

    def __array_function__(self, *arguments):
        raise TypeError("a device array was given to a function of NumPy")

    def __reduce__(self):
        raise TypeError("a device array was pickled")

    @property
    def __cuda_array_interface__(self):
        return self._array.__array_interface__

    @property
    def flags(self):
        flags = self._array.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def data(self):
        return SimpleNamespace(ptr=(at := self._array.ctypes.data), copy_from_host_async=partial(copy_from_pinned, at))

    @property
    def base(self):
        return DeviceArray(self._array.base) if isinstance(self._array.base, np.ndarray) else None

    def __getattr__(self, name):
        real = getattr(cupy.ndarray, name)
        if name.startswith("_"):
            raise AttributeError(name)
        if not callable(real):
            value = getattr(self._array, name)
            return _wrapped(value) if isinstance(value, np.ndarray) else value

        def method(*arguments, **options):
            check_call(real, self, *arguments, **options)
            return _computed(getattr(np.ndarray, name), (self, *arguments), options)

        return method

    def get(self):
        wait()
        COUNTS.update({"down": 1, "bytes down": self.nbytes})
        return self._array.copy()

    def __len__(self):
        return len(self._array)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index):
        return _computed(np.ndarray.__getitem__, (self, _index(index)), {})

    def __setitem__(self, index, value):
        _computed(np.ndarray.__setitem__, (self, _index(index), value), {})


def _add_operators():
    def forward(function):
        return lambda *operands: _computed(function, operands, {})

    def backward(function):
        return lambda self, other: _computed(function, (other, self), {})

    def in_place(function):
        return lambda self, other: _computed(function, (self, other), {"out": self})

    def read(kind):
        return lambda self: wait() or kind(self._array)

    for name, function in (_ARITHMETIC | _OTHER_OPERATORS).items():
        setattr(DeviceArray, f"__{name}__", forward(function))
    for name, function in _ARITHMETIC.items():
        setattr(DeviceArray, f"__r{name}__", backward(function))
        setattr(DeviceArray, f"__i{name}__", in_place(function))
    for kind in (bool, int, float):
        setattr(DeviceArray, f"__{kind.__name__}__", read(kind))


_add_operators()


class Functions:
    """What one of CuPy's modules shares with NumPy's. Its ufuncs have no `at`, which adds in no fixed order."""

    def __init__(self, real, host):
        self._real, self._host = real, host

    def __getattr__(self, name):
        real, host = getattr(self._real, name), getattr(self._host, name)
        if isinstance(real, ModuleType):
            return Functions(real, host)
        if isinstance(real, type) or not callable(real):
            return real

        def function(*arguments, **options):
            check_call(real, *arguments, **options)
            first = arguments[0][0] if isinstance(arguments[0], list | tuple) and arguments[0] else arguments[0]
            if not (
                isinstance(first, DeviceArray) or isinstance(real, cupy.ufunc) or name in _TAKE_SHAPES | {"einsum"}
            ):
                raise TypeError(f"{name} needs a device array, not {type(first).__name__}")
            try:
                result = _computed(host, arguments, options)
            except np.linalg.LinAlgError:
                assert getattr(LINALG, "mode", None) == "raise", "CuPy would have given NaN here, silently"
                raise
            if name == "empty":
                result._array.reshape(-1).view(np.uint8).fill(0x7F if result.dtype != bool else 1)
            return result

        return function

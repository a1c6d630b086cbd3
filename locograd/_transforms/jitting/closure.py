"""Finds all that a call can see: its arguments, and its function's closure, globals and objects, to any depth.

The tensors among that are the inputs of a recording. All the rest, such as a module's mode, is the recording's key.
"""

import dataclasses
import random
import sys
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache, partial
from itertools import chain
from operator import is_
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from locograd._base.user_code import is_user_module
from locograd._tensor.labels import is_dataset, is_labelled
from locograd._tensor.tensor import Tensor
from locograd._transforms.jitting.bytecode import names_in
from locograd._transforms.jitting.tables import MISSING, Table, attribute_of

PLAIN = frozenset({type(None), bool, int, str, bytes, range, complex, type(...)})
_LARGEST_CHECKED = 64 << 20  # bytes of a NumPy array whose values are compared at each call
_OPEN_PACKAGES = ("nn", "onnx", "netconfig", "learn", "_functions")
_OPEN_MODULES = ("optim.lr_scheduler", "_train.metrics", "_transforms.user_op")
_OPEN_TYPES = tuple(f"locograd.{part}" for part in (*_OPEN_PACKAGES, *_OPEN_MODULES))


class Usage(NamedTuple):
    """Names that the code only adds to, such as a count of calls, which cannot change a result; and those it reads."""

    read: frozenset[str] = frozenset()
    incremented: frozenset[str] = frozenset()
    appended: frozenset[str] = frozenset()

    def reading(self, names: Iterable[str]) -> "Usage":
        read = self.read.union(names)
        return Usage(read, self.incremented - read, self.appended - read - self.incremented)


class Closure:
    """What can be reached from `roots`. Two closures with one `key` list their tensors, objects and tables alike."""

    def __init__(self, roots: Any, usage: Usage) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []  # the tensors too
        self.tables: list[Table] = []
        self.opaque: list[Any] = []  # in the key by their ids
        self.numbers: dict[int, int] = {}  # of the objects, by their ids
        self.ignored: dict[tuple[int, Any], str] = {}  # the counters' names, by a table's number and an entry of it
        self._usage, self._counted = usage, usage.incremented | usage.appended
        self._code: list[CodeType] = []
        self._classes: list[type] = []
        self._checksums: list[tuple[Any, Hashable]] = []
        self._key: list[Any] = []
        self._visit(roots)
        self.key = tuple(self._key)

    def usage(self) -> Usage:
        names = list(map(names_in, self._code))
        found = Usage(*(frozenset[str]().union(*(getattr(each, field) for each in names)) for field in Usage._fields))
        return found.reading(chain(self._usage.read, *map(_inherited_attributes, self._classes)))

    def has_same_arrays(self) -> bool:
        return all(_checksum(value) == checksum for value, checksum in self._checksums)

    def watch(self) -> Callable[[], bool]:
        """Returns a fast test of whether all is as it is now, apart from the tensors' values."""
        whole = [table.holder for table in self.tables if table.names is None and not table.counter]
        views = [holder.values() if isinstance(holder, dict) else holder for holder in whole]
        partial_tables = [table for table in self.tables if table.names is not None]

        def values() -> list[Any]:
            return list(chain.from_iterable([*views, *(table.contents().values() for table in partial_tables)]))

        def is_unchanged() -> bool:
            now = values()
            return len(now) == len(before) and all(map(is_, now, before)) and self.has_same_arrays()

        before = values()
        return is_unchanged

    def _visit(self, value: Any) -> None:
        kind, key = type(value), self._key
        if kind in PLAIN:
            key += kind, value
        elif kind is float:
            key.append((value.hex(),))  # NaN equals itself, and 0 is not -0
        elif isinstance(value, tuple):
            key += kind, len(value)
            for item in value:
                self._visit(item)
            if kind is not tuple:
                self._visit(kind)
        elif isinstance(value, np.generic):
            key += kind, value.tobytes()
        elif kind is MethodType:
            self._visit((value.__func__, value.__self__))
        elif kind is BuiltinMethodType and not isinstance(value.__self__, ModuleType | None):
            self._visit((value.__name__, value.__self__))
        elif (number := self.numbers.get(id(value))) is not None:
            key.append(~number)
        else:
            self.numbers[id(value)] = len(self.objects)
            self.objects.append(value)
            if isinstance(value, Tensor):
                self.tensors.append(value)
                key.append(_kind_of(value))
            else:
                key.append(kind)
                self._visit_object(value, kind)

    def _visit_object(self, value: Any, kind: type) -> None:
        if isinstance(value, dict | list | deque):
            self._visit_table(Table(value))
            if is_user_module(kind.__module__):
                self._visit_instance(value, kind)
        elif not isinstance(kind.__module__, str):  # as of Cython's functions
            self._visit_foreign(value, kind)
        elif _is_open(kind) and not isinstance(value, np.ndarray | type):
            self._visit_instance(value, kind)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, partial):
            self._visit((value.func, value.args, value.keywords))
        elif isinstance(value, staticmethod | classmethod | property):
            self._visit(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, type) and is_user_module(value.__module__):
            self._key.append(value)
            self._classes.append(value)
            names = tuple(name for name, item in vars(value).items() if _is_own(name, item))
            self._visit_table(Table(value, names), is_users=True)
            self._visit(value.__bases__)
        elif isinstance(value, set | bytearray) or (isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_CHECKED):
            self._checksums.append((value, _checksum(value)))
            self._key.append(self._checksums[-1][1])
        elif is_labelled(value):
            self._visit_labelled(value)
        elif kind is slice:
            self._visit((value.start, value.stop, value.step))
        elif kind is weakref.ref:
            self._visit(value())
        elif kind is ContextVar:
            self._key.append(value)
            self._visit(value.get(MISSING))
        elif kind is MappingProxyType:
            self._visit(tuple(value.items()))
        else:
            self._visit_foreign(value, kind)

    def _visit_table(self, table: Table, is_users: bool = False) -> None:
        number, holder = len(self.tables), table.holder
        self.tables.append(table)
        contents = holder if table.names is None and isinstance(holder, dict) else table.contents()
        if table.counter:
            contents = {name: value for name, value in contents.items() if type(value) not in (int, float)}
        elif is_users and (counted := self._counted.intersection(contents)):
            contents = {n: v for n, v in contents.items() if n not in counted or not self._ignores(number, n, v)}
        key = self._key
        if set(map(type, contents)) <= {str} or isinstance(holder, list | deque):
            key.append(tuple(contents))
        else:
            self._visit(tuple(contents))
        for value in list(contents.values()):
            if (kind := type(value)) in PLAIN:  # as most of a model's attributes are
                key += kind, value
            else:
                self._visit(value)

    def _ignores(self, table: int, name: str, value: Any, entry: str = "") -> bool:
        if type(value) in (int, float):
            self.ignored[table, entry or name] = name
        elif isinstance(value, list | deque) and name in self._usage.appended:
            self.tables.append(Table(value, counter=name))
        elif isinstance(value, list | dict):
            self._visit_table(Table(value, counter=name))
        else:
            return False
        self._key.append(name)
        return True

    def _visit_instance(self, value: Any, kind: type) -> None:
        is_users = is_user_module(kind.__module__)
        if hasattr(value, "__dict__"):
            self._visit_table(Table(vars(value)), is_users or kind is SimpleNamespace)
        if slots := _slots_of(kind):
            self._visit_table(Table(value, slots), is_users)
        if is_users:
            self._visit(kind)
            if isinstance(value, int | float | complex | str | bytes | frozenset):
                self._key.append(value)

    def _visit_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        self._key += code, id(scope)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._visit_cell(name, cell)
        self._visit((function.__defaults__, function.__kwdefaults__))
        if is_user_module(scope.get("__name__")):
            self._code.append(code)
            self._visit_table(Table(scope, names_in(code).globals), is_users=True)
            self._visit(tuple(map(sys.modules.get, names_in(code).imports)))
        self._visit_named(vars(function), vars(function))

    def _visit_cell(self, name: str, cell: CellType) -> None:
        if (number := self.numbers.get(id(cell))) is not None:
            self._key.append(~number)
            return
        self.numbers[id(cell)] = len(self.objects)
        self.objects.append(cell)
        table, value = len(self.tables), attribute_of(cell, "cell_contents", MISSING)
        self.tables.append(Table(cell, ("cell_contents",)))
        if name not in self._counted or not self._ignores(table, name, value, "cell_contents"):
            self._visit(value)

    def _visit_foreign(self, value: Any, kind: Any) -> None:
        """An object that is not followed whole. Of its attributes, just those that the code names are."""
        if _is_value(kind) and not hasattr(value, "__array__"):
            self._key.append(value)
        else:
            self.opaque.append(value)
            self._key.append(id(value))
        if value is random:
            self._visit(random.random)  # a method of the module's generator
        elif isinstance(value, ModuleType):
            if is_user_module(value.__name__):
                self._visit_named(vars(value), vars(value))
        elif isinstance(value, type) or not isinstance(getattr(value, "__dict__", None), dict):
            pass
        elif str(kind.__module__).startswith("locograd."):
            # Of an optimizer, a run or the like, much changes at every step that the function never looks at.
            self._visit_named(value, _public([*vars(value), *_properties_of(kind)]), getattr(kind, "_seen_by_jit", ()))
        else:
            self._visit_named(vars(value), _public(vars(value)))

    def _visit_named(self, holder: Any, names: Iterable[str], always: Iterable[str] = ()) -> None:
        if named := (*always, *filter(self._usage.read.__contains__, names)):
            self._visit_table(Table(holder, named))

    def _visit_labelled(self, value: Any) -> None:
        variables = value.variables if is_dataset(value) else {**getattr(value, "coords", {}), None: value}
        self._visit((getattr(value, "name", None), repr(value.attrs)))
        for name, variable in variables.items():
            self._visit((name, variable.dims, variable.data))


def _kind_of(tensor: Tensor) -> tuple[Any, ...]:
    """All that recording can learn of a tensor."""
    node = tensor._node
    is_leaf = node.owner is not None and node.owner() is tensor
    return type(tensor), type(node), node.form.spec, node.tracked, is_leaf, tensor._is_state


def keep_id(value: Any) -> Callable[[], Any]:
    """A reference that gives `value` for as long as its id is its own. It is weak if it can be."""
    with suppress(TypeError):
        return weakref.ref(value)
    return lambda: value


def _checksum(value: Any) -> Hashable:
    if not isinstance(value, np.ndarray):
        return frozenset(value) if isinstance(value, set) else bytes(value)
    if value.dtype.hasobject:
        return repr(value.tolist())
    mask = np.ma.getmaskarray(value).tobytes() if isinstance(value, np.ma.MaskedArray) else b""
    return value.shape, value.dtype, zlib.crc32(mask + np.asarray(value).tobytes())


@lru_cache(maxsize=1 << 10)
def _is_open(kind: type) -> bool:
    """Whether its instances are followed, as a layer is, and a logger or a client is not."""
    if kind is SimpleNamespace or is_user_module(kind.__module__) or kind.__module__ in ("argparse", "collections"):
        return not hasattr(kind, "_member_map_")  # an enumeration's members are values
    is_library_record = dataclasses.is_dataclass(kind) and not kind.__module__.startswith("locograd.")
    return is_library_record or any(parent.__module__.startswith(_OPEN_TYPES) for parent in kind.__mro__)


@lru_cache(maxsize=1 << 10)
def _slots_of(kind: type) -> tuple[str, ...]:
    members = (item for parent in kind.__mro__ for item in vars(parent).items())
    return tuple(name for name, member in members if isinstance(member, MemberDescriptorType) and name[:2] != "__")


@lru_cache(maxsize=1 << 10)
def _properties_of(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if isinstance(getattr(kind, name, None), property))


@lru_cache(maxsize=1 << 10)
def _inherited_attributes(kind: type) -> frozenset[str]:
    """Those that a library's base class sets, and so may read, as `Dropout` does its ``p``."""
    bases = (parent for parent in kind.__mro__ if not is_user_module(parent.__module__))
    methods = (item for parent in bases for item in vars(parent).values() if isinstance(item, FunctionType))
    return frozenset[str]().union(*(names_in(method.__code__).stored for method in methods))


def _public(names: Iterable[Any]) -> list[str]:
    return [name for name in names if isinstance(name, str) and not name.startswith("_")]


def _is_value(kind: Any) -> bool:
    """Whether its instances are compared by what they hold."""
    return kind.__hash__ not in (None, object.__hash__)


def _is_own(name: str, value: Any) -> bool:
    """Whether the program, and not Python, put it in a class."""
    return isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))

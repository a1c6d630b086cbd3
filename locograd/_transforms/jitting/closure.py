"""Finds all that a call can see: its arguments, and its function's closure, globals and objects, to any depth.

The tensors among that are the inputs of a recording. All the rest, such as a module's mode, is the recording's key.
"""

import dataclasses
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
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from locograd._tensor.labels import is_dataset, is_labelled
from locograd._tensor.tensor import Tensor
from locograd._transforms.jitting.bytecode import names_in
from locograd._transforms.jitting.libraries import LARGEST_COMPARED, is_compiled, is_own_module, is_value, package_of
from locograd._transforms.jitting.tables import MISSING, Table

PLAIN = frozenset({type(None), bool, int, str, bytes, range, complex, type(...)})
_COMMON = frozenset({Tensor, FunctionType})
_OPEN_PACKAGES = ("nn", "onnx", "netconfig", "learn", "_functions")
_OPEN_MODULES = ("optim.lr_scheduler", "_train.metrics", "_transforms.user_op")
_OPEN_TYPES = tuple(f"locograd.{part}" for part in (*_OPEN_PACKAGES, *_OPEN_MODULES))


class Usage(NamedTuple):
    """Names that the code only adds to, such as a count of calls, which cannot change a result; and those it reads."""

    read: frozenset[str] = frozenset()
    incremented: frozenset[str] = frozenset()
    appended: frozenset[str] = frozenset()
    stored: frozenset[str] = frozenset()  # attributes that it sets

    def reading(self, names: Iterable[str]) -> "Usage":
        read = self.read.union(names)
        incremented = self.incremented - read
        return Usage(read, incremented, self.appended - read - incremented, self.stored - incremented)


class Closure:
    """What can be reached from `roots`. Two closures with one `key` list their tensors, objects and tables alike."""

    def __init__(self, roots: Any, usage: Usage, only: frozenset[str] | None = None) -> None:
        """With `only`, the program's data is left out unless it has one of those names."""
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []  # the tensors too
        self.tables: list[Table] = []
        self.opaque: list[Any] = []  # in the key by their ids
        self.foreign: list[Any] = []  # libraries' objects, whose state is not in the key
        self.numbers: dict[int, int] = {}  # of the objects, by their ids
        self.ignored: dict[tuple[int, Any], str] = {}  # the counters' names, by a table's number and an entry of it
        self._usage, self._counted = usage, usage.incremented | usage.appended
        self._roots, self._only, self._named = roots, only, usage.read | usage.stored
        self.code: list[CodeType] = []  # the program's
        self._indirect: list[Any] = []  # objects whose contents are in the key, but in no table
        self._sets: list[Any] = []
        self._classes: list[type] = []
        self._checksums: list[tuple[Any, Hashable]] = []
        self._key: list[Any] = []
        self._visit(roots)
        self.key = tuple(self._key)

    def usage(self) -> Usage:
        names = list(map(names_in, self.code))
        found = Usage(*(frozenset[str]().union(*(getattr(each, field) for each in names)) for field in Usage._fields))
        return found.reading(chain(self._usage.read, *map(_inherited_attributes, self._classes)))

    def again(self, only: frozenset[str] | None = None) -> "Closure":
        """What the same roots reach now."""
        return type(self)(self._roots, self._usage, only)

    def is_like(self, other: "Closure") -> bool:
        return self.key == other.key and all(map(is_, self.tensors, other.tensors))

    def watch(self) -> Callable[[], bool]:
        """Returns a fast test of whether all is as it is now, apart from the tensors' values."""
        whole = [table.holder for table in self.tables if table.names is None and not table.counter] + self._sets
        views = [holder.values() if isinstance(holder, dict) else holder for holder in whole]
        views += [holder for holder in whole if isinstance(holder, dict) and holder and id(holder) in self.numbers]
        sized = [*whole, *map(vars, self._classes)]
        partial_tables = [table for table in self.tables if table.names is not None]
        indirect = _PythonValues(tuple(self._indirect), self._usage)

        def values() -> list[Any]:
            return list(chain.from_iterable([*views, *(table.contents().values() for table in partial_tables)]))

        def is_unchanged() -> bool:
            now = values()
            if len(now) != len(before) or not all(map(is_, now, before)) or list(map(len, sized)) != sizes:
                return False
            if self._indirect and not indirect.is_like(indirect.again()):
                return False
            return all(_checksum(value) == checksum for value, checksum in self._checksums)

        before, sizes = values(), list(map(len, sized))
        return is_unchanged

    def _visit(self, value: Any) -> None:
        kind, key = type(value), self._key
        if kind in PLAIN:
            key += kind, value
        elif kind in _COMMON and id(value) not in self.numbers:  # as the last branch does, but sooner
            self.numbers[id(value)] = len(self.objects)
            self.objects.append(value)
            if kind is Tensor:
                self.tensors.append(value)
                key.append(self._kind_of(value))
            else:
                key.append(kind)
                self._visit_function(value)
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
        elif kind in (BuiltinMethodType, MethodWrapperType) and not isinstance(value.__self__, ModuleType | None):
            self._visit((value.__name__, value.__self__))
        elif (number := self.numbers.get(id(value))) is not None:
            key.append(~number)
        else:
            self.numbers[id(value)] = len(self.objects)
            self.objects.append(value)
            if isinstance(value, Tensor):
                self.tensors.append(value)
                key.append(self._kind_of(value))
            else:
                key.append(kind)
                self._visit_object(value, kind)

    def _visit_object(self, value: Any, kind: type) -> None:
        if isinstance(value, dict | list | deque):
            self._visit_table(Table(value))
            if is_own_module(kind.__module__):
                self._visit_instance(value, kind)
        elif not isinstance(kind.__module__, str):  # as of Cython's functions
            self._visit_foreign(value, kind)
        elif _is_open(kind) and not isinstance(value, np.ndarray | type | set):
            self._visit_instance(value, kind)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, partial):
            self._visit((value.func, value.args, value.keywords))
        elif isinstance(value, staticmethod | classmethod | property):
            self._visit((value.fget, value.fset) if isinstance(value, property) else value.__func__)
        elif isinstance(value, type) and is_own_module(value.__module__):
            self._key.append(value)
            self._classes.append(value)
            names = tuple(name for name, item in vars(value).items() if _is_own(name, item))
            self._visit_table(Table(value, names), is_users=True)
            self._visit(value.__bases__)
        elif isinstance(value, set | frozenset):
            self._sets.append(value)
            self._visit(tuple(value))
        elif isinstance(value, np.ndarray) and value.dtype.kind == "O" and value.nbytes <= LARGEST_COMPARED:
            self._indirect.append(value)
            self._visit((value.shape, *value.flat))
        elif kind is bytearray or (isinstance(value, np.ndarray) and value.nbytes <= LARGEST_COMPARED):
            self._checksums.append((value, _checksum(value)))
            self._key.append(self._checksums[-1][1])
        elif is_labelled(value):
            self._visit_labelled(value)
        elif kind is slice:
            self._visit((value.start, value.stop, value.step))
        elif kind is weakref.ref:
            self._visit(value())
        elif kind is ContextVar:
            self._indirect.append(value)
            self._key.append(value)
            self._visit(value.get(MISSING))
        elif kind is MappingProxyType:
            self._indirect.append(value)
            self._visit(tuple(value.items()))
        else:
            self._visit_foreign(value, kind)

    def _visit_table(self, table: Table, is_users: bool = False) -> None:
        number, holder = len(self.tables), table.holder
        self.tables.append(table)
        contents = holder if table.names is None and isinstance(holder, dict) else table.contents()
        if table.counter:
            contents = {name: value for name, value in contents.items() if type(value) not in (int, float)}
        elif is_users and self._counted and (counted := self._counted.intersection(contents)):
            contents = {n: v for n, v in contents.items() if n not in counted or not self._ignores(number, n, v)}
        if is_users and self._only is not None:
            contents = {n: v for n, v in contents.items() if n in self._only or _may_hold_code(v)}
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
        is_users = is_own_module(kind.__module__)
        if hasattr(value, "__dict__"):
            self._visit_table(Table(vars(value)), is_users or kind is SimpleNamespace)
        if slots := _slots_of(kind):
            self._visit_table(Table(value, slots), is_users)
        if is_users:
            self._visit(kind)
            if isinstance(value, int | float | complex | str | bytes | frozenset):
                self._key.append(value)
            elif is_compiled(kind) and not isinstance(value, dict | list | deque | SimpleNamespace):
                self.foreign.append(value)  # of a subclass of a library's type

    def _visit_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        self._key += code, id(scope)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._visit_cell(name, cell)
        if function.__defaults__ or function.__kwdefaults__:
            self._visit((function.__defaults__, function.__kwdefaults__))
        if is_own_module(scope.get("__name__")):
            self.code.append(code)
            names = names_in(code)
            self._visit_table(Table(scope, names.globals), is_users=True)
            for module in names.imports:
                self._visit(tuple(map(sys.modules.get, _meanings_of(module, scope.get("__package__") or ""))))
        if attributes := function.__dict__:
            self._visit_named(attributes, attributes)

    def _visit_cell(self, name: str, cell: CellType) -> None:
        if (number := self.numbers.get(id(cell))) is not None:
            self._key.append(~number)
            return
        self.numbers[id(cell)] = len(self.objects)
        self.objects.append(cell)
        try:
            value = cell.cell_contents
        except ValueError:
            value = MISSING
        table = len(self.tables)
        self.tables.append(Table(cell, ("cell_contents",)))
        if name not in self._counted or not self._ignores(table, name, value, "cell_contents"):
            self._visit(value)

    def _visit_foreign(self, value: Any, kind: Any) -> None:
        """An object that is not followed whole. Of its attributes, just those that the code names are."""
        self.foreign.append(value)
        if is_value(kind) and not hasattr(value, "__array__"):
            self._key.append(value)
        else:
            self.opaque.append(value)
            self._key.append(id(value))
        if isinstance(value, ModuleType):
            self._visit_module(value)
        elif isinstance(value, type) or not isinstance(getattr(value, "__dict__", None), dict):
            self._visit_named(value, () if is_compiled(kind) else _slots_of(kind))
        elif str(kind.__module__).startswith("locograd."):
            # Of an optimizer, a run or the like, much changes at every step that the function never looks at.
            self._visit_named(value, _public([*vars(value), *_properties_of(kind)]), getattr(kind, "_seen_by_jit", ()))
        else:
            self._visit_named(vars(value), vars(value))

    def _visit_module(self, module: ModuleType) -> None:
        scope = vars(module)
        if is_own_module(module.__name__):
            is_any = "getattr" in self._named  # by a name that is put together
            settings = [name for name in _public(scope) if type(scope[name]) in (*PLAIN, float)] if is_any else []
            self._visit_named(scope, scope, settings)
        elif package_of(module.__name__) not in ("locograd", "numpy", "sys", "builtins"):
            names = sorted(scope.keys() & self._named)
            self._visit_named(scope, [name for name in _public(names) if not callable(scope[name])])

    def _visit_named(self, holder: Any, names: Iterable[str], always: Iterable[str] = ()) -> None:
        if named := (*always, *filter(self._named.__contains__, names)):
            self._visit_table(Table(holder, named))

    def _visit_labelled(self, value: Any) -> None:
        variables = value.variables if is_dataset(value) else {**getattr(value, "coords", {}), None: value}
        self._indirect.append(value)
        self._visit((getattr(value, "name", None), value.attrs))
        for name, each in variables.items():
            variable = getattr(each, "variable", each)
            # Its `data` would read a file, even if the function does not.
            self._visit((name, variable.dims, variable.attrs, variable.data if variable._in_memory else variable._data))

    def _kind_of(self, tensor: Tensor) -> tuple[Any, ...]:
        """All that recording can learn of a tensor."""
        node = tensor._node
        is_leaf = node.owner is not None and node.owner() is tensor
        return type(tensor), type(node), node.form.spec, node.tracked, is_leaf, tensor._is_state, bool(tensor._hooks)


class _PythonValues(Closure):
    """One that does not look into its tensors, which would end a `Trainer`'s repetition."""

    def _kind_of(self, tensor: Tensor) -> tuple[Any, ...]:
        return ()


def _meanings_of(module: str, package: str) -> list[str]:
    """The modules that an import statement in `package` may give, as an absolute or a relative one."""
    parents = [package.rsplit(".", depth)[0] for depth in range(package.count(".") + 1)] if package else []
    return [module, package_of(module), *(f"{parent}.{module}".rstrip(".") for parent in parents)]


def keep_id(value: Any) -> Callable[[], Any]:
    """A reference that gives `value` for as long as its id is its own. It is weak if it can be."""
    with suppress(TypeError):
        return weakref.ref(value)
    return lambda: value


def _checksum(value: Any) -> Hashable:
    if not isinstance(value, np.ndarray):
        return bytes(value)
    if value.dtype.hasobject:  # strings of any length, or records
        return repr(value.tolist())
    mask = np.ma.getmaskarray(value).tobytes() if isinstance(value, np.ma.MaskedArray) else b""
    return value.shape, value.dtype, zlib.crc32(mask + np.asarray(value).tobytes())


@lru_cache(maxsize=1 << 10)
def _is_open(kind: type) -> bool:
    """Whether its instances are followed, as a layer is, and a logger or a client is not."""
    if kind is SimpleNamespace or is_own_module(kind.__module__) or kind.__module__ in ("argparse", "collections"):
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
    bases = (parent for parent in kind.__mro__ if not is_own_module(parent.__module__))
    methods = (item for parent in bases for item in vars(parent).values() if isinstance(item, FunctionType))
    return frozenset[str]().union(*(names_in(method.__code__).stored for method in methods))


def _may_hold_code(value: Any) -> bool:
    kind: type = type(value)
    return callable(value) or _is_open(kind)


def _public(names: Iterable[Any]) -> list[str]:
    return [name for name in names if isinstance(name, str) and not name.startswith("_")]


def _is_own(name: str, value: Any) -> bool:
    """Whether the program, and not Python, put it in a class."""
    return isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))

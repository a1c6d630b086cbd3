"""Finds all that a call can see: its arguments, and its function's closure, globals and objects, to any depth.

The tensors among that are the inputs of a recording. All the rest, such as a module's mode, is the recording's key.
"""

import dataclasses
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from contextlib import suppress
from functools import lru_cache, partial
from itertools import chain
from operator import is_
from types import CellType, CodeType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from locograd._base.user_code import is_user_module
from locograd._tensor.labels import is_dataset, is_labelled
from locograd._tensor.tensor import Tensor
from locograd._transforms.jitting.bytecode import names_in

MISSING: Any = object()
PLAIN = frozenset({type(None), bool, int, str, bytes, range, complex, type(...)})
_LARGEST_CHECKED = 64 << 20  # bytes of a NumPy array whose values are compared at each call
_OPEN_TYPES = tuple(f"locograd.{part}" for part in ("nn.", "onnx.", "netconfig.", "_functions.", "_transforms.user_op"))


class Table(NamedTuple):
    """Something that holds values, and that a function may assign to: a dict, a list, a cell or an object."""

    holder: Any
    names: tuple[str, ...] | None = None  # those of a dict's entries, or of an object's attributes, that matter
    is_counter: bool = False  # whether the code only adds to it

    def contents(self) -> dict[Any, Any]:
        holder = self.holder
        if isinstance(holder, list | deque):
            return dict(enumerate(holder))
        if self.names is None:
            return dict(holder)
        look_up = holder.get if isinstance(holder, dict) else partial(_attribute, holder)
        return {name: value for name in self.names if (value := look_up(name, MISSING)) is not MISSING}

    def put(self, name: Any, value: Any) -> None:
        """`MISSING` deletes an entry. A list grows and shrinks at its end."""
        holder = self.holder
        if isinstance(holder, list | deque) and (value is MISSING or name >= len(holder)):
            holder.pop() if value is MISSING else holder.append(value)
        elif isinstance(holder, list | deque | dict):
            holder.__delitem__(name) if value is MISSING else holder.__setitem__(name, value)
        else:
            delattr(holder, name) if value is MISSING else setattr(holder, name, value)


def _attribute(holder: Any, name: str, default: Any) -> Any:
    try:
        return vars(holder)[name] if isinstance(holder, type) else getattr(holder, name)
    except (KeyError, AttributeError, ValueError):  # the last is that of an empty cell
        return default


class Usage(NamedTuple):
    """Names that the code only adds to, such as a count of calls, which cannot change a result; and those it reads."""

    read: frozenset[str] = frozenset()
    incremented: frozenset[str] = frozenset()
    appended: frozenset[str] = frozenset()


class Closure:
    """What can be reached from `roots`. Two closures with one `key` list their tensors, objects and tables alike."""

    def __init__(self, roots: Any, usage: Usage) -> None:
        self.tensors: list[Tensor] = []
        self.objects: list[Any] = []  # the tensors too
        self.tables: list[Table] = []
        self.opaque: list[Any] = []  # in the key by their ids
        self.numbers: dict[int, int] = {}  # of the objects, by their ids
        self.ignored: set[tuple[int, Any]] = set()  # the counters: a table's number, and a name in it
        self._usage, self._counted = usage, usage.incremented | usage.appended
        self._code: list[CodeType] = []
        self._checksums: list[tuple[Any, Hashable]] = []
        self._key: list[Any] = []
        self._visit(roots)
        self.key = tuple(self._key)

    def usage(self) -> Usage:
        names = list(map(names_in, self._code))
        read, incremented, appended = (frozenset[str]().union(*(each[i] for each in names)) for i in (1, 2, 3))
        read |= self._usage.read
        return Usage(read, incremented - read, appended - read - incremented)

    def watch(self) -> Callable[[], bool]:
        """Returns a fast test of whether all is as it is now, apart from the tensors' values."""
        whole = [table.holder for table in self.tables if table.names is None and not table.is_counter]
        views = [holder.values() if isinstance(holder, dict) else holder for holder in whole]
        partial_tables = [table for table in self.tables if table.names is not None]

        def values() -> list[Any]:
            return list(chain.from_iterable([*views, *(table.contents().values() for table in partial_tables)]))

        def is_unchanged() -> bool:
            now = values()
            is_same = len(now) == len(before) and all(map(is_, now, before))
            return is_same and all(_checksum(value) == checksum for value, checksum in self._checksums)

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
        elif isinstance(value, np.generic):
            key += kind, value.tobytes()
        elif kind is MethodType:
            self._visit((value.__func__, value.__self__))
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
        elif not isinstance(kind.__module__, str):  # as of Cython's functions
            self.opaque.append(value)
            self._key.append(id(value))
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
            names = tuple(name for name, item in vars(value).items() if _is_own(name, item))
            self._visit_table(Table(value, names), is_users=True)
            self._visit(value.__bases__)
        elif isinstance(value, set | bytearray) or (isinstance(value, np.ndarray) and value.nbytes <= _LARGEST_CHECKED):
            self._checksums.append((value, _checksum(value)))
            self._key.append(self._checksums[-1][1])
        elif is_labelled(value):
            self._visit_labelled(value)
        elif kind.__module__.startswith("locograd.") and hasattr(value, "__dict__"):
            # Of an optimizer, a run or the like, much changes at every step that the function never looks at.
            public = (name for name in (*vars(value), *_properties_of(kind)) if not name.startswith("_"))
            names = (*getattr(kind, "_seen_by_jit", ()), *filter(self._usage.read.__contains__, public))
            self._visit_table(Table(value, names))
        elif kind is slice:
            self._visit((value.start, value.stop, value.step))
        elif _is_value(kind) and not hasattr(value, "__array__"):
            self._key.append(value)
        else:
            self.opaque.append(value)
            self._key.append(id(value))

    def _visit_table(self, table: Table, is_users: bool = False) -> None:
        number, holder = len(self.tables), table.holder
        self.tables.append(table)
        contents = holder if table.names is None and isinstance(holder, dict) else table.contents()
        if table.is_counter:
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

    def _ignores(self, table: int, name: str, value: Any) -> bool:
        if type(value) in (int, float):
            self.ignored.add((table, name))
        elif isinstance(value, list | deque) and name in self._usage.appended:
            self.tables.append(Table(value, is_counter=True))
        elif isinstance(value, list | dict):
            self._visit_table(Table(value, is_counter=True))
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

    def _visit_function(self, function: FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        self._key += code, id(scope)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._visit_cell(name, cell)
        self._visit((function.__defaults__, function.__kwdefaults__))
        if is_user_module(scope.get("__name__")):
            self._code.append(code)
            table = Table(scope, names_in(code).globals)
            self._visit_table(table, is_users=True)
            cells = (_attribute(cell, "cell_contents", None) for cell in function.__closure__ or ())
            self._visit_modules([*table.contents().values(), *cells], names_in(code).read, set())

    def _visit_cell(self, name: str, cell: CellType) -> None:
        if (number := self.numbers.get(id(cell))) is not None:
            self._key.append(~number)
            return
        self.numbers[id(cell)] = len(self.objects)
        self.objects.append(cell)
        table, value = len(self.tables), _attribute(cell, "cell_contents", MISSING)
        self.tables.append(Table(cell, ("cell_contents",)))
        if name in self._counted and self._ignores(table, name, value):
            self.ignored |= {(table, "cell_contents")} if (table, name) in self.ignored else set()
        else:
            self._visit(value)

    def _visit_modules(self, values: Iterable[Any], names: Collection[str], seen: set[ModuleType]) -> None:
        """Of the program's own modules, such as one of settings, just what the function names."""
        for module in values:
            if isinstance(module, ModuleType) and module not in seen and is_user_module(module.__name__):
                seen.add(module)
                table = Table(vars(module), tuple(name for name in vars(module) if name in names))
                self._visit_table(table)
                self._visit_modules(table.contents().values(), names, seen)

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
    if kind is SimpleNamespace or is_user_module(kind.__module__) or kind.__module__ == "argparse":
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


def _is_value(kind: Any) -> bool:
    """Whether its instances are compared by what they hold."""
    return kind.__hash__ not in (None, object.__hash__)


def _is_own(name: str, value: Any) -> bool:
    """Whether the program, and not Python, put it in a class."""
    return isinstance(value, FunctionType) or not name.startswith(("__", "_abc_"))

"""Watches a function as it is traced, to learn what it depends on besides its closure's key.

A library's object that it uses is compared at each call. What cannot be compared, such as the clock, makes the
recording *volatile*: it serves one call. So a false alarm costs time, but never a result.
"""

import gc
import inspect
import os
import random
import sys
from collections.abc import Callable, Hashable, Iterator
from enum import Enum, auto
from functools import cache, partial
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple, TypeAlias, TypeVar

import dask.config
import numpy as np

from locograd._base.modes import call_then_undo
from locograd._runtime.client.session import current_locales
from locograd._transforms.jitting.bytecode import names_in
from locograd._transforms.jitting.closure import Closure
from locograd._transforms.jitting.libraries import (
    REPORTERS,
    fingerprint,
    has_state,
    is_compiled,
    is_own_module,
    is_standard,
    package_of,
)

_Result = TypeVar("_Result")
Source: TypeAlias = int | Callable[[], Any]  # a position in `Closure.foreign`, or what gives a state of the process

_SYSTEM = {"time", "posix", "nt", "resource", "select", "socket", "_socket", "_uuid", "sqlite3", "_sqlite3"}
_NOT_SYSTEM = {"sleep", "getpid", "fspath", "_path_normpath"}
_SYSTEM_CALLS = {"open", "input", "datetime.now", "datetime.utcnow", "date.today", "datetime.today"}
_HIDDEN_LOOK_UPS = {"globals", "eval", "exec"}
# Compiled code calls the system for these, which no profiler sees: `pd.Timestamp.now()`, or `np.datetime64("today")`.
_SYSTEM_NAMES = frozenset({"now", "utcnow", "today", "fromfile"})
_OTHER_THREADS = {("threading", "start"), ("threading", "wait"), ("concurrent.futures._base", "result")}
_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "attrgetter", "__getattribute__", "asdict", "astuple"})
_FIXED_ATTRIBUTES = {"numpy", "scipy", "contextlib"}  # their `getattr` is for names in their own code


def _environment() -> Any:
    return dict(os.environ)


def _dask_config() -> Any:
    return dask.config.config


def _locales() -> Any:
    return [locale.name for locale in current_locales(allow_cached=True)]


_READERS = {
    "_Environ.__getitem__": ("os", _environment),
    "_Environ.__iter__": ("os", _environment),
    "get": ("dask.config", _dask_config),
    "locales": ("locograd._tensor.placement", _locales),
}


class Dependencies(NamedTuple):
    """What a recording depends on, besides its key."""

    fingerprints: dict[Source, Hashable]
    volatile: str  # why it cannot serve another call, if it cannot

    def change_in(self, closure: Closure) -> str:
        """Says what differs from when the function was traced, if anything does."""
        for source, before in self.fingerprints.items():
            if fingerprint(value := _value_of(source, closure)) != before:
                return f"uses a {type(value).__name__} that keeps changing"
        return ""

    def pass_on(self, closure: Closure) -> None:
        """A function that is being traced depends on all that the jitted functions which it calls do."""
        if isinstance(outer := sys.getprofile(), Observer):
            outer.note_volatile(self.volatile)
            for source in self.fingerprints:
                outer.note_use(closure.foreign[source]) if isinstance(source, int) else outer.note_source(source)


class _Code(Enum):
    OWN = auto()
    LIBRARY = auto()
    LOCOGRAD = auto()
    IGNORED = auto()  # with all the libraries that it calls


@cache
def _kind_of_code(module: str | None) -> _Code:
    if (package := package_of(module)) == "locograd":
        return _Code.LOCOGRAD
    if package in (*REPORTERS, "importlib", "_frozen_importlib", "_frozen_importlib_external", "zipimport"):
        return _Code.IGNORED
    return _Code.OWN if is_own_module(module) else _Code.LIBRARY


class Observer:
    """A profile function for one trace. It sees the calls of Python's functions, and of built-in ones."""

    def __init__(self, closure: Closure) -> None:
        self._closure, self._volatile = closure, ""
        self._positions = {id(value): i for i, value in enumerate(closure.foreign) if has_state(value)}
        kinds: dict[int, type] = {i: type(closure.foreign[i]) for i in self._positions.values()}
        unwatched: list[Source] = [np.random.get_state, *(i for i, kind in kinds.items() if is_compiled(kind))]
        self._before = {source: fingerprint(_value_of(source, closure)) for source in unwatched}
        self._used: set[Source] = set()
        self._own_code: dict[CodeType, dict[str, Any]] = {}  # that has run, with its globals
        self._library_code: dict[CodeType, str] = {}  # with its package
        self._layers_code: set[CodeType] = set()  # it reads the attributes of the program's subclasses, such as hooks
        self._seeded: dict[int, random.Random] = {}
        self._is_called = False

    def run(self, function: Callable[[], _Result]) -> _Result:
        previous, collects = sys.getprofile(), gc.isenabled()

        def observed() -> _Result:
            if collects:  # if not, another thread's trace may be about to turn it on again
                gc.disable()  # Dask has each collection read the clock
            sys.setprofile(self)
            try:
                return function()
            finally:
                if sys.getprofile() is not self or not self._is_called:
                    self.note_volatile("runs under a debugger or a profiler")
                if callable(previous):  # in the frame where it stopped, or its calls and returns would not match
                    sys.setprofile(previous)

        def restore() -> None:
            sys.setprofile(previous if callable(previous) else None)
            if not callable(previous) and (enable := getattr(previous, "enable", None)):  # cProfile, before Python 3.12
                enable()
            if collects:
                gc.enable()

        return call_then_undo(restore, observed)

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "call":
            self._is_called = True
            module, code = frame.f_globals.get("__name__"), frame.f_code
            if (kind := _kind_of_code(module)) is _Code.OWN:
                self._own_code[code] = frame.f_globals
            elif kind is _Code.LIBRARY:
                self._see_library_call(frame, module)
            elif kind is _Code.LOCOGRAD and str(module).startswith("locograd.nn"):
                self._layers_code.add(code)
            if (reader := _READERS.get(code.co_qualname)) and reader[0] == module and _is_programs(frame.f_back):
                self.note_source(reader[1])
        elif event == "c_call" and _kind_of_code(frame.f_globals.get("__name__")) in (_Code.OWN, _Code.LIBRARY):
            self._see_built_in_call(frame, argument)

    def _see_library_call(self, frame: FrameType, module: Any) -> None:
        code = frame.f_code
        for value in list(frame.f_locals.values()) if self._positions else ():
            self.note_use(value)
        if code not in self._library_code and _is_programs(frame):
            self._library_code[code] = package_of(module)
        if code is random.Random.__init__.__code__ and frame.f_locals["x"] is not None:
            self._seeded[id(frame.f_locals["self"])] = frame.f_locals["self"]
        elif (module, code.co_name) in _OTHER_THREADS:
            self._note_call(frame, "waits for another thread or process")
        elif module.startswith("cupy.random"):
            self._note_call(frame, "draws from CuPy's random")

    def _see_built_in_call(self, frame: FrameType, function: Any) -> None:
        owner, module = function.__self__, function.__module__
        if isinstance(owner, random.Random) and id(owner) not in self._seeded:
            self._note_call(frame, "draws from Python's random")
        elif _calls_the_system(function):
            self._note_call(frame, f"calls {function.__qualname__}()")
        elif module == "torch" or _kind_of_code(frame.f_globals.get("__name__")) is _Code.OWN:  # its layers draw too
            is_hidden = module == "builtins" and function.__name__ in _HIDDEN_LOOK_UPS
            if is_hidden or not (module is None or is_standard(module)):
                self._note_call(frame, f"calls {module}.{function.__name__}()")

    def _note_call(self, frame: FrameType, action: str) -> None:
        if not self._volatile and (caller := _caller_of(frame)) and _is_programs(caller):
            self._volatile = f"{action} ({caller.f_code.co_filename}, line {caller.f_lineno})"

    def note_volatile(self, cause: str) -> None:
        self._volatile = self._volatile or cause

    def note_use(self, value: Any) -> None:
        if (position := self._positions.get(id(value))) is not None:
            self.note_source(position)

    def note_source(self, source: Source) -> None:
        self._used.add(source)
        if source not in self._before:
            self._before[source] = fingerprint(_value_of(source, self._closure))

    def dependencies(self) -> Dependencies:
        """Once the trace has been undone."""
        closure, own = self._closure, frozenset[str]().union(*(names_in(code).read for code in self._own_code))
        if found := own & _SYSTEM_NAMES:
            self.note_volatile(f"uses {min(found)!r}")
        counted = (name for code in self._own_code for name in names_in(code).incremented & names_in(code).stored)
        if own & _ANY_ATTRIBUTE and (found := frozenset(closure.ignored.values()).intersection(counted)):
            self.note_volatile(f"adds to {min(found)!r}, and may read it by {min(own & _ANY_ATTRIBUTE)}")
        if unseen := next(self._unseen_code(), None):
            self.note_volatile(f"has a library call {unseen.co_qualname}, whose variables jit cannot follow")
        if any(isinstance(each, partial) and _calls_the_system(each.func) for each in closure.objects):
            self.note_volatile("calls the system through a partial")
        if self._before[np.random.get_state] != fingerprint(np.random.get_state()):
            self.note_volatile("draws from np.random")
        elif {"seed", "set_state"} & own and "random" in own:  # it may have put the generator back where it was
            self._used.add(np.random.get_state)
        fingerprints = {}
        for source in self._used.union(self._named_by_code()):
            now = fingerprint(value := _value_of(source, closure))
            if now is not None and now == self._before.get(source, now):
                fingerprints[source] = now
            elif source in self._before:  # otherwise, a use of it would have been seen
                action = "changes" if now is not None else "uses"
                reason = "" if now is not None else " that is too large to compare, or has a hidden state"
                self.note_volatile(f"{action} a {type(value).__name__}{reason}")
        return Dependencies(fingerprints, self._volatile)

    def _named_by_code(self) -> set[int]:
        """The libraries' objects that the code which ran may have read without a call, as it does an array's items."""
        if not self._positions:
            return set()
        names = set[str]()
        for code in (*self._own_code, *self._library_code):
            found = names_in(code).read.union(code.co_names)
            names |= found - _ANY_ATTRIBUTE if self._library_code.get(code) in _FIXED_ATTRIBUTES else found
        only = frozenset(names).union(*(code.co_names for code in self._layers_code))
        named = self._closure if names & _ANY_ATTRIBUTE else self._closure.again(only)
        return {self._positions[id(value)] for value in named.foreign if id(value) in self._positions}

    def _unseen_code(self) -> Iterator[CodeType]:
        """The program's functions that ran and have variables, though only a library's object leads to them."""
        seen = set(self._closure.code)
        for code in (pending := list(seen)):
            inner = [each for each in code.co_consts if isinstance(each, CodeType)]
            pending += inner
            seen.update(inner)
        for code, scope in self._own_code.items():
            if code in seen or code.co_name == "__del__" or code.co_filename == "<string>":  # as of a dataclass
                continue
            values = (scope[name] for name in names_in(code).globals if name in scope)
            if set(code.co_freevars) - {"__class__"} or not all(map(_is_fixed, values)):
                yield code


def _value_of(source: Source, closure: Closure) -> Any:
    return closure.foreign[source] if isinstance(source, int) else source()


def _calls_the_system(function: Any) -> bool:
    if not inspect.isbuiltin(function) or function.__name__ in _NOT_SYSTEM:
        return False
    module = function.__module__ or type(function.__self__).__module__
    return module in _SYSTEM or function.__qualname__ in _SYSTEM_CALLS


def _is_fixed(value: Any) -> bool:
    if isinstance(value, ModuleType | type):
        return not is_own_module(value.__module__ if isinstance(value, type) else value.__name__)
    return inspect.isroutine(value) or isinstance(value, np.ufunc)


def _caller_of(frame: FrameType | None) -> FrameType | None:
    """The innermost frame, from `frame` outwards, that is not a library's."""
    while frame and _kind_of_code(frame.f_globals.get("__name__")) is _Code.LIBRARY:
        frame = frame.f_back
    return frame


def _is_programs(frame: FrameType | None) -> bool:
    """Whether it works for the function, rather than for a logger, an import or locograd's own bookkeeping."""
    if (caller := _caller_of(frame)) is None:
        return False
    module = caller.f_globals.get("__name__")
    # The one reads files for the function, and the other calls it.
    return _kind_of_code(module) is _Code.OWN or str(module).startswith(("locograd._io", "locograd._autodiff.guards"))

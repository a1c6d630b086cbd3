"""`jit`, and the cache of one function's recordings."""

import inspect
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from functools import partial, wraps
from operator import call, is_
from types import SimpleNamespace
from typing import Any, NamedTuple

from locograd._autodiff.branches import is_in_branch
from locograd._autodiff.jitted import TracerError, jit_trace
from locograd._base.errors import ArgumentError, UnsupportedTypeError
from locograd._base.modes import ModeScope
from locograd._graph import grad_mode
from locograd._graph.node import warn_once
from locograd._tensor.placement import names_for_new_tensor
from locograd._transforms.jitting.closure import Closure, Usage, keep_id
from locograd._transforms.jitting.numbers import with_tensors
from locograd._transforms.jitting.observer import Dependencies
from locograd._transforms.jitting.recording import TRACING, Recording
from locograd._transforms.jitting.tracing import trace

_MOST_RECORDINGS = 32
_MOST_WASTED = 3  # recordings in a row that served one call; a first or a second may only have filled a cache
_LONGEST_WAIT = 60.0  # seconds, for another thread's trace
_TRACER = SimpleNamespace(thread=None)


class _Entry(NamedTuple):
    recording: Recording
    uses_grads: bool
    dependencies: Dependencies
    opaque: list[Callable[[], Any]]  # the objects whose ids are in its key


class RecordingCache:
    """The latest recordings of one function."""

    _seen_by_jit = ("function",)

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._entries: dict[Hashable, _Entry] = {}
        self._latest: tuple[Hashable, _Entry] | None = None
        self._usage = Usage()
        self._wasted = 0

    def __reduce__(self) -> Any:
        return RecordingCache, (self.function,)

    def closure(self, arguments: Sequence[Any], options: dict[str, Any]) -> Closure:
        return Closure((self.function, tuple(arguments), tuple(options.items())), self._usage)

    def find(
        self, arguments: Sequence[Any], options: dict[str, Any], copies: Sequence[Any] = ()
    ) -> tuple[Recording, Closure, Dependencies]:
        """The recording for a call, made now if there is none; the closure to replay it on; what else it needs."""
        _wait_for_other_threads()
        with TRACING:
            closure = self.closure(arguments, options)
            if latest := self._latest_if_it_serves(closure):
                return latest.recording, closure, latest.dependencies
            self._latest = None
            # The names that the code reads can lead to more code.
            while (entry := self._take(closure)) is None and (usage := closure.usage()) != self._usage:
                self._usage = usage
                closure = self.closure(arguments, options)
            if (change := entry and entry.dependencies.change_in(closure)) or entry is None:
                with ModeScope((_TRACER, "thread", threading.get_ident())):
                    traced = trace(partial(self.function, *arguments, **options), closure, copies)
                entry = _Entry(*traced, list(map(keep_id, closure.opaque)))
                totals = _totals_among_counters(entry.recording, closure)
                self._usage = self._usage.reading(totals)
                if not totals and not entry.dependencies.volatile:
                    self._make_room()
                    self._entries[_key(closure, entry.uses_grads)] = entry
                if cause := entry.dependencies.volatile or change:
                    self._count_waste(cause)
            else:
                self._wasted = 0
                self._latest = _key(closure, entry.uses_grads), entry
                self._entries.update([self._latest])  # so that they stay in order of last use
        if entry.uses_grads and (outer := jit_trace.get()):
            outer.uses_grads = True
        entry.dependencies.pass_on(closure)
        return entry.recording, closure, entry.dependencies

    def _latest_if_it_serves(self, closure: Closure) -> _Entry | None:
        """Comparing a key is much quicker than hashing it."""
        if self._latest is None or jit_trace.get():
            return None
        key, entry = self._latest
        if entry.dependencies.fingerprints or key != _key(closure, entry.uses_grads):
            return None
        return entry if _has_same_objects(entry, closure) else None

    def _count_waste(self, cause: str) -> None:
        self._wasted += 1
        if self._wasted == _MOST_WASTED:
            warn_once(
                f"a jitted function is recorded at every call, and so is slower than the plain one, because it "
                f"{cause}. Draw from lg.random, and do the rest before the call: pass the values as arguments"
            )

    def _take(self, closure: Closure) -> _Entry | None:
        entry = self._entries.pop(_key(closure, False), None) or self._entries.pop(_key(closure, True), None)
        return entry if entry and _has_same_objects(entry, closure) else None

    def _make_room(self) -> None:
        if len(self._entries) >= _MOST_RECORDINGS:
            del self._entries[next(iter(self._entries))]
            warn_once(
                f"a jitted function has been recorded over {_MOST_RECORDINGS} times. If a shape, a static argument or "
                "a Python value that it can see differs at each call, jit saves nothing: keep that value in a tensor"
            )


def _has_same_objects(entry: _Entry, closure: Closure) -> bool:
    return all(map(is_, map(call, entry.opaque), closure.opaque))


def _wait_for_other_threads() -> None:
    if _TRACER.thread not in (None, threading.get_ident()):
        if not TRACING.acquire(timeout=_LONGEST_WAIT):
            raise TracerError(
                f"another thread has been recording a jitted function for {_LONGEST_WAIT:g} s, and this call must wait "
                "for that. If that function is waiting for this call, make the call in its own thread, or drop one jit"
            )
        TRACING.release()


def _totals_among_counters(recording: Recording, closure: Closure) -> set[str]:
    """The names of those to which it adds a tensor. Their values matter after all, and the key has left them out."""
    entries = [(table, name) for table, name, _ in recording.assignments if name is not ...]
    return {closure.ignored.get((table, name), closure.tables[table].counter) for table, name in entries} - {""}


def _key(closure: Closure, with_grads: bool) -> Hashable:
    grads = tuple(None if t._grad is None else t._grad._node.spec for t in closure.tensors) if with_grads else None
    return closure.key, grad_mode.get(), names_for_new_tensor(None), grads


def jit(
    f: Callable[..., Any] | None = None,
    /,
    *,
    static_argnums: int | Iterable[int] = (),
    static_argnames: str | Iterable[str] = (),
) -> Callable[..., Any]:
    """Wrap `f` so that its Python runs once for each set of shapes, dtypes and chunks, and a call is one message.

    `f` is recorded on tracers, which have no values to read or branch on. The tensors that it closes over are
    inputs, like its arguments. It is recorded again if a Python value that it can see changes, such as a module's
    mode. Random draws are those of the plain function, and so are changes to tensors, gradients and attributes.
    If it reads the clock, a file, an iterator or another library's random numbers, it is recorded at every call.

    Results are computed at once, unless a gradient is yet to flow through them, or they would fill the memory.

    Parameters
    ----------
    f : callable, optional
        It takes and gives tensors, alone or in tuples, lists and dicts. Arrays, ints and floats come to it as tensors;
        other arguments, such as bools, strings and modules, come as they are. Without `f`, this gives a decorator.
    static_argnums : int or sequence of int, optional
    static_argnames : str or sequence of str, optional
        Arguments that come as they are, such as an axis. Each new value is recorded anew.

    Examples
    --------
    >>> @lg.jit(static_argnames="axis")
    ... def scaled_sum(x, scale, axis):
    ...     return scale * x.sum(axis)
    >>> scaled_sum(lg.ones((2, 3)), 0.5, axis=1).tolist()
    [1.5, 1.5]
    """
    if f is None:
        return partial(jit, static_argnums=static_argnums, static_argnames=static_argnames)
    if not callable(f):
        raise UnsupportedTypeError(f"jit takes a function, not {f!r}")
    positions, names = _static_arguments(f, static_argnums, static_argnames)
    cache = RecordingCache(f)

    @wraps(f, updated=())
    def jitted(*arguments: Any, **options: Any) -> Any:
        copies: list[Any] = []
        count = len(arguments)
        given = [
            value if i in positions or i - count in positions else with_tensors(value, copies)
            for i, value in enumerate(arguments)
        ]
        named = {name: value if name in names else with_tensors(value, copies) for name, value in options.items()}
        if is_in_branch():  # its loops and rules must know the branch, which a recording for all callers cannot
            return cache.function(*given, **named)
        recording, closure, _ = cache.find(given, named, copies)
        return recording.replay(closure)

    return jitted


def _static_arguments(
    f: Callable[..., Any], argnums: int | Iterable[int], argnames: str | Iterable[str]
) -> tuple[frozenset[int], frozenset[str]]:
    """An argument is static whether it is passed by position or by name."""
    positions = list(argnums) if isinstance(argnums, Iterable) else [argnums]
    names = list(argnames) if isinstance(argnames, Iterable) and not isinstance(argnames, str) else [argnames]
    if not all(isinstance(each, int) for each in positions) or not all(isinstance(each, str) for each in names):
        raise UnsupportedTypeError(f"jit: static_argnums are ints and static_argnames strings, not {positions + names}")
    parameters = None
    with suppress(ValueError):  # a built-in may have no signature
        parameters = inspect.signature(getattr(f, "forward", f)).parameters
    if parameters is not None:
        kinds = {each.kind for each in parameters.values()}
        ordered = [name for name, each in parameters.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
        unknown: list[Any] = [] if inspect.Parameter.VAR_KEYWORD in kinds else [n for n in names if n not in parameters]
        if inspect.Parameter.VAR_POSITIONAL not in kinds:
            unknown += [i for i in positions if not -len(ordered) <= i < len(ordered)]
            positions = [i % len(ordered) for i in positions if i not in unknown]
        if unknown:
            raise ArgumentError(f"jit: the function takes {list(parameters)}, so {unknown} cannot be static")
        names += [ordered[i] for i in positions if 0 <= i < len(ordered)]
        positions += [i for i, name in enumerate(ordered) if name in names]
    return frozenset(positions), frozenset(names)

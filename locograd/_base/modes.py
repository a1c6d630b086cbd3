"""Context managers for modes such as `no_grad`, written so that Ctrl-C cannot leave a mode switched on.

Python raises KeyboardInterrupt on entering a Python function, on looping, and after a call into C. So an ``__exit__``
in Python, as that of `contextlib.contextmanager`, can be interrupted before its first line.
"""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar, copy_context
from functools import wraps
from itertools import starmap
from operator import call
from typing import Any, ParamSpec, TypeAlias, TypeVar

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
Action: TypeAlias = Callable[[], object]
Change: TypeAlias = tuple[ContextVar[Any], Any] | tuple[object, str, Any]

_exhaust = deque[Any](maxlen=0).extend


class ModeScope(io.IOBase):
    """A context manager, or a decorator, that sets context variables and attributes, and then restores them.

    A change is ``(variable, value)`` or ``(owner, attribute, value)``. `then` is called once they are made.
    The base class is there for its ``__exit__``, which is written in C and calls `close`.
    """

    closed = True  # or the base class would call `close` again as a finalizer

    def __init__(self, *changes: Change, then: Action | None = None) -> None:
        self._changes, self._then = changes, then
        self._entries: list[Iterator[object]] = []
        # Undoes the latest entry. It is made of built-ins alone, so that no Python runs before that is done.
        self.close = map(_exhaust, iter(self._entries.pop, None)).__next__  # type: ignore[method-assign]

    def __enter__(self) -> Any:
        self._enter(self._changes, self._then)

    def _enter(self, changes: Iterable[Change], then: Action | None = None, after: Action | None = None) -> None:
        """`after` is called once the changes are undone. Ctrl-C may interrupt that."""
        do: list[tuple[Any, ...]] = []
        undo: list[tuple[Any, ...]] = []
        for change in changes:
            if len(change) == 2:
                do.append((change[0].set, change[1]))
                undo.append((change[0].set, change[0].get()))
            else:
                do.append((object.__setattr__, *change))
                undo.append((object.__setattr__, *change[:2], getattr(*change[:2])))
        steps = starmap(call, [*undo, (after,)] if after else undo)
        try:
            self._entries.append(steps)
            _exhaust(starmap(call, do))
            if then:
                then()
        except BaseException:
            self.close()
            raise

    def __call__(self, function: Callable[_P, _Result]) -> Callable[_P, _Result]:
        @wraps(function)
        def within(*arguments: _P.args, **options: _P.kwargs) -> _Result:
            with ModeScope(*self._changes, then=self._then):
                return function(*arguments, **options)

        return within


def in_context_copy(function: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """Has `function` run in a copy of the context. That contains other libraries' modes too, as `np.errstate`."""

    @wraps(function)
    def wrapper(*arguments: _P.args, **options: _P.kwargs) -> _Result:
        return copy_context().run(function, *arguments, **options)

    return wrapper


def call_then_undo(undo: Action, function: Callable[[], _Result]) -> _Result:
    """Calls `function` and then `undo`, again if Ctrl-C interrupts that. It is for clean-up written in Python."""
    try:
        return function()
    finally:
        try:
            undo()
        except KeyboardInterrupt:
            undo()
            raise

"""Runs logged work again, and refuses its results unless it took the same values from stores and users' ops."""

from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from typing import Any, TypeVar

from locograd._base.errors import CheckpointError, FormatError, GaveUp, LocogradError
from locograd._ops.checksums import agree, label_of
from locograd._runtime.recovery.arguments import readers_in

_Result = TypeVar("_Result")
_READ_ERRORS = (FormatError, CheckpointError, FileNotFoundError)  # with which readers refuse what has changed
_NAMED = 3  # of the sources
REPLAYED: ContextVar[list[bytearray] | None] = ContextVar("replayed", default=None)  # each computation's checksums


class Diverged(GaveUp):
    """A replay would give other values. The message says why."""


def run_verified(run: Callable[[], _Result], logged: bytes, arguments: Iterable[Any]) -> _Result:
    """``run()``, which waits for all that it starts. `logged` has the checksums of the first time."""
    result, checksums = _with_checksums(run)
    if (is_same := agree(logged, checksums)) is None:  # but on the same workers, a second replay has the same inputs
        del result
        result, again = _with_checksums(run)
        is_same = agree(checksums, again) is not False
    if not is_same:
        labels = list(dict.fromkeys(filter(None, map(label_of, readers_in(arguments)))))
        sources = [*labels[:_NAMED], *["another source"] * (len(labels) > _NAMED), "an op of your own"]
        raise Diverged(f"a replay got other values than the first run: {' or '.join(sources)} has changed")
    return result


def _with_checksums(run: Callable[[], _Result]) -> tuple[_Result, bytes]:
    context, found = copy_context(), list[bytearray]()
    context.run(REPLAYED.set, found)
    try:
        return context.run(run), b"".join(found)
    except _READ_ERRORS as error:
        raise Diverged(f"what it read has changed ({error})") from error
    except LocogradError:
        raise
    except Exception as error:  # of a store or a user's code. It may pass, so the log is kept
        raise GaveUp(f"a worker was lost, and a replay of what it held failed with {error!r}") from error

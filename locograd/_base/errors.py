"""Every error locograd raises. Each is also the built-in that NumPy or Python would raise.

A public error sets `__module__` to where users find it. Any other takes the name of its public or built-in base,
so that a traceback shows only what can be caught.
"""

from importlib import import_module
from typing import Any

_REAL_NAMES: dict[type, tuple[str, str]] = {}  # of the private errors: module and class


class LocogradError(Exception):
    """The base of all of locograd's errors."""

    __module__ = "locograd"

    def __init_subclass__(cls) -> None:
        if cls.__module__.startswith("locograd.") and "._" in f"{cls.__module__}.{cls.__name__}":
            _REAL_NAMES[cls] = (cls.__module__, cls.__name__)
            known = (base for base in cls.__bases__ if base is not LocogradError and base not in _REAL_NAMES)
            shown = next(known, cls.__bases__[0])
            cls.__module__, cls.__name__, cls.__qualname__ = shown.__module__, shown.__name__, shown.__qualname__

    def __reduce__(self) -> Any:
        reduced = super().__reduce__()
        if real_name := _REAL_NAMES.get(type(self)):  # pickle would look it up by the name that it shows
            return _private_error, (*real_name, reduced[1]), *reduced[2:]
        return reduced


def _private_error(module: str, name: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(import_module(module), name)(*arguments)


class ShapeError(LocogradError, ValueError):
    """Shapes, axes or chunks that do not fit together."""

    __module__ = "locograd"


class LocaleLostError(LocogradError, RuntimeError):
    """A worker died, or a cluster closed, with state that cannot be rebuilt."""

    __module__ = "locograd"


class MemoryBudgetError(LocogradError, MemoryError):
    """A computation that cannot fit in memory, found before it runs."""

    __module__ = "locograd"


class FormatError(LocogradError, ValueError):
    """A file or store does not hold what it should."""

    __module__ = "locograd"


class CheckpointError(LocogradError, RuntimeError):
    """A checkpoint that is damaged, in use, or not the one that it should be."""

    __module__ = "locograd"


class DeviceError(LocogradError, RuntimeError):
    """A device was asked for that cannot be used."""

    __module__ = "locograd"


# The private errors


class AxisError(ShapeError, IndexError):
    """An axis that the tensor does not have."""


class ArgumentError(LocogradError, ValueError):
    """An argument with a value that makes no sense."""


class UnsupportedTypeError(LocogradError, TypeError):
    """A dtype or a kind of object that an operation does not take."""


class OutOfRangeError(LocogradError, IndexError):
    """An index or a label beyond its axis."""


class GradientError(LocogradError, RuntimeError):
    """A use of gradients that would give a wrong or no result."""


class ClusterError(LocogradError, RuntimeError):
    """A cluster that cannot start or cannot run locograd."""


class DaskVersionError(LocogradError, ImportError):
    """A Dask that lacks something undocumented which locograd uses."""


class MissingDataError(LocogradError, FileNotFoundError):
    """A store or an array that does not exist."""


class MissingCheckpointError(CheckpointError, MissingDataError):
    """A path to which no save was ever committed."""


class DataExistsError(LocogradError, FileExistsError):
    """A write that would replace data without being told to."""


class MissingExtraError(LocogradError, ImportError):
    """An optional dependency that is not installed."""


class WorkerLost(LocaleLostError):
    """A worker died, left or stopped answering. Others may be able to do its work."""

    address = ""


class ClientClosed(LocaleLostError):
    """The client was closed or lost its scheduler, so no other attempt can succeed."""

"""Every error that locograd raises. Each is also the built-in error that NumPy or Python would raise."""


class LocogradError(Exception):
    """The base of all of locograd's errors."""


class ShapeError(LocogradError, ValueError):
    """Shapes, axes or chunks that do not fit together."""


class LocaleLostError(LocogradError, RuntimeError):
    """A worker died, or a cluster closed, with state that cannot be rebuilt."""


class MemoryBudgetError(LocogradError, MemoryError):
    """A computation that cannot fit in memory, found before it runs."""

    def __reduce__(self) -> tuple[object, ...]:
        """Dask's tblib would rebuild it by `__new__`, which Python refuses for a subclass of `MemoryError`."""
        return type(self), self.args, vars(self)


class FormatError(LocogradError, ValueError):
    """A file or store does not hold what it should."""


class CheckpointError(LocogradError, RuntimeError):
    """A checkpoint that is damaged, in use, or not the one that it should be."""


class DeviceError(LocogradError, RuntimeError):
    """A device was asked for that cannot be used."""


# The rest are not exported: users catch them as `LocogradError`, or as their public or built-in bases.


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


class GaveUp(LocaleLostError):
    """A loss after which no other attempt can succeed."""

    @staticmethod
    def after(attempts: int, cause: BaseException) -> "GaveUp":
        return GaveUp(
            f"gave up after {attempts} attempts, each of which lost a worker. If the computation is what ends "
            f"them, as by using up their memory, their logs will say so. The last time, {cause}"
        )


class ClientClosed(GaveUp):
    """The client was closed, or its scheduler was lost or is frozen."""

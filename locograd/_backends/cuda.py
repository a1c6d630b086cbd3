"""The CuPy namespace of a GPU, and finding the GPUs. No other module imports CuPy."""

import re
import threading
import warnings
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from locograd._backends.namespace import Array, Key, Namespace
from locograd._base.errors import DeviceError

_NO_DEVICE = 100  # cudaErrorNoDevice
_LARGEST_PACKED = 1 << 16  # bytes of an array that comes down in one copy with others


def cupy_module(name: str = "cupy") -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise DeviceError(
            f"a GPU locale needs CuPy, which cannot be imported ({error}). In locograd's folder, run "
            'pip install ".[cuda13]", or ".[cuda12]" if nvidia-smi shows CUDA 12'
        ) from error


def count_gpus() -> int:
    """At least one, or an error that says what is missing."""
    runtime = cupy_module().cuda.runtime
    try:
        count = int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if error.status != _NO_DEVICE:
            raise DeviceError(
                f"CuPy found no NVIDIA driver that it can use ({error}). Install or update the driver until "
                "nvidia-smi works, and install the extra, cuda12 or cuda13, for the CUDA version that it shows"
            ) from error
        count = 0
    if not count:
        raise DeviceError(
            "the NVIDIA driver shows no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES; "
            "a container must be started with access to the GPUs"
        )
    return count


def resolve_device(name: str, turn: int = 0) -> str:
    """The full name of a device that exists. Plain ``"cuda"`` gives the GPUs out in turn."""
    if not isinstance(name, str) or not re.fullmatch(r"cpu|cuda(:[0-9]+)?", name):
        raise DeviceError(f"there is no device {name!r}: use 'cpu', 'cuda', or one GPU such as 'cuda:0'")
    if name == "cpu":
        return name
    count = count_gpus()
    number = turn % count if name == "cuda" else int(name.removeprefix("cuda:"))
    if number >= count:
        raise DeviceError(f"there is no {name}: the last GPU is cuda:{count - 1}. Check CUDA_VISIBLE_DEVICES")
    return f"cuda:{number}"


def to_host(value: Any) -> Any:
    """A NumPy copy of a CuPy array, or of any other that CuPy can read; anything else as it is."""
    return cupy_module().asnumpy(value) if hasattr(value, "__cuda_array_interface__") else value


class _PendingCheck(NamedTuple):
    """A check for bad values (see `Namespace.refuse`) whose answer is still on the device."""

    failed: Array
    bad: Array
    values: Array
    error_for: Callable[[Any], Exception]
    blame: Callable[[Exception], Exception] | None


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.pending_checks: list[_PendingCheck] = []
        self.blame: Callable[[Exception], Exception] | None = None


class CupyNamespace(Namespace):
    """CuPy's functions on one GPU. All work goes to the default stream, which orders it among threads too."""

    on_device = True

    def __init__(self, number: int) -> None:
        self.module = self.cupy = cupy_module()
        self.ordinal = number
        self.thread = _ThreadState()
        self.empty, self.zeros = self.cupy.empty, self.cupy.zeros  # type: ignore[method-assign]

    def activate(self) -> None:
        """Each thread has its own current GPU."""
        self.cupy.cuda.Device(self.ordinal).use()

    def bus_id(self) -> str:
        """Tells this GPU from the host's others, however each process numbers them."""
        return str(self.cupy.cuda.Device(self.ordinal).pci_bus_id)

    def total_bytes(self) -> int:
        self.activate()
        return int(self.cupy.cuda.runtime.memGetInfo()[1])

    def release_idle_memory(self) -> None:
        self.activate()
        self.cupy.get_default_memory_pool().free_all_blocks()

    def contiguous(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else array.copy()

    def copy_of(self, array: Array) -> Array:
        return array.copy()

    def partition(self, array: Array, rank: int, axis: int) -> Array:
        return self.cupy.sort(array, axis)  # CuPy promises a place for NaN only in a sort

    def asarray(self, value: Any, dtype: Any = None) -> Array:
        """CuPy copies a host array to pinned memory, and from there to the device without waiting."""
        if isinstance(value, self.cupy.ndarray):
            return value if dtype is None else value.astype(dtype, copy=False)
        array = np.require(value, dtype, ("C", "A"))
        # As bytes, since CuPy would write a single number by `fill`, which turns -0.0 into 0.0.
        return self.cupy.asarray(array.reshape(-1).view(np.uint8)).view(array.dtype).reshape(array.shape)

    def refuse(self, bad: Array, values: Array, error_for: Callable[[Any], Exception]) -> None:
        """The answer is read with the next values that leave the device, so none made from bad ones does."""
        self.thread.pending_checks.append(_PendingCheck(bad.any(), bad, values, error_for, self.thread.blame))

    def fetch(self, arrays: Mapping[Key, Array]) -> dict[Key, Array]:
        """The small arrays and the answers of the checks come down in one copy."""
        self.activate()
        checks, self.thread.pending_checks = self.thread.pending_checks, []
        there = {key: array for key, array in arrays.items() if isinstance(array, self.cupy.ndarray)}
        small = {key: array for key, array in there.items() if array.nbytes <= _LARGEST_PACKED}
        values = self._download_all([*(check.failed for check in checks), *small.values()])
        for check, failed in zip(checks, values, strict=False):
            if failed:
                error = check.error_for(self._download(check.values)[self._download(check.bad)][0])
                raise check.blame(error) if check.blame else error
        large = {key: self._download(array) for key, array in there.items() if key not in small}
        return {**arrays, **dict(zip(small, values[len(checks) :], strict=True)), **large}

    def as_bytes(self, array: Array) -> Array:
        return self.contiguous(array).reshape(-1).view(np.uint8)

    def _download(self, array: Array) -> Array:
        return self._download_all([array])[0]

    def _download_all(self, arrays: list[Array]) -> list[Array]:
        parts = [self.as_bytes(array) for array in arrays if array.size]
        raw = (parts[0] if len(parts) == 1 else self.cupy.concatenate(parts)).get() if parts else np.empty(0, np.uint8)
        results, start = [], 0
        for array in arrays:
            own = raw if len(arrays) == 1 else raw[start : start + array.nbytes].copy()
            results.append(own.view(array.dtype).reshape(array.shape))
            start += array.nbytes
        return results

    def stopwatch(self) -> Callable[[], float]:
        """Reading it waits for the work queued so far."""
        self.activate()
        cuda = self.cupy.cuda
        began = cuda.Event()
        began.record()

        def seconds() -> float:
            ended = cuda.Event()
            ended.record()
            ended.synchronize()
            return float(cuda.get_elapsed_time(began, ended)) / 1000

        return seconds

    def raise_linalg_errors(self) -> Any:
        """By default CuPy gives NaN for a singular matrix, to save the wait for cuSOLVER's verdict."""
        return cupy_module("cupyx").errstate(linalg="raise")

    def nccl(self) -> Any:
        """CuPy's NCCL module, or None without the library."""
        with warnings.catch_warnings(action="ignore"):
            module = cupy_module("cupy.cuda.nccl")
            return module if hasattr(module, "NcclCommunicator") else None

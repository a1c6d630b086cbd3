"""The CuPy namespace of one GPU."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from locograd._backends.cuda.capture import Capture
from locograd._backends.cuda.cublas import WORKSPACE_BYTES, Cublas
from locograd._backends.cuda.cudnn import Cudnn
from locograd._backends.cuda.libraries import capability_of, cudnn_module, cupy_module
from locograd._backends.cuda.spilling import ChunkStore, SpillableChunk
from locograd._backends.namespace import Array, Key, Namespace

_LARGEST_PACKED = 1 << 16  # bytes of an array that comes down in one copy with others
_MOST_JOINED = 8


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
        self.capture: Capture | None = None  # that its work goes to, instead of running
        self.may_capture = True  # whether all that it has run, since this was last set, could have been captured
        self.workspace: Array = None  # for cuBLAS

    @cached_property
    def cublas(self) -> Cublas:
        return Cublas()

    @cached_property
    def cudnn(self) -> Cudnn | None:
        return (module := cudnn_module()) and Cudnn(module, cupy_module().empty)


class CupyNamespace(Namespace):
    """CuPy's functions on one GPU. All work goes to the default stream, which orders it among threads too."""

    on_device = True

    def __init__(self, number: int) -> None:
        self.module = self.cupy = cupy_module()
        self.ordinal, self.capability = number, capability_of(number)
        self.chunks = ChunkStore(self.asarray, self._download, self.total_bytes())
        self.graph_bytes = self.total_bytes() // 8  # for all CUDA graphs, out of what plans leave free
        self.thread = _ThreadState()
        self.empty, self.zeros = self.cupy.empty, self.cupy.zeros  # type: ignore[method-assign]

    def activate(self) -> None:
        """Each thread has its own current GPU."""
        self.cupy.cuda.Device(self.ordinal).use()

    @contextmanager
    def computing(self) -> Iterator[None]:
        """What a thread computes in. An allocation that fails makes room, and is tried again."""
        self.activate()
        cuda = self.cupy.cuda
        try:
            with cuda.using_allocator(partial(self._allocate, cuda.get_allocator())):
                yield
        except BaseException:
            self.thread.pending_checks.clear()  # or this thread's next task would answer for them
            raise

    def _allocate(self, allocator: Callable[[int], Any], nbytes: int) -> Any:
        while True:
            try:
                return allocator(nbytes)
            except MemoryError:
                if not self.make_room(nbytes):
                    raise

    def make_room(self, nbytes: int) -> bool:
        """False if there is nothing left to give up."""
        return self.chunks.spill(nbytes)

    def keep(self, array: Array) -> SpillableChunk:
        if type(array) is SpillableChunk:
            return array
        return self.chunks.keep(array if isinstance(array, np.ndarray) else self.contiguous(array))

    def keep_all(self, arrays: dict[Key, Array]) -> dict[Key, Array]:
        self.fetch({})  # nothing that was made of bad values may be kept
        return {key: self.keep(array) for key, array in arrays.items()}

    def wait(self) -> None:
        self.cupy.cuda.get_current_stream().synchronize()

    def stream(self) -> int:
        return int(self.cupy.cuda.get_current_stream().ptr)

    def cublas(self) -> Cublas:
        """Ready for a call. A graph may be replayed by any thread, so it has a workspace of its own."""
        thread = self.thread
        owner = thread.capture or thread
        if owner.workspace is None:
            owner.workspace = self.empty((WORKSPACE_BYTES,), np.uint8)
        thread.cublas.bind(self.stream(), owner.workspace.data.ptr)
        return thread.cublas

    def run_cudnn(
        self, operation: str, inputs: Mapping[str, Array], outputs: Sequence[Array], tf32: bool, **options: Any
    ) -> bool:
        """As `Cudnn.run`. False if cuDNN is missing, or has no engine for it."""
        cudnn, capture = self.thread.cudnn, self.thread.capture
        plan = cudnn and cudnn.run(self.stream(), operation, inputs, outputs, tf32, options)
        if capture:
            capture.plans += cudnn, plan
        return plan is not None

    def bus_id(self) -> str:
        """Tells this GPU from the host's others, however each process numbers them."""
        return str(self.cupy.cuda.Device(self.ordinal).pci_bus_id)

    def total_bytes(self) -> int:
        self.activate()
        return int(self.cupy.cuda.runtime.memGetInfo()[1])

    def free_bytes(self) -> int:
        self.activate()
        return int(self.cupy.cuda.runtime.memGetInfo()[0])

    def release_idle_memory(self) -> None:
        self.activate()
        self.cupy.get_default_memory_pool().free_all_blocks()

    def contiguous(self, array: Array) -> Array:
        return array if array.flags.c_contiguous else array.copy()

    def copy_of(self, array: Array) -> Array:
        return array.copy()

    def with_rows(self, array: Array, rows: Array, values: Array) -> Array:
        result = array.copy()
        result[rows] = values
        return result

    def concatenate(self, arrays: Sequence[Array], axis: int = 0, **options: Any) -> Array:
        """For many arrays CuPy uploads a table of their addresses, which would be gone when a graph is replayed."""
        while self.thread.capture and len(arrays) > _MOST_JOINED:
            arrays = [self.concatenate(arrays[i : i + _MOST_JOINED], axis) for i in range(0, len(arrays), _MOST_JOINED)]
        return self.cupy.concatenate(arrays, axis, **options)

    def partition(self, array: Array, rank: int, axis: int) -> Array:
        return self.cupy.sort(array, axis)  # CuPy promises a place for NaN only in a sort

    def asarray(self, value: Any, dtype: Any = None) -> Array:
        """CuPy copies a host array to pinned memory, and from there to the device without waiting."""
        if isinstance(value, self.cupy.ndarray):
            return value if dtype is None else value.astype(dtype, copy=False)
        if type(value) is SpillableChunk:
            return self.asarray(self.chunks.load(value), dtype)
        if capture := self.thread.capture:
            return self.asarray(capture.on_device(np.asarray(value)), dtype)
        array = np.require(value, dtype, ("C", "A"))
        # As bytes, since CuPy would write a single number by `fill`, which turns -0.0 into 0.0.
        return self.cupy.asarray(array.reshape(-1).view(np.uint8)).view(array.dtype).reshape(array.shape)

    def refuse(self, bad: Array, values: Array, error_for: Callable[[Any], Exception]) -> None:
        """The answer is read with the next values that leave the device, so none made from bad ones does."""
        self.thread.pending_checks.append(_PendingCheck(bad.any(), bad, values, error_for, self.thread.blame))

    def fetch(self, arrays: Mapping[Key, Array]) -> dict[Key, Array]:
        """The small arrays and the answers of the checks come down in one copy."""
        if self.thread.capture:
            raise RuntimeError("a graph cannot wait for the device")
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
        self.activate()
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

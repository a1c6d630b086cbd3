"""Captures work as a CUDA graph. A graph has fixed addresses, so what it takes from the host gets fixed places too."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from locograd._backends.cuda.libraries import cupy_module
from locograd._backends.namespace import Array

_BLOCK_BYTES = 1 << 16
_LARGEST_STAGED = 256 << 20  # bytes in all: they are pinned
_ALIGNMENT = 256  # as CUDA's own allocations have, since cuBLAS chooses its kernels by it


class Variable:
    """Stands for an object that differs from one replay to the next, such as the reader of a batch."""

    def __init__(self, value: Any) -> None:
        self.value = value


class _Block:
    """Pinned memory, and as much on the device."""

    def __init__(self, nbytes: int) -> None:
        self.host = cupy_module("cupyx").empty_pinned((nbytes,), np.uint8)
        self.device = cupy_module().empty((nbytes,), np.uint8)
        self.address, self.used = self.host.ctypes.data, 0


class _HostCall(NamedTuple):
    function: Callable[..., Array]
    operands: Sequence[Any]
    result: Array

    def __call__(self) -> Array:
        return self.function(*[x.value if type(x) is Variable else x for x in self.operands])


class Capture:
    """A CUDA graph, with its own memory and the work on the host that comes before it.

    Host arrays that differ between replays are *staged*: they are overwritten in place, and then copied to the device.
    """

    def __init__(self) -> None:
        self._cupy = cupy_module()
        self._memory: list[Any] = []  # held here, since a pool that is short frees blocks that the graph may use
        self._blocks: list[_Block] = []
        self._host_calls: list[_HostCall] = []
        self._guards: list[tuple[Array, bytes]] = []
        self._graph: Any = None
        self.workspace: Array = None  # for cuBLAS
        self.plans: list[object] = []  # of cuDNN, whose kernels may go with them

    @property
    def nbytes(self) -> int:
        return sum(memory.size for memory in self._memory)

    def record(self, work: Callable[[], None], nbytes: int) -> None:
        """Nothing runs on the device yet. Other threads may go on using it, since this stream is a new one."""
        cuda = self._cupy.cuda
        pool = cuda.MemoryPool(self._allocate)
        with cuda.Stream(non_blocking=True) as stream, cuda.using_allocator(pool.malloc):
            pool.malloc(nbytes)  # for the pool to split: an allocation from CUDA for each array would be slow
            stream.begin_capture(cuda.runtime.streamCaptureModeRelaxed)
            try:
                work()
            finally:
                self._graph = stream.end_capture()

    def stage(self, array: Array) -> Array:
        """A staged copy."""
        alignment = _ALIGNMENT if array.size > 1 else 8
        for block in self._blocks:
            if (start := -(-block.used // alignment) * alignment) + array.nbytes < block.host.size:
                break
        else:
            if array.nbytes + sum(block.host.size for block in self._blocks) > _LARGEST_STAGED:
                raise MemoryError("a graph would take too much from the host")
            block, start = self._new_block(max(array.nbytes + 1, _BLOCK_BYTES)), 0
            self._blocks.append(block)
        block.used = start + array.nbytes
        staged = block.host[start : block.used].view(array.dtype).reshape(array.shape)
        staged[...] = array
        return staged

    def _new_block(self, nbytes: int) -> _Block:
        """Its memory must not be that of an earlier value in the graph, which would overwrite what was uploaded."""
        with self._cupy.cuda.using_allocator(self._allocate):
            return _Block(nbytes)

    def _allocate(self, nbytes: int) -> Any:
        self._memory.append(memory := self._cupy.cuda.Memory(nbytes))
        return self._cupy.cuda.MemoryPointer(memory, 0)

    def varies(self, value: Any) -> bool:
        return type(value) is Variable or (isinstance(value, np.ndarray) and self._block_of(value) is not None)

    def on_device(self, array: Array) -> Array:
        """Where a replay finds a host array. One that is not staged is a constant."""
        if not self.varies(array):
            array = self.stage(array)
        elif not array.flags.c_contiguous or (array.size > 1 and array.ctypes.data % _ALIGNMENT):
            array = self.call_on_host(np.array, [array])
        block = self._block_of(array)
        assert block is not None
        start = array.ctypes.data - block.address
        return block.device[start : start + array.nbytes].view(array.dtype).reshape(array.shape)

    def call_on_host(self, function: Callable[..., Array], operands: Sequence[Any]) -> Array:
        """Calls it now and, if an operand varies, before each replay."""
        call = _HostCall(function, operands, None)
        if not any(map(self.varies, operands)):
            return np.asarray(call())
        self._host_calls.append(call._replace(result=self.stage(np.asarray(call()))))
        return self._host_calls[-1].result

    def guard(self, array: Any) -> None:
        """For what an op reads as a Python value, such as a slice's offset: the graph holds only while that stays."""
        if isinstance(array, np.ndarray) and self.varies(array):
            self._guards.append((array, array.tobytes()))

    def refresh(self) -> bool:
        """Repeats the work on the host. Returns whether the graph still holds."""
        for call in self._host_calls:
            call.result[...] = call()
        return all(array.tobytes() == value for array, value in self._guards)

    def launch(self) -> None:
        """The staged arrays must not change until the device has finished."""
        for block in self._blocks:
            block.device.data.copy_from_host_async(block.address, block.used)
        self._graph.launch()

    def _block_of(self, array: Array) -> _Block | None:
        address = array.ctypes.data
        return next((block for block in self._blocks if 0 <= address - block.address < block.host.size), None)

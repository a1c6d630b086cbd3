"""Takes the place of CuPy and NVIDIA's libraries for locograd: two pretended GPUs, whose kernels the simulator runs.

It is also a preload script for Dask workers.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import cupy
import cupyx
import numpy as np
from cuda import pathfinder

from locograd._backends.cuda import libraries
from tests.gpu.stand_in import cublas, cudnn, device, nccl
from tests.gpu.stand_in.arrays import LINALG, DeviceArray, Functions, check_call
from tests.gpu.stand_in.device import COUNTS, CURRENT, MEMORY, like
from tests.gpu.stand_in.differences import uploaded
from tests.gpu.stand_in.simulator import Kernel

GPUS = 2


def _gpu(number):
    assert 0 <= number < GPUS
    bus_id = f"0000:0{number}:00.0"
    return like(
        cupy.cuda.Device, use=lambda: setattr(CURRENT, "gpu", number), pci_bus_id=bus_id, compute_capability="90"
    )


@contextmanager
def _errstate(**options):
    check_call(cupyx.errstate, **options)
    LINALG.mode = options["linalg"]
    try:
        yield
    finally:
        LINALG.mode = None


class StandIn(Functions):
    ndarray = DeviceArray
    cuda = like(
        cupy.cuda,
        Device=_gpu,
        Event=device.Event,
        Stream=device.Stream,
        Memory=device.Memory,
        MemoryPool=device.MemoryPool,
        MemoryPointer=lambda memory, offset: memory,
        get_allocator=device.get_allocator,
        using_allocator=device.using_allocator,
        get_elapsed_time=lambda began, ended: 1000 * (ended.at - began.at),
        get_current_stream=device.current_stream,
        runtime=like(
            cupy.cuda.runtime,
            getDeviceCount=lambda: GPUS,
            memGetInfo=lambda: (MEMORY.total - MEMORY.used, MEMORY.total),
            streamCaptureModeRelaxed=cupy.cuda.runtime.streamCaptureModeRelaxed,
            CUDARuntimeError=cupy.cuda.runtime.CUDARuntimeError,
        ),
    )

    def get_default_memory_pool(self):
        return like(cupy.get_default_memory_pool(), free_all_blocks=lambda: None)

    def asarray(self, array):
        assert CURRENT.gpu is not None, "this thread has not chosen its GPU"
        assert not device.current_stream().capture, "a graph would read host memory that is gone"
        COUNTS.update({"up": 1, "bytes up": array.nbytes})
        return DeviceArray(uploaded(array))

    def asnumpy(self, array):
        return array.get()

    def RawKernel(self, source, name, options):
        cupy.RawKernel(source, name, options)  # it checks its arguments, and compiles only when launched
        kernel = Kernel(source, name)

        def launch(grid, block, arguments):
            assert all(type(part) is tuple for part in (grid, block, arguments))
            on_host = [x for x in arguments if isinstance(x, np.ndarray)]
            assert all(x.dtype.names and x.size == 1 for x in on_host), "a host array was given to a kernel"
            values = [x._array if isinstance(x, DeviceArray) else x.flat[0].copy() for x in arguments]
            device.launch(lambda: kernel.launch(*grid, *block, values))

        return launch


MODULES = {
    "cupy": StandIn(cupy, np),
    "cupyx": like(cupyx, errstate=_errstate, empty_pinned=device.empty_pinned),
    "cudnn": cudnn,
    "cuda.pathfinder": like(
        pathfinder,
        load_nvidia_dynamic_lib=lambda name: SimpleNamespace(abs_path=name),
        DynamicLibNotFoundError=pathfinder.DynamicLibNotFoundError,
    ),
}
LIBRARIES = {"cublas": cublas, "nccl": nccl, "cudart": None, "cudnn": None}
REPLACEMENTS = {"import_module": MODULES.__getitem__, "CDLL": LIBRARIES.__getitem__}


def dask_setup(worker):
    vars(libraries).update(REPLACEMENTS)

"""Takes CuPy's place for locograd: two pretended GPUs, whose kernels the simulator runs.

It is also a preload script for Dask workers.
"""

import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import cupy
import cupyx
import numpy as np

from locograd._backends import cuda
from tests.gpu import mock_nccl
from tests.gpu.arrays import COUNTS, LINALG, DeviceArray, Functions, check_call
from tests.gpu.differences import uploaded
from tests.gpu.simulator import Kernel

GPUS, MEMORY = 2, 2 << 30
_CURRENT = threading.local()


def _like(real, **members):
    """An object with these members, each of which CuPy's `real` has too."""
    assert not [name for name in members if not hasattr(real, name)]
    return SimpleNamespace(**members)


def _gpu(number):
    assert 0 <= number < GPUS
    return _like(cupy.cuda.Device, use=lambda: setattr(_CURRENT, "gpu", number), pci_bus_id=f"0000:0{number}:00.0")


def _event():
    event = _like(
        cupy.cuda.Event, record=lambda: setattr(event, "at", time.perf_counter()), synchronize=_wait_for_event
    )
    return event


def _wait_for_event():
    COUNTS["waits for events"] += 1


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
    cuda = _like(
        cupy.cuda,
        Device=_gpu,
        Event=_event,
        get_elapsed_time=lambda began, ended: 1000 * (ended.at - began.at),
        get_current_stream=lambda: SimpleNamespace(ptr=0),
        runtime=_like(
            cupy.cuda.runtime,
            getDeviceCount=lambda: GPUS,
            memGetInfo=lambda: (MEMORY, MEMORY),
            CUDARuntimeError=cupy.cuda.runtime.CUDARuntimeError,
        ),
    )

    def get_default_memory_pool(self):
        return _like(cupy.get_default_memory_pool(), free_all_blocks=lambda: None)

    def asarray(self, array):
        assert hasattr(_CURRENT, "gpu"), "this thread has not chosen its GPU"
        COUNTS.update({"up": 1, "bytes up": array.nbytes})
        return DeviceArray(uploaded(array))

    def asnumpy(self, array):
        return array.get()

    def RawKernel(self, source, name, options):
        cupy.RawKernel(source, name, options)  # it checks its arguments, and compiles only when launched
        kernel = Kernel(source, name)

        def launch(grid, block, arguments):
            assert all(type(part) is tuple for part in (grid, block, arguments))
            assert not any(isinstance(value, np.ndarray) for value in arguments), "a host array was given to a kernel"
            COUNTS["launches"] += 1
            kernel.launch(*grid, *block, [x._array if isinstance(x, DeviceArray) else x for x in arguments])

        return launch


MODULES = {"cupy": StandIn(cupy, np), "cupyx": _like(cupyx, errstate=_errstate), "cupy.cuda.nccl": mock_nccl}


def dask_setup(worker):
    cuda.import_module = MODULES.__getitem__

"""Chooses the device that each worker computes on."""

from weakref import WeakKeyDictionary

from distributed import Worker

from locograd._backends.cuda import CupyNamespace, resolve_device
from locograd._backends.namespace import Namespace
from locograd._base.errors import DeviceError
from locograd._base.settings import setting
from locograd._kernels.cuda import namespace_for
from locograd._runtime.common.locales import GpuReport
from locograd._runtime.dask import adapter

_CHOSEN: WeakKeyDictionary[Worker, str] = WeakKeyDictionary()


def device_of(worker: Worker) -> str:
    if worker not in _CHOSEN:
        name = setting("device") or ("cuda:0" if adapter.is_from_dask_cuda(worker) else "cpu")
        _CHOSEN[worker] = resolve_device(name, int(str(worker.name)) if str(worker.name).isdecimal() else 0)
    return _CHOSEN[worker]


def namespace_of(worker: Worker) -> Namespace:
    return namespace_for(device_of(worker))


def release_idle_memory(worker: Worker) -> None:
    if isinstance(xp := namespace_for(_CHOSEN.get(worker, "cpu")), CupyNamespace):
        xp.release_idle_memory()


def report_gpu(worker: Worker) -> GpuReport | None:
    try:
        xp = namespace_of(worker)
    except DeviceError as error:
        raise DeviceError(f"worker {worker.address}: {error}") from None
    return GpuReport(device_of(worker), xp.bus_id(), xp.total_bytes()) if isinstance(xp, CupyNamespace) else None

"""Which device each worker computes on, and what the client knows of it."""

from collections import Counter
from dataclasses import replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from distributed import Worker

from locograd._backends.cuda import CupyNamespace, resolve_device
from locograd._backends.namespace import Namespace
from locograd._base.errors import DeviceError
from locograd._base.settings import setting
from locograd._kernels.cuda import namespace_for
from locograd._runtime.common.locales import Locale
from locograd._runtime.dask import adapter

_CHOSEN: WeakKeyDictionary[Worker, str] = WeakKeyDictionary()


class Report(NamedTuple):
    device: str
    bus_id: str
    nbytes: int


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


def report(worker: Worker) -> Report | None:
    try:
        xp = namespace_of(worker)
    except DeviceError as error:
        raise DeviceError(f"worker {worker.address}: {error}") from None
    return Report(device_of(worker), xp.bus_id(), xp.total_bytes()) if isinstance(xp, CupyNamespace) else None


class Devices:
    """The GPUs of one client's workers."""

    def __init__(self) -> None:
        self.reports: dict[str, Report | None] = {}

    def described(self, locales: list[Locale]) -> list[Locale]:
        """Locales that share a GPU share its memory. Each runs one task at a time, as its stream would anyway."""
        gpus = {locale.address: gpu for locale in locales if (gpu := self.reports.get(locale.address))}
        sharing = Counter((locale.host, gpus[locale.address].bus_id) for locale in locales if locale.address in gpus)

        def described(locale: Locale, gpu: Report) -> Locale:
            share = gpu.nbytes // sharing[locale.host, gpu.bus_id]
            return replace(locale, device=gpu.device, _threads=1, _gpu=gpu.bus_id, _gpu_memory=share)

        return [described(locale, gpus[locale.address]) if locale.address in gpus else locale for locale in locales]

"""Locales: the workers of a cluster, or this process alone."""

import re
import socket
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, NamedTuple

from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from locograd._backends.cuda import resolve_device
from locograd._base.settings import setting
from locograd._kernels.cuda import namespace_for
from locograd._plan.key import Machine

_SPILL_FRACTION = 0.7  # of its memory limit, where a Dask worker starts to spill
_FATAL_FRACTION = 0.95  # where its nanny kills it
_IDLE_BYTES = 230 << 20  # what a worker holds with zarr and numba loaded
_IDLE_GPU_BYTES = 768 << 20  # allowed for a CUDA context and its libraries
_SMALLEST_BUDGET = 32 << 20


@dataclass(frozen=True)
class Locale:
    """A place where chunks live and ops run: a Dask worker and its device.

    Attributes
    ----------
    name : str
        The worker's name, which outlasts a restart.
    address, host : str
        Where it is now.
    device : str
        ``"cpu"``, or a GPU as its worker numbers it: ``"cuda:0"``.
    """

    name: str
    address: str = field(compare=False)
    host: str = field(compare=False)
    device: str = "cpu"
    _threads: int = field(default=1, repr=False, compare=False)
    _memory: int = field(default=MEMORY_LIMIT, repr=False, compare=False)
    _gpu: str = field(default="", repr=False, compare=False)  # its place on the host's bus
    _gpu_memory: int = field(default=0, repr=False, compare=False)

    @property
    def _budget(self) -> int:
        """The bytes that plans aim to stay within."""
        return self._usable_bytes(_SPILL_FRACTION)

    @property
    def _capacity(self) -> int:
        """The most bytes that it can use without being killed."""
        return self._usable_bytes(_FATAL_FRACTION)

    @property
    def _gpu_budget(self) -> int:
        """The bytes of chunks that stay on its GPU between tasks."""
        return max(int(self._gpu_memory * _SPILL_FRACTION) - _IDLE_GPU_BYTES, 0)

    def _usable_bytes(self, fraction: float) -> int:
        """A GPU's chunks may spill to the host, so they must fit in both."""
        usable = int(self._memory * fraction) - _IDLE_BYTES
        if self._gpu_memory:
            usable = min(usable, int(self._gpu_memory * fraction) - _IDLE_GPU_BYTES)
        return max(usable, _SMALLEST_BUDGET)


def budget_for(memory_limit: int) -> int:
    return Locale("", "", "", _memory=memory_limit)._budget


def this_process() -> Locale:
    """The locale that computes when there is no cluster."""
    return local_locale(setting("device") or "cpu")


@cache
def local_locale(device: str) -> Locale:
    locale = Locale("local", "local", socket.gethostname(), resolve_device(device), CPU_COUNT)
    xp = namespace_for(locale.device)
    if xp.on_device:
        locale = replace(locale, _threads=1, _gpu=xp.bus_id(), _gpu_memory=xp.total_bytes())
        xp.chunks.limit = locale._gpu_budget
    return locale


def locales_of(workers: dict[str, dict[str, Any]]) -> list[Locale]:
    """The locales for the workers in a scheduler's report, by name, with numbers in numerical order."""
    found = [
        Locale(str(info["name"]), address, info["host"], "cpu", info["nthreads"], info["memory_limit"] or MEMORY_LIMIT)
        for address, info in workers.items()
        if info["status"] in ("running", "paused")
    ]
    return sorted(found, key=lambda locale: re.sub(r"\d+", lambda digits: digits[0].zfill(20), locale.name))


def machine_of(locales: list[Locale]) -> Machine:
    only_gpus = all(locale.device != "cpu" for locale in locales)
    return Machine(
        tuple(locale.name for locale in locales),
        min(locale._threads for locale in locales),
        min(locale._budget for locale in locales),
        only_gpus,
        only_gpus and bool(setting("tf32")),
        locales[0].address == "local",
    )


class GpuReport(NamedTuple):
    """What a worker tells the client of its GPU."""

    device: str
    bus_id: str
    nbytes: int


def with_gpus(locales: list[Locale], reports: dict[str, GpuReport | None]) -> list[Locale]:
    """Locales that share a GPU share its memory. Each runs one task at a time, as its stream would anyway."""
    gpus = {locale.address: gpu for locale in locales if (gpu := reports.get(locale.address))}
    sharing = Counter((locale.host, gpus[locale.address].bus_id) for locale in locales if locale.address in gpus)

    def with_gpu(locale: Locale, gpu: GpuReport) -> Locale:
        share = gpu.nbytes // sharing[locale.host, gpu.bus_id]
        return replace(locale, device=gpu.device, _threads=1, _gpu=gpu.bus_id, _gpu_memory=share)

    return [with_gpu(locale, gpus[locale.address]) if locale.address in gpus else locale for locale in locales]

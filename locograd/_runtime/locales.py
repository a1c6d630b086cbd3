"""Locales: the workers of a cluster, or this process alone."""

import re
import socket
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from locograd._plan.key import Machine

_SPILL_FRACTION = 0.7  # of its memory limit, where a Dask worker starts to spill
_FATAL_FRACTION = 0.95  # where its nanny kills it
_IDLE_BYTES = 230 << 20  # what a worker holds with zarr and numba loaded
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
        ``"cpu"``.
    """

    name: str
    address: str = field(compare=False)
    host: str = field(compare=False)
    device: str = "cpu"
    _threads: int = field(default=1, repr=False, compare=False)
    _memory: int = field(default=MEMORY_LIMIT, repr=False, compare=False)

    @property
    def _budget(self) -> int:
        """The bytes that plans aim to stay within."""
        return max(int(self._memory * _SPILL_FRACTION) - _IDLE_BYTES, _SMALLEST_BUDGET)

    @property
    def _capacity(self) -> int:
        """The bytes that it cannot exceed and live."""
        return max(int(self._memory * _FATAL_FRACTION) - _IDLE_BYTES, _SMALLEST_BUDGET)


@cache
def this_process() -> Locale:
    return Locale("local", "local", socket.gethostname(), "cpu", CPU_COUNT)


def locales_of(workers: dict[str, dict[str, Any]]) -> list[Locale]:
    """The locales for the workers in a scheduler's report, by name, with numbers in numerical order."""
    found = [
        Locale(str(info["name"]), address, info["host"], "cpu", info["nthreads"], info["memory_limit"] or MEMORY_LIMIT)
        for address, info in workers.items()
        if info["status"] in ("running", "paused")
    ]
    return sorted(found, key=lambda locale: re.sub(r"\d+", lambda digits: digits[0].zfill(20), locale.name))


def machine_of(locales: list[Locale]) -> Machine:
    return Machine(
        tuple(locale.name for locale in locales),
        min(locale._threads for locale in locales),
        min(locale._budget for locale in locales),
    )

"""Settings, kept in Dask's configuration under ``locograd``."""

from typing import Any

import dask.config
from dask.utils import parse_timedelta

_DEFAULTS: dict[str, Any] = {
    "worker-wait": "120s",
    "locale-timeout": "60s",
    "shared-memory": True,
    "kernel-cache": None,
}


def setting(name: str) -> Any:
    return dask.config.get(f"locograd.{name}", _DEFAULTS[name])


def seconds(name: str) -> float:
    return float(parse_timedelta(setting(name)))

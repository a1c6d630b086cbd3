"""Reads locograd's settings, which are kept in Dask's configuration under ``locograd``."""

import math
from typing import Any

import dask.config
from dask.utils import parse_timedelta

from locograd._base.errors import ArgumentError

_DEFAULTS: dict[str, Any] = {
    "worker-wait": "120s",
    "locale-timeout": "60s",
    "scheduler-timeout": "60s",
    "spare-every": "30s",
    "shared-memory": True,
    "progress": True,
    "kernel-cache": None,
    "device": None,
    "nccl": None,
    "tf32": False,
}


def setting(name: str) -> Any:
    return dask.config.get(f"locograd.{name}", _DEFAULTS[name])


def seconds(name: str) -> float:
    value = setting(name)
    try:
        if not isinstance(value, bool) and (parsed := float(parse_timedelta(value))) >= 0:
            return parsed
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise ArgumentError(f"the setting locograd.{name} is a time, such as '30s' or '5 minutes', not {value!r}")


def interval(name: str) -> float:
    """Infinite if the setting is None or False."""
    return math.inf if setting(name) is None or setting(name) is False else seconds(name)

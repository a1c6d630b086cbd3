"""Reads locograd's settings, which are kept in Dask's configuration under ``locograd``."""

import math
from functools import lru_cache
from typing import Any

import dask.config
from dask.utils import parse_bytes, parse_timedelta

from locograd._base.errors import ArgumentError

_DEFAULTS: dict[str, Any] = {
    "worker-wait": "120s",
    "locale-timeout": "60s",
    "scheduler-timeout": "60s",
    "spare-every": "30s",
    "shared-memory": True,
    "client-limit": "1MiB",
    "progress": True,
    "kernel-cache": None,
    "device": None,
    "nccl": None,
    "tf32": False,
}
_parse_bytes = lru_cache(maxsize=8)(parse_bytes)


def setting(name: str) -> Any:
    if "locograd" not in dask.config.config:  # a miss in Dask's look-up would be a tenth of a tiny call
        return _DEFAULTS[name]
    return dask.config.get(f"locograd.{name}", _DEFAULTS[name])


def nbytes(name: str) -> int:
    """Zero if the setting is None or False."""
    value = setting(name) or 0
    try:
        if value is not True and (parsed := _parse_bytes(value)) >= 0:
            return parsed
    except (ValueError, TypeError, AttributeError, OverflowError):
        pass
    raise ArgumentError(f"the setting locograd.{name} is a size, such as '1MiB' or 0, not {value!r}")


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

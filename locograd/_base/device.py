"""The array API's one device. Tensors on any locales may be combined, so locales are not devices in its sense."""

from typing import Any

from locograd._base.errors import ArgumentError

DEVICE = "locales"
DLPACK_CPU = 1


def check_device(device: Any) -> None:
    if device is not None and not (isinstance(device, str) and device == DEVICE):
        raise ArgumentError(
            f"device is {DEVICE!r} or None, not {device!r}; place a tensor with locale= or to(), and choose GPUs "
            "when you start the cluster"
        )

"""The members of `Tensor` by which the array API standard and DLPack know an array."""

import sys
from types import ModuleType
from typing import Any

from locograd._base.device import DEVICE, DLPACK_CPU, check_device
from locograd._base.errors import ArgumentError
from locograd._base.version import ARRAY_API_VERSIONS
from locograd._tensor.tensor import Tensor, tensor_method


@tensor_method
def __array_namespace__(self: Tensor, /, *, api_version: str | None = None) -> ModuleType:
    if api_version not in (None, *ARRAY_API_VERSIONS):
        raise ArgumentError(f"the array API's versions are {', '.join(ARRAY_API_VERSIONS)}, not {api_version!r}")
    # xarray calls far more than the standard has, with NumPy's keywords. NumPy hands those calls on to locograd.
    is_xarray = sys._getframe(1).f_globals.get("__name__", "").startswith("xarray.")
    return sys.modules["numpy" if is_xarray else "locograd"]


@tensor_method
def to_device(self: Tensor, device: Any, /, *, stream: None = None) -> Tensor:
    """This tensor, since there is one `device`. `to` moves it between locales."""
    check_device(device)
    return self


@tensor_method
def __dlpack_device__(self: Tensor, /) -> tuple[int, int]:
    return DLPACK_CPU, 0


@tensor_method
def __dlpack__(
    self: Tensor, /, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
) -> Any:
    if self.requires_grad:
        raise BufferError("DLPack would lose this tensor's gradient; to leave autograd, call detach() first")
    if copy is not None and not copy:
        raise BufferError("a tensor is computed into a new array for DLPack, so copy=False cannot be met")
    return self.compute().__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)


Tensor.device = DEVICE

"""The members of `Tensor` by which the array API standard and DLPack know an array."""

import struct
import sys
from ctypes import PYFUNCTYPE, c_char_p, c_uint8, c_void_p, py_object, pythonapi
from types import ModuleType
from typing import Any

from locograd._base.device import DEVICE, DLPACK_CPU, check_device
from locograd._base.dtypes import bfloat16
from locograd._base.errors import ArgumentError
from locograd._base.version import ARRAY_API_VERSIONS
from locograd._tensor.tensor import Tensor, tensor_method

_DLPACK_BFLOAT = 4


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
    array = self.compute()
    bits = array.view("uint16") if array.dtype == bfloat16 else array
    capsule = bits.__dlpack__(stream=stream, max_version=max_version, dl_device=dl_device)
    return capsule if bits is array else _as_bfloat16(capsule)


def _as_bfloat16(capsule: Any) -> Any:
    """NumPy exports no bfloat16, so this changes the type code of a capsule of uint16, as dlpack.h lays it out."""
    name = PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", pythonapi))(capsule)
    address = PYFUNCTYPE(c_void_p, py_object, c_char_p)(("PyCapsule_GetPointer", pythonapi))(capsule, name)
    header = struct.calcsize("IIPPQ") if name == b"dltensor_versioned" else 0
    c_uint8.from_address(address + header + struct.calcsize("Piii")).value = _DLPACK_BFLOAT
    return capsule


Tensor.device = DEVICE

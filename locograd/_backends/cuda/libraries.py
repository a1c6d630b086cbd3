"""Loads CuPy and NVIDIA's libraries, and finds the GPUs. The tests' stand-in takes the place of what is loaded here."""

import logging
import re
from ctypes import CDLL
from importlib import import_module
from typing import Any

from locograd._base.errors import DeviceError

logger = logging.getLogger("locograd.gpu")  # says why a slower way is taken

_NO_DEVICE = 100  # cudaErrorNoDevice
_EXTRAS = (
    'pip install ".[cuda13]" if nvidia-smi shows CUDA 13 and the GPU is a T4 or newer; ".[cuda12]" for an older '
    "driver or GPU, such as a V100 or a P100"
)


def cupy_module(name: str = "cupy") -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise DeviceError(
            f"a GPU locale needs CuPy, which cannot be imported ({error}). In locograd's folder, run {_EXTRAS}"
        ) from error


def cudnn_module() -> Any:
    """cuDNN's front end, or None without it or without cuDNN."""
    try:
        for name in ("cudart", "cudnn"):  # it asks the system's loader for them, which does not look in wheels
            shared_library(name)
        return import_module("cudnn")
    except (DeviceError, ImportError, OSError) as error:
        logger.info("cuDNN is not used: %r", error)
        return None


def shared_library(name: str) -> Any:
    """Such as ``"cublas"``. It is found as CuPy finds it, so that the process has only one copy."""
    finder = cupy_module("cuda.pathfinder")
    try:
        return CDLL(finder.load_nvidia_dynamic_lib(name).abs_path)
    except (finder.DynamicLibNotFoundError, OSError) as error:
        raise DeviceError(f"the library {name} cannot be loaded. In locograd's folder, run {_EXTRAS}") from error


def count_gpus() -> int:
    """At least one, or an error that says what is missing."""
    runtime = cupy_module().cuda.runtime
    try:
        count = int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        if error.status != _NO_DEVICE:
            raise DeviceError(
                f"CuPy found no NVIDIA driver that it can use ({error}). Install or update the driver until "
                f"nvidia-smi works, and run {_EXTRAS}"
            ) from error
        count = 0
    if not count:
        raise DeviceError(
            "the NVIDIA driver shows no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES; "
            "a container must be started with access to the GPUs"
        )
    return count


def capability_of(number: int) -> int:
    """A GPU's compute capability, such as 90 for 9.0."""
    return int(cupy_module().cuda.Device(number).compute_capability)


def resolve_device(name: str, turn: int = 0) -> str:
    """The full name of a device that can be used. Plain ``"cuda"`` gives the GPUs out in turn."""
    if not isinstance(name, str) or not re.fullmatch(r"cpu|cuda(:[0-9]+)?", name):
        raise DeviceError(f"there is no device {name!r}: use 'cpu', 'cuda', or one GPU such as 'cuda:0'")
    if name == "cpu":
        return name
    count = count_gpus()
    number = turn % count if name == "cuda" else int(name.removeprefix("cuda:"))
    if number >= count:
        raise DeviceError(f"there is no {name}: the last GPU is cuda:{count - 1}. Check CUDA_VISIBLE_DEVICES")
    if (capability := capability_of(number)) < 75 and cupy_module().cuda.runtime.runtimeGetVersion() >= 13000:
        raise DeviceError(
            f"cuda:{number} has compute capability {capability / 10}, which CUDA 13 does not support, whatever "
            'nvidia-smi shows. Uninstall cupy-cuda13x, and in locograd\'s folder run pip install ".[cuda12]"'
        )
    return f"cuda:{number}"


def to_host(value: Any) -> Any:
    """A NumPy copy of a CuPy array, or of any other that CuPy can read; anything else as it is."""
    return cupy_module().asnumpy(value) if hasattr(value, "__cuda_array_interface__") else value

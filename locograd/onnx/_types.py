"""Imports the optional `onnx` package, and maps its element types to dtypes."""

from typing import Any, TypeAlias

import numpy as np

from locograd._base.dtypes import DType, bfloat16
from locograd._base.extras import require

Proto: TypeAlias = Any  # a message of ONNX's protocol buffers
Known: TypeAlias = np.ndarray[Any, Any]  # a value known on the client, as opposed to a lazy tensor

_NAMES = "float32 uint8 int8 uint16 int16 int32 int64 - bool float16 float64 uint32 uint64"
DTYPES: dict[int, DType] = {code: np.dtype(name) for code, name in enumerate(_NAMES.split(), 1) if name != "-"}
DTYPES[16] = bfloat16
CODES = {dtype: code for code, dtype in DTYPES.items()}


def import_onnx(module: str = "onnx") -> Any:
    return require(module, "onnx", "lg.onnx")

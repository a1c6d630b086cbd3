"""The CF conventions for packed and missing values, with xarray's choice of dtypes."""

import base64
from typing import Any

import numpy as np

from locograd._dtypes import FLOAT32, FLOAT64, FLOATS, DType
from locograd._functions.elementwise import where
from locograd._tensor import Tensor


def decoded(raw: Tensor, array: Any) -> Tensor:
    attributes = array.attrs.asdict()
    listed = _missing_values(array, attributes)
    missing = np.array(
        [_stored(value, raw.dtype) for value in listed if _fits(value, raw.dtype, attributes)], raw.dtype
    )
    unsigned = str(attributes.get("_Unsigned", "")).lower()
    if (raw.dtype.kind, unsigned) in (("i", "true"), ("u", "false")):
        raw = raw.astype(f"{'u' if unsigned == 'true' else 'i'}{raw.dtype.itemsize}")
        missing = missing.astype(raw.dtype)
    scale, offset = (attributes.get(name) for name in ("scale_factor", "add_offset"))
    is_packed = scale is not None or offset is not None
    if not is_packed and not listed:
        return raw

    with_gaps = raw.dtype if raw.dtype in FLOATS else FLOAT32 if raw.dtype.itemsize <= 2 else FLOAT64
    values = raw.astype(FLOAT64 if is_packed else with_gaps)
    for value in np.unique(missing):
        values = where(raw == value, float("nan"), values)
    if scale is not None:
        values = values * float(np.ravel(scale)[0])
    if offset is not None:
        values = values + float(np.ravel(offset)[0])
    return values


def _fits(value: float, dtype: DType, attributes: dict[str, Any]) -> bool:
    """A marker that an integer cannot hold marks nothing; casting it would mark some other value."""
    if dtype in FLOATS:
        return True
    kinds = "iu" if "_Unsigned" in attributes else dtype.kind
    ranges = [np.iinfo(f"{kind}{dtype.itemsize}") for kind in kinds]
    return any(limits.min <= value <= limits.max for limits in ranges) and value == int(value)


def _stored(value: float, dtype: DType) -> Any:
    return np.array(value if dtype in FLOATS else int(value)).astype(dtype)


def _missing_values(array: Any, attributes: dict[str, Any]) -> list[Any]:
    fill = attributes.get("_FillValue")
    if fill is None and "_ARRAY_DIMENSIONS" in attributes and array.metadata.zarr_format == 2:
        fill = array.fill_value  # where xarray keeps it in format 2; for any other array it marks nothing
    elif isinstance(fill, str) and len(fill) == 12 and fill.endswith("="):
        fill = np.frombuffer(base64.b64decode(fill), "<f8")[0]  # how xarray writes a float in format 3
    listed = [fill, *np.ravel(attributes.get("missing_value", [])).tolist()]
    numbers = [float(value) if isinstance(value, str) else value for value in listed if value is not None]
    return [value for value in numbers if value == value and array.dtype.kind != "b"]

"""Decodes the CF (Climate and Forecast) attributes for packed and missing values, with xarray's choice of dtypes."""

import base64
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import isfinite
from typing import Any

import numpy as np

from locograd._backends.namespace import Array
from locograd._base.dtypes import FLOAT32, FLOAT64, FLOATS, INEXACT, INT64, DType, double_of, integer_range
from locograd._base.errors import ArgumentError, FormatError
from locograd._base.modes import in_context_copy
from locograd._functions.elementwise import where
from locograd._tensor.host_arrays import check_conversion
from locograd._tensor.tensor import Tensor

NOT_A_TIME = np.iinfo(np.int64).min  # NumPy's NaT, which xarray stores as it is
_TIME_UNITS = re.compile(r"\s*(day|hour|minute|(milli|micro|nano)?second)s?\b", re.IGNORECASE)


@dataclass(frozen=True)
class CfEncoding:
    """An array's ``scale_factor``, ``add_offset``, ``_Unsigned`` and markers of missing values."""

    dtype: DType  # that the stored bits mean, which may differ in sign from the array's
    missing: tuple[complex, ...]  # in that dtype; the first is the one to write
    has_gaps: bool  # whether any marker is named, even one that the dtype cannot hold
    scale: float | None
    offset: float | None
    holds_times: bool

    @staticmethod
    def of(array: Any, stored: DType, where: object) -> "CfEncoding":
        attributes, dtype = array.metadata.attributes, stored
        unsigned = str(attributes.get("_Unsigned", "")).lower()
        if (stored.kind, unsigned) in (("i", "true"), ("u", "false")):
            dtype = np.dtype(f"{'u' if unsigned == 'true' else 'i'}{stored.itemsize}")
        if stored == np.int8 and attributes.get("dtype") == "bool":  # as xarray has stored booleans
            dtype = np.dtype(bool)
        listed = [value for value in _markers(array) if value == value and dtype.kind != "b"]
        missing = tuple(
            _cast_marker(value, dtype) for value in listed if _fits(value, stored, "_Unsigned" in attributes)
        )
        scale, offset = (_number(attributes, name, where) for name in ("scale_factor", "add_offset"))
        holds_times = dtype == INT64 and bool(_TIME_UNITS.match(str(attributes.get("units"))))
        coding = CfEncoding(dtype, missing, bool(listed), scale, offset, holds_times)
        return coding.with_missing_times() if listed or coding.is_packed else coding

    @property
    def is_packed(self) -> bool:
        return self.scale is not None or self.offset is not None

    def with_missing_times(self) -> "CfEncoding":
        if not self.holds_times or NOT_A_TIME in self.missing:
            return self
        return replace(self, missing=(*self.missing, NOT_A_TIME), has_gaps=True)

    def decode(self, raw: Tensor) -> Tensor:
        raw = raw if raw.dtype == self.dtype else raw.astype(self.dtype)
        if not self.is_packed and not self.has_gaps:
            return raw
        with_gaps = raw.dtype if raw.dtype in INEXACT else FLOAT32 if raw.dtype.itemsize <= 2 else FLOAT64
        values = raw.astype(double_of(raw.dtype) if self.is_packed else with_gaps)
        # xarray fills the gaps while the values are floats, so what it stores for a long marker has been rounded.
        compared = values if raw.dtype.kind in "iu" and raw.dtype.itemsize == 8 else raw
        for value in np.unique(np.array(self.missing, self.dtype).astype(compared.dtype)):
            values = where(compared == value, float("nan"), values)
        if self.scale is not None:
            values = values * self.scale
        if self.offset is not None:
            values = values + self.offset
        return values

    @in_context_copy
    def encode(self, values: Array, where: object) -> Array:
        """`values` in the dtype, without packing. A float may be rounded to a float; nothing else may change."""
        if values.dtype == self.dtype:
            return values
        check_conversion(values.dtype, self.dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            result = values.astype(self.dtype)
        if self.dtype in INEXACT:
            fits = np.isfinite(result) | ~np.isfinite(values)
        elif values.dtype in FLOATS:
            exact = values.astype(FLOAT64)
            low, high = integer_range(self.dtype)
            fits = (exact == result) & (exact >= low) & (exact < float(high + 1))
            if markers := self.with_missing_times().missing:
                result, fits = np.where(np.isnan(exact), self.dtype.type(markers[0]), result), fits | np.isnan(exact)
        else:
            fits = result == values
        if not fits.all():
            raise ArgumentError(
                f"{where} is {self.dtype} and cannot hold {values[~fits][0]}, so it is left as it was. Round, clip or "
                "cast the tensor first, give the array a _FillValue for NaN, or write a new array"
            )
        return result


def without_cf_encoding(attributes: dict[str, Any], dtype: DType) -> dict[str, Any]:
    """The attributes that stay true when an array is replaced by plain values of `dtype`."""
    dropped = {"scale_factor", "add_offset", "_Unsigned"}
    if dropped & attributes.keys():
        dropped |= {"valid_min", "valid_max", "valid_range"}  # they are in packed units
    if attributes.get("dtype") == "bool":  # xarray's mark on booleans that it stores as int8
        dropped.add("dtype")
    for name in ("_FillValue", "missing_value"):
        if any(value == value or dtype.kind not in "fc" for value in _numbers(attributes.get(name))):
            dropped.add(name)
    return {name: value for name, value in attributes.items() if name not in dropped}


def _number(attributes: dict[str, Any], name: str, where: object) -> float | None:
    if (given := attributes.get(name)) is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        (value,) = given if isinstance(given, list | tuple) else [given]
        if isfinite(number := float(value)):
            return number
    raise FormatError(
        f"{where} has the {name} {given!r:.100}, which must be one finite number. "
        "Mend the attribute, or pass decode=False for the stored values"
    )


def _fits(value: float, dtype: DType, of_either_sign: bool) -> bool:
    """Whether `dtype` can hold a marker. If not it marks nothing, and casting it would mark some other value."""
    if dtype in INEXACT:
        return True
    ranges = [np.iinfo(f"{kind}{dtype.itemsize}") for kind in ("iu" if of_either_sign else dtype.kind)]
    return any(limits.min <= value <= limits.max for limits in ranges) and value == int(value)


@in_context_copy
def _cast_marker(value: float, dtype: DType) -> Any:
    with np.errstate(over="ignore"):
        return np.array(value if dtype in INEXACT else int(value)).astype(dtype).item()


def _markers(array: Any) -> list[Any]:
    attributes = array.metadata.attributes
    fill = attributes.get("_FillValue")
    if fill is None and "_ARRAY_DIMENSIONS" in attributes and array.metadata.zarr_format == 2:
        fill = array.fill_value  # where xarray keeps it in format 2; for any other array it marks nothing
    fills: list[Any] = list(_numbers(fill))
    if array.dtype.kind == "c" and len(fills) == 2:  # xarray writes the two parts as a list
        fills = [complex(*fills)]
    return [*fills, *_numbers(attributes.get("missing_value"))]


def _numbers(given: Any) -> Iterator[int | float]:
    """The numbers in an attribute, without text such as "NA". Integers stay so, since a float may round them."""
    if isinstance(given, list | tuple):
        for item in given:
            yield from _numbers(item)
    elif isinstance(given, int | float | np.number):
        yield given.item() if isinstance(given, np.number) else given
    elif isinstance(given, str):
        with suppress(ValueError):
            if len(given) == 12 and given.endswith("="):  # how xarray writes a float in format 3
                yield np.frombuffer(base64.b64decode(given), "<f8").item()
            else:
                yield int(given) if given.strip().lstrip("+-").isdigit() else float(given)

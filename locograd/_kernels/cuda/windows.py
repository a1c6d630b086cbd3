"""The CUDA source that a convolution needs besides its product: unfolding windows, and summing an element anew.

Both take `_SIZES`, and `_GEOMETRY` for each spatial axis. Along one, the images have `pixels` and their result `stops`.
"""

from collections.abc import Iterable
from functools import cache

from locograd._base.dtypes import DType
from locograd._kernels.cuda.compiler import declared, every_element, kernel_source
from locograd._kernels.cuda.expressions import loaded, stored, stored_type
from locograd._kernels.cuda.products import add_term
from locograd._ops.linalg.matrices import Gradients

_SIZES = ("count", "batch", "groups", "inward", "outward")  # channels of a group
_GEOMETRY = ("pixels", "stops", "taps", "stride", "padding", "dilation")


def _to_image(axes: int) -> list[str]:
    """From a position `i` in the result and a tap `r` to the pixel `x`."""
    pixel = [f"const long long x{n} = i{n} * stride{n} - padding{n} + r{n} * dilation{n};" for n in range(axes)]
    return [*pixel, _is_inside(f"x{n} >= 0 && x{n} < pixels{n}" for n in range(axes))]


def _to_result(axes: int) -> list[str]:
    """From a pixel `x` and a tap `r` to the position `i` in the result."""
    position = [
        f"const long long reach{n} = x{n} + padding{n} - r{n} * dilation{n}, i{n} = reach{n} / stride{n};"
        for n in range(axes)
    ]
    bounds = (f"reach{n} >= 0 && i{n} < stops{n} && reach{n} % stride{n} == 0" for n in range(axes))
    return [*position, _is_inside(bounds)]


def _is_inside(conditions: Iterable[str]) -> str:
    return f"const bool is_inside = {' && '.join(conditions)};"


def _each(name: str, axes: int) -> list[str]:
    return [f"{name}{axis}" for axis in range(axes)]


def _ranges(index: str, length: str, axes: int) -> list[tuple[str, str]]:
    return list(zip(_each(index, axes), _each(length, axes), strict=True))


def _split(*indices: tuple[str, str]) -> list[str]:
    """Names the indices of `at`, given with their lengths from the outermost in."""
    steps = [f"const long long {name} = rest % {length}; rest /= {length};" for name, length in reversed(indices)]
    return ["long long rest = at;", *steps]


def _element(array: str, *indices: str) -> str:
    return f"{array}[{' + '.join(f'({index}) * {array}{axis}' for axis, index in enumerate(indices))}]"


def _numbers(axes: int, *arrays: str) -> list[str]:
    geometry = (number for name in _GEOMETRY for number in _each(name, axes))
    return declared([*_SIZES, *geometry, *(step for array in arrays for step in _each(array, 2 + axes))])


@cache
def unfolding_source(axes: int, dtype: DType, of_result: bool) -> str:
    """Fills [groups, positions, taps and channels] from images, or for the transposed convolution from a result."""
    kind, channels = stored_type(dtype), "outward" if of_result else "inward"
    position = _ranges("x", "pixels", axes) if of_result else _ranges("i", "stops", axes)
    element = _element("a", "n", f"g * {channels} + c", *_each("i" if of_result else "x", axes))
    return kernel_source(
        [f"{kind}* windows", f"const {kind}* a", *_numbers(axes, "a")],
        [
            every_element(),
            *_split(("g", "groups"), ("n", "batch"), *position, *_ranges("r", "taps", axes), ("c", channels)),
            *(_to_result if of_result else _to_image)(axes),
            f"windows[at] = is_inside ? {element} : 0;",
            "}",
        ],
    )


@cache
def recomputing_source(name: str, axes: int, dtype: DType, operands: DType, gradients: Gradients) -> str:
    """Sums each NaN of a result whose channels are last again: without the padding, and with a gradient's zeros."""
    image, result = ("n", "g * inward + c", *_each("x", axes)), ("n", "g * outward + k", *_each("i", axes))
    weight, taps = ("g * outward + k", "c", *_each("r", axes)), _ranges("r", "taps", axes)
    pixels, stops = _ranges("x", "pixels", axes), _ranges("i", "stops", axes)
    n, g, c, k = ("n", "batch"), ("g", "groups"), ("c", "inward"), ("k", "outward")
    if name == "convolve":
        own, summed, first, second = [n, *stops, g, k], [*taps, c], image, weight
    elif name == "conv_input_grad":
        own, summed, first, second = [n, *pixels, g, c], [*taps, k], result, weight
    else:
        own, summed, first, second = [g, k, *taps, c], [n, *stops], image, result
    given = stored_type(operands)
    return kernel_source(
        [f"{stored_type(dtype)}* result", f"const {given}* a", f"const {given}* b", *_numbers(axes, "a", "b")],
        [
            every_element(),
            f"if (!is_nan({loaded('result[at]', dtype)})) continue;",
            *_split(*own),
            "double total = 0;",
            *(f"for (long long {i} = 0; {i} < {length} && !is_nan(total); {i}++) {{" for i, length in summed),
            *(_to_result if name == "conv_input_grad" else _to_image)(axes),
            "if (!is_inside) continue;",
            f"const double p = {loaded(_element('a', *first), operands)};",
            f"const double q = {loaded(_element('b', *second), operands)};",
            add_term("p", "q", gradients),
            "}" * len(summed),
            f"result[at] = {stored('total', dtype)};",
            "}",
        ],
    )

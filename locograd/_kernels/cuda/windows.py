"""The CUDA source that a convolution needs besides its product: unfolding windows, and summing an element anew.

Both take `GEOMETRY` as parameters. The images are `height` by `width`, and what is made of them `rows` by `columns`.
"""

from functools import cache

from locograd._base.dtypes import DType
from locograd._kernels.cuda.compiler import declared, every_element, kernel_source
from locograd._kernels.cuda.expressions import loaded, stored, stored_type
from locograd._kernels.cuda.products import add_term
from locograd._ops.linalg.matrices import Gradients

GEOMETRY = ("taps_y", "taps_x", "stride_y", "stride_x", "top", "left", "dilation_y", "dilation_x")
_SIZES = ("count", "batch", "groups", "inward", "outward", "height", "width", "rows", "columns")  # channels of a group

# From a position (i, j) in the result and a tap (r, s) to the pixel (y, x), and the other way.
_TO_IMAGE = (
    "const long long y = i * stride_y - top + r * dilation_y, x = j * stride_x - left + s * dilation_x;\n"
    "const bool is_inside = y >= 0 && y < height && x >= 0 && x < width;"
)
_TO_RESULT = (
    "const long long down = y + top - r * dilation_y, across = x + left - s * dilation_x;\n"
    "const long long i = down / stride_y, j = across / stride_x;\n"
    "const bool is_inside = down >= 0 && across >= 0 && i < rows && j < columns"
    " && down % stride_y == 0 && across % stride_x == 0;"
)


def _split(*indices: tuple[str, str]) -> list[str]:
    """Names the indices of `at`, given with their lengths from the outermost in."""
    steps = [f"const long long {name} = rest % {length}; rest /= {length};" for name, length in reversed(indices)]
    return ["long long rest = at;", *steps]


def _element(array: str, *indices: str) -> str:
    return f"{array}[{' + '.join(f'({index}) * {array}{axis}' for axis, index in enumerate(indices))}]"


def _numbers(*arrays: str) -> list[str]:
    return declared([*_SIZES, *GEOMETRY, *(f"{array}{axis}" for array in arrays for axis in range(4))])


@cache
def unfolding_source(dtype: DType, of_result: bool) -> str:
    """Fills [groups, positions, taps and channels] from images, or for the transposed convolution from a result."""
    kind, channels = stored_type(dtype), "outward" if of_result else "inward"
    position = (("y", "height"), ("x", "width")) if of_result else (("i", "rows"), ("j", "columns"))
    element = _element("a", "n", f"g * {channels} + c", *("ij" if of_result else "yx"))
    return kernel_source(
        [f"{kind}* windows", f"const {kind}* a", *_numbers("a")],
        [
            every_element(),
            *_split(("g", "groups"), ("n", "batch"), *position, ("r", "taps_y"), ("s", "taps_x"), ("c", channels)),
            _TO_RESULT if of_result else _TO_IMAGE,
            f"windows[at] = is_inside ? {element} : 0;",
            "}",
        ],
    )


@cache
def recomputing_source(name: str, dtype: DType, operands: DType, gradients: Gradients) -> str:
    """Sums each NaN of a result whose channels are last again: without the padding, and with a gradient's zeros."""
    image, result = ("n", "g * inward + c", "y", "x"), ("n", "g * outward + k", "i", "j")
    weight, taps = ("g * outward + k", "c", "r", "s"), [("r", "taps_y"), ("s", "taps_x")]
    n, g, c, k = ("n", "batch"), ("g", "groups"), ("c", "inward"), ("k", "outward")
    if name == "convolve":
        own, summed, first, second = [n, ("i", "rows"), ("j", "columns"), g, k], [*taps, c], image, weight
    elif name == "conv_input_grad":
        own, summed, first, second = [n, ("y", "height"), ("x", "width"), g, c], [*taps, k], result, weight
    else:
        own, summed, first, second = [g, k, *taps, c], [n, ("i", "rows"), ("j", "columns")], image, result
    given = stored_type(operands)
    return kernel_source(
        [f"{stored_type(dtype)}* result", f"const {given}* a", f"const {given}* b", *_numbers("a", "b")],
        [
            every_element(),
            f"if (!is_nan({loaded('result[at]', dtype)})) continue;",
            *_split(*own),
            "double total = 0;",
            *(f"for (long long {i} = 0; {i} < {length} && !is_nan(total); {i}++) {{" for i, length in summed),
            _TO_RESULT if name == "conv_input_grad" else _TO_IMAGE,
            "if (!is_inside) continue;",
            f"const double p = {loaded(_element('a', *first), operands)};",
            f"const double q = {loaded(_element('b', *second), operands)};",
            add_term("p", "q", gradients),
            "}}}",
            f"result[at] = {stored('total', dtype)};",
            "}",
        ],
    )

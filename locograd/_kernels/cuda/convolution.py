"""Convolution and its adjoints on a GPU: by cuDNN, or else as one product over unfolded windows.

Results have their channels last in memory, which is how tensor cores read them.
"""

from math import prod
from typing import NamedTuple, TypeAlias

from locograd._backends.cuda import CupyNamespace
from locograd._backends.cuda.cudnn import ALIGNMENT
from locograd._backends.namespace import Array
from locograd._base.chunks import Shape, region_shape
from locograd._base.dtypes import FLOAT32, FLOATS, DType, accumulator
from locograd._graph import Place
from locograd._kernels.cuda.compiler import blocks_for, launch, steps_of
from locograd._kernels.cuda.fused_launch import converted
from locograd._kernels.cuda.products import plain_product
from locograd._kernels.cuda.windows import recomputing_source, unfolding_source
from locograd._ops.nn.convolution import ConvInputGrad, Convolve, ConvWeightGrad
from locograd._ops.nn.sliding import Sliding

Convolution: TypeAlias = Convolve | ConvInputGrad | ConvWeightGrad

_UNFOLDED_BYTES = 128 << 20  # at once, unless one image has more
_LONGEST_SUM = 1 << 16  # float32 terms that are left to cuDNN, which may add them one by one
_OPERATIONS: dict[type, tuple[str, str, str]] = {
    Convolve: ("conv_fprop", "image", "weight"),
    ConvInputGrad: ("conv_dgrad", "loss", "filter"),
    ConvWeightGrad: ("conv_wgrad", "image", "loss"),
}


class _Geometry(NamedTuple):
    """Of one chunk."""

    images: Shape
    result: Shape
    groups: int
    sliding: Sliding

    def numbers(self, count: int, batch: int) -> list[int]:
        """The parameters that the kernels of `windows` share."""
        images, result, groups, sliding = self
        sizes = [count, batch, groups, images[1] // groups, result[1] // groups, *images[2:], *result[2:]]
        return [*sizes, *sliding.kernel, *sliding.stride, *sliding.padding, *sliding.dilation]

    def padding_after(self) -> tuple[int, ...] | None:
        """What cuDNN needs to arrive at the result's size. None if the chunk has pixels that no window sees."""
        sliding, after = self.sliding, []
        for axis, (length, count) in enumerate(zip(self.images[2:], self.result[2:], strict=True)):
            before, stride = sliding.padding[axis], sliding.stride[axis]
            least = (count - 1) * stride + sliding.extent(axis) - length - before
            after.append(before if least <= before < least + stride else max(least, 0))
            if before < 0 or after[-1] >= least + stride:
                return None
        return tuple(after)


def convolve(op: Convolution, xp: CupyNamespace, place: Place, a: Array, b: Array, dtype: DType | None = None) -> Array:
    """With a `dtype` for the result, it uses tensor cores."""
    if a.dtype not in FLOATS or not (a.size and b.size and prod(place.shape)):
        return op.forward(xp, place, a, b).astype(dtype or a.dtype, copy=False)
    regions = {Convolve: (place.inputs[0], place.output), ConvInputGrad: (place.output, place.inputs[0])}
    images, made = regions.get(type(op), place.inputs)
    geometry = _Geometry(region_shape(images), region_shape(made), op.groups, op.sliding.between(images, made))
    result = _empty_channels_last(xp, place.shape, dtype or a.dtype)
    if not _by_cudnn(op, xp, geometry, a, b, result, dtype is not None):
        _by_unfolding(op, xp, geometry, a, b, result, dtype is not None)
    source = recomputing_source(op.name, op.sliding.ndim, result.dtype, a.dtype, op.gradients)
    numbers = [*geometry.numbers(result.size, geometry.images[0]), *steps_of(a), *steps_of(b)]
    launch(xp, source, blocks_for(result.size // 4 + 1), (result, a, b), numbers)
    return result


def _empty_channels_last(xp: CupyNamespace, shape: Shape, dtype: DType) -> Array:
    return _moved(xp.empty((shape[0], *shape[2:], shape[1]), dtype), -1, 1)


def _moved(x: Array, axis: int, to: int) -> Array:
    order = [other for other in range(x.ndim) if other != axis % x.ndim]
    order.insert(to % x.ndim, axis % x.ndim)
    return x.transpose(order)


def _channels_last(xp: CupyNamespace, x: Array) -> Array:
    """With the very strides of such an array: cuDNN tells the layout by those of axes of length one too."""
    last = _moved(x, 1, -1)
    last = xp.contiguous(last) if x.data.ptr % ALIGNMENT == 0 else last.copy()
    return _moved(last.reshape(-1).reshape(last.shape), -1, 1)


def _by_cudnn(
    op: Convolution, xp: CupyNamespace, geometry: _Geometry, a: Array, b: Array, result: Array, tensor_cores: bool
) -> bool:
    after, sliding = geometry.padding_after(), geometry.sliding
    is_long = isinstance(op, ConvWeightGrad) and b.size // b.shape[1] > _LONGEST_SUM
    if xp.thread.cudnn is None or after is None or (is_long and a.dtype == FLOAT32 and not tensor_cores):
        return False
    operation, first, second = _OPERATIONS[type(op)]
    # It gives its operands' type. For a result in float32, half types go as TF32, which holds them exactly.
    a, b = (_channels_last(xp, converted(xp, x, result.dtype)) for x in (a, b))
    options = {"pre_padding": sliding.padding, "post_padding": after, "stride": sliding.stride}
    return xp.run_cudnn(operation, {first: a, second: b}, [result], tensor_cores, dilation=sliding.dilation, **options)


def _by_unfolding(
    op: Convolution, xp: CupyNamespace, geometry: _Geometry, a: Array, b: Array, result: Array, tensor_cores: bool
) -> None:
    """`a` is unfolded, some images at a time."""
    groups, is_transposed = op.groups, isinstance(op, ConvInputGrad)
    positions = prod((geometry.images if is_transposed else geometry.result)[2:])
    depth = prod(op.sliding.kernel) * a.shape[1] // groups
    step = max(1, _UNFOLDED_BYTES // (groups * positions * depth * a.dtype.itemsize))
    if not isinstance(op, ConvWeightGrad):
        by_group, channels = b.reshape(groups, -1, *b.shape[1:]), (1, 2) if is_transposed else (2, 1)
        weights = by_group.transpose(0, *range(3, by_group.ndim), *channels).reshape(groups, depth, -1)
    total, last = None, _moved(result, 1, -1)
    for start in range(0, len(a), step):
        some = a[start : start + step]
        windows = xp.empty((groups, len(some) * positions, depth), a.dtype)
        numbers = [*geometry.numbers(windows.size, len(some)), *steps_of(some)]
        source = unfolding_source(op.sliding.ndim, a.dtype, is_transposed)
        launch(xp, source, blocks_for(windows.size), (windows, some), numbers)
        if isinstance(op, ConvWeightGrad):
            grads = _moved(b[start : start + step], 1, -1).reshape(len(some) * positions, groups, -1)
            part = plain_product(xp, grads.transpose(1, 2, 0), windows, accumulator(a.dtype), tensor_cores)
            total = part if total is None else xp.add(total, part, dtype=float)
        else:
            product = plain_product(xp, windows, weights, result.dtype, tensor_cores)
            last[start : start + step].reshape(len(some) * positions, groups, -1)[...] = product.swapaxes(0, 1)
    if total is not None:
        last[...] = converted(xp, total, result.dtype).reshape(last.shape)

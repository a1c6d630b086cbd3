"""Runs a convolution or a gradient of one by its cached plan.

Terms with a zero of a gradient are summed here too, and so may be those with a zero of the padding. So where such a
zero may have met something that is not finite, the op's own `forward` takes over.
"""

from collections.abc import Callable
from functools import cached_property, lru_cache
from math import prod

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.dtypes import DType
from locograd._graph import Place
from locograd._kernels.cpu.arrays import channels_first, channels_last
from locograd._kernels.cpu.convolution import direct
from locograd._kernels.cpu.convolution.bands import Geometry, Images
from locograd._kernels.cpu.convolution.program import HAS_ZERO, NOT_FINITE, Program
from locograd._kernels.cpu.convolution.winograd import plans as winograd
from locograd._ops.linalg.matrices import is_finite
from locograd._ops.nn.convolution import ConvInputGrad, Convolve, ConvWeightGrad


def convolve(op: Convolve | ConvInputGrad, xp: Namespace, place: Place, images: Array, weight: Array) -> Array:
    """Also the input's gradient."""
    if not (images.size and weight.size) or (op.gradients[1] and not is_finite(xp, images)):
        return op.forward(xp, place, images, weight)
    images, weight = _readable(xp, images), _readable(xp, weight)
    plan = _plan_at(op, place, images.dtype, images.shape, images.strides, weight.shape, weight.strides)
    if plan.wants_channels_last:
        return convolve(op, xp, place, channels_first(channels_last(xp, images)), weight)
    result = xp.empty(plan.stored, images.dtype)
    if not result.size:
        return channels_first(result)
    program = plan.fastest
    flags = program.run(xp, images, weight, result, NOT_FINITE | HAS_ZERO * (op.gradients[0] or plan.is_winograd))
    if flags == HAS_ZERO:
        if op.gradients[0] and not is_finite(xp, images):
            return op.forward(xp, place, images, weight)
        program = program if weight.any((0, 1)).all() else plan.direct
        flags = program.run(xp, images, weight, result, NOT_FINITE)
    if flags and program is not plan.direct:
        flags = plan.direct.run(xp, images, weight, result, NOT_FINITE)
    return op.forward(xp, place, images, weight) if flags else result.transpose(plan.back)


def conv_weight_grad(op: ConvWeightGrad, xp: Namespace, place: Place, x: Array, grad: Array) -> Array:
    if not (x.size and grad.size):
        return op.forward(xp, place, x, grad)
    x, grad = _readable(xp, x), _readable(xp, grad)
    plan = _plan_at(op, place, x.dtype, x.shape, x.strides, grad.shape, grad.strides)
    if plan.wants_channels_last:
        return conv_weight_grad(op, xp, place, *(channels_first(channels_last(xp, images)) for images in (x, grad)))
    result = xp.empty(plan.stored, x.dtype)
    flags = plan.fastest.run(xp, x, grad, result, NOT_FINITE)
    if flags and plan.is_winograd:
        flags = plan.direct.run(xp, x, grad, result, NOT_FINITE)
    return op.forward(xp, place, x, grad) if flags else result


def _readable(xp: Namespace, array: Array) -> Array:
    return array if array.flags.aligned else xp.copy_of(array)


class _Plan:
    """The programs for one geometry, each built when it is first needed, and how the result lies in memory."""

    def __init__(self, geometry: Geometry, stored: Shape, is_weight_grad: bool) -> None:
        self._geometry, self._is_weight_grad = geometry, is_weight_grad
        self.stored, self.back = stored, (0, len(stored) - 1, *range(1, len(stored) - 1))
        self.is_winograd = winograd.is_suitable(geometry)
        strides = {images.strides[1] for images in (geometry.source, geometry.target)}
        self.wants_channels_last = self.is_winograd and strides != {geometry.dtype.itemsize}

    @cached_property
    def direct(self) -> Program:
        return (direct.plan_weight_grad if self._is_weight_grad else direct.plan_convolution)(self._geometry)

    @cached_property
    def fastest(self) -> Program:
        if not self.is_winograd:
            return self.direct
        return (winograd.plan_weight_grad if self._is_weight_grad else winograd.plan_convolution)(self._geometry)


_plan_for: Callable[[Geometry, Shape, bool], _Plan] = lru_cache(maxsize=768)(_Plan)  # chunks inside an array share one


@lru_cache(maxsize=2048)
def _plan_at(op: Convolve | ConvInputGrad | ConvWeightGrad, place: Place, dtype: DType, *layouts: Shape) -> _Plan:
    """`layouts` are the shape and the strides of each operand."""
    shape, source = place.shape, Images(*layouts[:2])
    if isinstance(op, ConvWeightGrad):
        strides = tuple(prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
        geometry = Geometry(dtype, op.groups, op.sliding.between(*place.inputs), source, Images(*layouts[2:]), strides)
        return _plan_for(geometry, shape, True)
    is_transposed = isinstance(op, ConvInputGrad)
    sliding = op.sliding.between(*(place.inputs[0], place.output)[:: -1 if is_transposed else 1])
    target = Images.channels_last(shape, dtype)
    geometry = Geometry(dtype, op.groups, sliding, source, target, layouts[3], is_transposed)
    return _plan_for(geometry, (shape[0], *shape[2:], shape[1]), False)

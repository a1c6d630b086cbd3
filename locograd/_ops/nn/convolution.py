"""Convolution of images or volumes, and its two adjoints. The gradients of each are the other two, to any order."""

from dataclasses import dataclass, field
from math import prod

from locograd._backends.namespace import Array, Namespace
from locograd._base.chunks import Shape
from locograd._base.errors import ShapeError
from locograd._graph import KERNEL_FLOATS, Label, Node, Op, Place, Signature, Spec, apply
from locograd._ops.linalg.matrices import NEITHER, Gradients, matrix_product
from locograd._ops.nn.sliding import Sliding
from locograd._ops.summation import total_dtype


@dataclass(frozen=True)
class _Bilinear(Op):
    """Base of the three. Images are [batch, channels, *spatial axes]; weights are [out, in / groups, *window]."""

    sliding: Sliding
    groups: int
    gradients: Gradients = field(default=NEITHER, kw_only=True)
    positional = handwritten = True
    kernel_dtypes = KERNEL_FLOATS

    @property
    def _channels(self) -> tuple[Label | None, Label | None]:
        return ("in", "out") if self.groups == 1 else (None, None)

    @property
    def _weight_labels(self) -> tuple[Label | None, ...]:
        return (*self._channels[::-1], *[None] * self.sliding.ndim)

    def _by_group(self, images: Array) -> Array:
        """[batch, groups, channels of a group, *spatial axes]"""
        return images.reshape(len(images), self.groups, images.shape[1] // self.groups, *images.shape[2:])

    def _weight_by_group(self, weight: Array) -> Array:
        return weight.reshape(self.groups, len(weight) // self.groups, *weight.shape[1:])

    def _mix(self, xp: Namespace, matrices: Array, images: Array) -> Array:
        """Each group's channels times that group's matrix."""
        mixed = matrix_product(xp, xp.ascontiguousarray(matrices), _flat(images), self.gradients[::-1])
        return mixed.reshape(*mixed.shape[:3], *images.shape[3:])

    def _of_input(self, grad: Node, weight: Node, x: Node, gradients: Gradients) -> Node:
        op = ConvInputGrad(self.sliding, self.groups, x.shape[2:], gradients=gradients)
        return apply(op, grad, weight)

    def _of_weight(self, x: Node, grad: Node, gradients: Gradients) -> Node:
        return apply(ConvWeightGrad(self.sliding, self.groups, gradients=gradients), x, grad)

    def _convolve(self, x: Node, weight: Node, gradients: Gradients) -> Node:
        return apply(Convolve(self.sliding, self.groups, gradients=gradients), x, weight)


@dataclass(frozen=True)
class Convolve(_Bilinear):
    def signature(self, x: Spec, weight: Spec) -> Signature:
        if x.shape[1] != weight.shape[1] * self.groups:
            raise ShapeError(
                f"conv{self.sliding.ndim}d: input {x.shape} and weight {weight.shape} disagree on the input's "
                f"channels: {x.shape[1]} != {weight.shape[1] * self.groups}"
            )
        inward, outward = self._channels
        inputs = (("batch", inward, *self.sliding.windows()), self._weight_labels)
        shape = (x.shape[0], weight.shape[0], *self.sliding.output_size("conv", x.shape))
        return Signature(inputs, ("batch", outward, *self.sliding.labels), shape, x.dtype, "add")

    def forward(self, xp: Namespace, place: Place, x: Array, weight: Array) -> Array:
        result = xp.zeros(place.shape, total_dtype(x.dtype, prod(self.sliding.kernel)))
        images, results, weights = self._by_group(x), self._by_group(result), self._weight_by_group(weight)
        for tap, seen, seeing in self.sliding.between(place.inputs[0], place.output).taps(x.shape, result.shape):
            results[seeing] += self._mix(xp, weights[(..., *tap)], images[seen])
        return result.astype(x.dtype, copy=False)

    def backward(self, grad: Node, out: Node, x: Node, weight: Node) -> tuple[Node, Node]:
        first, second = self.gradients
        return self._of_input(grad, weight, x, (True, second)), self._of_weight(x, grad, (first, True))


@dataclass(frozen=True)
class ConvInputGrad(_Bilinear):
    """The transposed convolution: from the result's gradient and the weight, the gradient of images of `size`."""

    size: Shape

    def signature(self, grad: Spec, weight: Spec) -> Signature:
        inward, outward = self._channels
        inputs = (("batch", outward, *self.sliding.windows(inverse=True)), self._weight_labels)
        shape = (grad.shape[0], weight.shape[1] * self.groups, *self.size)
        return Signature(inputs, ("batch", inward, *self.sliding.labels), shape, grad.dtype, "add")

    def forward(self, xp: Namespace, place: Place, grad: Array, weight: Array) -> Array:
        x = xp.zeros(place.shape, total_dtype(grad.dtype, prod(self.sliding.kernel)))
        images, grads, weights = self._by_group(x), self._by_group(grad), self._weight_by_group(weight)
        for tap, seen, seeing in self.sliding.between(place.output, place.inputs[0]).taps(x.shape, grad.shape):
            images[seen] += self._mix(xp, weights[(..., *tap)].swapaxes(1, 2), grads[seeing])
        return x.astype(grad.dtype, copy=False)

    def backward(self, grad: Node, out: Node, y: Node, weight: Node) -> tuple[Node, Node]:
        first, second = self.gradients
        return self._convolve(grad, weight, (True, second)), self._of_weight(grad, y, (True, first))


@dataclass(frozen=True)
class ConvWeightGrad(_Bilinear):
    """From the images and the result's gradient, the gradient of the weight."""

    def signature(self, x: Spec, grad: Spec) -> Signature:
        inward, outward = self._channels
        inputs = (("batch", inward, *self.sliding.windows()), ("batch", outward, *self.sliding.labels))
        shape: Shape = (grad.shape[1], x.shape[1] // self.groups, *self.sliding.kernel)
        return Signature(inputs, self._weight_labels, shape, x.dtype, "add")

    def forward(self, xp: Namespace, place: Place, x: Array, grad: Array) -> Array:
        weight = xp.zeros(place.shape, x.dtype)
        images, grads, weights = self._by_group(x), self._by_group(grad), self._weight_by_group(weight)
        for tap, seen, seeing in self.sliding.between(*place.inputs).taps(x.shape, grad.shape):
            each = matrix_product(xp, _flat(grads[seeing]), _flat(images[seen]).swapaxes(2, 3), self.gradients[::-1])
            weights[(..., *tap)] = each.sum(0, dtype=total_dtype(x.dtype, len(x)))
        return weight

    def backward(self, grad: Node, out: Node, x: Node, y: Node) -> tuple[Node, Node]:
        first, second = self.gradients
        return self._of_input(y, grad, x, (second, True)), self._convolve(x, grad, (first, True))


def _flat(images: Array) -> Array:
    return images.reshape(*images.shape[:3], prod(images.shape[3:]))

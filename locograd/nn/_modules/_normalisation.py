"""Normalisation layers."""

from typing import Any, ClassVar

from locograd._base.chunks import as_shape
from locograd._base.dtypes import FLOAT32, HALVES, INT64, accumulator, as_dtype
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.creation import ones, zeros
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn import functional
from locograd.nn._arguments import Size, as_batch
from locograd.nn._layer import Layer
from locograd.nn._parameter import Parameter


class LayerNorm(Layer):
    """Gives the last axes, of `normalized_shape`, zero mean and unit variance; then scales and shifts them."""

    def __init__(
        self,
        normalized_shape: Size,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        *,
        dtype: Any = None,
    ) -> None:
        self.normalized_shape, self.eps, self.elementwise_affine = as_shape(normalized_shape), eps, elementwise_affine
        self.weight = Parameter(ones(self.normalized_shape), dtype=dtype) if elementwise_affine else None
        self.bias = Parameter(zeros(self.normalized_shape), dtype=dtype) if elementwise_affine and bias else None

    def forward(self, input: Any) -> Tensor:
        return functional.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Layer):
    """Gives the last axes, of `normalized_shape`, a mean square of one; then scales them."""

    def __init__(
        self, normalized_shape: Size, eps: float | None = None, elementwise_affine: bool = True, *, dtype: Any = None
    ) -> None:
        self.normalized_shape, self.eps, self.elementwise_affine = as_shape(normalized_shape), eps, elementwise_affine
        self.weight = Parameter(ones(self.normalized_shape), dtype=dtype) if elementwise_affine else None

    def forward(self, input: Any) -> Tensor:
        return functional.rms_norm(input, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Layer):
    """Normalises each group of channels of each row; then scales and shifts each channel."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        *,
        bias: bool = True,
        dtype: Any = None,
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ArgumentError(f"GroupNorm: {num_groups} groups do not divide {num_channels} channels")
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self.weight = Parameter(ones(num_channels), dtype=dtype) if affine else None
        self.bias = Parameter(zeros(num_channels), dtype=dtype) if affine and bias else None

    def forward(self, input: Any) -> Tensor:
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class LocalResponseNorm(Layer):
    """Divides each channel by a power of the mean square of `size` neighbouring ones."""

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        self.size, self.alpha, self.beta, self.k = size, alpha, beta, k

    def forward(self, input: Any) -> Tensor:
        return functional.local_response_norm(input, self.size, self.alpha, self.beta, self.k)


class _ChannelNorm(Layer):
    """The options, parameters and running statistics of batch and instance normalisation."""

    _never_half = ("running_mean", "running_var")  # they would stop short of the batches' statistics
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        *,
        bias: bool = True,
        dtype: Any = None,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = Parameter(ones(num_features), dtype=dtype) if affine else None
        self.bias = Parameter(zeros(num_features), dtype=dtype) if affine and bias else None
        dtype = FLOAT32 if dtype is None else accumulator(as_dtype(dtype))
        self.register_buffer("running_mean", zeros(num_features, dtype) if track_running_stats else None)
        self.register_buffer("running_var", ones(num_features, dtype) if track_running_stats else None)
        self.register_buffer("num_batches_tracked", zeros((), INT64) if track_running_stats else None)

    def reset_running_stats(self) -> None:
        """Forget the running mean and variance."""
        for buffer, value in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                buffer.copy_(value)


class _BatchNorm(_ChannelNorm):
    """Batch normalisation of inputs that have one of `_RANKS` axes, which `_LAYOUT` names in errors."""

    _RANKS: ClassVar[tuple[int, ...]]
    _LAYOUT: ClassVar[str]

    def forward(self, input: Any) -> Tensor:
        x = Tensor(node_of(input))
        if x.ndim not in self._RANKS:
            raise ShapeError(f"{type(self).__name__}: input {x.shape} is not {self._LAYOUT}")
        result = self._normalise(x)
        return result.astype(x.dtype) if self.weight is None and x.dtype in HALVES else result

    def _normalise(self, x: Tensor) -> Tensor:
        mean, variance, count = self.running_mean, self.running_var, self.num_batches_tracked
        if not self.training and mean is not None:
            return functional.batch_norm(x, mean, variance, self.weight, self.bias, eps=self.eps)
        if not self.track_running_stats or mean is None or count is None:
            return functional.batch_norm(x, None, None, self.weight, self.bias, True, eps=self.eps)
        momentum = 1 / (count + 1).astype(accumulator(mean.dtype)) if self.momentum is None else float(self.momentum)
        result = functional.batch_norm(x, mean, variance, self.weight, self.bias, True, momentum, self.eps)
        count.copy_(count + 1)
        return result


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of ``(batch, channels)`` or ``(batch, channels, length)`` over the batch.

    The statistics cover all locales, as with PyTorch's `SyncBatchNorm`. Eval mode uses running statistics, which with
    ``momentum=None`` are plain averages. Unlike PyTorch's, they stay in float32 when the layer is of a half type.
    """

    _RANKS, _LAYOUT = (2, 3), "(batch, channels) or (batch, channels, length)"


class BatchNorm2d(_BatchNorm):
    """`BatchNorm1d` for ``(batch, channels, height, width)`` images: its statistics cover all locales."""

    _RANKS, _LAYOUT = (4,), "(batch, channels, height, width)"


class BatchNorm3d(_BatchNorm):
    """`BatchNorm1d` for ``(batch, channels, depth, height, width)`` volumes: its statistics cover all locales."""

    _RANKS, _LAYOUT = (5,), "(batch, channels, depth, height, width)"


class _InstanceNorm(_ChannelNorm):
    _AXES: ClassVar[int]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        *,
        bias: bool = True,
        dtype: Any = None,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, bias=bias, dtype=dtype)

    def forward(self, input: Any) -> Tensor:
        node = node_of(input)
        return functional.instance_norm(
            Tensor(as_batch(type(self).__name__, node, self._AXES)),
            self.running_mean,
            self.running_var,
            self.weight,
            self.bias,
            self.training or not self.track_running_stats,
            self.momentum or 0.0,
            self.eps,
        ).reshape(node.shape)


class InstanceNorm1d(_InstanceNorm):
    """`InstanceNorm2d` for ``(batch, channels, length)``."""

    _AXES = 1


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each image. By default it has no parameters or running statistics."""

    _AXES = 2


class InstanceNorm3d(_InstanceNorm):
    """`InstanceNorm2d` for ``(batch, channels, depth, height, width)``."""

    _AXES = 3

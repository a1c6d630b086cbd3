"""Normalisation layers."""

from typing import Any, ClassVar

from locograd._base.chunks import as_shape
from locograd._base.dtypes import FLOAT32, HALVES, INT64, accumulator, as_dtype
from locograd._base.errors import ArgumentError, ShapeError
from locograd._functions.creation import ones, zeros
from locograd._tensor.tensor import Tensor, node_of
from locograd.nn import functional
from locograd.nn._arguments import Size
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

    def forward(self, x: Any) -> Tensor:
        return functional.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(Layer):
    """Gives the last axes, of `normalized_shape`, a mean square of one; then scales them."""

    def __init__(
        self, normalized_shape: Size, eps: float | None = None, elementwise_affine: bool = True, *, dtype: Any = None
    ) -> None:
        self.normalized_shape, self.eps, self.elementwise_affine = as_shape(normalized_shape), eps, elementwise_affine
        self.weight = Parameter(ones(self.normalized_shape), dtype=dtype) if elementwise_affine else None

    def forward(self, x: Any) -> Tensor:
        return functional.rms_norm(x, self.normalized_shape, self.weight, self.eps)


class GroupNorm(Layer):
    """Normalises each group of channels of each row; then scales and shifts each channel."""

    def __init__(
        self, num_groups: int, num_channels: int, eps: float = 1e-5, affine: bool = True, *, dtype: Any = None
    ) -> None:
        if num_groups < 1 or num_channels % num_groups:
            raise ArgumentError(f"GroupNorm: {num_groups} groups do not divide {num_channels} channels")
        self.num_groups, self.num_channels, self.eps, self.affine = num_groups, num_channels, eps, affine
        self.weight = Parameter(ones(num_channels), dtype=dtype) if affine else None
        self.bias = Parameter(zeros(num_channels), dtype=dtype) if affine else None

    def forward(self, x: Any) -> Tensor:
        return functional.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class _BatchNorm(Layer):
    """Batch normalisation of inputs that have one of `_RANKS` axes, which `_LAYOUT` names in errors."""

    _RANKS: ClassVar[tuple[int, ...]]
    _LAYOUT: ClassVar[str]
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
        dtype: Any = None,
    ) -> None:
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        self.weight = Parameter(ones(num_features), dtype=dtype) if affine else None
        self.bias = Parameter(zeros(num_features), dtype=dtype) if affine else None
        dtype = FLOAT32 if dtype is None else accumulator(as_dtype(dtype))
        self.register_buffer("running_mean", zeros(num_features, dtype) if track_running_stats else None)
        self.register_buffer("running_var", ones(num_features, dtype) if track_running_stats else None)
        self.register_buffer("num_batches_tracked", zeros((), INT64) if track_running_stats else None)

    def reset_running_stats(self) -> None:
        """Forget the running mean and variance."""
        for buffer, value in ((self.running_mean, 0), (self.running_var, 1), (self.num_batches_tracked, 0)):
            if buffer is not None:
                buffer.copy_(value)

    def forward(self, x: Any) -> Tensor:
        x = Tensor(node_of(x))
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

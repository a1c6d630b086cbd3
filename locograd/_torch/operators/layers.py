"""The operators of `torch.nn.functional`, which stay whole and so run as locograd's own layers do."""

from collections.abc import Callable
from functools import partial
from typing import Any

from locograd._tensor.tensor import Tensor
from locograd._torch.operators.registry import RULES, refuse, rule
from locograd.nn import functional as F

_REDUCTIONS = ("none", "mean", "sum")
# Their arguments have the same names here.
_ALIKE = (
    "linear relu relu6 silu mish sigmoid hardswish hardsigmoid hardtanh leaky_relu gelu glu softplus prelu softmax "
    "log_softmax rms_norm pad adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d celu selu "
    "hardshrink softshrink threshold pixel_shuffle pixel_unshuffle bilinear cosine_similarity"
)
RULES |= {name: getattr(F, name) for name in _ALIKE.split()} | {"log_sigmoid": F.logsigmoid}
RULES |= {"affine_grid_generator": F.affine_grid}


def _sliding(function: Callable[..., Any], **options: Any) -> Any:
    """In ATen, one number in a list stands for all axes, and an empty stride for the default."""
    lists = {name: value for name, value in options.items() if isinstance(value, list)}
    return function(**options | {name: x[0] if len(x) == 1 else tuple(x) or None for name, x in lists.items()})


_SLIDING = [f"{name}{axes}d" for name in ("conv", "conv_transpose", "max_pool", "avg_pool") for axes in (1, 2, 3)]
RULES |= {name: partial(_sliding, getattr(F, name)) for name in _SLIDING}
RULES |= {"col2im": partial(_sliding, F.fold), "im2col": partial(_sliding, F.unfold)}


def _resize(mode: str, input: Tensor, output_size: Any, scale_factors: Any, align_corners: Any = None) -> Any:
    return F.interpolate(input, output_size, scale_factors, mode, align_corners)


_MODES = ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "trilinear3d")
RULES |= {f"upsample_{name}.vec": partial(_resize, name[:-2]) for name in _MODES}


def _loss(function: Callable[..., Any], input: Tensor, target: Tensor, reduction: int, **options: Any) -> Any:
    return function(input, target, reduction=_REDUCTIONS[reduction], **options)


_LOSSES = "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits"
RULES |= {name: partial(_loss, getattr(F, name)) for name in _LOSSES.split()}
RULES |= {"cross_entropy_loss": partial(_loss, F.cross_entropy), "nll_loss_nd": partial(_loss, F.nll_loss)}


@rule("grid_sampler")
def _grid_sample(input: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Any:
    mode = ("bilinear", "nearest", "bicubic")[interpolation_mode]
    return F.grid_sample(input, grid, mode, ("zeros", "border", "reflection")[padding_mode], align_corners)


@rule("elu")
def _elu(input: Tensor, alpha: float, scale: float, input_scale: float) -> Any:
    refuse("a scale", (scale, input_scale) != (1, 1))
    return F.elu(input, alpha)


@rule("dropout")
def _dropout(input: Tensor, p: float, train: bool) -> Any:
    return F.dropout(input, p, train)


@rule("feature_dropout")
def _channel_dropout(input: Tensor, p: float, train: bool) -> Any:
    return F.dropout2d(input, p, train)


@rule("embedding")
def _embedding(weight: Tensor, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool) -> Any:
    refuse("scale_grad_by_freq", scale_grad_by_freq)
    return F.embedding(indices, weight, None if padding_idx < 0 else padding_idx, sparse=sparse)


@rule("one_hot")
def _one_hot(input: Tensor, num_classes: int) -> Any:
    return F.one_hot(input, num_classes)


@rule("layer_norm")
def _layer_norm(input: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float, cudnn_enable: bool) -> Any:
    return F.layer_norm(input, normalized_shape, weight, bias, eps)


@rule("group_norm")
def _group_norm(input: Tensor, num_groups: int, weight: Any, bias: Any, eps: float, cudnn_enabled: bool) -> Any:
    return F.group_norm(input, num_groups, weight, bias, eps)


@rule("batch_norm")
def _batch_norm(cudnn_enabled: bool, **options: Any) -> Any:
    return F.batch_norm(**options)


@rule("instance_norm")
def _instance_norm(cudnn_enabled: bool, **options: Any) -> Any:
    return F.instance_norm(**options)


@rule("scaled_dot_product_attention")
def _attention(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
    """Once the parameters are in half precision, a rotation in float32 may have widened the queries and keys."""
    return F.scaled_dot_product_attention(query.astype(value.dtype), key.astype(value.dtype), value, **options)

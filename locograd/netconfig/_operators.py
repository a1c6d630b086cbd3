"""What each type of operator computes. Each is called with its options, its parameters and its inputs."""

import math
from collections.abc import Callable
from functools import partial, reduce

from locograd import _functions as lg
from locograd._base.chunks import as_axis
from locograd._base.errors import ShapeError
from locograd._tensor.tensor import Tensor
from locograd.netconfig._fields import Fields
from locograd.netconfig._parameters import Parameters
from locograd.nn import functional as F

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "relu6": F.relu6,
    "sigmoid": F.sigmoid,
    "tanh": F.tanh,
}


def _activate(options: Fields, x: Tensor) -> Tensor:
    return _ACTIVATIONS[options.choice("activation", _ACTIVATIONS, "identity")](x)


def _flatten(x: Tensor) -> Tensor:
    return x.reshape(len(x), math.prod(x.shape[1:]))


def _channels(x: Tensor, groups: int = 1) -> int:
    if x.ndim != 4 or x.shape[1] % groups:
        divided = f", with channels that {groups} groups divide" if groups > 1 else ""
        raise ShapeError(f"input {x.shape} is not (batch, channels, height, width){divided}")
    return x.shape[1]


def _inner_product(options: Fields, parameters: Parameters, x: Tensor) -> Tensor:
    x, outputs = _flatten(x), options.integer("outputs")
    weight = parameters.get(0, (outputs, x.shape[1]), fan_in=x.shape[1])
    bias = parameters.get(1, (outputs,), fan_in=x.shape[1]) if options.flag("bias", True) else None
    return _activate(options, F.linear(x, weight, bias))


def _convolution(options: Fields, parameters: Parameters, x: Tensor, *, transposed: bool = False) -> Tensor:
    outward, groups, kernel = options.integer("channels_out"), options.integer("groups", 1), options.pair("kernel")
    stride, padding, dilation = options.pair("stride", 1), options.pair("pad", 0, 0), options.pair("dilate", 1)
    inward = _channels(x, groups)
    if outward % groups:
        raise ShapeError(f"{groups} groups do not divide channels_out, {outward}")
    shape = (inward, outward // groups, *kernel) if transposed else (outward, inward // groups, *kernel)
    fan_in = math.prod(shape[1:])
    weight = parameters.get(0, shape, fan_in=fan_in)
    bias = parameters.get(1, (outward,), fan_in=fan_in) if options.flag("bias", True) else None
    if transposed:
        extra = options.pair("output_pad", 0, 0)
        return _activate(options, F.conv_transpose2d(x, weight, bias, stride, padding, extra, groups, dilation))
    return _activate(options, F.conv2d(x, weight, bias, stride, padding, dilation, groups))


def _batch_norm(options: Fields, parameters: Parameters, x: Tensor) -> Tensor:
    shape = x.shape[1:2]
    mean, variance = (parameters.get(index, shape, fill=index, trained=False) for index in (0, 1))
    affine = options.flag("affine", True)
    scale, shift = (parameters.get(2, shape, fill=1), parameters.get(3, shape)) if affine else (None, None)
    training = not options.flag("use_global_stats", False) and parameters.training
    momentum, eps = options.number("momentum", 0.1), options.number("eps", 1e-5)
    return F.batch_norm(x, mean, variance, scale, shift, training, momentum, eps)


def _pooling(options: Fields, _: Parameters, x: Tensor) -> Tensor:
    _channels(x)
    window = options.pair("kernel"), options.pair("stride", 1), options.pair("pad", 0, 0)
    ceil_mode, counts_padding = options.flag("ceil_mode", False), options.flag("count_include_pad", False)
    if options.choice("mode", ("max", "avg"), "max") == "max":
        return F.max_pool2d(x, *window, ceil_mode=ceil_mode)
    return F.avg_pool2d(x, *window, ceil_mode, counts_padding)


def _global_pooling(options: Fields, _: Parameters, x: Tensor) -> Tensor:
    _channels(x)
    pool = x.max if options.choice("mode", ("max", "avg"), "max") == "max" else x.mean
    return pool((2, 3), keepdims=True)


def _elementwise(options: Fields, _: Parameters, x: Tensor, y: Tensor) -> Tensor:
    functions = {"sum": lg.add, "prod": lg.multiply, "max": lg.maximum}
    factors = options.number("coef1", 1), options.number("coef2", 1)
    terms = (term if factor == 1 else term * factor for term, factor in zip((x, y), factors, strict=True))
    return _activate(options, reduce(functions[options.choice("operation", functions, "sum")], terms))


def _labels(labels: Tensor) -> Tensor:
    return (labels.squeeze(1) if labels.shape[1:] == (1,) else labels).astype("int64")


def _loss_reduction(options: Fields) -> str:
    return options.choice("reduce", ("mean", "sum", "none"), "mean")


def _reduction(options: Fields, _: Parameters, x: Tensor) -> Tensor:
    method = options.choice("method", ("sum", "sumsq", "abssum", "mean"), "sum")
    start = options.axis("start_axis", 0)
    first = as_axis(start, x.ndim) if x.ndim else 0
    axes = (options.integers("dims") if "dims" in options else ()) or tuple(range(first, x.ndim))
    x = lg.square(x) if method == "sumsq" else abs(x) if method == "abssum" else x
    result = (x.mean if method == "mean" else x.sum)(axes, keepdims=options.flag("keep_dim", True))
    return result if (scale := options.number("output_scale", 1)) == 1 else result * scale


def _slice(options: Fields, _: Parameters, x: Tensor) -> Tensor:
    axis = as_axis(options.axis("dim", 1), x.ndim)
    begin, end = options.integer("begin", 0, 0), options.integer("end", -1, -1)
    end = x.shape[axis] if end == -1 else end
    if not begin <= end <= x.shape[axis]:
        raise ShapeError(f"{begin} to {end} does not lie within axis {axis} of shape {x.shape}")
    return x[(*[slice(None)] * axis, slice(begin, end))]


def _reshape(options: Fields, _: Parameters, x: Tensor) -> Tensor:
    lengths = options.integers("dims", -1)
    if 0 in lengths[x.ndim :]:
        raise ShapeError(f"dims {list(lengths)} keeps an axis that shape {x.shape} does not have")
    return x.reshape([length or x.shape[axis] for axis, length in enumerate(lengths)])


def _interpolation(options: Fields, _: Parameters, x: Tensor) -> Tensor:
    _channels(x)
    method = options.choice("method", ("nearest", "nearest-exact", "bilinear"))
    aligned = options.flag("align_corners", False)
    mode = partial(F.interpolate, x, mode=method, align_corners=aligned if method == "bilinear" else None)
    options.allow("out_h", "out_w")
    if "scale_y" in options or "scale_x" in options:
        return mode(scale_factor=(options.number("scale_y"), options.number("scale_x")))
    return mode((options.integer("out_h"), options.integer("out_w")))


def _parameter(options: Fields, parameters: Parameters) -> Tensor:
    dtype = options.dtype()
    trained = options.flag("is_trainable", True) and dtype.kind not in "iu"
    return parameters.get(0, options.integers("shape", 0), trained=trained, dtype=dtype)


# Each type's function, and its number of inputs; None for any.
OPERATORS: dict[str, tuple[Callable[..., Tensor], int | None]] = {
    "InnerProduct": (_inner_product, 1),
    "Convolution2D": (_convolution, 1),
    "TransposedConvolution2D": (partial(_convolution, transposed=True), 1),
    "BatchNorm": (_batch_norm, 1),
    "Pooling2D": (_pooling, 1),
    "GlobalPooling": (_global_pooling, 1),
    "Activation": (lambda o, _, x: _activate(o, x), 1),
    "Elementwise": (_elementwise, 2),
    "Softmax": (lambda o, _, x: (F.log_softmax if o.flag("log", False) else F.softmax)(x, 1), 1),
    "SoftmaxWithLoss": (lambda o, _, x, labels: F.cross_entropy(x, _labels(labels)), 2),
    "NLLLoss": (lambda o, _, x, labels: F.nll_loss(x, _labels(labels), reduction=_loss_reduction(o)), 2),
    "MSELoss": (lambda o, _, x, y: F.mse_loss(x, y, reduction=_loss_reduction(o)), 2),
    "Reduction": (_reduction, 1),
    "Concat": (lambda o, _, *parts: lg.concatenate(parts, o.axis("dim", 1)), None),
    "Slice": (_slice, 1),
    "Flatten": (lambda o, _, x: _flatten(x), 1),
    "Squeeze": (lambda o, _, x: x.squeeze((o.integers("dims") if "dims" in o else ()) or None), 1),
    "Reshape": (_reshape, 1),
    "Threshold": (lambda o, _, x: (x > o.number("threshold", 0)).astype(x.dtype), 1),
    "Hardtanh": (lambda o, _, x: F.hardtanh(x, o.number("min_val", -1), o.number("max_val", 1)), 1),
    "Abs": (lambda o, _, x: abs(x), 1),
    "Parameter": (_parameter, 0),
    "Interpolation": (_interpolation, 1),
}

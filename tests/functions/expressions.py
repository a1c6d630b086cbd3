"""Random expressions of two arrays, and their derivatives, for comparing one chunking with another."""

import numpy as np

import locograd as lg
from locograd.nn import functional
from tests.functions.generators import pick, some_call

_UNARY = ["abs", "square", "sqrt", "cbrt", "reciprocal", "negative", "nan_to_num"]
_UNARY += ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "arctan"]
_BINARY = ["add", "subtract", "multiply", "divide", "maximum", "minimum", "fmax", "hypot", "logaddexp", "arctan2"]
_REDUCTIONS = [nan + name for nan in ("", "nan") for name in ("sum", "prod", "mean", "var", "std", "max", "min")]
_REDUCTIONS += ["logsumexp"]
_RUNNING = ["cumsum", "cumprod", "nancumsum", "nancumprod"]
_ODDITIES = [[0.0], [0.0, np.nan], [0.0, np.inf, -np.inf], [0.0, np.nan, np.inf, -np.inf]]


def some_values(random, shape):
    """Few enough different ones for ties. Zeros, NaN and infinities take a random share of the places."""
    values = random.choice(random.uniform(-2, 2, 12), shape)
    is_odd = random.random(shape) < pick(random, [0.1, 0.1, 0.3, 0.3, 0.7, 1])
    return np.where(is_odd, random.choice(pick(random, _ODDITIES), shape), values)


def _some_step(random, shape, other):
    """A name, and a function of a value of `shape` and of an input of the shape `other`."""
    axis, keep = int(random.integers(len(shape))), bool(random.integers(2))
    axes, order = pick(random, [None, axis, axis]), pick(random, [None, 1, 3, np.inf])
    unary, binary, reduction, running = (pick(random, names) for names in (_UNARY, _BINARY, _REDUCTIONS, _RUNNING))
    places, mask = random.integers(np.prod(other), size=shape), random.random(shape) < 0.6
    exponent, rows = pick(random, [0.5, 1.5, 2, 3, -1]), random.integers(shape[axis], size=shape[axis])
    name, call = some_call(random, shape)

    def like(y):
        return y if other == shape else y.ravel()[places]

    families = [
        {unary: lambda x, y: getattr(lg, unary)(x), f"power {exponent}": lambda x, y: x**exponent},
        {binary: lambda x, y: getattr(lg, binary)(x, like(y))},
        {reduction: lambda x, y: getattr(lg, reduction)(x, axes, keepdims=True)},
        {
            f"{binary} {reduction}": lambda x, y: getattr(lg, binary)(
                like(y), getattr(lg, reduction)(x, axes, keepdims=True)
            ),
            f"norm {order}": lambda x, y: lg.linalg.norm(x, order, axis, keepdims=True),
            "softmax": lambda x, y: functional.softmax(x, axis),
            "log_softmax": lambda x, y: functional.log_softmax(x, axis),
        },
        {running: lambda x, y: getattr(lg, running)(x, axis)},
        {
            "where": lambda x, y: lg.where(mask, x, like(y)),
            "where finite": lambda x, y: lg.where(lg.isfinite(x), x, 0.5),
            "times mask": lambda x, y: x * mask,
            "mean where": lambda x, y: lg.mean(x, axes, keepdims=True, where=mask),
            "clip": lambda x, y: x.clip(-1, 0),
            "relu": lambda x, y: functional.relu(x),
        },
        {
            "matmul": lambda x, y: x[..., None, :] @ like(y)[..., None] if keep else x[None] @ like(y)[None].mT,
            "contraction": lambda x, y: lg.tensordot(x, like(y), (axis, axis))[None],
            "topk": lambda x, y: lg.topk(x, -(-shape[axis] // 2), axis, largest=keep)[0],
            "scatter_add": lambda x, y: lg.scatter_add(like(y), rows, x, axis),
            "at argmax": lambda x, y: lg.take_along_axis(like(y), x.argmax(axis, keepdims=True), axis) * x,
        },
        {name: lambda x, y: call(lg, x)},
    ]
    return pick(random, list(pick(random, families).items()))


def _some_loss(random):
    """A name, and a function that makes one number of a value and of weights of its shape."""
    losses = {
        "sum": lambda x, w: (x * w).sum(),
        "nansum": lambda x, w: lg.nansum(x * w),
        "nanmean": lambda x, w: lg.nanmean((x - w) ** 2),
        "root": lambda x, w: lg.sqrt(lg.nansum(x**2)),
        "logarithm": lambda x, w: lg.log(lg.nansum(x * x)),
        "over a count": lambda x, w: (x * w).sum() / (x > 0).sum(),
        "two sums": lambda x, w: lg.nansum(x * w) * lg.nanmax(x),
        "std": lambda x, w: lg.nanstd(x * w),
    }
    return pick(random, list(losses.items()))


def some_expression(random, shape):
    """Its steps' names, and a function of two tensors of `shape` that gives an array and a loss made from it."""
    names, steps, x = [], [], lg.zeros(shape)
    for _ in range(random.integers(1, 5)):
        name, step = _some_step(random, x.shape, shape)
        result = step(x, lg.zeros(shape))
        if 0 < result.ndim < 4 and 0 < result.size < 100:
            names, steps, x = [*names, name], [*steps, step], result
    name, loss = _some_loss(random)
    weights = random.uniform(0.5, 1.5, x.shape) * random.choice([-1, 1], x.shape)

    def expression(x, y):
        for step in steps:
            x = step(x, y)
        return x, loss(x, weights)

    return [*names, name], expression


def with_derivatives(expression, inputs, directions):
    """By name: the values, the gradients, and the Hessian times `directions` in reverse and in forward mode."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    value, loss = expression(*leaves)
    loss.backward()
    gradient = lg.grad(lambda x, y: expression(x, y)[1], (0, 1))

    def slope(x, y):
        return sum((part * direction).sum() for part, direction in zip(gradient(x, y), directions, strict=True))

    pairs = {
        "gradient": [lg.zeros_like(x) if x.grad is None else x.grad for x in leaves],
        "second derivative": lg.grad(slope, (0, 1))(*inputs),
        "jvp of the gradient": lg.jvp(gradient, inputs, directions)[1],
    }
    results = {"value": value, "loss": loss}
    results |= {f"{name} in {x}": part for name, pair in pairs.items() for x, part in zip("xy", pair, strict=True)}
    return dict(zip(results, lg.compute(*results.values()), strict=True))

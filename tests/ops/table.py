"""The table that every op is tested from. An op or an elementwise function without a row fails the suite."""

from itertools import accumulate, product

import numpy as np
import scipy.ndimage
import scipy.special

import locograd as lg
from locograd._graph import apply
from locograd._ops.math.elementwise import call
from locograd._ops.math.incomplete_gamma import GammaTail
from locograd.nn import functional
from tests.ops import complex_table, fft_table, linalg_table
from tests.ops.row import Row, between, called, flags, gappy, named, real, whole


def einsum(subscripts, *shapes):
    return Row(f"einsum {subscripts}", lambda m, *x: m.einsum(subscripts, *x), tuple(real(*shape) for shape in shapes))


def assigned(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def added_at(x, indices, values):
    x = x.copy()
    np.add.at(x, (slice(None), indices), values)
    return x


def windows(x, kernel, stride, padding, dilation, fill):
    """[batch, channel, row, column, window row, window column]"""
    padded = np.pad(x, [(0, 0), (0, 0), *[(pad, pad) for pad in padding]], constant_values=fill)
    extent = [(size - 1) * gap + 1 for size, gap in zip(kernel, dilation, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(padded, extent, (2, 3))
    return view[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]


def convolution(stride, padding, dilation, groups):
    def oracle(x, weight, bias):
        patches = np.split(windows(x, weight.shape[2:], stride, padding, dilation, 0), groups, 1)
        parts = [np.einsum("bchwij,ocij->bohw", *pair) for pair in zip(patches, np.split(weight, groups), strict=True)]
        return np.concatenate(parts, 1) + bias[:, None, None]

    return Row(
        f"conv2d {stride} {padding} {dilation} {groups}",
        lambda m, x, weight, bias: functional.conv2d(x, weight, bias, stride, padding, dilation, groups),
        (real(3, 4, 7, 8), real(6, 4 // groups, 3, 2), real(6)),
        oracle,
    )


def pooling(kernel, stride, padding, dilation):
    return Row(
        f"max_pool2d {kernel} {stride} {padding} {dilation}",
        lambda m, x, bias: functional.max_pool2d(functional.relu(x + bias), kernel, stride, padding, dilation),
        (real(3, 2, 7, 8), real(2, 1, 1)),
        lambda x, bias: windows(np.maximum(x + bias, 0), kernel, stride, padding, dilation, -np.inf).max((4, 5)),
    )


def cross_entropy(logits, labels):
    return -np.take_along_axis(scipy.special.log_softmax(logits, 1), labels[:, None], 1).mean()


def attention(name, *shapes, mask=None, is_causal=False):
    def oracle(query, key, value, mask=0.0):
        scores = query @ key.mT / np.sqrt(key.shape[-1]) + mask
        hidden = is_causal & ~np.tri(*scores.shape[-2:], dtype=bool)
        return scipy.special.softmax(np.where(hidden, -np.inf, scores), -1) @ value

    return Row(
        f"attention {name}",
        lambda m, *x: functional.scaled_dot_product_attention(*x, is_causal=is_causal),
        tuple(real(*shape) for shape in [*shapes, *[mask] * bool(mask)]),
        oracle,
    )


def recurrent(kind, gates, step):
    """One layer of width 3, whose `step` gives the new (h, c) from the two kinds of gates and the old (h, c)."""
    names = ["weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"]

    def function(m, x, first, *weights):
        layer = getattr(lg.nn, kind)(2, 3, dtype="float64")
        vars(layer).update(zip(names, weights, strict=True))
        return layer(x, (first, first * 2) if kind == "LSTM" else first)[0]

    def oracle(x, first, w_ih, w_hh, b_ih, b_hh):
        h, c, outputs = first[0], first[0] * 2, []
        for row in x:
            h, c = step(np.split(row @ w_ih.T + b_ih, gates, 1), np.split(h @ w_hh.T + b_hh, gates, 1), h, c)
            outputs.append(h)
        return np.stack(outputs)

    shapes = [(2, 5, 2), (1, 5, 3), (3 * gates, 2), (3 * gates, 3), (3 * gates,), (3 * gates,)]
    return Row(kind, function, tuple(real(*shape) for shape in shapes), oracle)


def gru_step(x, r, h, c):
    reset, update = scipy.special.expit(np.add(x, r)[:2])
    return (1 - update) * np.tanh(x[2] + reset * r[2]) + update * h, c


def lstm_step(x, r, h, c):
    i, f, _, o = scipy.special.expit(np.add(x, r))
    c = f * c + i * np.tanh(x[2] + r[2])
    return o * np.tanh(c), c


def definite(m, a):
    return a @ a.mT + 3 * m.eye(a.shape[-1])


def dense(rows, columns, values):
    matrix = np.zeros((4, 5))
    np.add.at(matrix, (rows, columns), values)
    return matrix


class SumOfCubes(lg.Op):
    signature = "ij->i combine=add"

    def forward(self, xp, x):
        return xp.sum(xp.power(x, 3), 1)

    def backward(self, grad, out, x):
        return 3 * x * x * grad[:, None]


def states(first, rows):
    return np.stack(list(accumulate(rows, lambda state, row: np.tanh(state + row), initial=first)))


ELEMENTWISE = [
    *named("negative positive absolute sign floor square exp sin cos tanh isnan isfinite", real(4, 5)),
    *named("sqrt log log1p log2", between(0.5, 2, 4, 5)),
    *named("add subtract multiply maximum minimum logaddexp", real(3, 1, 5), real(4, 5)),
    *named("divide power remainder floor_divide", between(0.5, 4, 4, 5), between(0.5, 2, 4, 1)),
    *named("equal not_equal less less_equal greater greater_equal", whole(0, 3, 4, 5), whole(0, 3, 5, dtype="uint8")),
    *named("logical_and logical_or", flags(4, 5), whole(0, 2, 5)),
    *named("logical_not invert", flags(4, 5)),
    *named("bitwise_and bitwise_or bitwise_xor left_shift right_shift", whole(0, 99, 4, 5), whole(0, 5, 5)),
    *named("ceil trunc rint round exp2 expm1 sinh cosh arctan arcsinh deg2rad rad2deg isinf signbit", real(4, 5)),
    *named("tan arcsin arccos arctanh", between(-0.9, 0.9, 4, 5)),
    *named("log10 arccosh cbrt reciprocal", between(1.5, 3, 4, 5)),
    *named("arctan2 hypot copysign fmax fmin fmod nextafter", real(4, 5), real(5)),
    *named("logical_xor isclose", flags(4, 5), whole(0, 2, 5)),
    *named("clip", real(4, 5), between(-1, 0, 5), between(0, 1, 4, 1)),
    *named("nan_to_num", gappy(4, 5)),
    Row("erf", lambda m, x: lg.erf(x), (between(-3, 3, 4, 5),), scipy.special.erf),
    Row("sigmoid", lambda m, x: lg.Tensor(call("sigmoid", x._node)), (between(-9, 9, 4, 5),), scipy.special.expit),
    Row("gelu", lambda m, x: functional.gelu(x), (between(-5, 5, 4, 5),), lambda x: x * scipy.special.ndtr(x)),
    Row(
        "tanh gelu",
        lambda m, x: functional.gelu(x, "tanh"),
        (between(-5, 5, 4, 5),),
        lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
    ),
    *named("where", flags(4, 5), real(4, 5), real(5)),
    Row("operators", lambda m, x, y: -(2 - x) * abs(y) / 3 + 1 / (y**2 + 1) + 2**x, (real(4, 5), real(5))),
    Row("astype", lambda m, x, n: x * n.astype("float32"), (real(4, 5), whole(0, 9, 4, 5, dtype="uint8"))),
    Row("relu", lambda m, x: functional.relu(x), (real(4, 5),), lambda x: np.maximum(x, 0)),
]

REDUCTIONS = [
    *(
        Row(
            f"{name} {axis} {keep}",
            lambda m, x, name=name, axis=axis, keep=keep: getattr(m, name)(x, axis, keepdims=keep),
            (flags(3, 4, 2) if name in ("any", "all") else real(3, 4, 5),),
        )
        for name in ("sum", "mean", "max", "min", "var", "std", "any", "all", "argmax", "argmin")
        for axis, keep in ((None, False), (1, True), (-1 if name.startswith("arg") else (0, 2), False))
    ),
    *(called(name, axis, on=real(4, 5)) for name in ("prod", "cumsum", "cumprod") for axis in (None, 0)),
    called("cumprod", 1, on=between(0.5, 1.5, 2, 14)),
    Row(
        "products with zeros", lambda m, x, k: (x * k).prod(1)[:, None] + (x * k).cumprod(1), (real(4, 5), flags(4, 5))
    ),
    *(
        called(f"nan{name}", 1, on=gappy(4, 5))
        for name in ("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "cumsum", "cumprod")
    ),
    called("nanmean", on=gappy(4, 5)),
    called("count_nonzero", 0, on=whole(0, 2, 4, 5)),
    Row("sum where", lambda m, x, k: m.sum(x, 1, where=k, initial=2.0), (real(4, 5), flags(5))),
    Row("sum of bytes", lambda m, x: x.sum(0), (whole(200, 256, 9, 2, dtype="uint8"),)),
    Row("first of tied maxima", lambda m, x: x.argmax(1), (whole(0, 2, 4, 9),)),
    Row("logsumexp", lambda m, x: lg.logsumexp(x, 1), (real(3, 6),), lambda x: scipy.special.logsumexp(x, 1)),
    Row("centred", lambda m, x, w: (((x - x.mean(0)) @ w) ** 2).mean(), (real(9, 4), real(4))),
    Row("ratio of sums", lambda m, x, y: (x * y).sum() / (y * y).sum() + x.mean(), (real(9), real(9))),
]

PRODUCTS = [
    Row(f"matmul {a} {b}", lambda m, x, y: x @ y, (real(*a), real(*b)))
    for a, b in [*product([(4,), (3, 4), (2, 3, 4)], [(4,), (4, 5), (2, 4, 5)]), ((2, 1, 3, 4), (1, 3, 4, 2))]
] + [Row("gram", lambda m, x: x.T @ x + (x @ x.T), (real(5, 5),))]

PRODUCTS += [
    *named("dot outer", real(2, 4), real(3, 4, 2)),
    Row("tensordot", lambda m, x, y: m.tensordot(x, y, ([2, 0], [0, 1])), (real(3, 2, 4), real(4, 3, 5))),
    einsum("ij,jk,kl,l", (3, 4), (4, 2), (2, 5), (5,)),
    einsum("...ii,...j->j...", (2, 1, 3, 3), (4, 5)),
    einsum("iji->j", (4, 3, 4)),
    Row(
        "knn",
        lambda m, query, data: lg.learn.knn(query, data, 2)[0],
        (real(3, 9), real(5, 9)),
        lambda query, data: np.sort(np.linalg.norm(query[:, None] - data, axis=2), 1)[:, :2],
    ),
]

SHIFTS = [
    called("flip", on=real(5, 4)),
    called("roll", (2, -7), (0, 1), on=real(7, 6)),
    called("roll", 5, on=real(4, 3)),
    called("diff", 2, 0, on=real(7, 3)),
    called("diff", prepend=1.0, on=real(3, 6)),
    *(
        called("pad", ((2, 1), (0, 9)), mode, on=real(5, 4))
        for mode in ("constant", "edge", "linear_ramp", "mean", "maximum", "reflect", "symmetric", "wrap")
    ),
    called("pad", ((2, 1), (8, 9)), "reflect", reflect_type="odd", on=real(5, 4)),
    Row(
        "sliding_window_view",
        lambda m, x: np.lib.stride_tricks.sliding_window_view(x, (3, 5), (0, 1)),
        (real(8, 6),),
    ),
    Row(
        "patches",
        lambda m, x: (p := lg.Patches(lg.zeros((2, 1, 7), chunks=(1, 1, 4)), (3,), 2)).merge(p.extract(x) ** 2),
        (real(2, 3, 7),),
        np.square,
    ),
    Row("rolling mean", lambda m, x: np.lib.stride_tricks.sliding_window_view(x, 4, 0).mean(-1), (real(9, 2),)),
    called("tile", (2, 1, 3), on=real(3, 4)),
    called("repeat", 3, 0, on=real(4, 3)),
    called("repeat", [2, 0, 1, 3], 1, on=real(3, 4)),
    called("tril", -1, on=real(2, 4, 5)),
    called("triu", 1, on=real(4)),
    called("diagonal", 1, 2, 0, on=real(6, 2, 4)),
    called("trace", -2, on=real(6, 5)),
]

SELECTIONS = [
    called("sort", on=real(3, 7)),
    called("argsort", 0, kind="stable", on=whole(0, 3, 9, 2)),
    Row("topk", lambda m, x: lg.topk(x, 3)[0], (real(3, 9),), lambda x: -np.sort(-x)[:, :3]),
    Row("searchsorted", lambda m, x: m.searchsorted(m.arange(9), x, "right"), (whole(-1, 10, 3, 4),)),
    Row("take_along_axis", lambda m, x, i: m.take_along_axis(x, i, 1), (real(3, 6, 1), whole(-6, 6, 1, 4, 2))),
    Row(
        "scatter_add",
        lambda m, *x: lg.scatter_add(*x, axis=1),
        (real(3, 5), whole(-5, 5, 7), real(3, 7)),
        added_at,
    ),
    Row("index by a list", lambda m, x: x[[0, 0, 2, 5]][:, [3, 0, -1]], (real(6, 4),)),
    Row("index by two", lambda m, x, i, j: x[i, 1:, j], (real(4, 3, 5), whole(-4, 4, 3, 1), whole(0, 5, 2))),
    Row("index by a mask", lambda m, x, k: x[:, k], (real(3, 9), flags(9))),
    Row("index by a mask of two axes", lambda m, x, k: x[k], (real(4, 3, 2), flags(4, 3))),
    Row("assign to a slice", lambda m, x, v: assigned(x, np.s_[5:0:-2, 1], v), (real(7, 4), real(3))),
    Row("assign a row to rows", lambda m, x, v: assigned(x, np.s_[1:6, None, ::-1], v), (real(7, 4), real(4))),
    Row("assign by indices", lambda m, *x: assigned(*x), (real(4, 3), whole(-4, 4, 6), real(6, 3))),
    Row("assign one value by a mask", lambda m, *x: assigned(*x), (real(4, 3), flags(4, 3), real())),
    Row("assign by a mask", lambda m, x, k, y: assigned(x, k, y[k]), (real(7, 2), flags(7), real(7, 2))),
    Row(
        "layer_slice",
        lambda m, x, y: lg.layer_slice(x, y, np.s_[1:4, ::2]),
        (real(5, 4), real(5, 4)),
        lambda x, y: assigned(x, np.s_[1:4, ::2], y[1:4, ::2]),
    ),
]

SHAPES = [
    called("moveaxis", (0, 1), (-1, 0), on=real(3, 4, 5)),
    Row("split", lambda m, x: m.split(x, [2, 5])[1] * m.split(x, 2)[1], (real(6, 2),)),
    Row("eye and linspace", lambda m, x: m.eye(3, 4, 1) + m.linspace(x, 2, 3), (real(4),)),
    *(
        Row(f"reshape {shape}", lambda m, x, shape=shape: x.reshape(shape) * 2, (real(4, 6, 2),))
        for shape in [(-1,), (4, 12), (24, 2), (2, 2, 1, 12), (6, 8), (3, 16)]
    ),
    Row("transpose", lambda m, x: x.transpose(2, 0, 1).mT, (real(3, 4, 5),)),
    Row("broadcast_to", lambda m, x: m.broadcast_to(x, (2, 4, 3, 5)), (real(4, 1, 5),)),
    Row("squeeze", lambda m, x: m.expand_dims(x.squeeze(), (0, 2)), (real(4, 1, 5),)),
    Row("concatenate", lambda m, x, y: m.concatenate([x, y, x[:, :0], x], 1), (real(3, 4), real(3, 5))),
    Row("stack", lambda m, x, y: m.stack([x, y], -1), (real(3, 4), real(3, 4))),
    Row("rechunk", lambda m, x: x.rechunk((3, -1)).rechunk({1: 2}), (real(7, 5),), lambda x: x),
    Row("arange", lambda m, x: x * m.arange(2, 23, 3), (real(2, 7),)),
    Row("empty", lambda m, x, y: (x @ y) + x.sum(1, keepdims=True), (real(3, 0), real(0, 2))),
    *(
        Row(f"index {index}", lambda m, x, index=index: x[index], (real(9, 8),))
        for index in [np.s_[2:7], np.s_[::3, 1::2], np.s_[::-1], np.s_[7:0:-3, -1], np.s_[None, ..., 3], np.s_[4:4]]
    ),
    Row("shifted", lambda m, x: (x[1:] - x[:-1]) * x[:-1], (real(9, 3),)),
    Row("take", lambda m, x, i: m.take(x, i, 1), (real(3, 6, 2), whole(-6, 6, 4, 2))),
    Row(
        "sparse embedding",
        lambda m, x, i: functional.embedding(i, x, sparse=True),
        (real(6, 3), whole(0, 6, 4, 2)),
        lambda x, i: x[i],
    ),
]

NETWORKS = [
    recurrent("GRU", 3, gru_step),
    recurrent("LSTM", 4, lstm_step),
    Row(
        "layer norm",
        lambda m, x, w: functional.layer_norm(x, 5, w),
        (real(3, 5), real(5)),
        lambda x, w: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * w,
    ),
    attention("causal", (3, 19, 4), (3, 21, 4), (3, 21, 5), is_causal=True),
    attention("with a learned bias", (3, 2, 5, 4), (2, 6, 4), (3, 1, 6, 3), mask=(2, 1, 6)),
    convolution((1, 1), (1, 1), (1, 1), 1),
    convolution((2, 3), (2, 0), (1, 2), 1),
    convolution((1, 2), (0, 1), (2, 1), 2),
    Row(
        "interpolate",
        lambda m, x: functional.interpolate(x, 11, mode="linear"),
        (real(2, 2, 7),),
        lambda x: scipy.ndimage.zoom(x, (1, 1, 11 / 7), order=1, mode="nearest", grid_mode=True),
    ),
    pooling((2, 2), (2, 2), (0, 0), (1, 1)),
    pooling((3, 2), (2, 1), (1, 1), (1, 2)),
    Row(
        "linear", lambda m, *x: functional.linear(*x), (real(2, 5, 4), real(3, 4), real(3)), lambda x, w, b: x @ w.T + b
    ),
    Row("softmax", lambda m, x: functional.softmax(x, 0), (real(5, 3),), lambda x: scipy.special.softmax(x, 0)),
    Row(
        "binary_cross_entropy",
        lambda m, *x: functional.binary_cross_entropy(*x),
        (between(0.1, 0.9, 7), between(0, 1, 7)),
        lambda p, y: -(y * np.log(p) + (1 - y) * np.log1p(-p)).mean(),
    ),
    Row("cross_entropy", lambda m, *x: functional.cross_entropy(*x), (real(7, 4), whole(0, 4, 7)), cross_entropy),
    Row(
        "mse_loss", lambda m, *x: functional.mse_loss(*x), (real(7, 2), real(7, 2)), lambda x, y: ((x - y) ** 2).mean()
    ),
]

LINEAR_ALGEBRA = [
    Row("solve stacks", lambda m, a, b: m.linalg.solve(definite(m, a), b), (real(2, 3, 3), real(3, 1, 3, 2))),
    Row("inv of cholesky", lambda m, a: m.linalg.inv(m.linalg.cholesky(definite(m, a))), (real(4, 4),)),
    Row("slogdet", lambda m, a: m.linalg.slogdet(a)[1], (real(2, 3, 3),)),
    Row("nuclear norm", lambda m, a: m.linalg.norm(a, "nuc"), (real(4, 3),)),
    *(
        Row(f"lstsq {left} {right}", lambda m, a, b: m.linalg.lstsq(a, b)[0], (real(*left), real(*right)))
        for left, right in [((14, 2), (14,)), ((9, 2), (9, 3)), ((2, 4), (2,))]
    ),
    Row(
        "solve_triangular",
        lambda m, a, b: lg.linalg.solve_triangular(a, b, lower=True),
        (between(1, 2, 3, 3), real(2, 3, 2)),
        lambda a, b: np.linalg.solve(np.tril(a), b),
    ),
    Row(
        "sparse product",
        lambda m, i, j, values, x: lg.sparse_coo(lg.stack([i, j]), values, (4, 5)) @ x,
        (whole(0, 4, 9), whole(0, 5, 9), real(9), real(5, 2)),
        lambda i, j, values, x: dense(i, j, values) @ x,
    ),
]


def segment_oracle(function, empty):
    return lambda x, ids: np.stack(
        [function(x[ids == i], 0) if i in ids else np.full(x.shape[1:], empty, x.dtype) for i in range(5)]
    )


# The ops that only the functions of `composed_table.py` use.
def gamma_tail(m, a, y):
    return lg.Tensor(apply(GammaTail(0, 0), a._node, y._node))


def gamma_tail_oracle(a, y):
    z = np.exp(y)
    mass = np.where(z > a + 1, scipy.special.gammaincc(a, z), -scipy.special.gammainc(a, z))
    return mass * np.exp(z - a * y + scipy.special.gammaln(a))


SCIENCE = [
    Row("gammaln", lambda m, x: lg.special.gammaln(x), (between(0.2, 12, 6),), scipy.special.gammaln),
    Row("gamma tail", gamma_tail, (between(0.2, 3, 3, 4), between(-2, 2.5, 4)), gamma_tail_oracle),
    Row("frexp", lambda m, x: m.concatenate(m.frexp(x)), (between(-9, 9, 6),)),
    *named("convolve", real(7), real(3)),
    *named("ldexp", real(6), whole(-3, 4, 6)),
    *named("gcd", whole(-20, 20, 6), whole(-20, 20, 6)),
    Row(
        "segment_max",
        lambda m, x, ids: lg.maximum(lg.segment_max(x, ids, 5), -9),
        (real(8, 2), whole(-1, 4, 8)),
        segment_oracle(np.max, -9),
    ),
]

TRANSFORMS = [
    Row("an op of one's own", lambda m, x: SumOfCubes()(x), (real(4, 5),), lambda x: (x**3).sum(1)),
    Row("checkpoint", lambda m, x: lg.checkpoint(lambda y: y * m.sin(y))(x), (real(6),), lambda x: x * np.sin(x)),
    Row(
        "scan",
        lambda m, first, rows: lg.scan(lambda state, row: (m.tanh(state + row), state), first, rows)[1],
        (real(4), real(3, 4)),
        lambda first, rows: states(first, rows)[:-1],
    ),
]

# These are defined by their chunks, so they cannot be evaluated whole.
BLOCKWISE = [
    Row(
        "map_overlap",
        lambda m, x: lg.map_overlap(lambda b: b * m.roll(b, 1, 0), x.rechunk(3), depth=1, boundary="wrap"),
        (real(6),),
        lambda x: x * np.roll(x, 1),
    ),
]

ROWS = [*ELEMENTWISE, *REDUCTIONS, *PRODUCTS, *SHAPES, *SHIFTS, *SELECTIONS, *NETWORKS]
ROWS += [*LINEAR_ALGEBRA, *SCIENCE, *TRANSFORMS, *BLOCKWISE]
ROWS += [*complex_table.OPS, *linalg_table.OPS, *fft_table.OPS]

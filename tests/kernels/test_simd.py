"""The kernels' own transcendental functions are within a few units in the last place, and right at the edges."""

import math

import numpy as np
import pytest

from locograd._backends.namespace import HOST
from locograd._kernels import FusedKernel, FusedOp
from locograd._ops.math.elementwise import FUNCTIONS

# The oracle, which is given wider floats where the platform has them, and the error allowed in units in the last place.
ORACLES = {
    "exp": (np.exp, 1.5),
    "expm1": (np.expm1, 2.5),
    "log": (np.log, 1.5),
    "log1p": (np.log1p, 2),
    "tanh": (np.tanh, 3),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3),
    "erf": (lambda x: np.array([math.erf(v) for v in x.astype(float).tolist()]), 2.5),
}
both_floats = pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, 1, np.inf, np.nan, info.max, info.smallest_normal, info.smallest_subnormal, info.eps]
    return np.array([*sizes, *np.negative(sizes), -1 + info.eps], dtype)


@both_floats
def test_errors_and_special_values(dtype):
    random, reach = np.random.default_rng(0), 1.2 * np.log(np.finfo(dtype).max)
    any_bits = random.integers(0, 256, 20_000 * dtype.itemsize, "uint8").view(dtype)
    spans = [random.uniform(-size, size, 20_000).astype(dtype) for size in (1, 5, reach)]
    x = np.concatenate([edges(dtype), any_bits, *spans, edges(dtype)])  # the last few are not in a vector
    chain = FusedKernel(tuple(FusedOp(name, dtype, (0,)) for name in ORACLES), tuple(range(1, 1 + len(ORACLES))))
    for (name, (oracle, allowed)), result in zip(ORACLES.items(), chain(HOST, x), strict=True):
        with np.errstate(all="ignore"):
            exact = oracle(x.astype(np.longdouble))
            rounded = exact.astype(dtype)
            unit = np.spacing(np.minimum(np.abs(rounded), np.finfo(dtype).max / 2) * dtype.type(1))
            errors = np.abs(result - exact) / np.where(np.abs(rounded) > np.finfo(dtype).max / 2, 2 * unit, unit)
        special = ~np.isfinite(rounded) | (x == 0) | np.isinf(x)
        np.testing.assert_array_equal(result[special], rounded[special], name)
        assert (np.signbit(result) == np.signbit(rounded))[~np.isnan(rounded)].all(), name
        # The logistic function, as in PyTorch, gives zero where it would be subnormal.
        counted = ~special & ((name != "sigmoid") | (rounded >= np.finfo(dtype).smallest_normal))
        assert errors[counted].max() <= allowed + (np.finfo(np.longdouble).eps == np.finfo(dtype).eps), name


@both_floats
def test_the_composed_functions_give_what_their_forward_gives(dtype):
    values = np.concatenate([edges(dtype), np.linspace(-30, 30, 100, dtype=dtype)])
    x, y = np.repeat(values, len(values)), np.tile(values, len(values))
    links = (FusedOp("logaddexp", dtype, (0, 1)), FusedOp("gelu", dtype, (0,)), FusedOp("tanh_gelu", dtype, (0,)))
    assert {name for name, row in FUNCTIONS.items() if row.approximation} == {
        *ORACLES,
        *(link.function for link in links),
    }
    with np.errstate(all="ignore"):
        expected = np.logaddexp(x, y), *(FUNCTIONS[link.function].forward(HOST, x) for link in links[1:])
    eps = np.finfo(dtype).eps
    for result, wanted in zip(FusedKernel(links, (2, 3, 4))(HOST, x, y), expected, strict=True):
        np.testing.assert_allclose(result, wanted, rtol=4 * eps, atol=4 * eps, strict=True)

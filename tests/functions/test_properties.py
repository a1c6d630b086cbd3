"""Random calls and programs agree with NumPy and with finite differences, under any chunks and placement."""

import numpy as np
import pytest

import locograd as lg
from locograd._functions.dispatch.registry import NUMPY_FUNCTIONS
from tests.functions.generators import (
    CALLS,
    LOCALES,
    anywhere,
    pick,
    quietly,
    some_call,
    some_index,
    some_shape,
    with_item,
)
from tests.support import assert_same

DTYPES = ["bool", "int8", "int32", "int64", "uint8", "uint64", "float16", "float32", "float64"]
TOLERANCES = {"float16": 2e-2, "float32": 1e-5}
UFUNCS = sorted(ufunc.__name__ for ufunc in NUMPY_FUNCTIONS if isinstance(ufunc, np.ufunc) and ufunc is not np.matmul)
REDUCTIONS = [
    nan + name
    for nan in ("", "nan")
    for name in ("sum", "prod", "mean", "var", "std", "max", "min", "argmax", "argmin", "cumsum", "cumprod")
]


def for_seeds(quick, thorough):
    """Runs a test for the first `quick` seeds, and under `large` for the rest of `thorough`."""
    rest = [pytest.param(seed, marks=pytest.mark.large) for seed in range(quick, thorough)]
    return pytest.mark.parametrize("seed", [*range(quick), *rest])


@pytest.fixture(autouse=True)
def _three_locales(pretend, request):
    if "client" not in request.fixturenames:
        pretend(3)


def some_array(random, shape, dtype, special=False):
    if np.dtype(dtype).kind != "f":
        return random.integers(-3 * (np.dtype(dtype).kind == "i"), 4, shape).astype(dtype)
    array = random.uniform(-1.2, 1.2, shape)
    oddities = random.choice([np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, 2.5], shape)
    return np.where(special & (random.random(shape) < 0.3), oddities, array).astype(dtype)


def assert_close(actual, expected):
    assert_same(actual, expected, TOLERANCES.get(np.asarray(expected).dtype.name, 1e-11))


def assert_gradient(random, function, array, leaf, result):
    cotangent, direction = random.standard_normal(result.shape), random.standard_normal(array.shape)
    result.backward(cotangent)
    ahead, behind = (function(np, array + h * direction) for h in (1e-6, -1e-6))
    numerical = np.sum((ahead - behind) * cotangent) / 2e-6
    assert leaf.grad.chunks == leaf.chunks
    assert (leaf.grad.compute() * direction).sum() == pytest.approx(numerical, rel=1e-5, abs=1e-6)


@for_seeds(2 * len(UFUNCS), 400)
def test_a_ufunc_has_numpys_values_and_dtype_or_is_refused_as_by_numpy(seed):
    random = np.random.default_rng(seed)
    name, shape = UFUNCS[seed % len(UFUNCS)], some_shape(random, 0)
    arrays = [some_array(random, shape[i:], pick(random, DTYPES), True) for i in range(getattr(np, name).nin)]
    tensors = [anywhere(random, array) for array in arrays]
    if len(arrays) == 2 and random.random() < 0.3:
        arrays[1] = tensors[1] = pick(random, [True, 2, 0.5])
    try:
        with quietly():
            expected = getattr(np, name)(*arrays)
    except (TypeError, ValueError) as error:
        with pytest.raises(TypeError if isinstance(error, TypeError) else ValueError):
            getattr(lg, name)(*tensors).compute()
    else:
        actual = getattr(np, name)(*tensors)
        for pair in zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]:
            assert_close(*pair)


@for_seeds(3 * CALLS, 300)
def test_a_function_has_numpys_values_and_dtype(seed):
    random = np.random.default_rng(seed)
    array = some_array(random, some_shape(random), pick(random, DTYPES))
    _, call = some_call(random, array.shape, seed)
    with quietly():
        assert_close(call(lg, anywhere(random, array)), call(np, array))


@for_seeds(2 * len(REDUCTIONS), 150)
def test_a_reduction_treats_nan_and_infinity_as_numpy_does(seed):
    random = np.random.default_rng(seed)
    array = some_array(random, some_shape(random), "float64", True)
    name = REDUCTIONS[seed % len(REDUCTIONS)]
    axis, options = pick(random, [None, 0, -1]), {"ddof": int(random.integers(3))} if name[-3:] in "var std" else {}
    result = getattr(lg, name)(anywhere(random, array), axis, **options)
    if name.startswith("nanarg") and np.isnan(array).all(axis).any():
        with pytest.raises(ValueError, match="All-NaN"):
            result.compute()
    else:
        with quietly():
            assert_same(result, getattr(np, name)(array, axis, **options))


@for_seeds(60, 250)
def test_indexing_and_assignment_are_numpys(seed):
    random = np.random.default_rng(seed)
    array = random.standard_normal(some_shape(random, int(random.random() < 0.9)))
    index = some_index(random, array.shape)
    ours = tuple(anywhere(random, i) if isinstance(i, np.ndarray) and random.random() < 0.5 else i for i in index)
    x, shape = anywhere(random, array), array[index].shape
    value = random.standard_normal([pick(random, [n, n, n, 1]) for n in shape[pick(random, [0, 0, 1, 9]) :]])
    taken, changed = lg.compute(x[ours], with_item(x, ours, anywhere(random, value)))
    assert_same(taken, array[index])
    assert_same(changed, with_item(array, index, value))


@for_seeds(15, 100)
def test_topk_is_the_start_of_a_stable_sort(seed):
    random = np.random.default_rng(seed)
    array = some_array(random, (2, int(random.integers(12))), pick(random, DTYPES), True)
    k, largest = int(random.integers(array.shape[1] + 1)), bool(random.integers(2))
    ranks = np.unique(array, return_inverse=True)[1].reshape(array.shape)
    order = np.argsort(-ranks if largest else ranks, 1, kind="stable")
    x = anywhere(random, array)
    values, indices = lg.topk(x, k, largest=largest)
    assert_same(indices, order[:, :k])
    assert_same(values, np.take_along_axis(array, order[:, :k], 1))
    assert_same(lg.argsort(x, descending=largest), order)


def some_program(random, array):
    """Calls in a row, with smooth functions between them and branches that join again."""
    steps, value = [], array
    while len(steps) < 4:
        _, call = some_call(random, value.shape)
        name = pick(random, ["sin", "arctan", "tanh", "positive"])

        def step(m, x, call=call, name=name):
            return m.expand_dims(call(m, getattr(m, name)(x) + 0.1 * x), 0)[0 if x.ndim > 1 else ...]

        result = step(np, value)
        if result.ndim and 0 < result.size < 300:
            steps.append(step)
            value = result

    def program(m, x):
        y = x
        for step in steps:
            y = step(m, y)
        return m.tanh(y) * x.mean()

    return program


def check_program(seed, locales=LOCALES):
    random = np.random.default_rng(seed)
    array = random.uniform(-1, 1, some_shape(random))
    program, leaf = some_program(random, array), anywhere(random, array, locales, requires_grad=True)
    result = program(lg, leaf)
    assert_same(result, program(np, array), 1e-9)
    assert_gradient(random, program, array, leaf, result)


@for_seeds(15, 100)
def test_a_program_has_numpys_value_and_the_right_gradient(seed):
    check_program(seed)


@for_seeds(5, 40)
def test_a_program_in_tiles(seed, tune):
    tune(tiled=True)
    check_program(seed)


@for_seeds(2, 10)
def test_a_program_on_a_real_cluster(seed, client):
    check_program(seed, lg.locales())

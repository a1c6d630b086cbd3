"""A NumPy call on a tensor stays lazy and differentiable, or raises."""

import ast
import inspect
import pickle

import numpy as np
import pytest
import scipy.special

import locograd as lg
from locograd._functions.dispatch import registry
from locograd._functions.dispatch.labels import reduction
from locograd._tensor import evaluation
from tests.support import assert_same

ARRAY = np.arange(1.0, 7).reshape(2, 3)


@pytest.fixture
def x():
    return lg.tensor(ARRAY, chunks=2, requires_grad=True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.ones(3) * x,
        lambda x: np.float32(2) + x,
        lambda x: np.ones((1, 2)) @ x,
        lambda x: np.exp(x, out=None, where=True, casting="same_kind"),
        lambda x: np.degrees(x),
        lambda x: scipy.special.erf(x) + scipy.special.expm1(x),
        lambda x: ARRAY.clip(x / 2, 4),
        lambda x: np.sum(x, 0, None, None, True),
        lambda x: np.sum(a=x, axis=1, out=None),
        lambda x: np.var(x, 1, None, None, 1),
        lambda x: np.amax(x, axis=0),
        lambda x: np.nanmean(x, axis=0, dtype=None),
        lambda x: np.around(x, 1, out=None),
        lambda x: np.clip(x, 2, 5, out=None),
        lambda x: np.nan_to_num(x, True, 1.0),
        lambda x: np.reshape(x, (3, 2), order="C"),
        lambda x: np.broadcast_to(x, (2, 2, 3), subok=False),
        lambda x: np.concatenate([x, ARRAY], 1, None),
        lambda x: np.take(x, [1], 1, None, "wrap"),
        lambda x: np.einsum("ij,ij", x, x, optimize=True, out=None),
        lambda x: np.pad(x, 1, mode="constant", constant_values=2),
        lambda x: np.where(ARRAY > 2, x, 0),
        lambda x: np.full_like(x, x[0, 1]),
        lambda x: np.add.reduce(x),
        lambda x: np.maximum.reduce(x, axis=None, keepdims=True),
        lambda x: np.multiply.accumulate(x, 1),
        lambda x: np.subtract.outer(x, x[0]),
        lambda x: x.sum(0, None, None, True),
        lambda x: x.mean(axis=0, out=None),
        lambda x: x.clip(min=2, out=None),
        lambda x: x.flatten("C"),
        lambda x: x.astype("float32", order="K", casting="unsafe", copy=False),
    ],
)
def test_a_call_gives_a_differentiable_tensor(call, x):
    result = call(x)
    assert result.requires_grad
    assert_same(result, call(ARRAY))


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (np.roots, "np.roots"),
        (np.emath.sqrt, "np.lib.scimath.sqrt"),
        (scipy.special.j0, "np.j0"),
        (lambda x: np.subtract.reduce(x), "np.subtract.reduce"),
        (lambda x: np.exp(x, out=np.empty((2, 3))), "np.exp with out"),
        (lambda x: np.sum(x, 0, None, np.empty(3)), "np.sum with out"),
        (lambda x: np.ravel(x, "F"), "np.ravel with order"),
        (lambda x: x.reshape(-1, order="F"), "np.reshape with order"),
    ],
)
def test_what_has_no_counterpart_is_refused_by_name(call, named, x):
    with pytest.raises(TypeError, match=named):
        call(x)


def test_a_function_that_only_shares_numpys_name_is_not_reached(x, tmp_path):
    with pytest.raises(TypeError, match=r"np\.save"):
        np.save(tmp_path / "x", x)


def test_questions_about_shape_and_dtype_compute_nothing(monkeypatch):
    monkeypatch.setattr(evaluation, "start", None)
    x = lg.ones((10**6, 10**6), "float32", chunks=-1)
    assert (np.shape(x), np.ndim(x), np.size(x), np.size(x, 1)) == (x.shape, 2, 10**12, 10**6)
    assert (np.result_type(x, 1.0), np.result_type(x, "int64"), np.iscomplexobj(x)) == ("float32", "float64", False)


def test_every_elementwise_function_of_the_array_api_standard_is_there():
    names = """abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_left_shift bitwise_invert bitwise_or
        bitwise_right_shift bitwise_xor ceil conj copysign cos cosh divide equal exp expm1 floor floor_divide greater
        greater_equal hypot imag isfinite isinf isnan less less_equal log log1p log2 log10 logaddexp logical_and
        logical_not logical_or logical_xor maximum minimum multiply negative nextafter not_equal positive pow real
        reciprocal remainder round sign signbit sin sinh square sqrt subtract tan tanh trunc"""
    for name in names.split():
        assert getattr(lg, name).__name__ == getattr(np, name).__name__


def test_the_decorator_alone_exports_a_function_and_puts_it_in_place_of_numpys(x, monkeypatch):
    monkeypatch.setattr(registry, "PUBLIC_NAMES", [])
    monkeypatch.setitem(globals(), "__all__", [])
    monkeypatch.setitem(registry.NUMPY_FUNCTIONS, np.ptp, None)

    @registry.array_function(reduction)
    def ptp(a, axis=None, *, keepdims=False):
        return a.max(axis, keepdims=keepdims) - a.min(axis, keepdims=keepdims)

    assert registry.PUBLIC_NAMES == globals()["__all__"] == ["ptp"]
    assert_same(np.ptp(x, 1, out=None), np.ptp(ARRAY, 1))
    assert_same(ptp(x, dim=0, keepdim=True), np.ptp(ARRAY, 0, keepdims=True))


def test_type_checkers_are_told_of_just_the_methods_that_a_tensor_has():
    declared = set()
    for statement in ast.parse(inspect.getsource(lg.Tensor)).body[0].body:
        for item in statement.body if isinstance(statement, ast.If) else [statement]:
            names = [x.id for x in ast.walk(item) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)]
            declared.update([item.name] if isinstance(item, ast.FunctionDef) else names)
    methods = {name for name, value in vars(lg.Tensor).items() if callable(value) or isinstance(value, property)}
    assert methods <= declared
    assert declared - set(vars(lg.Tensor)) == {"_method", "_operator", "_unary"}


@pytest.mark.parametrize("name", ["sum", "conj", "reshape", "__add__", "__rsub__", "__imul__", "__lt__", "__setitem__"])
def test_help_and_pickle_know_a_method_by_its_name(name):
    method = getattr(lg.Tensor, name)
    assert (method.__name__, method.__qualname__) == (name, f"Tensor.{name}")
    assert pickle.loads(pickle.dumps(method)) is method


def test_help_shows_a_methods_arguments(x):
    assert list(inspect.signature(x.argmax).parameters) == ["axis", "keepdims"]

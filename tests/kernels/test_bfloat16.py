"""Kernels round to bfloat16 as NumPy does, and its products add in float32, with or without instructions for them."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._backends.namespace import HOST
from locograd._base.dtypes import FLOAT32, bfloat16
from locograd._kernels import FusedKernel, Gathered, PatchedArray
from locograd._kernels.cpu import contract
from locograd._kernels.cpu.dispatch import kernel_for
from locograd._kernels.cpu.gemm import driver
from locograd._kernels.fusion.fused_op import FusedOp
from locograd._ops.linalg.contract import HalfContract
from locograd._plan.rewrite import simplify
from locograd.nn import functional as F
from tests.kernels.fusable import fusable_functions
from tests.kernels.test_products import LAYOUTS, whole_numbers

EVERY_VALUE = np.arange(1 << 16, dtype="uint16").view(bfloat16)


def assert_same_numbers(actual, expected, name=""):
    assert actual.dtype == expected.dtype
    np.testing.assert_array_equal(actual.astype(float), expected.astype(float), name)


@np.errstate(all="ignore")
def test_conversions_are_those_of_ml_dtypes():
    lower_halves = np.array([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF], "uint32")
    singles = (EVERY_VALUE.view("uint16").astype("uint32")[:, None] << 16 | lower_halves).view("float32")
    doubles = singles.astype(float) * (1 + 2.0**-40)
    integers = np.random.default_rng(0).integers(-(1 << 30), 1 << 30, 999)
    for source, dtype in [(singles, bfloat16), (doubles, bfloat16), (integers, bfloat16), (EVERY_VALUE, FLOAT32)]:
        assert_same_numbers(FusedKernel((FusedOp("cast", dtype, (0,)),), (1,))(HOST, source), source.astype(dtype))


@np.errstate(all="ignore")
def test_each_fused_function_rounds_its_own_result():
    special = np.array([0.0, -0.0, 1.0, -2.5, 1e30, 1e-39, np.inf, -np.inf, np.nan, 0.3, 7.7]).astype(bfloat16)
    inputs = [np.repeat(special, len(special)), np.tile(special, len(special))]
    ops = fusable_functions(inputs)
    assert len(ops) > 10
    fused = tuple(FusedOp(op.function, op.dtype, (0, 1)[:arity]) for op, arity in ops)
    for (op, arity), result in zip(ops, FusedKernel(fused, tuple(range(2, 2 + len(ops))))(HOST, *inputs), strict=True):
        assert_same_numbers(result, op.forward(HOST, *inputs[:arity]), op.function)
    there_and_back = FusedKernel((FusedOp("add", bfloat16, (0, 1)), FusedOp("subtract", bfloat16, (2, 0))), (3,))
    assert_same_numbers(there_and_back(HOST, *inputs), inputs[0] + inputs[1] - inputs[0])


@pytest.fixture(params=["this processor", "no instructions"])
def calls(request, monkeypatch):
    """Lets even small products use the kernel, and checks in the end that they did just where the processor can."""
    seen, has_instructions = [], contract.HAS_BFLOAT16 and request.param == "this processor"
    monkeypatch.setattr(contract, "HAS_BFLOAT16", has_instructions)
    for name in ("_FEWEST_TERMS", "_FEWEST_SHARED_TERMS", "_SHORTEST_SIDE", "_THINNEST_SHARD"):
        monkeypatch.setattr(contract, name, 1)
    monkeypatch.setattr(contract, "run_calls", lambda *given: seen.append(given[1].dtype) or driver.run_calls(*given))
    contract._product_for.cache_clear()
    yield
    contract._product_for.cache_clear()
    assert (bfloat16 in seen) == has_instructions


@pytest.mark.parametrize("dtype", [FLOAT32, bfloat16], ids=str)
@pytest.mark.slow
def test_a_product_is_rounded_only_at_the_end(dtype, calls):
    op, layouts = HalfContract((0, 1), (1, 2), (0, 2), dtype=dtype), ["rows", "columns", "framed"]
    for threads, (rows, depth, columns) in enumerate([(19, 1100, 53), (70, 38, 649), (131, 7, 20)], 1):
        a, b = abs(whole_numbers((rows, depth))) + 5, whole_numbers((depth, columns), seed=1) + 1
        for left in layouts:
            for right in layouts:
                operands = LAYOUTS[left](a.astype(bfloat16)), LAYOUTS[right](b.astype(bfloat16))
                assert_same_numbers(kernel_for(op, threads, ())(HOST, *operands), (a @ b).astype(dtype))


@pytest.mark.parametrize("labels", ["mk,nk->mn", "mk,kn->mn"])
def test_a_product_over_shards_is_rounded_only_at_the_end(labels, calls):
    x, weight = abs(whole_numbers((9, 96))) + 50, whole_numbers((96, 96), seed=1) + 1
    shards = [((start, 0), weight[start : start + 48].astype(bfloat16)) for start in (0, 48)]
    op = HalfContract(*(tuple(map(ord, side)) for side in labels.replace("->", ",").split(",")), dtype=bfloat16)
    result = kernel_for(op, 1, ())(HOST, x.astype(bfloat16), Gathered(PatchedArray(weight.shape, bfloat16, shards)))
    assert_same_numbers(result, np.einsum(labels, x, weight).astype(bfloat16))


@pytest.mark.parametrize("dtype", [FLOAT32, bfloat16], ids=str)
@np.errstate(invalid="ignore")
def test_a_gradients_zeros_hide_a_nan(dtype, calls):
    grad, weight = abs(whole_numbers((9, 40))) + 1, whole_numbers((40, 48))
    grad[:, 7] = 0
    expected, weight[7, 47] = grad @ weight, np.nan
    kernel = kernel_for(HalfContract((0, 1), (1, 2), (0, 2), (True, False), dtype), 1, ())
    assert_same_numbers(kernel(HOST, grad.astype(bfloat16), weight.astype(bfloat16)), expected.astype(dtype))


@pytest.mark.parametrize("locales", [1, 2])
@pytest.mark.slow
def test_a_step_is_that_of_products_in_float32(locales, calls, pretend, tune, monkeypatch):
    def step():
        tune(compiled=True)
        lg.random.seed(0)
        model, random = nn.Sequential(nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 48)), np.random.default_rng(0)
        x, y = (lg.tensor(random.standard_normal((48, 48), "float32"), chunks={0: 48 // locales}) for _ in "xy")
        before = lg.compute(*model.parameters())
        trainer = lg.Trainer(model, optim.SGD(model.parameters(), 1), F.mse_loss, precision="bfloat16", progress=False)
        trainer.fit([(x, y)], steps=1)
        return np.concatenate([(a - b).ravel() for a, b in zip(lg.compute(*model.parameters()), before, strict=True)])

    pretend(locales)
    narrow = step()
    monkeypatch.setattr(simplify, "use_bfloat16_products", list)
    wide = step()
    np.testing.assert_allclose(narrow, wide, rtol=2**-7, atol=2**-9 * abs(wide).max())
    assert (narrow == wide).mean() > 0.9


def test_pooling_in_float32_changes_no_bit_of_a_step(tune, monkeypatch):
    def step():
        tune()
        lg.random.seed(0)
        model, random = nn.Sequential(nn.Conv2d(1, 4, 3), nn.MaxPool2d(3, 2)), np.random.default_rng(0)
        x, y = random.standard_normal((2, 1, 9, 9), "float32"), random.standard_normal((2, 4, 3, 3), "float32")
        trainer = lg.Trainer(model, optim.SGD(model.parameters(), 1), F.mse_loss, precision="bfloat16", progress=False)
        trainer.fit([(x, y)], steps=1)
        return model[0].weight.compute()

    widened = step()
    monkeypatch.setattr(simplify, "use_bfloat16_products", list)
    np.testing.assert_array_equal(widened, step())

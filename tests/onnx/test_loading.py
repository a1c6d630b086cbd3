"""Loaded graphs as modules: their values, their parameters, and their training."""

import re
import subprocess
import sys

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import locograd as lg
from locograd import nn, optim
from locograd._runtime import dispatch
from locograd.onnx._operators import OPERATORS
from tests.onnx.graphs import classifier, model_from, normal, saved
from tests.onnx.node_cases import PAGE
from tests.support import assert_same, chunked_at_random, plain_step, values_of


def reference(model, *inputs):
    return ReferenceEvaluator(model).run(None, dict(zip((x.name for x in model.graph.input), inputs, strict=True)))


def test_importing_locograd_does_not_import_onnx():
    code = "import sys, locograd; locograd.onnx.load; sys.exit('onnx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("external", [False, True])
def test_any_batch_size_gives_the_references_values_and_stays_chunked(external, tmp_path, pretend):
    pretend(2)
    module = lg.onnx.load(saved(tmp_path, classifier(), save_as_external_data=external, size_threshold=0))
    for rows in (1, 7):
        x = normal(rows, 2, 6, 6)
        result = module(lg.tensor(x, chunks={0: 4}))
        assert_same(result, reference(classifier(), x)[0], 1e-5)
    assert result.chunks[0] == (4, 3)


def test_shape_arithmetic_computes_no_tensor(tmp_path, monkeypatch):
    module, x = lg.onnx.load(saved(tmp_path, classifier())), lg.tensor(normal(3, 2, 6, 6))
    monkeypatch.setattr(dispatch, "plan_for", None)
    assert module(x).shape == (3, 30)
    with pytest.raises(TypeError, match="not callable"):
        module(x).compute()


def test_weights_are_trained_and_statistics_and_constants_are_not(tmp_path):
    path = saved(tmp_path, classifier())
    module = lg.onnx.load(path)
    assert list(dict(module.named_parameters())) == ["kernels", "scale", "shift", "weight", "bias"]
    assert set(module.state_dict()) - set(dict(module.named_parameters())) == {"mean", "variance"}
    chosen = lg.onnx.load(path, trainable=["s*", "gain"])
    assert list(dict(chosen.named_parameters())) == ["scale", "shift", "gain"]
    assert set(chosen.state_dict()) == {*module.state_dict(), "gain"}
    with pytest.raises(ValueError, match=r"'head\*' matches none"):
        lg.onnx.load(path, trainable="head*")


def test_masks_scales_and_names_of_methods(tmp_path):
    text = """(float[n, 2] x) => (float[m, 2] y) {
        a = Add (x, mask)
        b = Mul (a, forward)
        y = Resize (b, , scales)
    }"""
    floats = {"mask": [0, -np.inf], "forward": [2, 3], "scales": [2, 1]}
    module = lg.onnx.load(saved(tmp_path, model_from(text, **{k: np.float32(v) for k, v in floats.items()})))
    assert list(module.state_dict()) == ["forward_"]
    assert_same(module([[1, 1]]), np.float32([[2, -np.inf]] * 2))


def test_gradients_match_finite_differences_after_astype(tmp_path):
    module = lg.onnx.load(saved(tmp_path, classifier())).astype("float64")
    x, direction = normal(3, 2, 6, 6), normal(4, 2, 3, 3, seed=1).astype(float)
    lg.square(module(x)).sum().backward()
    slope, start, ends = (module.kernels.grad * direction).sum().item(), module.kernels.compute(), []
    for step in (1e-6, -1e-6):
        module.kernels.data = start + step * direction
        ends.append(lg.square(module(x)).sum().item())
    assert slope == pytest.approx((ends[0] - ends[1]) / 2e-6, rel=1e-6)


def test_training_on_a_cluster_equals_training_in_the_process(tmp_path, request):
    def trained(chunks):
        module = lg.onnx.load(saved(tmp_path, classifier())).astype("float64")
        optimizer, x = optim.SGD(module.parameters(), lr=0.01), lg.tensor(normal(8, 2, 6, 6), chunks=chunks)
        losses = [plain_step(module, optimizer, x, np.arange(8)).item() for _ in range(3)]
        assert losses == sorted(losses, reverse=True)
        return values_of(module)

    alone = trained(None)
    request.getfixturevalue("client")
    for name, value in trained({0: 4}).items():
        assert_same(value, alone[name], 1e-10)


def test_a_graph_exported_for_training_follows_train_and_eval(tmp_path):
    text = """(float[n, 2] x) => (float[n, 2] y) {
        a, mean, variance = BatchNormalization <training_mode = 1, momentum = 0.75> (x, ones, zeros, zeros, ones)
        y = Dropout (a, ratio, active)
    }"""
    ones, x = np.ones(2, "float32"), normal(400, 2) + 3
    module = lg.onnx.load(
        saved(tmp_path, model_from(text, ones=ones, zeros=0 * ones, ratio=np.float32(0.25), active=True))
    )
    y = module(x).compute()
    assert 0.2 < (y == 0).mean() < 0.3
    assert_same(y[y != 0], ((x - x.mean(0)) / x.std(0) / 0.75)[y != 0], 1e-4)
    state = values_of(module)  # the statistics were stored once with the equal weights, and have parted from them
    assert_same(state["a.running_mean"], 0.25 * x.mean(0), 1e-5)
    assert_same(state["zeros"], 0 * ones)
    assert_same(module.eval()(x), (x - 0.25 * x.mean(0)) / np.sqrt(0.75 + 0.25 * x.var(0)), 1e-4)


def test_a_models_own_functions_branches_and_loops(tmp_path):
    text = """(float[n, 3] x) => (float[n, 3] y, float[k, n, 3] steps) {
        total = ReduceSum <keepdims = 0> (x)
        positive = Greater (total, zero)
        start = If (positive) <
            then_branch = yes () => (float[n, 3] a) { a = own.Twice (x) },
            else_branch = no () => (float[n, 3] b) { b = Neg (x) }>
        rows = Shape <end = 1> (x)
        y, steps = Loop (rows, , start) <body = again (int64 i, bool on, float[n, 3] old)
            => (bool still, float[n, 3] new, float[n, 3] seen) {
                still = Identity (on)
                new = Mul (old, gains)
                seen = Identity (old)
            }>
    }"""
    twice = '<domain: "own", opset_import: ["": 18]> Twice (x) => (y) { y = Add (x, x) }'
    gains = np.float32([1, 2, 3])
    module = lg.onnx.load(saved(tmp_path, model_from(text, functions=twice, zero=np.float32(0), gains=gains)))
    for x, start in ((np.ones((2, 3), "float32"), 2), (-np.ones((2, 3), "float32"), -1)):
        y, steps = module(x)
        assert_same(y, start * x * gains**2)
        assert_same(steps, np.stack([start * x, start * x * gains]))
    y.sum().backward()
    assert_same(module.gains.grad, 4 * gains)


@pytest.mark.parametrize(
    "node, opset, shapes",
    [
        ("Conv <strides = [2], pads = [2, 0], dilations = [2], group = 2>", 18, [(2, 4, 9), (6, 2, 3), (6,)]),
        ("Conv <strides = [2, 1, 2], pads = [1, 0, 1, 0, 1, 1]>", 18, [(2, 2, 5, 4, 5), (3, 2, 2, 3, 2), (3,)]),
        ("MaxPool <kernel_shape = [3], strides = [2], ceil_mode = 1>", 18, [(2, 3, 8)]),
        ("ReduceSum <axes = [0, -1], keepdims = 0>", 11, [(2, 3, 4)]),
        ("Unsqueeze <axes = [0, -1]>", 11, [(2, 3)]),
    ],
)
def test_forms_that_the_node_tests_lack(node, opset, shapes, tmp_path):
    names = "abc"[: len(shapes)]
    declared = ", ".join(f"float{list(shape)} {name}" for name, shape in zip(names, shapes, strict=True))
    model = model_from(f"({declared}) => (float[] y) {{ y = {node} ({', '.join(names)}) }}", opset)
    inputs, random = [normal(*shape) for shape in shapes], np.random.default_rng(0)
    result = lg.onnx.load(saved(tmp_path, model))(*(chunked_at_random(random, x) for x in inputs))
    assert_same(result, reference(model, *inputs)[0], 1e-5)


def test_a_reversed_gru_is_a_forward_one_on_the_reversed_sequence(tmp_path):
    text = """(float[4, 2, 3] a, float[1, 6, 3] b, float[1, 6, 2] c) => (float[] y) {{
        y = GRU <hidden_size = 2, linear_before_reset = 1, direction = "{}"> (a, b, c)
    }}"""
    (x, *weights), random = (normal(4, 2, 3), normal(1, 6, 3), normal(1, 6, 2)), np.random.default_rng(0)
    module = lg.onnx.load(saved(tmp_path, model_from(text.format("reverse"), 14)))
    expected = reference(model_from(text.format("forward"), 14), x[::-1], *weights)[0][::-1]
    assert_same(module(*(chunked_at_random(random, value) for value in (x, *weights))), expected, 1e-5)


@pytest.mark.parametrize(("minuend", "axes"), [("s", [1]), ("s", [0, 1]), ("x", [1])])
def test_a_spelled_out_log_softmax_is_precise_and_its_lookalikes_keep_their_meaning(minuend, axes, tmp_path):
    text = f"""(float[2, 2] x) => (float[2, 2] y) {{
        m = ReduceMax (x, axes) s = Sub (x, m) e = Exp (s) t = ReduceSum (e, axes) l = Log (t) y = Sub ({minuend}, l)
    }}"""
    model, x = model_from(text, axes=axes), np.float32([[1, -17], [0, 1]])
    result = lg.onnx.load(saved(tmp_path, model))(x).compute()
    assert_same(result, reference(model, x)[0], 1e-6)
    if (minuend, axes) == ("s", [1]):
        assert result[0, 0] == pytest.approx(-np.exp(-18), rel=1e-5)


def test_a_float16_mask_is_not_trained(tmp_path):
    text = "(float16[2] x) => (float16[2] y) { a = Add (x, mask) y = Add (a, shift) }"
    model = model_from(text, mask=np.float16([0, np.finfo("float16").min]), shift=np.float16([0, -9]))
    assert list(dict(lg.onnx.load(saved(tmp_path, model)).named_parameters())) == ["shift"]


def test_the_manual_lists_exactly_the_supported_operators():
    count, listed = re.search(r"(\d+) operators.*?```text(.*?)```", PAGE, re.DOTALL).groups()
    assert listed.split() == sorted(OPERATORS) and int(count) == len(OPERATORS)


def test_random_operators_draw_afresh_from_their_laws(tmp_path):
    text = """(float[n] x) => (float[n] a, float[n] b) {
        a = RandomNormalLike <mean = 3.0, scale = 2.0> (x)
        b = RandomUniformLike <low = 1.0, high = 2.0> (x)
    }"""
    module = lg.onnx.load(saved(tmp_path, model_from(text)))
    (a, b), (again, _) = (lg.compute(*module(np.zeros(4000))) for _ in range(2))
    assert [a.mean(), a.std(), b.min(), b.max()] == pytest.approx([3, 2, 1, 2], abs=0.1)
    assert (a != again).all()


def test_softmax_before_opset_13_joins_the_later_axes(tmp_path):
    module = lg.onnx.load(saved(tmp_path, model_from("(float[2, 3, 4] x) => (float[] y) { y = Softmax (x) }", 11)))
    terms = np.exp(x := normal(2, 3, 4))
    assert_same(module(x), terms / terms.sum((1, 2), keepdims=True), 1e-6)


def test_inputs_are_checked_and_may_be_named(tmp_path):
    model = model_from("(float[1, 2] x, int64[n] ids) => (float[] y) { y = Gather <axis = 1> (x, ids) }")
    module = lg.onnx.load(saved(tmp_path, model))
    assert isinstance(module, nn.Module) and module.input_names == ("x", "ids")
    assert_same(module([[1, 2]], ids=np.uint8([1])), np.float32([[2]]))
    with pytest.raises(ValueError, match="inputs are x, ids"):
        module([[1, 2]])
    with pytest.raises(lg.ShapeError, match="dynamic first axis"):
        module(np.ones((3, 2)), [0])
    with pytest.raises(TypeError, match="'ids' is int64, not float64"):
        module([[1, 2]], [0.5])


def test_a_shape_that_needs_a_tensors_values_is_refused_rather_than_computed(tmp_path):
    model = model_from("(float[4] x, int64[2] shape) => (float[] y) { y = Reshape (x, shape) }")
    module = lg.onnx.load(saved(tmp_path, model))
    assert module(np.ones(4), [2, 2]).shape == (2, 2)
    with pytest.raises(lg.FormatError, match="depends on the values of a tensor"):
        module(np.ones(4), lg.tensor([2, 2]))

"""Corners of ONNX that its node tests lack. Expected values are onnxruntime's, as test_loading_peers confirms."""

import numpy as np
import onnx
import pytest

import locograd as lg
from tests.onnx.corners import NEAR_ZERO, PRECISE, Applying, corner_cases
from tests.onnx.graphs import model_from, saved
from tests.support import assert_same

CASES = corner_cases()


@pytest.mark.parametrize("case", CASES)
def test_a_corner_gives_onnxruntimes_value(case, tmp_path):
    model, x, expected = CASES[case]
    assert_same(lg.onnx.load(saved(tmp_path, model))(lg.tensor(x, chunks=2)), expected, 0)


def test_the_client_folds_negative_powers_of_integers_alike(tmp_path):
    text = "(int64[3] x) => (int64[3] y) { z = Pow (base, power) y = Add (x, z) }"
    module = lg.onnx.load(saved(tmp_path, model_from(text, base=[2, -1, 3], power=[-1, -3, 2])))
    assert_same(module([0, 0, 0]), np.array([0, -1, 9]))


def test_bfloat16_weights_and_constants_survive_an_export(tmp_path):
    table = np.array([1, 2, -0.5], lg.bfloat16)
    module = Applying(lambda x: x * module.weight + table)
    module.weight = lg.nn.Parameter(table, dtype=lg.bfloat16)
    lg.onnx.export(module, table[None], tmp_path / "model.onnx")
    assert_same(lg.onnx.load(tmp_path / "model.onnx")(table[None]), np.array([[2, 6, -0.25]], lg.bfloat16), 0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", PRECISE)
def test_an_exported_function_keeps_its_precision_and_its_range(function, dtype, tmp_path):
    x = NEAR_ZERO.astype(dtype)
    lg.onnx.export(Applying(PRECISE[function]), x, tmp_path / "model.onnx")
    with np.errstate(all="ignore"):
        expected = PRECISE[function](x)
    actual = lg.onnx.load(tmp_path / "model.onnx")(x).compute()
    np.testing.assert_allclose(actual, expected, rtol=8 * np.finfo(dtype).eps)


def test_exported_expm1_and_log1p_keep_their_gradients(tmp_path):
    lg.onnx.export(Applying(lambda x: lg.expm1(x) + lg.log1p(x)), np.zeros(2), tmp_path / "model.onnx")
    module, x = lg.onnx.load(tmp_path / "model.onnx"), np.array([0, 1e-20, 1e-8, -0.5, 3])
    assert_same(lg.grad(lambda x: module(x).sum())(lg.tensor(x)), np.exp(x) + 1 / (1 + x), 1e-7)


def test_a_file_that_is_nested_too_deeply_is_refused_with_the_limit(tmp_path):
    def field(number, content):
        length, size = [], len(content)
        while size > 127:
            length.append(size & 127 | 128)
            size >>= 7
        return bytes([number << 3 | 2, *length, size]) + content

    graph = b""
    for _ in range(1000):
        graph = field(1, field(5, field(6, graph)))  # a node, whose attribute is a graph
    (tmp_path / "model.onnx").write_bytes(field(7, graph))
    with pytest.raises(lg.FormatError, match=r"model\.onnx.*limit of 100 levels"):
        lg.onnx.load(tmp_path / "model.onnx")


def test_loops_and_shapes_that_would_never_end_are_refused_with_the_limit(tmp_path):
    loop = """(float[2] x) => (float[2] y) {
        y = Loop (huge, , x) <body = again (int64 i, bool on, float[2] old) => (bool still, float[2] new) {
            still = Identity (on) new = Neg (old) }>
    }"""
    shape = """(float[2] x) => (float[] y) {
        all = Range (one, huge, one) last = ReduceMin (all) y = Tile (x, last)
    }"""
    for text, limit in ((loop, "100,000 iterations"), (shape, "134,217,728")):
        onnx.save(model_from(text, one=1, huge=10**12), tmp_path / "model.onnx")
        with pytest.raises(lg.FormatError, match=f"the limit is {limit}"):
            lg.onnx.load(tmp_path / "model.onnx")(np.ones(2))

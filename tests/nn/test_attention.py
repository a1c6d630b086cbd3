"""Fused attention against its decomposition, and what the layers on it promise."""

import tracemalloc

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from locograd._backends.namespace import HOST
from locograd._graph import Place, apply, topological
from locograd._kernels.cpu import attention as kernels
from locograd._ops.nn import attention
from locograd._ops.nn.attention import Attention, AttentionBack
from locograd.nn.functional import scaled_dot_product_attention
from locograd.nn.functional._attention import attend
from tests.support import assert_same, chunked_at_random


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("shapes", "bias", "dropout", "causal"),
    [
        ([(2, 3, 3, 37, 8)], None, 0, True),
        ([(3, 3, 18, 5)], (3, 1, 18), 0.3, True),
        ([(35, 3), (20, 3), (20, 9)], (35, 20), 0, True),
        ([(2, 2, 3, 9, 16), (2, 2, 3, 33, 16), (2, 2, 3, 33, 1)], (2, 1, 9, 1), 0.5, False),
    ],
)
def test_both_ops_give_what_their_decompositions_give(
    shapes, bias, dropout, causal, compiled, pretend, tune, monkeypatch
):
    pretend(2)
    tune(compiled=compiled)
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 1)
    random = np.random.default_rng(len(shapes[0]))
    vectors = [chunked_at_random(random, random.standard_normal(shape))._node for shape in shapes]
    mask = bias and lg.tensor(np.where(random.random(bias) < 0.4, -np.inf, random.standard_normal(bias)))._node
    out = attend(vectors, mask, dropout, causal).values
    back = apply(AttentionBack(out.op.params), lg.tensor(random.standard_normal(out.shape))._node, *out.inputs)
    for node in (out, back):
        fused, plain = lg.compute(lg.Tensor(node), lg.Tensor(node.op.decomposed(*node.inputs)))
        assert np.isfinite(plain).all() and plain.any()
        assert_same(fused, plain)


@pytest.mark.slow
def test_the_float32_kernel_keeps_its_precision_with_large_scores_and_passes_nan_on():
    stack, grad = (np.random.default_rng(0).normal(0, 4, shape) for shape in [(2, 3, 40, 16), (2, 40, 16)])
    stack[1, 0, 7, 0] = np.nan
    params = attention.AttentionParams((2, 40, 40), 0.25, stacked=True)
    for op, operands in [(Attention(params), [stack]), (AttentionBack(params), [grad, stack])]:
        place = Place(tuple((0, n) for n in (grad if len(operands) == 1 else stack).shape), ())
        actual = getattr(kernels, op.name)(op, HOST, place, *(array.astype("float32") for array in operands))
        np.testing.assert_allclose(actual, op.forward(HOST, place, *operands), atol=5e-4)
        assert np.isnan(actual[1]).any() and not np.isnan(actual[0]).any()


@pytest.mark.parametrize(("queries", "causal"), [(9, True), (0, False)])
def test_keys_that_no_query_sees_get_zero_gradients(queries, causal, monkeypatch):
    random = np.random.default_rng(0)
    grad, query, key, value = (random.normal(size=(2, n, 8)) for n in (queries, queries, 30, 30))
    monkeypatch.setattr(HOST, "empty", lambda shape, dtype: np.full(shape, 7, dtype))  # it shows if left unwritten
    vectors = [lg.tensor(x)._node for x in (query, key, value)]
    node = apply(AttentionBack(attend(vectors, None, 0, causal).values.op.params), lg.tensor(grad)._node, *vectors)
    place = Place(tuple((0, n) for n in node.shape), ())
    actual = kernels.attention_back(node.op, HOST, place, grad, query, key, value)
    assert_same(actual, lg.Tensor(node.op.decomposed(*node.inputs)).compute())


def test_second_derivatives_match_finite_differences():
    random = np.random.default_rng(0)
    weights = random.standard_normal((2, 5, 3))

    def gradients(*vectors):
        def loss(*vectors):
            return (scaled_dot_product_attention(*vectors, is_causal=True) ** 2 * weights).sum()

        return lg.concatenate(lg.grad(loss, (0, 1, 2))(*vectors))

    lg.testing.check_grad(gradients, *random.standard_normal((3, 2, 5, 3)))


@pytest.mark.parametrize("wrap", [lambda f: f, lg.checkpoint], ids=["plain", "checkpointed"])
def test_a_long_input_never_has_all_its_scores(wrap, monkeypatch):
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", attention._SCORES_AT_ONCE // 4)
    length, layer = 2048, nn.MultiheadAttention(4, 1)
    x = lg.tensor(np.random.default_rng(0).standard_normal((length, 4), "float32"), requires_grad=True)
    hidden = np.arange(length) % 7 == 6
    wrap(lambda x: layer(x, x, x, hidden, is_causal=True)[0])(x).sum().backward()
    tracemalloc.start()
    try:
        assert np.isfinite(x.grad.compute()).all()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < length * length * 4 / 4


def test_dropout_drops_its_share_of_the_weights_whatever_the_chunks():
    def weights(chunks, p=0.25):
        lg.random.seed(3)
        level = lg.zeros((4, 50, 2), chunks=chunks)
        return scaled_dot_product_attention(level, level, np.eye(50), dropout_p=p).compute()

    whole = weights(-1)
    assert_same(weights((3, 20, 1)), whole)
    assert np.mean(whole == 0) == pytest.approx(0.25, abs=0.02)
    np.testing.assert_allclose(whole[whole != 0], 1 / 50 / 0.75)
    assert not weights(-1, 1.0).any()


def test_a_query_with_no_key_gives_zeros():
    x = lg.ones((3, 2), requires_grad=True)
    result = scaled_dot_product_attention(x, x, x, np.array([[True], [False], [True]]))
    result.sum().backward()
    assert_same(result, [[1.0, 1], [0, 0], [1, 1]])
    assert_same(x.grad, np.full((3, 2), 2 / 3))
    assert_same(scaled_dot_product_attention(x, x[:0], x[:0]), np.zeros((3, 2)))
    assert scaled_dot_product_attention(x[:0], x, x).compute().shape == (0, 2)


def test_a_block_is_causal_at_any_length_and_keeps_its_dtype():
    model = nn.Sequential(nn.ByteEmbedding(8), nn.TransformerBlock(8, 2, dropout=0.5)).eval()
    text = np.random.default_rng(0).integers(0, 256, (2, 9), "uint8")
    assert_same(model(text[:, :4]), model(text).compute()[:, :4], 1e-5)
    assert sum(isinstance(node.op, Attention) for node in topological([model(text)._node])) == 1
    expected = model(text).compute()
    assert not np.allclose(model.train()(text).compute(), expected)
    assert_same(model.eval().astype("float16")(text), expected.astype("float16"), 1e-2)


def test_mistakes_are_named():
    x, layer = np.zeros((2, 3, 4)), nn.MultiheadAttention(4, 2)
    with pytest.raises(lg.ShapeError, match=r"key \(2, 3, 2\)"):
        scaled_dot_product_attention(x, x[..., :2], x)
    with pytest.raises(lg.ShapeError, match=r"attn_mask \(3, 4\) does not broadcast"):
        scaled_dot_product_attention(x, x, x, x[0])
    with pytest.raises(TypeError, match="booleans or floats, not int64"):
        scaled_dot_product_attention(x, x, x, np.ones((3, 3), "int64"))
    with pytest.raises(TypeError, match="floats of one type"):
        scaled_dot_product_attention(x, x, x.astype("float32"))
    with pytest.raises(ValueError, match="3 heads do not divide a width of 4"):
        nn.TransformerBlock(4, 3)
    with pytest.raises(lg.ShapeError, match=r"key_padding_mask has shape \(2, 3\) instead of \(3, 2\)"):
        layer(x, x, x, np.zeros((2, 3), bool))
    with pytest.raises(lg.ShapeError, match=r"\(S, batch, 4\)"):
        layer(x, x[:, :2], x[:, :2])


@pytest.mark.parametrize("extra", ["add_bias_kv", "add_zero_attn"])
def test_is_causal_joins_a_mask_beside_extra_keys_too(extra):
    layer, x = nn.MultiheadAttention(4, 2, **{extra: True}), np.random.default_rng(0).normal(size=(5, 4))
    hidden, future = np.eye(5, k=-1, dtype=bool), ~np.tri(5, dtype=bool)
    weights = layer(x, x, x, attn_mask=hidden, is_causal=True)[1].compute()
    np.testing.assert_array_equal(weights == 0, np.pad(hidden | future, ((0, 0), (0, 1))))

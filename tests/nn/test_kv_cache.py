"""Generation with a cache of keys and values gives what a whole call gives, and nothing grows from token to token."""

import gc

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from locograd._graph import Node
from locograd._plan import plan_for
from locograd.nn import KVCache
from locograd.nn import functional as F
from tests.support import assert_same, leftovers

RANDOM = np.random.default_rng(0)
X, MEMORY = RANDOM.standard_normal((3, 7, 8)), RANDOM.standard_normal((3, 5, 8))
PADDING = np.arange(7) < np.array([[0], [2], [1]])
PADDING[0, 4] = True
SPANS = [np.s_[:3], np.s_[3:4], np.s_[4:5], np.s_[5:]]


def decoded(step, cache, spans=SPANS):
    outputs = []
    for span in spans:
        y, cache = step(span, cache)
        outputs.append(y)
    return lg.concatenate(outputs, 1)


def test_a_block_decodes_a_padded_chunked_batch_as_a_whole_call_does_with_its_gradients(pretend):
    pretend(2)
    block, x = nn.TransformerBlock(8, 2, dtype="float64"), lg.tensor(X, chunks=((2, 1), -1, -1), requires_grad=True)
    stepped = decoded(lambda span, cache: block.step(x[:, span], cache, PADDING[:, span]), block.init_cache(3, 9))
    found = []
    for y in (stepped, block(x, PADDING)):
        x.grad = None
        (y * X[::-1]).sum().backward()
        found.append(lg.compute(y, x.grad))
    for pair in zip(*found, strict=True):
        assert_same(*pair)


def test_a_users_attention_is_numpys():
    """With fewer heads of keys than of queries, and values of another width."""
    q, k, v = (RANDOM.standard_normal((2, heads, 7, width)) for heads, width in [(4, 3), (2, 3), (2, 5)])

    def step(span, cache):
        cache, query = cache.append(k[:, :, span], v[:, :, span]), q[:, :, span]
        mask = cache.attn_mask(query.shape[2])
        y = F.scaled_dot_product_attention(query, cache.keys, cache.values, mask, enable_gqa=True)
        return y.swapaxes(1, 2), cache

    weights = np.tril(np.exp(q @ k.repeat(2, 1).swapaxes(2, 3) / 3**0.5))
    expected = weights / weights.sum(-1, keepdims=True) @ v.repeat(2, 1)
    assert_same(decoded(step, KVCache.empty(2, 2, 7, 3, 5, dtype="float64")), expected.swapaxes(1, 2))


def test_an_older_cache_stays_valid_and_its_rows_can_be_chosen():
    block, rows = nn.TransformerBlock(8, 2, dtype="float64"), [2, 2, 0, 1]
    with lg.no_grad():
        older = lg.persist(*block.step(X[:, :3], block.init_cache(3, 5), PADDING[:, :3])[1])
        lg.persist(*block.step(-X[:, 3:5], older)[1])
        y, _ = block.step(X[rows, 3:4], KVCache(*older).select(rows))
    assert_same(y, block(X[rows, :4], PADDING[rows, :4])[:, 3:].compute())


def test_a_mask_selects_the_rows_that_go_on():
    keys, going = X[:, None], np.array([True, False, True])
    cache = KVCache.empty(3, 1, 7, 8, dtype="float64").append(keys, keys, PADDING).select(going)
    assert_same(cache.keys, keys[going])
    assert_same(cache.padding, PADDING[going])


def state_of_a_worker(dask_worker):
    return leftovers(dask_worker)[0], len(dask_worker.data)


@pytest.mark.parametrize("tokens", [12, pytest.param(1200, marks=pytest.mark.large)])
def test_a_jitted_loop_has_one_plan_and_keeps_one_cache_on_the_workers(client, tokens):
    attention = nn.MultiheadAttention(8, 2, batch_first=True, dtype="float64")
    x, step, outputs, sizes = RANDOM.standard_normal((2, tokens, 8)), lg.jit(attention.step), [], []
    with lg.no_grad():
        cache = attention.init_cache(2, tokens)
        for position in range(tokens):
            y, cache = step(x[:, position, None], cache)
            outputs.append(y.compute())
            if position in (3, tokens - 1):
                nodes = sum(type(each) is Node for each in gc.get_objects() if gc.is_tracked(each))
                sizes.append(
                    (plan_for.cache_info().misses, nodes, sum(map(sum, client.run(state_of_a_worker).values())))
                )
        assert all(not part._node.inputs for part in cache) and cache.keys._node.payload.arrays is None
    assert sizes[1][0] == sizes[0][0] and sizes[1][1] <= sizes[0][1] and sizes[1][2] <= sizes[0][2] + 8
    assert_same(np.concatenate(outputs, 1), attention(x, x, x, is_causal=True)[0].compute())


def test_a_scan_carries_a_cache():
    attention, x = nn.MultiheadAttention(8, 2, dtype="float64"), X.swapaxes(0, 1)
    _, y = lg.scan(lambda cache, token: attention.step(token[None], cache)[::-1], attention.init_cache(3, 7), x)
    assert_same(y[:, 0], attention(x, x, x, is_causal=True)[0].compute())


def test_what_cannot_be_cached_is_refused():
    block, x = nn.TransformerBlock(8, 2), X.astype("float32")
    cache, stack = block.init_cache(3, 4), nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 4), 4)
    for call, message in [
        (lambda: block.step(x, cache), "exceed its capacity of 4"),
        (lambda: block.step(x[:, :2], block.step(x[:, :3], cache)[1])[0].compute(), "exceed its capacity of 4"),
        (lambda: block.step(x[:2, :1], cache), r"are not \(3, 2, tokens, 4\)"),
        (lambda: block.step(x[:, 0], cache), r"is not \(batch, tokens, 8\)"),
        (lambda: block.step(x[:, :1], cache, PADDING), r"instead of \(3, 1\), of the new tokens"),
        (lambda: block.step(x[:, :1], cache, x[:, :1, 0]), "is of booleans"),
        (lambda: block.step(x[:, :1], None), "init_cache"),
        (lambda: block.init_cache(3, 0), "at least 1"),
        (lambda: cache.select(0), "one dimension"),
        (lambda: stack.step(x[:1], cache), "a list of 4 caches"),
        (lambda: nn.TransformerBlock(8, causal=False).step(x, cache), "needs causal=True"),
        (lambda: nn.MultiheadAttention(8, 2, add_zero_attn=True).step(x, cache), "add_zero_attn"),
    ]:
        with pytest.raises(lg.LocogradError, match=message):
            call()

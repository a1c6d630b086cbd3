"""Attention and the recurrent layers against PyTorch, in float64 on unevenly chunked batches."""

from functools import partial

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from tests.nn.comparison import assert_trains_like, chunked_batch, chunked_everywhere

pytestmark = pytest.mark.peers


@pytest.fixture
def torch(pretend):
    import torch

    pretend(2)
    return torch


def real(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


def hidden(*shape):
    """PyTorch's layer gives NaN for a query that sees nothing, so the first key is always seen."""
    return (real(*shape) > 0.5) & (np.arange(shape[-1]) > 0)


def twins(torch, name, *arguments, **options):
    return [getattr(library, name)(*arguments, **options) for library in (nn, torch.nn)]


@pytest.mark.parametrize(
    ("name", "options", "states"),
    [
        ("RNN", {"num_layers": 2, "bidirectional": True}, [(4, 5, 4)]),
        ("RNN", {"nonlinearity": "relu", "bias": False, "batch_first": True}, []),
        ("GRU", {"batch_first": True, "bias": False}, []),
        ("GRU", {"num_layers": 2, "bidirectional": True}, [(4, 5, 4)]),
        ("LSTM", {"num_layers": 2, "bidirectional": True, "batch_first": True}, [(4, 6, 4), (4, 6, 4)]),
        ("LSTM", {"num_layers": 2, "proj_size": 2}, [(2, 5, 2), (2, 5, 4)]),
    ],
    ids=str,
)
def test_recurrent_layers(torch, name, options, states):
    def call(layer, x, *state):
        return layer(x, state if len(state) == 2 else state[0] if state else None)

    inputs = [real(6, 5, 3), *(real(*shape) + i for i, shape in enumerate(states))]
    chunk = partial(chunked_batch, axis=0 if options.get("batch_first") else 1)
    assert_trains_like(*twins(torch, name, 3, 4, **options), *inputs, call=call, chunk=chunk)


def test_one_sequence_without_a_batch(torch):
    inputs = real(6, 3), real(1, 4), -real(1, 4)
    assert_trains_like(*twins(torch, "LSTM", 3, 4), *inputs, call=lambda m, x, *s: m(x, s), chunk=chunked_everywhere)
    inputs = real(5, 4), hidden(5)
    assert_trains_like(*twins(torch, "MultiheadAttention", 4, 2), *inputs, call=lambda m, x, k: m(x, x, x, k))


def test_self_attention_with_both_masks(torch):
    def call(layer, x, padding, mask):
        return layer(x, x, x, key_padding_mask=padding, attn_mask=mask, average_attn_weights=False)

    layers = twins(torch, "MultiheadAttention", 6, 2, batch_first=True)
    assert_trains_like(*layers, real(5, 7, 6), hidden(5, 7), hidden(10, 7, 7), call=call)


@pytest.mark.parametrize(
    "options", [{"bias": False}, {"kdim": 3, "vdim": 5, "add_bias_kv": True, "add_zero_attn": True}], ids=str
)
def test_cross_attention_with_a_learned_mask(torch, options):
    inputs = real(4, 5, 6), real(7, 5, options.get("kdim", 6)), real(7, 5, options.get("vdim", 6)) ** 2, real(4, 7)
    layers = twins(torch, "MultiheadAttention", 6, 3, **options)
    assert_trains_like(
        *layers, *inputs, call=lambda m, *x: m(*x[:3], attn_mask=x[3]), chunk=partial(chunked_batch, axis=1)
    )


@pytest.mark.parametrize(
    ("heads", "masks", "options"),
    [
        (4, [], {"is_causal": True, "scale": 0.7}),
        (1, [real(3, 1, 5, 7) > 1], {}),
        (2, [real(5, 7)], {"enable_gqa": True}),
    ],
    ids=["causal", "rows that see nothing", "grouped"],
)
def test_the_function(torch, heads, masks, options):
    def call(_, *tensors):
        library = nn if isinstance(tensors[0], lg.Tensor) else torch.nn
        return library.functional.scaled_dot_product_attention(*tensors, **options)

    inputs = real(3, 4, 5, 6), real(3, heads, 7, 6), real(3, heads, 7, 2), *masks
    assert_trains_like(*twins(torch, "Identity"), *inputs, call=call, chunk=chunked_everywhere)


def test_a_transformer_block_with_kernels_on_a_cluster(client):
    import torch

    class Block(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention_norm = torch.nn.LayerNorm(8)
            self.attention = torch.nn.MultiheadAttention(8, 2, batch_first=True)
            self.feed_forward_norm = torch.nn.LayerNorm(8)
            layers = torch.nn.Linear(8, 32), torch.nn.GELU("tanh"), torch.nn.Linear(32, 8)
            self.feed_forward = torch.nn.Sequential(*layers)

        def forward(self, x):
            future = torch.ones(x.shape[1], x.shape[1]).triu(1).bool()
            x = x + self.attention(*[self.attention_norm(x)] * 3, attn_mask=future)[0]
            return x + self.feed_forward(self.feed_forward_norm(x))

    assert_trains_like(nn.TransformerBlock(8, 2), Block(), real(9, 70, 8))

"""Packed sequences, and the recurrent layers on them, against PyTorch's."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from tests.nn.comparison import assert_trains_like, chunked_batch, chunked_everywhere
from tests.support import assert_same

pytestmark = pytest.mark.peers

RANDOM = np.random.default_rng(0)
LENGTHS = np.array([2, 5, 1, 5, 3])
CASES = [
    ("LSTM", {"num_layers": 2, "bidirectional": True, "proj_size": 2}, True, chunked_batch),
    ("GRU", {"batch_first": True}, False, chunked_everywhere),
    *(
        pytest.param(kind, options, given, chunk, marks=pytest.mark.large)
        for kind in ("RNN", "GRU", "LSTM")
        for options in ({"bias": False}, {"num_layers": 3, "bidirectional": True, "batch_first": True})
        for given in (False, True)
        for chunk in (lg.tensor, chunked_everywhere)
    ),
]


@pytest.mark.parametrize(("kind", "options", "given", "chunk"), CASES)
def test_a_layer_stops_at_the_end_of_each_sequence(kind, options, given, chunk, torch):
    ours, theirs = (getattr(layers, kind)(3, 4, **options) for layers in (nn, torch.nn))
    x = RANDOM.normal(size=(5, 7, 3))
    x[np.arange(7) >= LENGTHS[:, None]] = np.nan
    count = ours.num_layers * (1 + ours.bidirectional)
    states = [
        RANDOM.normal(size=(count, 5, width)) for width in [ours.proj_size or 4, 4][: given * (1 + (kind == "LSTM"))]
    ]

    def call(layer, x, lengths, *first):
        rnn = (nn if layer is ours else torch.nn).utils.rnn
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        output, last = layer(packed, (first if kind == "LSTM" else first[0]) if first else None)
        return rnn.pad_packed_sequence(output, padding_value=2)[0], last

    assert_trains_like(ours, theirs, x, LENGTHS, *states, call=call, chunk=chunk, steps=1)


def results_of(m, rows):
    rnn = m.nn.utils.rnn
    for packed in (rnn.pack_sequence(rows, enforce_sorted=False), rnn.pack_sequence(sorted(rows, key=len)[::-1])):
        data, *others = packed
        yield from (field for field in (data, *others) if field is not None)
        yield from rnn.pad_packed_sequence(rnn.PackedSequence(data * data, *others), True, -1, total_length=6)
        yield from rnn.unpack_sequence(packed._replace(data=data[:, 0]))[:2]
    yield rnn.pad_sequence(rows, padding_value=3, padding_side="left")
    yield from rnn.unpad_sequence(rnn.pad_sequence(rows, True), m.tensor(LENGTHS), True)[:2]


def test_the_fields_and_the_conversions(torch):
    arrays = [RANDOM.normal(size=(length, 2)) for length in LENGTHS]
    rows = [[m.tensor(array, requires_grad=True) for array in arrays] for m in (lg, torch)]
    ours, theirs = results = [list(results_of(m, own)) for m, own in zip((lg, torch), rows, strict=True)]
    for own in results:
        sum((x**3).sum() for x in own if x.requires_grad).backward()
    for mine, other in zip(
        lg.compute(*ours, *(x.grad for x in rows[0])), [*theirs, *(x.grad for x in rows[1])], strict=True
    ):
        assert_same(mine, other.detach().numpy())

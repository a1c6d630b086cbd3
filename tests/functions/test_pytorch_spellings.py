"""PyTorch's names for arguments give its result, or advice that does."""

import numpy as np
import pytest

import locograd as lg
from tests.support import assert_same

X = np.random.default_rng(0).normal(size=(2, 3, 4))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda t: t.sum(dim=1), X.sum(1)),
        (lambda t: t.mean(dim=(0, 2), keepdim=True), X.mean((0, 2), keepdims=True)),
        (lambda t: t.sum(1, keepdim=True), X.sum(1, keepdims=True)),
        (lambda t: t.argmax(dim=-1), X.argmax(-1)),
        (lambda t: t.cumsum(dim=1), X.cumsum(1)),
        (lambda t: t[:1].squeeze(dim=0), X[0]),
        (lambda t: lg.sum(t, dim=0), X.sum(0)),
        (lambda t: lg.logsumexp(t, dim=0), np.log(np.exp(X).sum(0))),
        (lambda t: lg.concatenate([t, t], dim=1), np.concatenate([X, X], 1)),
        (lambda t: lg.topk(t, 1, dim=0)[0], X.max(0, keepdims=True)),
        (lambda t: lg.flip(t, dims=(1,)), X[:, ::-1]),
        (lambda t: lg.linalg.norm(t, dim=1, keepdim=True), np.linalg.norm(X, axis=1, keepdims=True)),
        (lambda t: t.flatten(1), X.reshape(2, 12)),
        (lambda t: t.flatten(0, 1), X.reshape(6, 4)),
        (lambda t: t.flatten(start_dim=-2), X.reshape(2, 12)),
        (lambda t: t.flatten(end_dim=1), X.reshape(6, 4)),
        (lambda t: t.flatten("C"), X.ravel()),
    ],
)
def test_a_spelling_with_the_same_meaning_gives_the_result(call, expected):
    assert_same(call(lg.tensor(X, chunks=2)), expected)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda t: t.max(dim=0), r"max\(axis=.*argmax"),
        (lambda t: lg.min(t, 0, keepdim=True), r"min\(axis=.*argmin"),
        (lambda t: t.std(dim=1), r"std\(axis=.*ddof=1"),
        (lambda t: t.var(unbiased=False), "ddof=1"),
        (lambda t: t.sort(dim=1), r"lg.sort\(t, axis="),
        (lambda t: lg.split(t, 4, dim=2), "lengths"),
        (lambda t: t.transpose(1, 2), "swapaxes"),
        (lambda t: t.sum(dim=1, axis=1), "give one"),
        (lambda t: t.sum(axes=1), "its arguments are axis, "),
        (lambda t: t.flatten(2, 1), "comes after"),
        (lambda t: t.flatten("F"), "order"),
    ],
)
def test_one_with_another_meaning_says_what_to_write(call, advice):
    with pytest.raises(lg.LocogradError, match=advice):
        call(lg.tensor(X))

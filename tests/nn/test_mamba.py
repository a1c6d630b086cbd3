"""Mamba-3 against a plain loop over its recurrence, and against finite differences of that loop."""

import numpy as np
import pytest
from scipy.special import expit

import locograd as lg
from locograd import nn
from locograd._graph import topological
from locograd.nn._modules import _mamba
from tests.support import assert_same, chunked_at_random, values_of

SMALL = {"d_state": 7, "head_dim": 3, "dt_min": 0.2, "dt_max": 0.9}


def unit_rms(x):
    return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5)


def plain_loop(weights, inputs, pairs):
    heads, states = weights["B_bias"].shape
    inner = weights["out_proj.weight"].shape[1]
    edges = np.cumsum([inner, inner, states, states, heads, heads, heads])
    outputs = np.zeros_like(inputs)
    for row, sequence in enumerate(inputs):
        h, previous, angles = np.zeros((heads, inner // heads, states)), 0, np.zeros((heads, pairs))
        for t, token in enumerate(sequence):
            z, x, b, c, dt, a, trap, angle = np.split(weights["in_proj.weight"] @ token, edges)
            x, b, c = x.reshape(heads, -1), unit_rms(b) + weights["B_bias"], unit_rms(c) + weights["C_bias"]
            step = np.clip(np.logaddexp(0, dt + weights["dt_bias"]), SMALL["dt_min"], SMALL["dt_max"])
            alpha = np.exp(-np.maximum([1 + u if u >= 0 else 1 / (1 - u) for u in a], 1e-4) * step)
            angles += np.outer(step, angle)
            for vector in (b, c):
                turned = (vector[:, : 2 * pairs : 2] + 1j * vector[:, 1 : 2 * pairs : 2]) * np.exp(1j * angles)
                vector[:, : 2 * pairs : 2], vector[:, 1 : 2 * pairs : 2] = turned.real, turned.imag
            alpha, lam, step = (value[:, None, None] for value in (alpha, expit(trap), step))
            outer = np.einsum("hp,hn->hpn", x, b)
            h, previous = alpha * (h + (1 - lam) * step * previous) + lam * step * outer, outer
            y = np.einsum("hpn,hn->hp", h, c) + weights["skip"][:, None] * x
            y = unit_rms(y).ravel() * weights["norm_weight"] if "norm_weight" in weights else y.ravel()
            outputs[row, t] = weights["out_proj.weight"] @ (y * z * expit(z))
    return outputs


def scrambled(random, **options):
    layer = nn.Mamba3(3, **SMALL, **options, dtype="float64")
    weights = {name: random.normal(0, 0.7, value.shape) for name, value in layer.state_dict().items()}
    layer.load_state_dict(weights)
    return layer, weights


@pytest.mark.parametrize(
    ("length", "fraction", "pairs", "output_norm"), [(14, 0.6, 2, True), (8, 1.0, 3, False), (1, 0.0, 0, False)]
)
def test_blocks_give_the_loops_values_and_gradients(length, fraction, pairs, output_norm, pretend, monkeypatch):
    pretend(2)
    monkeypatch.setattr(_mamba, "_BLOCK", 4)
    random = np.random.default_rng(length)
    layer, weights = scrambled(random, rope_fraction=fraction, output_norm=output_norm)
    inputs, cotangent = random.standard_normal((2, 3, length, 3))
    x = chunked_at_random(random, inputs, requires_grad=True)
    y = layer(x)
    y.backward(cotangent)
    leaves, point = {"x": x, **dict(layer.named_parameters())}, {"x": inputs, **weights}
    value, *grads = lg.compute(y, *(leaf.grad for leaf in leaves.values()))
    assert_same(value, plain_loop(weights, inputs, pairs))
    for name, grad in zip(leaves, grads, strict=True):
        direction = random.standard_normal(grad.shape)
        moved = [{**point, name: point[name] + h * direction} for h in (1e-6, -1e-6)]
        ahead, behind = (plain_loop(values, values["x"], pairs) for values in moved)
        assert np.sum(grad * direction) == pytest.approx(np.sum((ahead - behind) * cotangent) / 2e-6, 1e-6, 1e-7), name


def test_steps_give_what_the_whole_sequence_gives(pretend):
    pretend(2)
    core = nn.EmpyrealmCore(11, 8, dtype="float64")
    ids, state, outputs = np.random.default_rng(0).integers(0, 11, (3, 6)), None, []
    with lg.no_grad():
        for column in ids.T:
            output, state = core.step(lg.tensor(column, chunks=2), state)
            output, *state = lg.persist(output, *state)
            outputs.append(output)
    embedded = core.embed(ids)
    assert_same(lg.stack(outputs, 1), (embedded + core.mixer(embedded)).compute())
    assert_same(core(ids), lg.stack(outputs, 1).compute())


def test_no_value_holds_every_state_or_every_pair_of_tokens():
    layer, length = nn.Mamba3(64), 4096
    largest = max(node.spec.size for node in topological([layer(lg.zeros((1, length, 64)))._node]))
    assert largest <= length * layer.in_proj.out_features


def test_the_first_weights():
    weights = values_of(nn.Mamba3(256, d_state=16, head_dim=1, dt_min=0.01, dt_max=1.0))
    logs = np.log10(np.logaddexp(0, weights["dt_bias"]))
    np.testing.assert_allclose(np.quantile(logs, [0, 0.5, 1]), [-2, -1, 0], atol=0.12)
    assert (weights["B_bias"] == 1).all() and (weights["C_bias"] == 1).all() and not weights["skip"].any()
    assert weights["in_proj.weight"].shape == (2 * 512 + 2 * 16 + 3 * 512 + 4, 256)


def test_mistakes_are_named():
    layer = nn.Mamba3(3, **SMALL)
    with pytest.raises(ValueError, match="head_dim of 64 does not divide"):
        nn.Mamba3(10)
    with pytest.raises(ValueError, match="dt_min and dt_max"):
        nn.Mamba3(32, dt_min=0.5)
    with pytest.raises(lg.ShapeError, match=r"\(batch, length, 3\)"):
        layer(np.zeros((2, 3)))
    with pytest.raises(lg.ShapeError, match="the state has shapes"):
        layer.step(np.zeros((2, 3)), layer.step(np.zeros((1, 3)))[1])
    assert layer(np.zeros((2, 0, 3))).compute().shape == (2, 0, 3)

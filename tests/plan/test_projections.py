"""A linear layer after a gather runs on the table instead, and a training step gives the same."""

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd._plan import plan_for
from locograd._plan.rewrite import projections
from tests.support import assert_same


@pytest.mark.parametrize(
    ("axes", "table_chunks", "weight_first"), [((0,), 2, False), ((1, 0), 5, True), ((1, 2, 0), 5, False)]
)
def test_a_step_multiplies_the_table_and_not_its_gathered_rows(axes, table_chunks, weight_first, pretend, monkeypatch):
    pretend(2)
    plan_for.cache_clear()
    monkeypatch.setattr(projections, "_FEWEST_TERMS", 1)
    moved, on_tables = [], projections._on_tables
    monkeypatch.setattr(projections, "_on_tables", lambda *given: moved.append(1) or on_tables(*given))
    random = np.random.default_rng(0)
    ids = random.integers(0, 4, (40, 3, 2)[: len(axes)])
    table, weight = random.standard_normal((5, 64)), random.standard_normal((7, 64))
    table[4] = np.nan  # it is never gathered
    rows = table[ids].transpose(*axes, len(axes))
    grad = 2 * rows @ weight.T
    in_table = np.zeros_like(table)
    np.add.at(in_table, ids.transpose(axes), grad @ weight)
    expected = table - in_table, weight - grad.reshape(-1, 7).T @ rows.reshape(-1, 64)

    parameters = [
        nn.Parameter(lg.tensor(x, chunks={0: n}), dtype="float64") for x, n in [(table, table_chunks), (weight, 7)]
    ]
    x, w = parameters[0][lg.tensor(ids, chunks={0: 25})].transpose(*axes, len(axes)), parameters[1]
    ((lg.einsum("kd,abd->abk", w, x) if weight_first else nn.functional.linear(x, w)) ** 2).sum().backward()
    optim.SGD(parameters, lr=1.0).step()
    assert len(moved) == 3
    for actual, right in zip(parameters, expected, strict=True):
        assert_same(actual, right, 1e-9)

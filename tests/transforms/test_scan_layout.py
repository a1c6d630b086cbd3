"""A long scan of a small state runs in chunks that need no halos, and in long blocks, with the same results."""

import numpy as np
import pytest

import locograd as lg
from locograd._runtime.client import loop_layout, loops


@pytest.fixture
def layouts(monkeypatch, pretend):
    """Has the chunks of the state in which each loop ran, or None if they were those given."""
    found, choose = [], loop_layout.layout_without_halos.__wrapped__

    def note(*arguments):
        layout = choose(*arguments)
        found.append(layout and layout.loop.carried[0].chunks)
        return layout

    pretend(2)
    monkeypatch.setattr(loop_layout, "_LARGEST_RECUT", 1 << 20)
    monkeypatch.setattr(loops, "layout_without_halos", note)
    return found


def plain_scan(step, state, xs):
    rows = []
    for x in xs:
        state, row = step(state, x)
        rows.append(row)
    return state, np.stack(rows)


def diffusion(xp, scan, axes, start, rate, forcing):
    def step(u, force):
        u = u + rate * sum(xp.roll(u, 1, axis) + xp.roll(u, -1, axis) - 2 * u for axis in axes) + force
        return u, u[..., 1:-1, 2]

    end, rows = scan(step, start, forcing)
    return (end**2).sum() + (rows**2).sum(), end


@pytest.mark.parametrize(
    ("axes", "chunks", "steps", "expected"),
    [
        ((1, 2), {1: 3}, 20, ((2, 2), (6,), (5,))),
        ((1, 2), {1: 4, 2: 2}, 20, ((2, 2), (6,), (5,))),
        ((0, 1, 2), {1: 3}, 20, ((4,), (6,), (5,))),
        ((1, 2), {0: 3}, 20, None),
        ((1,), {1: 3}, 260, ((2, 2), (6,), (5,))),
        ((1,), {0: 2}, 257, None),
    ],
)
def test_values_and_gradients_are_those_of_a_plain_loop(layouts, axes, chunks, steps, expected):
    random = np.random.default_rng(0)
    given = [random.normal(size=(4, 6, 5)), 0.1 * random.random((6, 5)), random.normal(size=(steps, 4, 6, 5))]
    tensors = [
        lg.tensor(x, chunks={axis + x.ndim - 3: size for axis, size in chunks.items() if axis + x.ndim >= 3})
        for x in given
    ]
    both = lg.value_and_grad(lambda *x: diffusion(lg, lg.scan, axes, *x), argnums=(0, 1, 2), has_aux=True)
    (loss, end), grads = both(*tensors)
    assert [x.chunks for x in (end, *grads)] == [x.chunks for x in (tensors[0], *tensors)]
    loss, end, *grads = lg.compute(loss, end, *grads)
    assert layouts == [expected]
    for found, right in zip((loss, end), diffusion(np, plain_scan, axes, *given), strict=True):
        np.testing.assert_allclose(found, right, rtol=1e-10)
    for number, grad in enumerate(grads):
        move = random.normal(size=grad.shape)
        moved = [x + 1e-30j * move if i == number else x for i, x in enumerate(given)]  # a complex step is exact
        np.testing.assert_allclose((grad * move).sum(), diffusion(np, plain_scan, axes, *moved)[0].imag * 1e30, 1e-9)


def test_a_placed_state_stays_where_it_is(layouts):
    start = lg.tensor(np.eye(4), chunks={0: 2}).to(lg.locales())
    end = lg.scan(lambda u, _: (lg.roll(u, 1, 0), None), start, length=21)[0]
    np.testing.assert_array_equal(end.compute(), np.roll(np.eye(4), 21, 0))
    assert layouts == [None]

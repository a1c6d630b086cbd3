"""Assignment, and the methods that have no counterpart in NumPy."""

import numpy as np
import pytest

import locograd as lg
from tests.functions.generators import LOCALES
from tests.support import assert_same


def test_assignment_leaves_earlier_expressions_and_the_layout_as_they_were():
    t = lg.zeros((3, 2), "float32", chunks=((2, 0, 1), (2,)))
    before, first = t + 0, t[0]
    t[0] += 1
    t[1:, 1] = np.float64([2, 3])
    t[t > 2] *= 2
    assert_same(t, np.float32([[1, 1], [0, 2], [0, 6]]))
    assert (t.chunks, before.sum().item(), first.sum().item()) == (((2, 0, 1), (2,)), 0, 0)


def test_a_part_may_be_assigned_to_once_it_is_copied_or_alone():
    t = lg.zeros((2, 2))
    row = t[0].copy()
    row[1] = 5
    t = t[1]
    t[0] = 3
    assert (row.tolist(), t.tolist()) == ([0, 5], [3, 0])


def test_a_leaf_is_assigned_to_only_without_gradients_and_stays_a_leaf():
    w = lg.ones(3, requires_grad=True)
    with pytest.raises(lg.LocogradError, match="no_grad"):
        w[0] = 2
    with lg.no_grad():
        w[0] = 2
    w.data[1] = 3
    (w * w).sum().backward()
    assert w.is_leaf
    assert w.grad.tolist() == [4, 6, 2]


def test_of_several_values_for_one_element_only_the_last_counts():
    values, t = lg.tensor([1.0, 2, 3], chunks=1, requires_grad=True), lg.zeros(2, chunks=1)
    t[[0, 1, 0]] = values
    t.sum().backward()
    assert (t.tolist(), values.grad.tolist()) == ([3, 2], [0, 1, 1])


def test_sort_and_fill_work_in_place():
    t = lg.tensor([3, 1, 2], chunks=2)
    assert t.sort() is None
    assert (t.tolist(), t.chunks) == ([1, 2, 3], ((2, 1),))
    t.fill(7)
    assert t.tolist() == [7, 7, 7]


def test_the_graph_can_be_walked():
    a, b = lg.ones(3, chunks=2, requires_grad=True), lg.tensor([1.0, 2, 3])
    c = lg.exp((a * b).copy().detach())
    assert (a.op, a.children, a.tree_height, b.op, b.tree_height) == ("input", (), 1, "input", 1)
    assert (c.op, c.tree_height) == ("exp", 3)
    (product,) = c.children
    assert product.op == "multiply"
    assert product.children[0] is a
    assert product.children[1].tolist() == [1, 2, 3]


def test_a_tensor_that_was_made_or_opened_is_a_leaf_of_height_one(tmp_path):
    lg.ones(3).to_zarr(tmp_path / "ones")
    made = [lg.zeros(4, chunks=2), lg.arange(3), lg.random.normal(size=2), lg.from_zarr(tmp_path / "ones")]
    assert [(t.tree_height, t.children) for t in made] == [(1, ())] * 4
    assert (made[0] + made[0]).tree_height == 2


def test_a_tall_graph_has_a_height():
    x = lg.tensor(1.0)
    for _ in range(2000):
        x = x + x
    assert x.tree_height == 2001


def test_move_to_moves_a_leaf_and_its_gradient(client):
    first, second = lg.locales()
    w = lg.tensor([1.0, 2.0], locale=first, requires_grad=True)
    (w * w).sum().backward()
    assert w.move_to(second) is w
    assert w.locales == w.grad.locales == [second]
    (w * w).sum().backward()
    assert w.grad.tolist() == [4, 8]
    with pytest.raises(lg.LocogradError, match="only a leaf"):
        (w * 2).move_to(LOCALES[0])


def test_expand_permute_shrink_and_layer_slice():
    array = np.arange(6).reshape(2, 1, 3)
    t = lg.tensor(array, chunks=2)
    assert_same(t.expand(2, -1, 4, 3), np.broadcast_to(array, (2, 2, 4, 3)))
    assert_same(t.permute(2, 0, 1), array.transpose(2, 0, 1))
    assert_same(t.shrink((1, 2), (0, 1), (0, 2)), array[1:, :, :2])
    assert_same(lg.layer_slice(lg.zeros(4, int), lg.arange(3.0), (slice(1, 3),)), [0.0, 1, 2, 0])


def test_an_integer_scalar_is_an_index():
    assert "abc"[lg.tensor([0, 5, 1]).argmax()] == "b"
    with pytest.raises(TypeError, match="integer scalar"):
        range(lg.tensor(1.0))


def test_a_scan_and_a_gradient_show_their_own_names_and_real_children():
    start, w = lg.ones(3), lg.ones(3, requires_grad=True)
    state = lg.scan(lambda h, _: (h * w, None), start, length=2)[0]
    state.sum().backward()
    assert (state.op, w.grad.op) == ("scan", "gradient")
    assert any(child is w for child in state.children)

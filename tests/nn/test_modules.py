"""Modules, their state, and the losses."""

import math

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from locograd.nn import functional
from tests.support import assert_same, plain_step, small_cnn, values_of


def test_cross_entropy_averages_over_the_rows_that_count_in_all_chunks(anywhere):
    probabilities = [[1 / 2, 1 / 2]] * 3 + [[1 / 4, 3 / 4]] * 4
    logits = lg.tensor(np.log(probabilities), chunks=((3, 4), (2,)), requires_grad=True)
    loss = functional.cross_entropy(logits, lg.tensor([0, 0, 0, 0, -100, -100, -100], chunks=((3, 4),)))
    loss.backward()
    assert loss.item() == pytest.approx((3 * math.log(2) + math.log(4)) / 4) == pytest.approx(0.8664, abs=1e-4)
    assert_same(logits.grad, np.array([[-1 / 2, 1 / 2]] * 3 + [[-3 / 4, 3 / 4]] + [[0, 0]] * 3) / 4)


def test_a_batch_of_only_ignored_rows_has_zero_gradient():
    w = lg.ones((3, 2), requires_grad=True)
    loss = functional.cross_entropy(lg.ones((4, 3), chunks={0: 2}) @ w, np.full(4, -100))
    loss.backward()
    assert math.isnan(loss.item())
    assert_same(w.grad, np.zeros((3, 2)))


def test_bytes_do_not_overflow_in_a_linear_layer():
    layer = nn.Linear(3, 1, bias=False)
    layer.load_state_dict({"weight": np.array([[1, 0, 1]])})
    assert_same(layer(lg.tensor([[254, 2, 200]], "uint8")), np.float32([[454]]))


@pytest.mark.parametrize("label", [10, -1])
def test_an_out_of_range_label_names_itself_the_classes_and_the_line(label, anywhere):
    loss = functional.cross_entropy(lg.zeros((4, 10), chunks={0: 2}), np.array([0, 1, 2, label]))
    with pytest.raises(IndexError, match=rf"label {label} is out of range for 10 classes.*test_modules.py:\d+"):
        loss.item()


def test_parameters_are_float32_with_pytorchs_names_layouts_and_range():
    state = values_of(small_cnn())
    assert list(state)[:4] == ["0.weight", "0.bias", "3.weight", "3.bias"]
    assert (state["3.weight"].shape, state["7.weight"].shape) == ((16, 8, 3, 3), (131, 256))
    assert {value.dtype.name for value in state.values()} == {"float32"}
    assert 0.062 < abs(state["7.weight"]).max() <= 256**-0.5


def test_state_dict_is_a_snapshot(anywhere):
    model = nn.Linear(3, 2)
    snapshot, before = model.state_dict(), values_of(model)
    plain_step(model, optim.SGD(model.parameters(), lr=1), np.ones((4, 3)), np.zeros(4, int))
    assert (values_of(model)["bias"] != before["bias"]).all()
    model.load_state_dict(snapshot)
    assert_same(model.bias, before["bias"], 0)


def test_load_state_dict_lists_every_problem_and_changes_nothing():
    model = nn.Sequential(nn.Linear(3, 2), nn.Linear(2, 1))
    before = values_of(model)
    state = {"0.weight": np.zeros((2, 3)), "0.bias": np.zeros(5), "1.weight": np.zeros((1, 2)), "extra": 0}
    with pytest.raises(
        ValueError, match=r"0.bias has shape \(5,\) instead of \(2,\); 1.bias is missing; extra is unex"
    ):
        model.load_state_dict(state)
    assert_same(model[0].weight, before["0.weight"], 0)
    with pytest.raises(TypeError, match=r"call load\(path\)"):
        model.load_state_dict("weights.npz", strict=False)
    del state["0.bias"]
    assert model.load_state_dict(state, strict=False) == (["0.bias", "1.bias"], ["extra"])
    assert_same(model[0].weight, np.zeros((2, 3), "float32"))


def test_astype_keeps_the_parameters_that_an_optimizer_holds():
    model = nn.Linear(3, 2)
    optimizer = optim.Adam(model.parameters())
    for dtype in ("float32", "float64"):
        model.astype(dtype)
        assert plain_step(model, optimizer, np.ones((4, 3)), np.zeros(4, int)).dtype == dtype
        assert optimizer.state[model.weight]["exp_avg"].dtype == model.weight.compute().dtype == dtype


def test_a_shared_layer_counts_once_and_eval_turns_dropout_off():
    layer = nn.Linear(2, 2)
    model = nn.Sequential(layer, nn.Dropout(0.9), layer).eval()
    assert model.num_parameters() == 6 and len(model.state_dict()) == 4
    assert_same(model(np.ones((5, 2))), layer(layer(np.ones((5, 2)))).compute())


def test_a_parameter_is_not_replaced_by_a_plain_tensor():
    layer = nn.Linear(2, 2).requires_grad_(False)
    with pytest.raises(TypeError, match="would not be trained"):
        layer.weight = lg.zeros((2, 2))
    assert [parameter.requires_grad for parameter in layer.parameters()] == [False, False]

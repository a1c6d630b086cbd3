"""Layers in plain containers are refused, unless leaving them out changes nothing."""

from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

import locograd as lg
from locograd import nn
from tests.support import assert_same


def module_with(value, name="layers"):
    model = nn.Sequential(nn.Linear(2, 2))
    setattr(model[0], name, value)
    return model


def linear():
    return nn.Linear(2, 2)


def wrapped():
    inner = nn.Identity()
    inner.more = [linear()]
    return [inner]


HIDDEN = {
    "list": lambda: [linear()],
    "dict": lambda: {"activation": nn.ReLU(), "dense": linear()},
    "tuple": lambda: (None, linear(), None),
    "set": lambda: {linear()},
    "deque": lambda: deque([linear()]),
    "nested": lambda: [{"stage": [("name", linear(), 3)]}],
    "amid data": lambda: [*range(500), linear(), *range(500)],
    "parameters": lambda: [nn.Parameter(np.ones(2))],
    "frozen": lambda: [linear().requires_grad_(False)],
    "buffers": lambda: [nn.BatchNorm1d(2, affine=False)],
    "in a layer in a list": wrapped,
}


@pytest.mark.parametrize("name", ["layers", "_layers"])
@pytest.mark.parametrize("case", HIDDEN)
def test_layers_in_a_plain_container_are_neither_trained_nor_saved_silently(case, name, tmp_path):
    model = module_with(HIDDEN[case](), name)
    for use in (model.parameters, model.parameters, model.state_dict, lambda: model.save(tmp_path / "w.npz")):
        with pytest.raises(TypeError, match=rf"0\.{name} is a plain \w+, .* neither trained nor saved; use nn\.Mod"):
            use()
    with pytest.raises(TypeError, match="is a plain"):
        model.load_state_dict(module_with(None).state_dict())
    assert not list(tmp_path.iterdir())


def test_a_layer_that_is_added_later_is_found():
    model = module_with([nn.ReLU(), 1])
    assert len(list(model.parameters())) == 2
    model[0].layers.append(linear())
    with pytest.raises(TypeError, match="is a plain list"):
        model.parameters()


def test_dropout_in_a_list_would_stay_on_in_eval_mode():
    model = module_with([nn.Sequential(nn.Dropout())])
    with pytest.raises(TypeError, match=r"the Dropout in it would not follow train\(\) and eval"):
        model.eval()
    assert model.training


def test_what_is_harmless_in_a_list_stays_allowed():
    model = module_with([nn.ReLU(), nn.CrossEntropyLoss(), np.tanh, lg.ones(2)])
    model.append(nn.Dropout())
    model[0].again = {"root": model, "weight": model[0].weight, "shared": nn.Sequential(model[1])}
    model[0].again["itself"] = model[0].again
    model[0].apart = SimpleNamespace(teacher=linear())
    assert list(model.state_dict()) == list(dict(model.named_parameters())) == ["0.weight", "0.bias"]
    assert_same(model.eval()(np.ones((1, 2))), model[0](np.ones((1, 2))).compute())


def test_a_steps_walk_does_not_read_a_modules_data_again():
    class Counting(list):
        read = 0

        def __iter__(self):
            for item in super().__iter__():
                self.read += 1
                yield item

    model = module_with(history := Counting((step, 0.5) for step in range(1000)))
    model.zero_grad()
    history.read = 0
    for step in range(10):
        history.append((step, 0.5))
        model.zero_grad()
    assert history.read <= 10

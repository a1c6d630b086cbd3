"""Walking modules, their containers, hooks and summary."""

import copy

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from tests.support import assert_same, plain_step, values_of


class Tied(nn.Module):
    def __init__(self):
        self.embed, self.norm = nn.Embedding(5, 3), nn.BatchNorm1d(3)
        self.blocks = nn.ModuleList([nn.Linear(3, 3)] * 2)
        self.head = nn.Linear(3, 5, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("scale", np.float32(2), persistent=False)

    def forward(self, ids):
        x = self.norm(self.embed(ids)) * self.scale
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def test_what_is_shared_is_walked_once_and_saved_under_each_name():
    model = Tied()
    assert list(dict(model.named_modules())) == ["", "embed", "norm", "blocks", "blocks.0", "head"]
    assert list(dict(model.named_parameters("m"))) == [
        f"m.{name}" for name in ("embed.weight", "norm.weight", "norm.bias", "blocks.0.weight", "blocks.0.bias")
    ]
    assert {"head.weight", "blocks.1.bias"} < set(model.state_dict()) and "scale" not in model.state_dict()
    assert list(dict(model.named_buffers(recurse=False))) == ["scale"]
    assert model.get_parameter("head.weight") is model.get_submodule("embed").weight
    with pytest.raises(AttributeError, match=r"no buffer 'norm\.weight'"):
        model.get_buffer("norm.weight")
    visited = []
    model.apply(lambda module: visited.append(type(module).__name__))
    assert visited == ["Embedding", "BatchNorm1d", "Linear", "ModuleList", "Linear", "Tied"]


def test_a_deep_copy_keeps_its_ties_and_trains_alone():
    model = Tied()
    twin, before = copy.deepcopy(model), values_of(model)
    twin.blocks.requires_grad_(False)
    plain_step(twin, optim.AdamW(twin.parameters()), np.arange(5), np.arange(5))
    assert twin.head.weight is twin.embed.weight
    for name, value in values_of(twin).items():
        assert (value == before[name]).all() == name.startswith("blocks"), name
    for name, value in values_of(model).items():
        assert_same(value, before[name], 0)


def test_a_summary_counts_and_gives_shapes_without_changing_anything():
    model = Tied()
    model.norm.requires_grad_(False)
    rows = [" ".join(line.split()) for line in model.summary(np.arange(4)).splitlines()]
    assert {"norm BatchNorm1d (frozen) (4, 3) 6", "head Linear (shared) (4, 5) 15", "(model) Tied (4, 5)"} < set(rows)
    assert rows[-1].startswith("33 parameters, 27 trainable")
    assert model.norm.training and model.norm.num_batches_tracked.item() == 0
    assert "Output" not in model.summary()


@pytest.mark.parametrize("kind", [nn.ModuleList, lambda modules: nn.Sequential(*modules)])
def test_lists_of_modules_behave_as_lists(kind):
    expected = [nn.Linear(1, width) for width in range(1, 5)]
    modules, extra = kind(expected), nn.Linear(2, 2)
    for target in (modules, expected):
        target.insert(1, extra)
        del target[2]
        target[-1] = extra
        target += [target.pop(0)]
    assert list(modules) == expected and list(modules[::-2]) == expected[::-2]
    assert list(modules.state_dict())[::2] == [f"{i}.weight" for i in range(4)]
    assert len(modules[1:].append(extra)) == 4
    with pytest.raises(IndexError, match="index 4 is out of range"):
        modules[4]
    with pytest.raises(TypeError, match="takes modules"):
        modules.append(lg.tanh)


def test_dicts_of_modules_and_lists_of_parameters_are_saved():
    model = nn.ModuleDict({"a": nn.Linear(1, 1, bias=False), "b": nn.ParameterList([np.ones(2)]), "c": nn.ReLU()})
    del model["c"]
    assert list(model.state_dict()) == ["a.weight", "b.0"] and "a" in model and "c" not in model
    with pytest.raises(ValueError, match="taken by a method"):
        model["train"] = nn.ReLU()


def test_a_module_that_contains_itself_is_refused():
    model = nn.Sequential(nn.ReLU())
    model[0].parent = model
    with pytest.raises(ValueError, match=r"0\.parent is a Sequential that contains itself"):
        model.state_dict()


def test_hooks_change_inputs_and_outputs_until_removed():
    layer = nn.ReLU()
    before = layer.register_forward_pre_hook(lambda module, inputs: -inputs[0])
    with layer.register_forward_hook(lambda module, inputs, output: output + 10):
        assert layer(lg.tensor([1, -2])).tolist() == [10, 12]
    before.remove()
    assert layer(lg.tensor([1, -2])).tolist() == [1, 0]


def test_a_buffer_can_be_deleted_or_become_a_parameter():
    layer = nn.BatchNorm1d(2)
    del layer.num_batches_tracked
    layer.running_mean = nn.Parameter(np.zeros(2))
    assert list(dict(layer.named_buffers())) == ["running_var"] and len(layer.state_dict()) == 4


@pytest.mark.parametrize("method", ["parameters", "named_parameters"])
def test_zero_grad_clears_what_a_subclass_counts_among_its_parameters(method):
    extra = nn.Parameter(lg.ones(2))
    listed = [extra] if method == "parameters" else [("extra", extra)]
    model = type("WithExtra", (nn.Module,), {method: lambda self, **options: iter(listed)})()
    extra.sum().backward()
    assert extra.grad is not None
    model.zero_grad()
    assert extra.grad is None

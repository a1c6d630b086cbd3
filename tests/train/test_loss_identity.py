"""A loss is told by its code and the options that it uses, wherever a program keeps them."""

import collections
import dataclasses
import enum
import types

import numpy as np
import pytest

from locograd import nn
from locograd._train.checkpoint.describe import describe


def description(*cells, value):
    """Of the `loss` that a program makes, whose `V` is `value`."""
    modules = {module.__name__: module for module in (collections, dataclasses, enum, types)}
    program = {"__name__": "__main__", "nn": nn, "np": np, "F": nn.functional, "V": value, **modules}
    for cell in cells:
        exec(cell, program)
    return describe("the loss", program["loss"])


SCALED = "\nloss = lambda o, t: c.a * F.mse_loss(o, t)"
USED = {
    "a class": "class c: a = V" + SCALED,
    "an object's class": "class C: a = V\nc = C()" + SCALED,
    "a property": "class C:\n b = V\n a = property(lambda self: self.b)\nc = C()" + SCALED,
    "slots": "@dataclasses.dataclass(slots=True)\nclass C: a: int\nc = C(V)" + SCALED,
    "a named tuple": "c = collections.namedtuple('C', 'a b')(V, 0)" + SCALED,
    "a module": "c = types.ModuleType('config'); c.a = V" + SCALED,
    "handed on": "c = types.SimpleNamespace(a=V)\ndef f(o, c): return o * c.a\nloss = lambda o, t: f(o, c)",
    "keywords": "c = {'delta': V}\nloss = lambda o, t: F.huber_loss(o, t, **c)",
    "a keyword's name": "loss = eval(f'lambda o, t: f(o, t, k{V}=0)')",
    "an enum": "c = enum.Enum('Kind', 'A B')(V)\nloss = lambda o, t: f(o, t, c)",
    "beside a log": "c, log = {'a': V}, {}\ndef loss(o, t): log['last'] = c['a'] * o",
    "an array beside a log": "c, log = np.ones(2) * V, []\ndef loss(o, t): log.append(c * o)",
    "a base class": "class L(nn.HuberLoss):\n def forward(s, o, t): return super().forward(o, t)\nloss = L(delta=V)",
}
UNUSED = {
    "a class": "class c: a, workers = 1, V" + SCALED,
    "a named tuple": "c = collections.namedtuple('C', 'a workers')(1, V)" + SCALED,
    "a default": "c = {'workers': V}\nloss = lambda o, t: c.get('a', 1) * o",
    "a log": "log = {'all': [V]}\ndef loss(o, t): log['all'].append(o)",
    "a file's name": "name = f'run{V}.log'\nloss = lambda o, t: f(o, name)",
}


@pytest.mark.parametrize("name", USED)
def test_an_option_that_the_loss_uses_counts(name):
    assert description(USED[name], value=1) == description(USED[name], value=1) != description(USED[name], value=2)


@pytest.mark.parametrize("name", UNUSED)
def test_what_does_not_steer_the_loss_does_not_count(name):
    assert description(UNUSED[name], value=1) == description(UNUSED[name], value=2)


def test_a_script_a_notebook_and_a_main_function_give_the_same_loss():
    imports, loss = "from locograd.nn import functional as F", "lambda o, t: V * F.mse_loss(o, t)"
    script = description(f"{imports}\nloss = {loss}", value=2)
    assert description(imports, f"loss = {loss}", value=2) == script
    assert description(f"def main(V): return {loss}\nloss = main(2)", value=None) == script


@pytest.mark.parametrize("module", ["locograd", "locograd._moved.elsewhere"])
def test_a_built_in_loss_is_known_by_its_name_wherever_locograd_defines_it(module, monkeypatch):
    for item in (nn.functional.mse_loss, nn.MSELoss, nn.MSELoss.forward):
        monkeypatch.setattr(item, "__module__", module)
    assert describe("the loss", nn.functional.mse_loss) == {"the loss": "mse_loss"}
    assert describe("the loss", nn.MSELoss()) == {"the loss": "MSELoss", "the loss's reduction": "'mean'"}

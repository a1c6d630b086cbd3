"""Weights that a module ties need to be stored only once."""

import numpy as np
import pytest
import safetensors.numpy

import locograd as lg
from locograd import nn
from tests.support import assert_same

TABLE = np.arange(6, dtype="float32").reshape(3, 2)


def language_model(tied=True):
    model = nn.ModuleDict({"tokens": nn.Embedding(3, 2), "head": nn.Linear(2, 3, bias=False)})
    if tied:
        model["head"].weight = model["tokens"].weight
    return model


@pytest.mark.parametrize("name", ["tokens.weight", "head.weight"])
def test_a_file_with_either_name_loads_strictly(name, tmp_path):
    safetensors.numpy.save_file({name: TABLE}, path := tmp_path / "w.safetensors")
    for load in (lambda model: model.load(path), lambda model: model.load_state_dict(lg.load(path))):
        model = language_model()
        assert load(model) == ([], [])
        assert model["head"].weight is model["tokens"].weight
        assert_same(model["head"].weight, TABLE)
        with pytest.raises(lg.LocogradError, match="weight is missing"):
            load(language_model(tied=False))


def test_a_shared_layer_needs_one_name_and_is_missing_without_any():
    model = nn.Sequential(*[nn.BatchNorm1d(2)] * 2)
    state = {name: value + 1 for name, value in model.state_dict().items() if name.startswith("1.")}
    assert model.load_state_dict(state) == ([], [])
    assert_same(model[0].running_var, np.float32([2, 2]))
    del state["1.bias"]
    assert model.load_state_dict(state, strict=False) == (["0.bias", "1.bias"], [])


def test_two_values_for_one_weight_are_refused_unless_they_agree(tmp_path):
    model, table = language_model(), np.where(TABLE == 0, np.nan, TABLE)
    lg.save({"tokens.weight": table, "head.weight": table.copy()}, tmp_path / "same.npz")
    lg.save({"tokens.weight": TABLE, "head.weight": table}, tmp_path / "other.npz")
    model.load(tmp_path / "same.npz")
    with pytest.raises(ValueError, match=r"tokens\.weight and head\.weight are tied here, but differ"):
        model.load(tmp_path / "other.npz")
    assert_same(model["tokens"].weight, table)

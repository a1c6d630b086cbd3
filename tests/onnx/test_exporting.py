"""Exported files, as ONNX's reference evaluator and `load` read them. test_exporting_peers uses onnxruntime."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import locograd as lg
from locograd import nn
from locograd._graph import Op, Signature, apply
from locograd._ops.reductions.reduce import ArgReduce
from locograd.onnx._export import writing
from tests.onnx.exportable import CONTAINERS, LAYERS, Calling, built, inputs_for, results_of
from tests.onnx.graphs import normal
from tests.support import assert_same, values_of


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def shapes_in(values):
    return {x.name: [axis.dim_param or axis.dim_value for axis in x.type.tensor_type.shape.dim] for x in values}


def test_every_layer_has_a_row_in_the_table_of_exports():
    classes = {
        name for name in nn.__all__ if isinstance(kind := getattr(nn, name), type) and issubclass(kind, nn.Module)
    }
    assert classes - CONTAINERS == {case.split()[0] for case in LAYERS}


@pytest.mark.parametrize("case", ["cnn", "gru", "transformer", "BatchNorm2d", "over the batch", "assignment"])
def test_an_export_loads_again_with_its_parameters_for_another_batch_size(case, path):
    module, kinds = built(case)
    lg.onnx.export(module, inputs_for(kinds, 1), path)
    assert module.training
    onnx.checker.check_model(path, full_check=True)
    loaded, inputs = lg.onnx.load(path), inputs_for(kinds, 3)
    assert set(dict(loaded.named_parameters())) == set(dict(module.named_parameters()))
    for ours, theirs in zip(results_of(loaded, inputs), results_of(module, inputs), strict=True):
        assert_same(ours, theirs, 1e-5)


def test_names_and_batch_axes(path):
    module = Calling(lambda x, shift, linear: (linear(x + shift), x.reshape(-1)), linear=nn.Linear(4, 2))
    names = {"input_names": ["x", "shift"], "output_names": ["y", "flat"]}
    lg.onnx.export(module, (normal(3, 2, 4), normal(4)), path, batch_axis=[1, None], **names)
    graph, x = onnx.load(path).graph, normal(3, 7, 4)
    assert shapes_in([*graph.input, *graph.output]) == {
        "x": [3, "batch", 4],
        "shift": [4],
        "y": [3, "batch", 2],
        "flat": [0],
    }
    assert_same(module(x, normal(4))[0], ReferenceEvaluator(str(path)).run(None, {"x": x, "shift": normal(4)})[0], 1e-5)
    with pytest.raises(lg.ShapeError, match="differ along their batch axes"):
        lg.onnx.export(module, (normal(3, 2, 4), normal(4)), path)
    with pytest.raises(ValueError, match="must be 2 names"):
        lg.onnx.export(module, (normal(3, 4), normal(3, 4)), path, input_names=["x", "x"])


def test_a_model_trained_on_a_cluster_exports_from_chunked_inputs_and_weights(path, client):
    module, x = nn.Linear(4, 6), lg.tensor(normal(8, 4), chunks={0: 4})
    module.weight = nn.Parameter(normal(6, 4), chunks=(3, 2))
    optimizer = lg.optim.SGD(module.parameters(), lr=0.1)
    module(x).mean().backward()
    optimizer.step()
    lg.onnx.export(module, x, path)
    assert_same(module(x), ReferenceEvaluator(str(path)).run(None, {"input": normal(8, 4)})[0], 1e-5)


def test_large_weights_go_into_a_file_of_their_own(path, monkeypatch):
    monkeypatch.setattr(writing, "_LARGEST_INLINE", 100)
    lg.onnx.export(module := nn.Linear(40, 30), normal(2, 40), path)
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]
    onnx.checker.check_model(path)
    np.testing.assert_equal(values_of(lg.onnx.load(path)), values_of(module))


@pytest.mark.parametrize(
    "function, message",
    [
        (
            lambda x: lg.nextafter(x, 0) + lg.searchsorted(x[0], x),
            r"nextafter \(at .*test_exporting.py:\d+\), searchsorted",
        ),
        (lambda x: nn.functional.dropout(x), "random"),
        (lambda x: nn.functional.max_pool1d(x, 2, return_indices=True), "pool_winners"),
        (lambda x: x * x.max().item(), "computes a value"),
        (lambda x: x[x > 0], "computes a value"),
        (lambda x: sum(row for row in x), "ops themselves change"),
        (lambda x: x[:100], "ops themselves change"),
        (lambda x: x[: len(x) // 2], "slice .* no simple formula"),
        (lambda x: x + np.random.default_rng(0).normal(size=x.shape), "no simple formula"),
    ],
)
def test_what_cannot_be_exported_is_named_and_the_old_file_stays(function, message, path):
    path.write_text("old")
    with pytest.raises(NotImplementedError, match=message):
        lg.onnx.export(Calling(function), normal(2, 3), path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


@dataclass(frozen=True)
class Novel(Op):
    def signature(self, x):
        return Signature((tuple(range(x.ndim)),), tuple(range(x.ndim)), x.shape, x.dtype)


@pytest.mark.parametrize(
    ("op", "name"), [(Novel(), "novel"), (ArgReduce("argmedian", 1), "argmedian")], ids=["class", "function"]
)
def test_a_new_op_needs_no_rule_and_is_refused_by_name(op, name, path):
    with pytest.raises(NotImplementedError, match=f"no counterpart of {name} "):
        lg.onnx.export(Calling(lambda x: lg.Tensor(apply(op, x._node))), normal(2, 3), path)


def test_a_fixed_batch_exports_what_a_dynamic_one_cannot(path):
    lg.onnx.export(Calling(lambda x: sum(row for row in x)), x := normal(4, 3), path, batch_axis=None)
    assert_same(lg.onnx.load(path)(x), x.sum(0), 1e-6)


def test_a_forward_that_changes_its_state_is_refused_and_undone(path):
    class Counting(nn.Module):
        def __init__(self):
            self.register_buffer("total", np.ones(3, "float32"))

        def forward(self, x):
            self.total += x.sum(0)
            return x

    with pytest.raises(NotImplementedError, match="changes total"):
        lg.onnx.export(module := Counting(), normal(2, 3), path)
    assert_same(module.total, np.ones(3, "float32"))


def test_a_path_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    lg.onnx.export(nn.Linear(2, 1), np.ones((1, 2), "float32"), "~/models/linear.onnx")
    assert [file.name for file in (tmp_path / "models").iterdir()] == ["linear.onnx"]

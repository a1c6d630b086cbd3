"""Running the `onnx` package's own node tests through `lg.onnx.load`."""

import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import locograd as lg
from tests.support import chunked_at_random

PAGE = (Path(__file__).parents[2] / "docs" / "reference" / "onnx.md").read_text()


def _value(declared, data):
    if isinstance(data, Path):
        if declared.type.HasField("sequence_type"):
            return numpy_helper.to_list(onnx.SequenceProto.FromString(data.read_bytes()))
        data = onnx.load_tensor(data)
    if isinstance(data, list):
        return data
    return numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else np.asarray(data)


@cache
def all_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def model_of(case):
    return case.model or onnx.load(Path(case.model_dir, "model.onnx"))


def data_of(case, graph):
    """Older releases keep their cases in files."""
    if case.data_sets:
        inputs, outputs = case.data_sets[0]
    else:
        folder = Path(case.model_dir, "test_data_set_0")
        inputs = [folder / f"input_{i}.pb" for i in range(len(graph.input))]
        outputs = [folder / f"output_{i}.pb" for i in range(len(graph.output))]
    return list(map(_value, graph.input, inputs)), list(map(_value, graph.output, outputs))


def check(case, path, how="whole"):
    """`how` may be "chunked", for inputs in random chunks, or "constant", for inputs that the client can fold."""
    model = onnx.ModelProto()
    model.CopyFrom(model_of(case))
    onnx.save(model, path)
    module = lg.onnx.load(path)
    inputs, expected = data_of(case, model.graph)
    if how == "chunked" and any(x.ndim for x in inputs if not isinstance(x, list)):
        random, static = np.random.default_rng(0), module._program.for_shapes
        inputs = [
            x if name in static or isinstance(x, list) else chunked_at_random(random, x)
            for name, x in zip(module.input_names, inputs, strict=True)
        ]
    elif how == "constant" and _may_be_constants(model, inputs):
        for name, x in zip(module.input_names, inputs, strict=True):
            model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=numpy_helper.from_array(x)))
        del model.graph.input[:]
        onnx.save(model, path)
        module, inputs = lg.onnx.load(path), []
    results = module(*inputs)
    for actual, wanted in zip(results if isinstance(results, tuple) else [results], expected, strict=True):
        for pair in zip(actual, wanted, strict=True) if isinstance(wanted, list) else [(actual, wanted)]:
            _compare(pair[0].compute(), pair[1], case)


def _may_be_constants(model, inputs):
    """Before opset 9 constants are floats, and ONNX's shape inference reads only int64 ones as Pad's axes."""
    has_other_axes = model.graph.node[0].op_type == "Pad" and inputs[-1].dtype == "int32"
    return model.opset_import[0].version >= 9 and not has_other_axes and not any(isinstance(x, list) for x in inputs)


def _compare(actual, wanted, case):
    assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, wanted)
    else:
        rtol = max(case.rtol, 2**-6) if wanted.dtype == lg.bfloat16 else case.rtol  # as in onnx's own runner
        np.testing.assert_allclose(actual.astype(float), wanted.astype(float), rtol=rtol, atol=case.atol)

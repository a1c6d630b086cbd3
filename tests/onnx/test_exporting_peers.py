"""Exported layers, functions and models in onnxruntime, at batch sizes that the export never saw."""

import numpy as np
import onnx
import pytest

import locograd as lg
from tests.onnx.corners import NEAR_ZERO, PRECISE, Applying
from tests.onnx.exportable import CASES, built, inputs_for, results_of
from tests.support import assert_same

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("case", CASES)
def test_an_export_passes_the_checker_and_matches_in_onnxruntime(case, tmp_path):
    import onnxruntime

    (module, kinds), path = built(case), tmp_path / "model.onnx"
    lg.onnx.export(module, inputs_for(kinds, 2), path)
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(path)
    for batch in (1, 5):
        inputs = inputs_for(kinds, batch)
        actual = session.run(None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=True)})
        for theirs, ours in zip(actual, results_of(module, inputs), strict=True):
            assert_same(theirs, ours, 1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("function", PRECISE)
def test_an_exported_function_keeps_its_precision_in_onnxruntime(function, dtype, tmp_path):
    import onnxruntime

    x = NEAR_ZERO.astype(dtype)
    lg.onnx.export(Applying(PRECISE[function]), x, tmp_path / "model.onnx")
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"input": x})
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(actual, PRECISE[function](x), rtol=8 * np.finfo(dtype).eps)

"""Exported layers, functions and models in onnxruntime, at batch sizes that the export never saw."""

import onnx
import pytest

import locograd as lg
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

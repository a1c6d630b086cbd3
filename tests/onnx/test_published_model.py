"""A published transformer on a real cluster."""

import numpy as np
import pytest

import locograd as lg
from locograd import optim
from tests.onnx import minilm

pytestmark = [pytest.mark.large, pytest.mark.timeout(900)]


def test_minilm_matches_onnxruntime_and_trains_on_two_locales(client):
    import onnxruntime

    model, arrays = lg.onnx.load(minilm.path()), minilm.inputs(4, 12)
    session = onnxruntime.InferenceSession(minilm.path())
    (expected,) = session.run(None, dict(zip(model.input_names, arrays, strict=True)))
    inputs = [lg.tensor(x, chunks={0: 2}) for x in arrays]
    assert len(model(*inputs).locales) == 2
    np.testing.assert_allclose(model(*inputs).compute(), expected, rtol=0, atol=1e-4)

    def loss():
        return lg.square(model(*inputs)[:, 0, :4] - np.eye(4, dtype="float32")).mean()

    optimizer, before = optim.SGD(model.parameters(), lr=1e-3), loss()
    before.backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
    optimizer.step()
    assert before.item() == pytest.approx(np.square(expected[:, 0, :4] - np.eye(4)).mean(), rel=1e-4)
    assert loss().item() < 0.99 * before.item()

"""Models that PyTorch exports, and a published one, against PyTorch and onnxruntime."""

import warnings

import numpy as np
import pytest

import locograd as lg
from tests.onnx import minilm
from tests.onnx.corners import corner_cases
from tests.support import assert_same

pytestmark = pytest.mark.peers


def cnn(torch):
    nn, functional = torch.nn, torch.nn.functional

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.down = nn.Sequential(
                *(nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"), nn.ReLU6(), nn.BatchNorm2d(8)),
                *(nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 3, padding=1, groups=4), nn.GroupNorm(2, 8), nn.SiLU()),
            )
            self.up = nn.Sequential(nn.ConvTranspose2d(8, 4, 3, 2, 1, 1, groups=2), nn.PReLU(), nn.AvgPool2d(3, 2, 1))
            self.head = nn.Sequential(nn.Linear(12, 5), nn.LogSoftmax(1))

        def forward(self, x):
            low = self.down(x)
            joined = torch.cat([functional.interpolate(low, scale_factor=2.0)[..., ::2, 1::2], self.up(low)], 1)
            fine = functional.interpolate(joined, scale_factor=1.5, mode="bilinear")
            return self.head(functional.adaptive_avg_pool2d(fine.tanh(), 1).view(x.shape[0], -1))

    return Network(), lambda batch, length: torch.randn(batch, 3, 12, 12), [0]


def transformer(torch):
    nn = torch.nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.places = nn.Embedding(20, 8), nn.Embedding(32, 8)
            self.norm, self.mix = nn.LayerNorm(8), nn.Linear(8, 24)
            self.head = nn.Sequential(nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 20))

        def forward(self, ids):
            batch, length = ids.shape
            places = torch.arange(length)
            x = self.tokens(ids) + self.places(places)
            q, k, v = (t.view(batch, length, 2, 4).transpose(1, 2) for t in self.mix(self.norm(x)).split(8, -1))
            if self.fused:
                mixed = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            else:
                mixed = (q @ k.transpose(2, 3) / 2).masked_fill(places[:, None] < places, -torch.inf).softmax(-1) @ v
            return self.head(x + mixed.transpose(1, 2).reshape(batch, length, 8))

    return Network(), lambda batch, length: torch.randint(20, (batch, length)), [0, 1]


def recurrent(torch):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first = torch.nn.GRU(3, 4, batch_first=True, bidirectional=True)
            self.second = torch.nn.LSTM(8, 5, 2, batch_first=True)

        def forward(self, x):
            return self.second(self.first(x)[0])[0][:, -1]

    return Network(), lambda batch, length: torch.randn(batch, length, 3), [0, 1]


@pytest.mark.parametrize(
    "build, dynamo, opset",
    [
        *((build, False, opset) for build in (cnn, transformer, recurrent) for opset in (11, 17)),
        *((cnn, True, 18), (transformer, True, 18), (transformer, True, 23)),
    ],
)
def test_pytorchs_exports_give_its_values_and_gradients_at_other_sizes(build, dynamo, opset, torch, tmp_path):
    theirs, example, dynamic = build(torch)
    theirs.eval().fused = opset > 13
    options = {"dynamic_axes": {"x": dynamic}, "do_constant_folding": False}
    if dynamo:
        options = {"dynamic_shapes": [dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)], "verbose": False}
        for parameter in theirs.parameters():  # this exporter leaves no trace of the equal ones that it merges
            parameter.data += torch.randn_like(parameter) / 10
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        path = tmp_path / "model.onnx"
        torch.onnx.export(
            theirs, (example(2, 6),), path, input_names=["x"], dynamo=dynamo, opset_version=opset, **options
        )
    ours, x = lg.onnx.load(path), example(5, 9)
    result, expected = ours(lg.tensor(x.numpy(), chunks={0: 3})), theirs(x)
    assert_same(result, expected.detach().numpy(), 1e-5)
    assert ours.num_parameters() == sum(parameter.numel() for parameter in theirs.parameters())
    lg.square(result).mean().backward()
    expected.square().mean().backward()
    named = {name: value for name, value in ours.named_parameters() if name in theirs.state_dict()}
    assert len(named) >= 8
    for name, gradient in zip(named, lg.compute(*(value.grad for value in named.values())), strict=True):
        assert_same(gradient, theirs.get_parameter(name).grad.numpy(), 1e-5)


def test_the_newer_exporter_tells_buffers_from_parameters(torch, tmp_path):
    class Network(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = torch.nn.Parameter(torch.tensor(0.5))
            self.register_buffer("positions", torch.randn(3))

        def forward(self, x):
            return (x + self.positions) / self.temperature

    torch.onnx.export(Network().eval(), (torch.ones(2, 3),), tmp_path / "model.onnx", dynamo=True, verbose=False)
    ours = lg.onnx.load(tmp_path / "model.onnx")
    assert (list(dict(ours.named_parameters())), len(ours.state_dict())) == (["temperature"], 2)


def test_minilm_matches_onnxruntime():
    import onnxruntime

    path = minilm.path()
    model, session = lg.onnx.load(path), onnxruntime.InferenceSession(path)
    assert model.num_parameters() == 22_565_376  # as in transformers, without the pooler
    for batch, length in ((1, 5), (4, 12)):
        inputs = minilm.inputs(batch, length)
        (expected,) = session.run(None, dict(zip(model.input_names, inputs, strict=True)))
        actual = model(*(lg.tensor(x, chunks={0: 2}) for x in inputs)).compute()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4)


def test_onnxruntime_gives_the_values_that_are_expected_at_the_corners():
    import onnxruntime

    for model, x, expected in corner_cases().values():
        assert_same(onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0], expected, 0)

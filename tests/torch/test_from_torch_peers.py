"""`lg.from_torch` against PyTorch."""

import pickle
import random

import numpy as np
import pytest

import locograd as lg
from locograd._torch.operators import RULES
from tests.support import assert_same
from tests.torch.comparison import assert_alike

pytestmark = pytest.mark.peers


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def module_of(forward, **members):
    """It stays in eval mode, so that it is captured only once."""
    import torch

    module = type("Net", (torch.nn.Module,), {"forward": forward, "train": lambda self, mode=True: self})()
    for name, member in members.items():
        setattr(module, name, member)
    return module.double()


@pytest.mark.large
def test_every_operator_and_its_gradient(torch):
    from tests.torch.operators import GROUPS

    used = set()
    for group in GROUPS:
        used |= check_operators(torch, group)
    recurrent = {name + kind for name in ("lstm", "gru", "rnn_tanh", "rnn_relu") for kind in (".input", "_cell")}
    assert set(RULES) - used == {*recurrent, "_assert_scalar"}


def check_operators(torch, group):
    theirs = module_of(lambda self, x, i: list(group(x, i)))
    ours = lg.from_torch(theirs, (torch.randn(3, 4, 6).double(), torch.randint(4, (3, 4))))
    assert_alike(theirs, ours, torch.randn(5, 4, 6).double(), torch.randint(4, (5, 4)), tolerance=1e-6)
    return {each.rule for program in ours._captured.programs.values() for each in program.instructions}


def test_writes_in_place_reach_every_view_and_no_grad_is_kept(torch):
    from tests.torch.operators import aliases

    check_operators(torch, aliases)


@pytest.mark.large
@pytest.mark.parametrize("kind", ["LSTM", "projected", "GRU", "tanh", "relu"])
def test_a_recurrent_layer(torch, kind):
    options = {"projected": {"proj_size": 2, "bias": False}, "tanh": {}, "relu": {"nonlinearity": "relu"}}.get(kind, {})
    make = getattr(torch.nn, {"projected": "LSTM", "tanh": "RNN", "relu": "RNN"}.get(kind, kind))
    theirs = make(3, 4, 2, batch_first=True, bidirectional=True, **options).double()
    assert_alike(theirs, lg.from_torch(theirs, torch.randn(2, 5, 3).double()), torch.randn(4, 5, 3).double())


@pytest.mark.large
def test_cells_and_normalised_weights(torch):
    nn, norms = torch.nn, torch.nn.utils.parametrizations
    cells = [nn.GRUCell(4, 4), nn.RNNCell(4, 4, False), nn.RNNCell(4, 4, nonlinearity="relu"), nn.LSTMCell(4, 3)]
    theirs = nn.Sequential(norms.weight_norm(nn.Linear(4, 4)), norms.spectral_norm(nn.Linear(4, 4)), *cells).double()
    assert_alike(theirs, lg.from_torch(theirs, torch.randn(2, 4).double()), torch.randn(3, 4).double())


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_a_shared_layer_a_cache_a_list_and_a_buffers_old_value(torch):
    def forward(self, x):
        old = self.calls.clone()
        self.calls += 1
        y = self.first(self.second(x))
        return y * self.cache.setdefault("scale", self.first.bias * 2), old, self.listed[0]

    layer = torch.nn.Linear(2, 2)
    theirs, weight = module_of(forward, first=layer, second=layer, cache={}), layer.weight
    theirs.register_buffer("calls", torch.tensor(0))
    theirs.listed = [theirs.calls]
    ours = lg.from_torch(theirs, torch.ones(2).double())
    assert layer.weight is weight and not theirs.cache
    assert_alike(theirs, ours, torch.randn(2).double())
    theirs.cache = {"scale": layer.bias}
    with pytest.raises(TypeError, match=r"reaches first\.bias through a plain attribute"):
        lg.from_torch(theirs, torch.ones(2).double())


def test_conditions_on_scaled_lengths_and_on_all_being_one(torch):
    def forward(self, x):
        return torch.nn.functional.interpolate(x[None], scale_factor=1.7)[0]

    theirs = module_of(forward)
    assert_alike(theirs, lg.from_torch(theirs, torch.ones(3, 6).double()), torch.randn(2, 9).double())
    ours = lg.from_torch(module_of(lambda self, x: -x if x.numel() == 1 else x * 2), torch.ones(3, 6))
    assert ours(np.ones((1, 2))).tolist() == [[2, 2]]
    with pytest.raises(lg.ShapeError, match="where max"):
        ours(np.ones((1, 1)))


def test_inputs_are_not_converted_to_another_meaning(torch):
    ours = lg.from_torch(module_of(lambda self, mask, x: mask + x), (torch.ones(()), torch.ones((), dtype=torch.uint8)))
    assert ours(np.array(1), np.array(True)).item() == 2
    with pytest.raises(TypeError, match="mask is float32, not bool"):
        ours(np.array(True), np.array(True))
    with pytest.raises(TypeError, match="x is uint8, not int64"):
        ours(np.array(1.0), np.array(300))


def test_what_export_would_drop_is_refused_and_the_module_is_left_as_it_was(torch):
    for forward, complaint in [
        (lambda self, x: x * self.plain.add_(1), "second call differs"),
        (lambda self, x: setattr(self, "plain", self.plain + 1) or x * self.plain, "second call differs"),
        (lambda self, x: setattr(self, "count", self.count + 0.5) or x, "turns count from torch.int64"),
        (lambda self, x: setattr(x, "data", x.sign()) or x, r"assignment to \.data"),
        (lambda self, x: torch.inference_mode()(torch.sin)(x).clone() * x, "inference_mode"),
    ]:
        theirs = module_of(forward, plain=torch.ones(()))
        theirs.register_buffer("count", torch.tensor(0))
        with pytest.raises(TypeError, match=complaint):
            lg.from_torch(theirs, torch.ones(()))
        assert (theirs.plain.item(), theirs.count.item()) == (1, 0)

    theirs.forward, theirs.train = lambda x: x, lambda mode: theirs.count.fill_(not mode)
    with pytest.raises(TypeError, match=r"train\(\) changes count"):
        lg.from_torch(theirs, torch.ones(()))
    assert theirs.count.item() == 0


def test_modes_statistics_ties_and_training_on_a_cluster(torch, client):
    nn = torch.nn
    theirs = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(True), nn.Linear(4, 4, False)).double()
    theirs[3].weight = theirs[0].weight
    theirs[1].bias.requires_grad = False
    theirs.register_buffer("unsaved", torch.ones(2), persistent=False)
    ours = lg.from_torch(theirs, np.ones((1, 4)))
    assert ours[3].weight is ours[0].weight and "unsaved" in dict(ours.named_buffers())
    for mode, rows in [(True, 5), (False, 3), (False, 1)]:
        assert_alike(theirs.train(mode), ours.train(mode), torch.randn(rows, 4).double())

    x, labels = torch.randn(24, 4).double(), torch.randint(4, (24,))
    ours = pickle.loads(pickle.dumps(ours))
    trainer = lg.Trainer(ours, lg.optim.SGD(ours.parameters(), 0.1), lg.nn.functional.cross_entropy, jit=True)
    trainer.fit(lg.DataLoader(x.numpy(), labels.numpy(), batch_size=6), epochs=1)
    optimizer = torch.optim.SGD(theirs.train().parameters(), 0.1)
    for batch, targets in zip(x.split(6), labels.split(6), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(theirs(batch), targets).backward()
        optimizer.step()
    for name, value in ours.state_dict().items():
        torch.testing.assert_close(torch.from_dlpack(value), theirs.state_dict()[name])

    ours[1].eval()
    with pytest.raises(TypeError, match="1 was put in a mode of its own"):
        ours(x.numpy())
    with pytest.raises(TypeError, match="hook on this Linear would never be called"):
        ours[0].register_forward_hook(print)
    ours.add_module("2", lg.nn.Tanh())
    with pytest.raises(TypeError, match="2 was replaced"):
        ours.train()(x.numpy())


def test_dropout_follows_the_mode_and_a_mixed_mode_is_kept(torch):
    theirs = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Dropout(0.75))
    theirs[1].eval()
    ours, x = lg.from_torch(theirs, torch.ones(2)), np.ones(999)
    assert [each.training for each in theirs] == [True, False]
    assert set(ours(x).tolist()) == {0, 2} and ours(x).tolist() != ours(x).tolist()
    assert set(ours.train()(x).tolist()) == {0, 8} and set(ours.eval()(x).tolist()) == {1}


def test_inputs_for_which_python_would_take_another_path_are_refused(torch):
    def forward(self, x, scale):
        self.calls = self.calls + 1
        return {"y": -x if x.shape[0] == 1 or x.shape[1] % 2 or x.shape[0] > 4 else x * scale}

    theirs = module_of(forward)
    theirs.register_buffer("calls", torch.tensor(0))
    ours = lg.from_torch(theirs, (torch.ones(2, 2), 3))
    assert_same(ours(scale=3, x=np.ones((4, 6)))["y"], np.full((4, 6), 3, "float32"))
    assert (ours.calls.item(), theirs.calls.item()) == (1, 0)
    for shape in [(1, 2), (2, 3), (5, 2), (2,)]:
        with pytest.raises(lg.ShapeError, match="was imported for inputs x"):
            ours(np.ones(shape), 3)
    with pytest.raises(ValueError, match="input scale was 3"):
        ours(np.ones((2, 2)), 4)
    with pytest.raises(ValueError, match="imported with x, scale, but was given 1 in order"):
        ours(np.ones((2, 2)))


def test_what_cannot_be_imported_is_named(torch):
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x.clone())
        backward = staticmethod(lambda _, grad: -grad)

    table = torch.nn.Embedding(3, 2, scale_grad_by_freq=True)
    for forward, complaint in [
        (lambda self, x: x.digamma().cummax(0)[0], r"aten\.digamma.*aten\.cummax"),
        (lambda self, x: Reversed.apply(x), "ReversedBackward"),
        (lambda self, x: x * random.random(), "Python's or NumPy's generator"),
        (lambda self, x: x if x.sum() > 0 else -x, "cannot capture"),
        (lambda self, x: self.table(x.long()), r"scale_grad_by_freq.*table \(Embedding\)"),
    ]:
        with pytest.raises(TypeError, match=complaint):
            lg.from_torch(module_of(forward, table=table), torch.ones(2))


@pytest.mark.large
def test_a_llama_in_other_precisions(torch):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=1, use_cache=False, tie_word_embeddings=True, **sizes)
    theirs, tokens = LlamaForCausalLM(config), np.random.default_rng(0).integers(0, 50, (4, 7))
    ours, losses = lg.from_torch(theirs, {"input_ids": tokens[:1]}), []
    expected = theirs(torch.tensor(tokens)).logits.detach().numpy()
    for precision in (None, "bfloat16"):
        ours.load_state_dict(theirs.state_dict())
        optimizer = lg.optim.AdamW(ours.parameters(), lr=0.02)

        def loss(output, targets):
            return lg.nn.functional.cross_entropy(output["logits"].reshape(-1, 50), targets.reshape(-1))

        trainer = lg.Trainer(ours, optimizer, loss, precision=precision, jit=True)
        losses.append(trainer.fit(lg.DataLoader(tokens[:, :-1], tokens[:, 1:], batch_size=4), steps=4).losses)
    assert losses[0][-1] < losses[0][0] - 0.2 and losses[1] != losses[0] == pytest.approx(losses[1], rel=0.01)
    ours.load_state_dict(theirs.state_dict())
    assert_same(ours.double()(tokens)["logits"], expected.astype(float), 1e-5)
    assert_same(ours.bfloat16()(tokens)["logits"], expected.astype(lg.bfloat16), 2e-2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int64", "bool"])
def test_tensors_cross_both_ways(torch, dtype):
    theirs = (torch.randn(3, 5) * 9).to(getattr(torch, dtype)).T
    for ours in (lg.tensor(theirs, chunks=2), lg.from_dlpack(theirs), lg.asarray(theirs)):
        assert ours.dtype.name == dtype
        for given in (ours, ours.__dlpack__()):
            torch.testing.assert_close(torch.from_dlpack(given), theirs, rtol=0, atol=0)

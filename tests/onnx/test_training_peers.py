"""A model from PyTorch trains as its original does, or is refused with an export that does."""

import copy
import warnings

import numpy as np
import pytest

import locograd as lg
from locograd import optim
from tests.onnx import originals
from tests.support import assert_same

pytestmark = pytest.mark.peers

EXPORTS = {
    "default": {"verbose": False},
    "plain": {"verbose": False, "dynamo": True, "optimize": False},  # what the refusals advise
    "older": {"dynamo": False},
    "older for training": {"dynamo": False, "do_constant_folding": False},
}
ADVICE = r"torch\.onnx\.export\(model, \.\.\., dynamo=True, optimize=False\)"


@pytest.fixture(scope="module")
def files():
    """Exporting is slow, and the seed makes each model the same in every test."""
    return {}


@pytest.fixture
def exported(torch, tmp_path, files):
    def export(name, how, training=True, **options):
        theirs, x = getattr(originals, name)(torch)
        if how == "older for training":
            options["training"] = torch.onnx.TrainingMode.TRAINING
        theirs.train(training)
        path = files.setdefault((name, how, training, repr(options)), tmp_path / "model.onnx")
        if not path.exists():
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(copy.deepcopy(theirs), (x,), path, **EXPORTS[how], **options)
        if how == "older for training":
            theirs(x)  # it has updated the statistics of the copy, by running it
        return theirs, x, path

    return export


def losses(model, optimizer, x):
    """Of three steps, and then in eval mode. Either library takes these calls."""

    def loss():
        return ((model(x) - 0.5) ** 2).mean()

    seen = []
    for _ in range(3):
        optimizer.zero_grad()
        (last := loss()).backward()
        optimizer.step()
        seen.append(last.item())
    model.eval()
    return np.array([*seen, loss().item()])


def assert_trains_alike(torch, theirs, ours, x):
    expected = losses(theirs, torch.optim.SGD(theirs.parameters(), lr=0.1), x)
    actual = losses(ours, optim.SGD(ours.parameters(), lr=0.1), lg.tensor(x.numpy(), chunks={0: 3}))
    np.testing.assert_allclose(actual, expected, rtol=2e-5)


@pytest.mark.parametrize("how", ["plain", "older for training"])
def test_batch_norm_trains_as_in_pytorch(how, torch, exported, anywhere):
    theirs, x, path = exported("convolution", how)
    assert_trains_alike(torch, theirs, ours := lg.onnx.load(path), x)
    for name in ("1.running_mean", "1.running_var"):
        assert_same(ours.state_dict()[name], theirs.state_dict()[name].numpy(), 1e-5)


@pytest.mark.parametrize("how", ["default", "plain"])
def test_a_llama_keeps_its_tables_fixed_and_its_embeddings_tied(how, torch, exported, anywhere):
    theirs, x, path = exported("llama", how)
    ours = lg.onnx.load(path)
    assert ours.num_parameters() == sum(parameter.numel() for parameter in theirs.parameters())
    assert_trains_alike(torch, theirs, ours, x)


@pytest.mark.parametrize("how", ["default", "plain"])
@pytest.mark.parametrize("name", ["convolution_then_relu", pytest.param("llama", marks=pytest.mark.large)])
def test_so_it_does_with_a_dynamic_batch(name, how, torch, exported):
    theirs, x, path = exported(name, how, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    assert_trains_alike(torch, theirs, lg.onnx.load(path), torch.cat([x, x[:1]]))


@pytest.mark.parametrize(
    "name, how",
    [
        *((name, "plain") for name in ("called_twice", "detaching", "zero_bias", "scaled", "gain", "positions")),
        *((name, "default") for name in ("convolution_then_relu", "positions", "encoder", "recurrent", "tied")),
        *(("tied", "older"), ("recurrent", "older"), ("called_twice", "older for training"), ("encoder", "plain")),
        *(("decoder", "default"), ("cross_attention", "older")),
    ],
)
def test_what_the_file_tells_enough_of_trains_as_in_pytorch(name, how, torch, exported):
    theirs, x, path = exported(name, how)
    assert_trains_alike(torch, theirs, lg.onnx.load(path), x)


@pytest.mark.parametrize(
    "name, how, training, cause",
    [
        ("convolution", "default", True, "frozen the statistics of a BatchNorm"),
        ("convolution", "default", False, "folded a BatchNorm"),
        ("convolution", "older", False, "folded a BatchNorm"),
        ("called_twice", "default", True, "frozen the statistics"),
        ("detaching", "default", True, r"dropped a detach\(\)"),
        ("zero_bias", "default", True, "dropped the bias"),
        ("scaled", "default", True, "folded a function of log_scale"),
        ("gain", "default", True, "a factor of one or a term of zero, perhaps gain"),
        ("gain", "older", True, "whether gain is a parameter"),
        ("positions", "older", True, "whether table is a parameter"),
    ],
)
def test_what_the_exporter_has_lost_is_refused_but_still_predicts(name, how, training, cause, torch, exported):
    theirs, x, path = exported(name, how, training)
    ours = lg.onnx.load(path)
    assert_same(ours.eval()(x.numpy()), theirs.eval()(x).detach().numpy(), 1e-5)
    with pytest.raises(RuntimeError, match=rf"model\.onnx would not train as its original.*{cause}.*{ADVICE}"):
        ours.train()(x.numpy()).sum().backward()
    assert all(parameter.grad is None for parameter in ours.parameters())


@pytest.mark.parametrize("how", ["default", "older"])
def test_a_head_is_fine_tuned_on_a_body_with_folded_batch_norm(how, torch, exported):
    theirs, x, path = exported("convolution", how, training=False)
    theirs.requires_grad_(False)[-1].requires_grad_(True)
    assert_trains_alike(torch, theirs, lg.onnx.load(path, trainable="4.*"), x)


def test_naming_the_parameters_settles_what_the_older_exporter_leaves_open(torch, exported):
    theirs, x, path = exported("positions", "older", do_constant_folding=False)
    assert_trains_alike(torch, theirs, lg.onnx.load(path, trainable=["*.weight", "*.bias"]), x)


def test_a_glob_finds_a_weight_that_the_exporter_has_renamed(torch, exported):
    theirs, x, path = exported("positions", "default")
    theirs.tokens.requires_grad_(False)
    assert_trains_alike(torch, theirs, lg.onnx.load(path, trainable="head.*"), x)


@pytest.mark.parametrize("name", ["averaging", "instance_norm"])
def test_buffers_that_no_export_updates_are_refused(name, exported):
    _, x, path = exported(name, "plain")
    ours = lg.onnx.load(path)
    with pytest.raises(RuntimeError, match=r"updates \S*(average|running_mean).*locograd\.nn"):
        ours(x.numpy()).sum().backward()


@pytest.mark.parametrize(
    "name, how",
    [("attention_dropout", "plain"), ("attention_dropout", "older for training"), ("channel_dropout", "plain")],
)
def test_dropout_that_the_exporter_spells_otherwise_follows_the_mode(name, how, exported):
    theirs, x, path = exported(name, how)
    ours, expected = lg.onnx.load(path), theirs.eval()(x).detach().numpy()
    draws = np.stack(lg.compute(*(ours(x.numpy()) for _ in range(100))))
    assert draws.std(0).mean() > 0.1 and abs(draws.mean(0) - expected).mean() < 0.2 * draws.std(0).mean()
    assert_same(ours.eval()(x.numpy()), expected, 1e-5)

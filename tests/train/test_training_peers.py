"""Layers, losses, optimizers and whole runs against PyTorch."""

import contextlib

import numpy as np
import pytest

import locograd as lg
from locograd import nn, optim
from tests.support import assert_same, chunked_at_random, image_loader, small_cnn, write_images

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("locales", [None, 1, 2, 3])
def test_twenty_steps_give_pytorchs_losses_and_one_float32_step_its_gradients(locales, torch, tmp_path):
    images, labels = write_images(tmp_path)
    batches = [(torch.tensor(images[i : i + 25] / 255), torch.tensor(labels[i : i + 25])) for i in range(0, 103, 25)]
    theirs = small_cnn(torch.nn)
    with lg.local_cluster(locales) if locales else contextlib.nullcontext():
        model = small_cnn()
        model.load_state_dict(theirs.state_dict())
        x, y = next(iter(image_loader(tmp_path)))
        nn.functional.cross_entropy(model(x), y).backward()
        torch.nn.functional.cross_entropy(theirs(batches[0][0].float()), batches[0][1]).backward()
        for ours, other in zip(model.parameters(), theirs.parameters(), strict=True):
            assert abs(ours.grad.compute() - other.grad.numpy()).max() <= 1e-4 * abs(other.grad.numpy()).max()

        optimizer, expected = torch.optim.AdamW(theirs.double().parameters(), lr=0.01), []
        for x, y in batches * 4:
            optimizer.zero_grad()
            loss = torch.nn.functional.cross_entropy(theirs(x), y)
            loss.backward()
            optimizer.step()
            expected.append(loss.item())
        model.astype("float64")
        trainer = lg.Trainer(model, optim.AdamW(model.parameters(), lr=0.01), nn.functional.cross_entropy)
        np.testing.assert_allclose(trainer.fit(image_loader(tmp_path), steps=20).losses, expected, rtol=0, atol=1e-8)


LABELS = np.array([[0, 3], [2, -100], [1, 1], [3, 0], [-100, 2]])
CLASS_WEIGHTS = np.array([0.5, 2.0, 1.0, 3.0])
CALLS = [
    (lambda f, a, x, w, b: f.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2), [(2, 4, 7, 9), (6, 2, 3, 2), (6,)]),
    (lambda f, a, x, w: f.conv2d(x, w, padding="same", dilation=(1, 3)), [(3, 6, 9), (2, 3, 4, 2)]),
    (lambda f, a, x: f.max_pool2d(x, 3, 2, 1, ceil_mode=True), [(2, 3, 8, 7)]),
    (lambda f, a, x: f.max_pool2d(x - x.detach(), 2), [(2, 3, 5, 4)]),  # all tied
    (lambda f, a, x: f.log_softmax(f.relu(x), 1), [(4, 5, 2)]),
    (lambda f, a, x, y: f.mse_loss(x, y, reduction="sum"), [(4, 3), (4, 3)]),
    (lambda f, a, x: f.cross_entropy(x, a(LABELS), a(CLASS_WEIGHTS), label_smoothing=0.1), [(5, 4, 2)]),
    (lambda f, a, x: f.cross_entropy(x, a(LABELS), ignore_index=-100, reduction="none"), [(5, 4, 2)]),
    (lambda f, a, x, p: f.cross_entropy(x, f.softmax(p, 1), a(CLASS_WEIGHTS), label_smoothing=0.2), [(5, 4), (5, 4)]),
    (lambda f, a, x: f.cross_entropy(x, a(np.array(2))), [(4,)]),
]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(("call", "shapes"), CALLS)
def test_functions_give_pytorchs_values_and_gradients(call, shapes, compiled, torch, pretend, tune):
    pretend(3)
    tune(compiled=compiled)
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape) for shape in shapes]
    ours = [chunked_at_random(random, array, requires_grad=True) for array in arrays]
    theirs = [torch.tensor(array, requires_grad=True) for array in arrays]
    result, expected = call(nn.functional, lg.tensor, *ours), call(torch.nn.functional, torch.tensor, *theirs)
    cotangent = np.asarray(random.standard_normal(result.shape))
    result.backward(cotangent)
    expected.backward(torch.tensor(cotangent))
    assert_same(result, expected.detach().numpy())
    for leaf, other in zip(ours, theirs, strict=True):
        assert_same(leaf.grad, other.grad.numpy())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {"weight_decay": 0.1, "maximize": True}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.8, 0.9), "eps": 1e-3}),
        ("Adam", {"amsgrad": True, "maximize": True, "betas": (0.5, 0.5)}),
        ("AdamW", {"weight_decay": 0.3}),
    ],
)
def test_optimizers_follow_pytorchs_and_take_over_their_state(name, options, torch):
    def descend(m, optimizer, w):
        for _ in range(5):
            optimizer.zero_grad()
            m.sin(w * w).sum().backward()
            optimizer.step()

    start = np.linspace(-2, 2, 9)
    ours, theirs = lg.tensor(start, chunks=4, requires_grad=True), torch.tensor(start, requires_grad=True)
    peer = getattr(torch.optim, name)([theirs], lr=0.1, **options)
    descend(lg, getattr(optim, name)([ours], lr=0.1, **options), ours)
    descend(torch, peer, theirs)
    assert_same(ours, theirs.detach().numpy())
    successor = getattr(optim, name)([ours])
    successor.load_state_dict(peer.state_dict())
    descend(lg, successor, ours)
    descend(torch, peer, theirs)
    assert_same(ours, theirs.detach().numpy())

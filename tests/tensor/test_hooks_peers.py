"""Programs with backward hooks, run by both locograd and PyTorch."""

import numpy as np
import pytest

import locograd as lg
from tests.nn.comparison import chunked_everywhere
from tests.support import assert_same

pytestmark = pytest.mark.peers


def clone(x):
    return x.copy() if isinstance(x, lg.Tensor) else x.clone()


def twin(m, make):
    module = make(m.nn).double()
    random = np.random.default_rng(0)
    module.load_state_dict({k: m.tensor(random.normal(size=v.shape)) for k, v in module.state_dict().items()})
    return module


def leaves_and_results(m, x, seen):
    y = m.sin(x)
    loss = (y * y * x).sum() + y.mean()
    y.retain_grad()  # after its use, and before the hooks whose result it keeps
    y.register_hook(lambda grad: grad * grad)
    once = y.register_hook(lambda grad: seen.append(grad) or once.remove())
    loss.register_hook(lambda grad: grad * 3)
    x.register_hook(lambda grad: m.tanh(grad))
    x.register_post_accumulate_grad_hook(lambda x: seen.append(clone(x.grad)))
    for _ in range(2):
        (loss / 4).backward(retain_graph=True)
    assert y.retains_grad and not x.retains_grad and not loss.retains_grad
    seen.append(y.grad)


def copies_and_writes(m, x, seen):
    y = x * 2
    parts = [clone(y), y.reshape(y.shape), y[:], clone(x), abs(y)]
    for number, part in enumerate(parts):
        part.register_hook(lambda grad, number=number: seen.append(grad) or -number * grad)
    z = x * 3
    z.retain_grad()
    z.register_hook(lambda grad: grad + 1)
    z *= 5
    sum((part**2).sum() for part in [y, z, *parts]).backward()
    seen.append(z.grad)


def complex_values(m, x, seen):
    z = x * (1 + 2j)
    z.retain_grad()
    z.register_hook(lambda grad: grad * 1j + 1)
    (z * z * (2 - 1j)).real.sum().backward()
    seen.append(z.grad)


def grad_cam(m, x, seen):
    model = twin(m, lambda nn: nn.Sequential(nn.Conv2d(2, 3, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()))
    kept = {}
    model[1].register_forward_hook(lambda module, inputs, output: kept.update(activation=output))
    model[1].register_full_backward_hook(lambda module, into, out: kept.update(gradient=out[0], into=into[0]))
    model[0].register_full_backward_pre_hook(lambda module, out: (out[0] * 2,))
    model(x)[:, 1].sum().backward()
    weights = kept["gradient"].mean(dim=(2, 3), keepdim=True)
    seen += [m.nn.functional.relu((weights * kept["activation"]).sum(dim=1)), kept["into"], model[0].weight.grad]


def several_inputs_and_results(m, x, seen):
    class Pair(m.nn.Module):
        def forward(self, a, b, factor):
            return a * b * factor, m.sin(a), m.cos(b)

    def swap(module, into, out):
        assert into[2] is None and out[2] is None
        seen.extend([*into[:2], *out[:2]])
        return into[1], into[0] * 2, None

    pair = Pair()
    pair.register_full_backward_hook(swap)
    first, second, _ = pair(x, x * x, 3)
    (first * second * x).sum().backward()


def steps_in_the_backward_pass(m, x, seen):
    model = twin(m, lambda nn: nn.Sequential(nn.Linear(5, 3), nn.Tanh(), nn.Linear(3, 1)))
    optimizers = {p: m.optim.SGD([p], lr=0.1, momentum=0.5) for p in model.parameters()}
    for p in optimizers:
        p.register_post_accumulate_grad_hook(lambda p: optimizers[p].step() or optimizers[p].zero_grad())
    for _ in range(3):
        (loss := (model(x) ** 2).mean()).backward()
        seen.append(loss)
    seen += model.parameters()


@pytest.mark.parametrize(
    "program",
    [
        leaves_and_results,
        copies_and_writes,
        complex_values,
        grad_cam,
        several_inputs_and_results,
        steps_in_the_backward_pass,
    ],
)
def test_hooks_see_and_change_what_pytorchs_do(program, torch):
    values, ours, theirs = np.random.default_rng(0).normal(size=(3, 2, 5, 5)), [], []
    program(lg, x := chunked_everywhere(values, requires_grad=True), ours)
    program(torch, y := torch.tensor(values, requires_grad=True), theirs)
    for mine, other in zip(lg.compute(x.grad, *ours), [y.grad, *theirs], strict=True):
        assert_same(mine, other.detach().resolve_conj().numpy(), 1e-9)

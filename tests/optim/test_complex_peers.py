"""Complex parameters are trained and saved as PyTorch does it."""

import numpy as np
import pytest

import locograd as lg
from tests.ops.row import cplx
from tests.support import assert_same

pytestmark = pytest.mark.peers

RANDOM = np.random.default_rng(0)
X, Y, START, SCALE = cplx(9, 4)(RANDOM), cplx(9, 3)(RANDOM), cplx(4, 3)(RANDOM), RANDOM.normal(size=3)


def trained(library, make_optimizer, steps, clip=None):
    options = {"chunks": 2} if library is lg else {}
    parameters = [library.tensor(x, requires_grad=True, **options) for x in (START, SCALE)]
    optimizer, (x, y) = make_optimizer(library.optim, parameters), map(library.tensor, (X, Y))

    def closure():
        optimizer.zero_grad()
        loss = (abs(x @ parameters[0] * library.exp(1j * parameters[1]) - y) ** 2).mean()
        loss.backward()
        if clip:
            library.nn.utils.clip_grad_norm_(parameters, 0.5, clip)
        return loss

    for _ in range(steps):
        optimizer.step(closure)
    states = [value for p in parameters for value in optimizer.state.get(p, {}).values() if getattr(value, "ndim", 0)]
    return [np.asarray(value.detach()) for value in (*parameters, *states)]


@pytest.mark.parametrize(
    "make",
    [
        lambda optim, p: optim.SGD(p, 0.05, momentum=0.9, nesterov=True, weight_decay=0.1),
        lambda optim, p: optim.Adam(p, 0.05, weight_decay=0.1, amsgrad=True),
        lambda optim, p: optim.AdamW(p, 0.05, maximize=True),
        lambda optim, p: optim.RAdam(p, 0.05),
    ],
)
@pytest.mark.parametrize("clip", [None, 2, 1, np.inf])
def test_parameters_and_state_follow_pytorch(make, clip, torch):
    for ours, theirs in zip(trained(lg, make, 8, clip), trained(torch, make, 8, clip), strict=True):
        assert_same(ours, theirs, 1e-10)


@pytest.mark.parametrize("search", [None, "strong_wolfe"])
def test_lbfgs_follows_pytorch(search, torch):
    def make(optim, parameters):
        return optim.LBFGS(parameters, max_iter=4, max_eval=20, line_search_fn=search)

    for ours, theirs in zip(trained(lg, make, 2), trained(torch, make, 2)[:2], strict=True):
        assert_same(ours, theirs, 1e-8)


def test_safetensors_agrees_on_the_layout(tmp_path, torch):
    from safetensors.torch import load_file, save_file

    z = START.astype("complex64")
    lg.save({"z": lg.tensor(z)}, tmp_path / "ours.safetensors")
    assert_same(load_file(tmp_path / "ours.safetensors")["z"].numpy(), z, 0)
    save_file({"z": torch.tensor(z)}, tmp_path / "theirs.safetensors")
    assert_same(lg.load(tmp_path / "theirs.safetensors")["z"], z, 0)

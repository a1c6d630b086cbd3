"""`jit` freezes none of PyTorch's random numbers."""

import pytest

import locograd as lg

pytestmark = pytest.mark.filterwarnings("ignore:a jitted function is recorded at every call")


@pytest.mark.peers
def test_pytorch_may_draw():
    torch = pytest.importorskip("torch")
    normal = torch.distributions.Normal(0.0, 1.0)
    for draw in (lambda: torch.rand(()), normal.sample, lambda: torch.nn.Linear(1, 1).bias):
        f = lg.jit(lambda x, draw=draw: x + draw().item())
        assert len({f(0.0).item() for _ in range(3)}) == 3

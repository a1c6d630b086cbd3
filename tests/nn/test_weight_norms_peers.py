"""Weight and spectral normalisation train as PyTorch's do, from PyTorch's `state_dict`."""

from operator import attrgetter

import numpy as np
import pytest

from locograd import nn
from tests.nn.comparison import assert_trains_like, chunked_everywhere
from tests.support import assert_same, values_of

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated")]

NORMS = ["weight_norm", "spectral_norm", "parametrizations.weight_norm", "parametrizations.spectral_norm"]
LAYERS = {
    "ConvTranspose1d": ((4, 2, 3), {}),
    "Conv1d": ((4, 2, 3), {"dim": None}),
    "Linear": ((5, 3), {"dim": 1}),
    "PReLU": ((4,), {}),
    "GRU": ((5, 3), {"name": "weight_ih_l0"}),
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.large] * (k != "ConvTranspose1d")) for k in LAYERS]
)
def test_a_normalised_layer_trains_and_is_made_plain_again(kind, norm, torch):
    sizes, options = LAYERS[kind]
    ours, theirs = (attrgetter(norm)(m.utils)(getattr(m, kind)(*sizes), **options) for m in (nn, torch.nn))
    x, name = np.random.default_rng(0).normal(size=(3, 4, 5)), options.get("name", "weight")

    def call(layer, x):
        if kind == "GRU" and layer is theirs and "." in norm:  # it reads its weights several times in a call
            with torch.nn.utils.parametrize.cached():
                return layer(x)
        return layer(x)

    assert_trains_like(ours, theirs, x, call=call, chunk=chunked_everywhere, steps=2)
    for m, layer in ((nn, ours), (torch.nn, theirs)):
        attrgetter("parametrize.remove_parametrizations" if "." in norm else f"remove_{norm}")(m.utils)(layer, name)
    assert type(ours) is getattr(nn, kind) and list(ours.state_dict()) == list(theirs.state_dict())
    assert_same(values_of(ours)[name], theirs.state_dict()[name].numpy(), 1e-9)


def test_parametrizations_chain_and_take_assignments(torch):
    def make(m):
        class Doubled(m.Module):
            def forward(self, x):
                return 2 * x

            def right_inverse(self, x):
                return x / 2

        layer = m.utils.parametrizations.weight_norm(m.Linear(3, 2))
        for name in ("weight", "bias"):
            m.utils.parametrize.register_parametrization(layer, name, Doubled())
        return layer

    ours, theirs, new = make(nn), make(torch.nn), np.arange(6.0).reshape(2, 3)
    assert_trains_like(ours, theirs, np.random.default_rng(0).normal(size=(4, 3)), steps=1)
    ours.weight, theirs.weight = new, torch.tensor(new)
    for name, value in values_of(ours).items():
        assert_same(value, theirs.state_dict()[name].numpy(), 1e-9)

"""The stacks of PyTorch's layers, decoded with a cache, against PyTorch's whole causal call."""

import numpy as np
import pytest

from locograd import nn
from tests.nn.test_kv_cache import MEMORY, PADDING, X, decoded
from tests.support import assert_same

pytestmark = pytest.mark.peers


@pytest.mark.parametrize("kind", ["Encoder", "Decoder"])
def test_a_stack_decodes_as_pytorch_computes(torch, kind):
    def stack(nn):
        layer = getattr(nn, f"Transformer{kind}Layer")(8, 2, 6, 0.0, batch_first=True, norm_first=kind == "Decoder")
        return getattr(nn, f"Transformer{kind}")(layer, 2, nn.LayerNorm(8)).double()

    ours, theirs = stack(nn), stack(torch.nn)
    ours.load_state_dict({name: value.normal_().numpy() for name, value in theirs.state_dict().items()})
    x, memory, padding, future = map(torch.tensor, (X, MEMORY, PADDING, ~np.tri(7, dtype=bool)))
    hidden = np.arange(5) > np.array([[4], [1], [2]])
    if kind == "Encoder":
        expected = theirs(x, future, padding)
        found = decoded(lambda span, caches: ours.step(X[:, span], caches, PADDING[:, span]), ours.init_cache(3, 8))
    else:
        expected = theirs(x, memory, future, None, padding, torch.tensor(hidden))
        found = decoded(
            lambda span, caches: ours.step(X[:, span], caches, MEMORY, PADDING[:, span], hidden), ours.init_cache(3, 8)
        )
    assert_same(found.compute()[~PADDING], expected.detach().numpy()[~PADDING], 1e-9)

"""Sparse embeddings, and the optimizers that take them, against PyTorch's."""

import numpy as np
import pytest

import locograd as lg
from tests.support import assert_same, chunked_at_random

pytestmark = pytest.mark.peers
OPTIMIZERS = [
    ("SparseAdam", {"betas": (0.5, 0.8), "eps": 0.01, "maximize": True}),
    ("Adagrad", {"lr_decay": 0.1, "initial_accumulator_value": 0.2}),
    ("SGD", {"momentum": 0.9}),
]


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize(("name", "options"), OPTIMIZERS)
@pytest.mark.parametrize("layer", ["Embedding", "EmbeddingBag"])
def test_steps_and_state(layer, name, options, torch, pretend):
    pretend(3)
    random = np.random.default_rng(0)
    theirs, ours = (getattr(m.nn, layer)(17, 4, padding_idx=1, sparse=True, dtype=m.float64) for m in (torch, lg))
    ours.load_state_dict(theirs.state_dict())
    peer, own = (getattr(m.optim, name)(x.parameters(), lr=0.1, **options) for m, x in ((torch, theirs), (lg, ours)))
    for step, ids in enumerate(random.integers(0, 17, (5, 6, 2))):
        for model, optimizer, given in ((theirs, peer, torch.tensor(ids)), (ours, own, chunked_at_random(random, ids))):
            optimizer.zero_grad()
            (model(given).sum(-1).clip(0) ** 2).mean().backward()
            optimizer.step()
        if step == 2 and name == "SparseAdam":
            own.load_state_dict(peer.state_dict())
    assert_same(ours.weight.detach(), theirs.weight.detach().numpy())


def test_an_imported_embedding_stays_sparse(torch):
    theirs, ids = torch.nn.Sequential(torch.nn.Embedding(9, 2, sparse=True)).double(), torch.tensor([1, 4, 4])
    ours = lg.from_torch(theirs, (ids,))
    for m, model in ((torch, theirs), (lg, ours)):
        optimizer = m.optim.SparseAdam(model.parameters(), lr=0.1)
        for factor in (1, 0):  # the second step moves the rows by their moments alone
            optimizer.zero_grad()
            (factor * model(ids)).sum().backward()
            optimizer.step()
    assert_same(ours.state_dict()["0.weight"], theirs[0].weight.detach().numpy())

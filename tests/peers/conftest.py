"""PyTorch as a fixture, so that these tests can be collected without it."""

import pytest


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch
